"""The body of a chat completion request, and its adaptation to the parameters that a server supports."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Message, Sampling

log = logging.getLogger(__name__)

RESERVED_FIELDS = ("model", "messages", "stream", "n")
# One is dropped at a time, in this order: some servers accept either top_p or temperature, but not both.
OPTIONAL_FIELDS = ("seed", "chat_template_kwargs", "top_p", "temperature", "stop")


@dataclass(frozen=True)
class RequestFormat:
    group: str
    model: str | None
    extra_body: Mapping[str, Any]
    template_arguments: Mapping[str, Any]
    token_limit_field: str = "max_tokens"
    dropped_fields: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for name in RESERVED_FIELDS:
            if name in self.extra_body:
                raise UserError(f"{self.group}.extra_body cannot set {name}.")

    def build_body(self, messages: list[Message], seed: int, sampling: Sampling) -> dict[str, Any]:
        limit_field = "max_completion_tokens" if "max_completion_tokens" in self.extra_body else self.token_limit_field
        body = {
            "model": self.model,
            "messages": messages,
            limit_field: sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": seed % 2**31,
            "stop": list(sampling.stop) or None,
            "chat_template_kwargs": dict(self.template_arguments) or None,
            **self.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None and name not in self.dropped_fields}

    def adapt_to_error(self, message: str, sampling: Sampling) -> "RequestFormat | None":
        """Return a format without a field that the server's error `message` names, or None if it names none."""
        words = set(re.findall(r"\w+", message))
        rejected = (words & self.build_body([], 0, sampling).keys()) - self.extra_body.keys()
        if "max_tokens" in rejected and "max_completion_tokens" in words:
            return replace(self, token_limit_field="max_completion_tokens")
        for name in OPTIONAL_FIELDS:
            if name not in rejected:
                continue
            if hasattr(sampling, name) and getattr(sampling, name) != getattr(type(sampling), name):
                raise UserError(
                    f"{self.group}.server rejects {self.group}.{name}={getattr(sampling, name)}: {message} "
                    f"Leave {self.group}.{name} at its default, and the server's own value is used."
                )
            log.warning("%s.server rejects the request field %s, so it is omitted: %s", self.group, name, message)
            return replace(self, dropped_fields=self.dropped_fields | {name})
        return None
