"""Between conversations and token ids."""

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from nemo_rlhf.data.rendering import Renderer, numbered
from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Sampler, Spread
from nemo_rlhf.records import Conversation, Message, Tokens, as_tokens, get_template_fields

# From Unicode's private area: no template writes it, and no vocabulary merges it with what follows.
_MARK = "\ue000"
_HIDDEN = re.compile(f"{_MARK}([0-9]+){_MARK}")
OPEN, CLOSE = "<think>", "</think>"
_OPEN_BLOCK = re.compile(rf"{OPEN}\s*$")
_SPARE_TOKENS = 16  # for BOS, EOS, and the end of a think block
_MAX_CACHED_BINDINGS = 256


class Chat:
    """Tokenizes conversations, escaping every special token in their content. For data rows, see `bind_row`."""

    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Iterable[int],
        today: date | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Some templates print the date. It is fixed here, so that a prompt has the same ids throughout a run."""
        if not tokenizer.chat_template:
            raise UserError("The model's tokenizer has no chat template.")
        self._render = Renderer(tokenizer, today or date.today(), arguments or {})
        self.sample_dialogue = self._render(numbered(["user", "assistant", "user"]))
        self._tokenizer = _with_markers_special(tokenizer, self.sample_dialogue)
        added = self._tokenizer.added_tokens_decoder
        self._specials = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self._specials, key=len, reverse=True)
        # A think block is a part of a reply, and templates look for it there.
        self._reserved = [_MARK, *(special for special in longest_first if special not in (OPEN, CLOSE))]
        self._any_reserved = re.compile("|".join(map(re.escape, self._reserved)))
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._anchor = self._encode_plain(_MARK)
        # Some models' configs leave the marker that closes a reply out of their EOS ids.
        marker = self._any_special.match(self.sample_dialogue.partition("TURN1.")[2].lstrip())
        self._end_of_turn = self._specials[marker[0]] if marker else tokenizer.eos_token_id
        self.stop_ids = frozenset({*eos_ids, self._end_of_turn})
        between_turns = self.sample_dialogue.partition("TURN1.")[2].partition("TURN2.")[0].strip()
        self.stop_texts = (between_turns,) if between_turns and not self._any_special.search(between_turns) else ()
        """What begins the user's next turn, where the template has no special token for that."""
        self._any_structural = self._compile_structural_pattern()
        self._bindings: dict[str, Chat] = {}
        self._inspect_response_format()

    def bind_row(self, columns: Mapping[str, Any]) -> "Chat":
        """Return the chat for a data row, which passes the row's `tools` and `chat_template_kwargs` to the template.

        It escapes only structural markers, so that special tokens added for a task keep their ids.
        """
        fields = get_template_fields(columns)
        key = json.dumps(fields) if fields else ""
        if key not in self._bindings:
            if len(self._bindings) == _MAX_CACHED_BINDINGS:
                self._bindings.clear()
            arguments = dict(fields.get("chat_template_kwargs", {}))
            if "tools" in fields:
                arguments["tools"] = fields["tools"]
            bound = copy.copy(self)
            bound._bindings = {}
            bound._any_reserved = self._any_structural
            if arguments:
                bound._render = self._render.bind_arguments(bound._escape_strings(arguments))
                bound._inspect_response_format()
            self._bindings[key] = bound
        return self._bindings[key]

    def reads_argument(self, name: str) -> bool:
        """Return whether the template's output can depend on the argument `name`."""
        return self._render.reads_argument(name)

    def _compile_structural_pattern(self) -> re.Pattern[str]:
        """Match the special tokens that delimit turns or sequences."""
        rendered = self.sample_dialogue
        for roles in (["user", "assistant"], ["system", "user"], ["user", "assistant", "tool"]):
            with suppress(UserError):  # not every template has every role
                rendered += self._render(numbered(roles), must_show_all=False)
        markers = {_MARK, *self._any_special.findall(rendered)}
        markers.update(text for text, id_ in self._specials.items() if id_ in self.stop_ids)
        markers.update(getattr(self._tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk", "cls", "sep"))
        return re.compile("|".join(re.escape(text) for text in self._reserved if text in markers))

    def _inspect_response_format(self) -> None:
        asked, answered = self._render(numbered(["user"]), True), self._render(numbered(["user", "assistant"]))
        before_reply, _, after_reply = answered.removeprefix(asked).partition("TURN1.")
        self._space_before_reply = before_reply * before_reply.isspace()
        self.text_after_reply = self._any_special.split(after_reply)[0].strip()
        """What the template writes between a reply and the next special token."""
        self.prefill = found[0] if (found := _OPEN_BLOCK.search(asked)) else ""

    def most_added_tokens(self, roles: tuple[str, ...]) -> int:
        """A bound on what the template adds to the contents of a prompt with these roles and of its reply."""
        return self._render.added_bytes(roles) + _SPARE_TOKENS

    def prompt_tokens(self, conversation: Conversation) -> Tokens:
        """The ids up to where the assistant's reply begins."""
        if isinstance(conversation, list):
            return as_tokens(self._encode(self._render(self._hidden(conversation), add_generation_prompt=True)))
        ids, bos = self._tokenizer.encode(conversation, add_special_tokens=False), [self._tokenizer.bos_token_id]
        lacks_bos = ids[:1] != bos and self._tokenizer.encode("a")[:1] == bos
        return as_tokens(bos + ids if lacks_bos else ids)

    def reply_tokens(self, conversation: Conversation, reply: str) -> Tokens:
        """The ids that follow `prompt_tokens`, through the one that ends the turn. None merges with the prompt's."""
        if isinstance(conversation, str):
            ids = self._encode(reply.replace(_MARK, self._hide(_MARK)), continues=True)
        else:
            ids = self._reply_ids(self._hidden(conversation), self._hide(reply))
        end = next((place for place, id_ in enumerate(ids) if id_ in self.stop_ids), None)
        return as_tokens([*ids, self._end_of_turn] if end is None else ids[: end + 1])

    def encode_truncated_response(self, conversation: Conversation, response: str) -> Tokens:
        """Return the ids that follow `prompt_tokens` for an unfinished response, with no end-of-turn token."""
        response = response.rstrip("\ufffd")  # sampling stopped inside a multi-byte character
        is_thinking = CLOSE not in response and (bool(self.prefill) or response.lstrip().startswith(OPEN))
        if isinstance(conversation, list) and is_thinking:  # the template would close the block, or add an empty one
            text = re.sub(rf"^\s*{OPEN}\s*", "", response) if self.prefill else self._space_before_reply + response
            return as_tokens(self._encode(self._hide(text), continues=True))
        tokens = self.reply_tokens(conversation, response)[:-1]
        ending = response.rpartition(CLOSE)[2].strip()
        before, separator, after = self.decode(tokens).rpartition(ending or CLOSE)
        return self.cut(tokens, before + separator) if separator and after else tokens

    def dialogue_tokens(self, conversation: list[Message], reply: str) -> Tokens:
        """The ids of the whole conversation, with whatever the template writes after its last turn."""
        messages = self._hidden([*conversation, Message(role="assistant", content=reply)])
        return as_tokens(self._encode(self._render(messages)))

    def opening_tokens(self, text: str) -> Tokens:
        """The ids of a reply that begins with `text`, after any empty think block, for the model to go on with."""
        tokens = self.reply_tokens([Message(role="user", content="?")], text)
        thought, close, said = self.decode(tokens).partition(CLOSE)
        lead = thought + close + said.removesuffix(said.lstrip()) if close and CLOSE not in text else ""
        return self.cut(tokens, lead + text)

    def continuation(self, text: str) -> Tokens:
        """The ids of plain text that follows other text: SentencePiece would put a space before a beginning."""
        return as_tokens(self._encode_plain(_MARK + text)[len(self._anchor) :])

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        return self._tokenizer.decode(np.asarray(tokens).tolist(), clean_up_tokenization_spaces=False)

    def cut(self, tokens: Tokens, text: str) -> Tokens:
        """The ids of `text`, which begins what `tokens` spell: as many of those as fit, then new ones if need be."""
        for length in range(len(tokens), -1, -1):
            spelt = self.decode(tokens[:length])
            if text.startswith(spelt):
                break
        return np.concatenate([tokens[:length], self.continuation(text[len(spelt) :])])

    def numeral_tokens(self) -> dict[int, str]:
        """The tokens from which numbers are written, and the space that may come before one."""
        start = len(self.decode(self._anchor))
        likely = (id_ for name, id_ in self._tokenizer.get_vocab().items() if re.search(r"[-.0-9]$|^.$|^<0x", name))
        texts = {id_: self.decode([*self._anchor, id_])[start:] for id_ in sorted(likely)}
        return {id_: text for id_, text in texts.items() if text and re.fullmatch(r" ?-?[.0-9]*", text)}

    def _reply_ids(self, messages: list[Message], reply: str) -> list[int]:
        """As the template writes the reply, unless it then rewrites the prompt or mislays the reply's thinking."""
        prompt = self._render(messages, add_generation_prompt=True)
        whole = self._render([*messages, Message(role="assistant", content=reply)], must_show_all=False)
        if whole.startswith(prompt) and reply.count(CLOSE) in (0, whole.count(CLOSE, len(prompt))):
            prompt_ids, ids = self._encode(prompt), self._encode(whole)
            if ids[: len(prompt_ids)] == prompt_ids:
                return ids[len(prompt_ids) :]
            text = whole[len(prompt) :]
        elif _OPEN_BLOCK.search(prompt):
            text = re.sub(rf"^\s*{OPEN}\s*", "", reply) if CLOSE in reply else f"{CLOSE}\n\n{reply}"
        else:
            text = self._space_before_reply + reply
        return self._encode(text, continues=True)

    def _hidden(self, messages: list[Message]) -> list[Message]:
        return [Message(role=message["role"], content=self._hide(message["content"])) for message in messages]

    def _escape_strings(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._escape_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_strings(item) for item in value]
        return self._hide(value) if isinstance(value, str) else value

    def _hide(self, text: str) -> str:
        """Replace whatever spells a special token with its number, so that it can be told from a real marker."""
        return self._any_reserved.sub(lambda found: f"{_MARK}{self._reserved.index(found[0])}{_MARK}", text)

    def _encode(self, rendered: str, continues: bool = False) -> list[int]:
        if _MARK not in rendered and not continues:
            return self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        ids: list[int] = []
        for piece in filter(None, self._any_special.split(rendered)):
            if piece in self._specials:
                ids.append(self._specials[piece])
            else:
                ids += self.continuation(_HIDDEN.sub(lambda found: self._reserved[int(found[1])], piece)).tolist()
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


class ChatModel(NamedTuple):
    """All that it takes to ask a model things."""

    sampler: Sampler
    chat: Chat
    max_length: int
    spread: Spread


def _with_markers_special(tokenizer: Any, rendered: str) -> Any:
    """Some tokenizers have the template's markers as added tokens without flagging them as special."""
    added = tokenizer.added_tokens_decoder.values()
    written = (one for one in added if one.content.strip() not in ("", OPEN, CLOSE) and one.content in rendered)
    if markers := [copy.copy(one) for one in written if not one.special]:
        tokenizer = copy.deepcopy(tokenizer)
        for marker in markers:
            marker.special = True
        tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer
