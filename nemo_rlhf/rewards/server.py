"""A judge behind an OpenAI-compatible server."""

import logging
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import httpx

from nemo_rlhf.errors import ServiceUnavailableError, UserError
from nemo_rlhf.records import Completion, Message, Sampling
from nemo_rlhf.rewards.server_request import RequestFormat
from nemo_rlhf.rewards.settings import JudgeSource

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
RETRYABLE_STATUSES = (408, 409, 425, 429)
INVALID_REQUEST_STATUSES = (400, 413, 422)
PROBE_MESSAGES = [Message(role="user", content="Say yes.")]
MIN_REJECTIONS_TO_STOP = 32  # a single long prompt accounts for several requests


class ServerResponse(NamedTuple):
    """If `is_truncated_reasoning`, the token limit was reached before the answer began, so no score is final."""

    completion: Completion
    is_truncated_reasoning: bool = False


class InvalidRequestError(Exception):
    """The server rejected the request's body. The argument is its message."""


class Server:
    """`once` runs a function on one rank and shares its result, so the job as a whole keeps to `concurrency`."""

    def __init__(
        self,
        group: str,
        settings: JudgeSource,
        once: Callable[[Callable[[], Any]], Any],
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._name, self._settings, self._once = f"{group}.server={settings.server}", settings, once
        self._group = group
        self._key = os.environ.get(settings.key_variable or "", "").strip()
        if settings.key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UserError(f"The environment variable that {group}.key_variable names holds no key.")
        try:
            self._url = httpx.URL(f"{str(settings.server).rstrip('/')}/chat/completions")
        except httpx.InvalidURL as error:
            raise UserError(f"{self._name} is not an address: {error}") from error
        self._format = RequestFormat(group, settings.model, settings.extra_body or {}, template_arguments or {})
        self._probe_lock = threading.Lock()
        self._cancelled = threading.Event()
        self._counts: Counter[str] = Counter()
        self._last_rejection = ""

    def __call__(
        self, questions: Sequence[list[Message]], seeds: Sequence[int], sampling: Sampling
    ) -> list[ServerResponse | None]:
        """Return None for a question whose content the server rejects, such as one that exceeds its context.

        Any other failure raises, because skipping those requests would silently drop data during an outage.
        """
        return self._once(lambda: self._request_all(questions, seeds, sampling))

    def _request_all(
        self, questions: Sequence[list[Message]], seeds: Sequence[int], sampling: Sampling
    ) -> list[ServerResponse | None]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=self._settings.concurrency)
        self._cancelled.clear()
        with (
            httpx.Client(headers=headers, timeout=self._settings.timeout, limits=limits) as client,
            ThreadPoolExecutor(self._settings.concurrency) as pool,
        ):
            futures = [
                pool.submit(self._request_judgment, client, question, seed, sampling)
                for question, seed in zip(questions, seeds, strict=True)
            ]
            try:
                for future in as_completed(futures):
                    future.result()
            finally:
                self._cancelled.set()  # after a failure, the other requests must not each use up their retries
        responses = [future.result() for future in futures]
        self._check_responses(responses, sampling)
        return responses

    def _request_judgment(
        self, client: httpx.Client, messages: list[Message], seed: int, sampling: Sampling
    ) -> ServerResponse | None:
        while True:
            request_format = self._format
            try:
                return self._post_with_retries(client, request_format.build_body(messages, seed, sampling))
            except InvalidRequestError as error:
                with self._probe_lock:
                    if self._format is request_format:
                        self._negotiate_format(client, sampling)
                    if self._format is request_format:
                        self._last_rejection = str(error)
                        return None

    def _negotiate_format(self, client: httpx.Client, sampling: Sampling) -> None:
        """Adapt the format until a trivial prompt is accepted, which separates bad parameters from a bad prompt."""
        while True:
            try:
                self._post_with_retries(client, self._format.build_body(PROBE_MESSAGES, 0, sampling))
                return
            except InvalidRequestError as error:
                if (adapted := self._format.adapt_to_error(str(error), sampling)) is None:
                    raise UserError(
                        f"{self._name} rejects even a trivial prompt: {error} "
                        f"{self._group}.extra_body.FIELD=VALUE sets a request field, and the value null omits it."
                    ) from None
                self._format = adapted

    def _post_with_retries(self, client: httpx.Client, body: dict[str, Any]) -> ServerResponse:
        delay = 0.0
        failure = ""
        for attempt in range(1 + self._settings.retries):
            self._wait_before_attempt(min(delay, LONGEST_WAIT))
            delay = FIRST_WAIT * 2 ** min(attempt, 16) * random.uniform(0.5, 1)  # jitter desynchronizes the threads
            try:
                response = client.post(self._url, json=body)
            except httpx.HTTPError as error:
                failure = self._redact_key(f"{type(error).__name__}: {error}")
                continue
            if response.is_success and (parsed := _parse_response(response)):
                return parsed
            status = response.status_code
            failure = f"{status} {' '.join(self._redact_key(response.text).split())[:600]}"
            if status == httpx.codes.PAYMENT_REQUIRED or (status == 429 and "insufficient_quota" in response.text):
                raise ServiceUnavailableError(f"{self._name} has no quota left: {failure}")
            if status in INVALID_REQUEST_STATUSES:
                raise InvalidRequestError(failure)
            if not (response.is_success or response.is_server_error or status in RETRYABLE_STATUSES):
                raise UserError(f"{self._name} refused: {failure}")
            if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                delay = max(delay, int(retry_after))
        raise ServiceUnavailableError(
            f"{self._name} is unavailable after {self._group}.retries={self._settings.retries} retries: {failure}"
        )

    def _wait_before_attempt(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError

    def _check_responses(self, responses: Sequence[ServerResponse | None], sampling: Sampling) -> None:
        """Stop if most requests so far were rejected or truncated, since the scored rest is a biased sample."""
        rejected_count = responses.count(None)
        counts = self._counts
        counts["total"] += len(responses)
        counts["rejected"] += rejected_count
        counts["truncated"] += sum(response.is_truncated_reasoning for response in responses if response)
        if 2 * counts["truncated"] > counts["total"]:
            raise UserError(
                f"{self._name} used all of {self._group}.max_new_tokens={sampling.max_new_tokens} on reasoning in "
                f"{counts['truncated']} of {counts['total']} requests, and wrote no answer. Raise that setting, or "
                f"reduce the reasoning, as with {self._group}.extra_body.reasoning_effort=low."
            )
        if counts["rejected"] >= MIN_REJECTIONS_TO_STOP and 2 * counts["rejected"] > counts["total"]:
            raise UserError(
                f"{self._name} rejected {counts['rejected']} of {counts['total']} prompts: {self._last_rejection}"
            )
        if rejected_count:
            log.warning(
                "%s rejected %d of %d prompts, which get no score: %s",
                self._name,
                rejected_count,
                len(responses),
                self._last_rejection,
            )

    def _redact_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _parse_response(response: httpx.Response) -> ServerResponse | None:
    """Return None if the body is not a chat completion, or if the server aborted the generation."""
    try:
        choice = response.json()["choices"][0]
        message = choice["message"]
        if choice.get("finish_reason") in ("error", "abort", "insufficient_system_resource"):
            return None
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        has_content = bool(content.strip())
        # A server's reasoning parser puts the whole text there if the model never closes its think block.
        text = content if has_content else message.get("reasoning") or message.get("reasoning_content") or ""
        is_truncated = choice.get("finish_reason") == "length"
        completion = Completion.given(text.encode(errors="replace").decode(), is_truncated)
        return ServerResponse(completion, is_truncated and not has_content)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
