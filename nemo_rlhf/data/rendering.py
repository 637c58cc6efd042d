"""From messages to text. The only code that runs a chat template."""

import logging
import re
from collections.abc import Iterable, Mapping
from datetime import date
from functools import cache, cached_property
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Message

log = logging.getLogger(__name__)

_DATE_CALL = re.compile(r"""strftime_now\( *(["'])(.*?)\1 *\)""")
_NUMBERED = re.compile(r"TURN[0-9]+\.")
_PROBE_FUNCTION: dict[str, Any] = {
    "name": "probe_function",
    "description": "Probe.",
    "parameters": {"type": "object", "properties": {"value": {"type": "string", "description": "Probe."}}},
}


def numbered(roles: Iterable[str]) -> list[Message]:
    """Messages that can be found again in what a template makes of them."""
    return [Message(role=role, content=f"TURN{number}.") for number, role in enumerate(roles)]


class Renderer:
    def __init__(self, tokenizer: Any, today: date, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._today = today
        self._arguments = arguments
        source = tokenizer.get_chat_template(tools=arguments.get("tools"))  # some models have a `tool_use` template
        self._template = _DATE_CALL.sub(lambda call: repr(today.strftime(call[2])), source)
        self._system_role_support: dict[bool, bool] = {}
        # What follows from the roles alone is worked out once for all the rows that have them.
        self._check_roles, self.added_bytes = cache(self._check_roles_anew), cache(self._added_bytes)

    def __call__(self, messages: list[Message], add_generation_prompt: bool = False, must_show_all: bool = True) -> str:
        if must_show_all:
            self._check_roles(tuple(message["role"] for message in messages), add_generation_prompt)
        return self._apply(self._with_known_roles(messages), add_generation_prompt)

    def bind_arguments(self, arguments: Mapping[str, Any]) -> "Renderer":
        """Return a renderer in which `arguments` override this one's."""
        renderer = Renderer(self._tokenizer, self._today, {**self._arguments, **arguments})
        renderer._system_role_support = self._system_role_support
        return renderer

    def reads_argument(self, name: str) -> bool:
        if name == "tools":  # the word also occurs in templates' prose
            return _PROBE_FUNCTION["name"] in self._tool_probe
        return name in self._template_words

    @cached_property
    def _template_words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self._template))

    @cached_property
    def _tool_probe(self) -> str:
        renderer = self.bind_arguments({"tools": [{"type": "function", "function": _PROBE_FUNCTION}]})
        return renderer(numbered(["user"]), add_generation_prompt=True)

    def _added_bytes(self, roles: tuple[str, ...]) -> int:
        """At least what the template writes around the messages of a prompt and its reply."""
        if not roles:
            return 0
        asked, answered = self(numbered(roles), True), self(numbered([*roles, "assistant"]), must_show_all=False)
        return max(len(asked.encode()), len(answered.encode()))

    def _check_roles_anew(self, roles: tuple[str, ...], add_generation_prompt: bool) -> None:
        """Many templates pass over a role that they do not know, without a word."""
        shown = set(_NUMBERED.findall(self(numbered(roles), add_generation_prompt, must_show_all=False)))
        for message in numbered(roles):
            if message["content"] not in shown:
                raise UserError(f"The model's chat template would leave out the {message['role']} message.")

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        """Where the template has no system role, the user's first message begins with the system's."""
        if [message["role"] for message in messages[:2]] != ["system", "user"]:
            return messages
        is_answered = messages[-1]["role"] == "assistant"
        if is_answered not in self._system_role_support:
            self._system_role_support[is_answered] = self._probe_system_role(is_answered)
        if self._system_role_support[is_answered]:
            return messages
        system, first, *rest = messages
        return [Message(role="user", content=f"{system['content']}\n\n{first['content']}".lstrip("\n")), *rest]

    def _probe_system_role(self, is_answered: bool) -> bool:
        """Mistral's templates render the system message only if the conversation ends with a user message."""
        roles = ["system", "user", "assistant"] if is_answered else ["system", "user"]
        try:
            is_rendered = "TURN0." in self._apply(numbered(roles), add_generation_prompt=not is_answered)
        except UserError:
            is_rendered = False
        if not is_rendered and not is_answered:
            log.info("The chat template has no system role, so a system message goes at the start of the user's.")
        return is_rendered

    def _apply(self, messages: list[Message], add_generation_prompt: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=self._template,
                **self._arguments,
            )
        except Exception as error:  # an expression in a template can raise anything
            raise UserError(f"The model's chat template refuses this conversation: {error}") from error
