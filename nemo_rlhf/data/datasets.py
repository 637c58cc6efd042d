"""From rows to prompts and examples, with one rule for rows that are too long."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.faults import BadRow, report_faults, warn_of
from nemo_rlhf.data.limits import CHARACTERS_PER_TOKEN
from nemo_rlhf.data.loss_masks import get_label, get_row_weight, is_truncated, parse_number
from nemo_rlhf.data.messages import TEMPLATED, TOOL_CALL_FIELDS
from nemo_rlhf.data.rows import Row
from nemo_rlhf.data.template_fields import describe_renaming
from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Spread
from nemo_rlhf.records import (
    Conversation,
    Demonstration,
    Example,
    Message,
    Prompt,
    Ranking,
    Tokens,
    as_tokens,
    get_template_fields,
    shared_length,
)

SCORE_COLUMNS = (
    ("chosen_score", "rejected_score"),
    ("score_chosen", "score_rejected"),
    ("chosen_reward", "rejected_reward"),
)


@dataclass(frozen=True)
class Datasets:
    """Rows that exceed `max_length` are skipped and reported, never truncated.

    A token spells a byte at least, so most rows are seen to fit as they are, and are tokenised when they are used.
    """

    chat: Chat
    max_length: int
    spread: Spread

    def prompts(self, rows: Sequence[Row], reserve: int, every_turn: bool = False) -> list[Prompt]:
        """Prompts that leave `reserve` tokens free: after the first turn, or after each."""

        def later_turns(row: Row) -> Sequence[str]:
            later = (every_turn and row.columns.get("later_turns")) or ()
            if later and isinstance(row.prompt, str):
                raise BadRow("a first turn that is already templated cannot be followed by others.")
            return later

        def length(row: Row) -> int:
            asked = [row.prompt, *([Message(role="user", content=turn)] for turn in later_turns(row))]
            return sum(len(self._bind_chat(row.columns).prompt_tokens(one)) + reserve for one in asked)

        if reserve >= self.max_length:
            raise UserError(
                f"No room is left for a prompt: {reserve} tokens are needed beside it, and the limit is "
                f"{self.max_length} (model.max_seq_length). Lower the max_new_tokens settings."
            )
        counted = f"with the {reserve} tokens kept free for what follows the prompt"
        return [
            self._prompt(row, later_turns(row)) for row in self._fitting(rows, later_turns, length, counted, reserve)
        ]

    def demonstrations(self, rows: Sequence[Row]) -> Sequence[Example]:
        """Every unmasked assistant turn: those in each row's prompt, and then its completion or chosen response."""

        def convert(row: Row) -> Example:
            chat = self._bind_chat(row.columns)
            turns = [(chat.prompt_tokens(asked), chat.reply_tokens(asked, text)) for asked, text in _earlier_turns(row)]
            for response in _last_reply(row):
                tokens = self._encode_response(row, _get_target_name(row), response)
                turns.append((chat.prompt_tokens(row.prompt), tokens))
            return Demonstration.of(turns)

        _check_binary_labels(rows)
        trainable = _skip_rows(rows, lambda row: get_label(row.columns) == 0, "have a `label` of false or 0")
        trainable = _skip_rows(trainable, _has_zero_weight, "have a weight of 0")
        trainable = _skip_rows(trainable, _is_fully_masked, "have only masked responses")
        if rows and not trainable:
            raise UserError("No row is left to learn from.")
        return self._examples(trainable, _last_reply, convert)

    def pairs(self, rows: Sequence[Row], need_scores: bool = False) -> list[Example]:
        """Tokenised now, with the work divided among the ranks."""

        def replies(row: Row) -> Sequence[str]:
            pair = _pair(row)
            for name in ("chosen", "rejected"):
                if _is_truncated_to_nothing(row, name):
                    raise BadRow(f"`{name}` is empty and truncated, so it has no token to train on.")
            if need_scores:
                _scores(row)
            return pair

        def convert(row: Row) -> Example:
            completions = tuple(self._encode_response(row, name, row.replies[name]) for name in ("chosen", "rejected"))
            prompt = self._bind_chat(row.columns).prompt_tokens(row.prompt)
            example = Example(prompt, completions, _scores(row) if need_scores else None)
            return replace(example, is_judge_pair=row.columns.get("kind") == "judge")

        examples = self._examples(_ranked(rows), replies, convert)
        return self.spread(lambda places: [examples[place] for place in places], range(len(examples)))

    def dialogue_pairs(self, rows: Sequence[Row]) -> Sequence[Example]:
        """For a reward model, whose output before a token of no meaning is its score of all that came before."""

        def replies(row: Row) -> Sequence[str]:
            if isinstance(row.prompt, str):
                raise BadRow("a reward model applies its own template, so its prompts must not be templated already.")
            return _pair(row)

        def convert(row: Row) -> Example:
            assert isinstance(row.prompt, list)
            texts = [self._bind_chat(row.columns).dialogue_tokens(row.prompt, reply) for reply in _pair(row)]
            shared = shared_length(*texts)
            return Example(texts[0][:shared], tuple(as_tokens([*text[shared:], 0]) for text in texts))

        return self._examples(_ranked(rows), replies, convert, unread_tokens=1)

    def rankings(self, rows: Sequence[Row]) -> list[Ranking]:
        """Prompts with their ranked replies, or with the chosen and the rejected one, for a judge to read."""

        def no_replies(row: Row) -> Sequence[str]:
            _pair(row)
            return ()

        rows = self._fitting(
            _ranked(rows),
            no_replies,
            lambda row: len(self._prompt(row).tokens),
            "in their prompts alone",
            for_judge=True,
        )
        return [Ranking(self._prompt(row), row.columns.get("ranked_replies") or _pair(row)) for row in rows]

    def build_prompt(self, conversation: Conversation, columns: Mapping[str, Any]) -> Prompt:
        """Return the prompt for a stored conversation, whose length was checked when it was sampled."""
        return self._prompt(Row("", 0, conversation, {}, False, dict(columns)))

    def _bind_chat(self, columns: Mapping[str, Any]) -> Chat:
        """Judge pairs stay fully escaped, as they were when the judge was sampled."""
        if columns.get("kind") == "judge" and not get_template_fields(columns):
            return self.chat
        return self.chat.bind_row(columns)

    def _encode_response(self, row: Row, name: str, response: str) -> Tokens:
        chat = self._bind_chat(row.columns)
        if name in row.replies and is_truncated(row.columns, name):
            return chat.encode_truncated_response(row.prompt, response)
        return chat.reply_tokens(row.prompt, response)

    def _check_template_fields(self, row: Row) -> None:
        """Reject arguments that the template would drop. No template is applied to a prompt that is a string."""
        if isinstance(row.prompt, str) or not (fields := get_template_fields(row.columns)):
            return
        arguments = {"tools": fields.get("tools"), **fields.get("chat_template_kwargs", {})}
        for name, value in arguments.items():
            if value not in (None, "", []) and not self._bind_chat(row.columns).reads_argument(name):
                column = name if name in row.columns else "chat_template_kwargs"
                if name == "tools" and row.columns.get("functions"):
                    column = "functions"
                raise BadRow(
                    f"the chat template does not use `{name}`. Set model.chat_template to one that does. "
                    + describe_renaming(column)
                )

    def _prompt(self, row: Row, later_turns: Sequence[str] = ()) -> Prompt:
        chat = self._bind_chat(row.columns)
        prefill = chat.prefill if isinstance(row.prompt, list) else ""
        encode = chat.prompt_tokens
        return Prompt(
            row.prompt, encode, row.columns, row.prompt_was_text, row.reply, prefill, later_turns, row.source_fields
        )

    def _examples(
        self,
        rows: Sequence[Row],
        replies: Callable[[Row], Sequence[str]],
        convert: Callable[[Row], Example],
        unread_tokens: int = 0,
    ) -> Sequence[Example]:
        def length(row: Row) -> int:
            example = convert(row)
            return len(example.prompt) + max(map(len, example.completions)) - unread_tokens

        return OnDemand(convert, self._fitting(rows, replies, length, "with their replies"))

    def _fitting(
        self,
        rows: Sequence[Row],
        following: Callable[[Row], Sequence[str]],
        length: Callable[[Row], int],
        counted: str,
        reserve: int = 0,
        for_judge: bool = False,
    ) -> list[Row]:
        """`following` gives the texts that count beside a row's prompt, or refuses the row. `length` tokenises it."""

        def fits(row: Row) -> bool | str:
            try:
                if not for_judge:  # a judge reads the messages through its own template
                    self._check_template_fields(row)
                roles, texts = _parts(row.prompt)
                texts += (others := following(row))
                if sum(map(len, texts)) > CHARACTERS_PER_TOKEN * self.max_length:
                    return False
                added = (self._bind_chat(row.columns).most_added_tokens(roles) + reserve) * (1 + len(others))
                return added + sum(map(_bytes, texts)) <= self.max_length or length(row) <= self.max_length
            except (BadRow, UserError) as fault:
                return f"{row.path}:{row.line}: {fault}"

        verdicts = self.spread(lambda share: list(map(fits, share)), rows)
        report_faults([verdict for verdict in verdicts if isinstance(verdict, str)])
        warn_of(
            (row for row in rows if (marker := _marker(row)) and marker not in self.chat.sample_dialogue),
            "begin with another model's chat markers. They are used as they are, without this model's template",
        )
        excess = f"exceed {self.max_length} tokens (model.max_seq_length) {counted}"
        if rows and not any(verdicts):
            raise UserError(f"{rows[0].path}: all {len(rows)} rows {excess}.")
        warn_of((row for row, fit in zip(rows, verdicts, strict=True) if not fit), f"{excess}, and are skipped")
        return [row for row, fit in zip(rows, verdicts, strict=True) if fit]


class OnDemand[Record](Sequence[Record]):
    """Each row is converted when it is first asked for."""

    def __init__(self, convert: Callable[[Row], Record], rows: Sequence[Row]) -> None:
        self._convert, self._rows = convert, rows
        self._records: dict[int, Record] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        if place not in self._records:
            self._records[place] = self._convert(self._rows[place])
        return self._records[place]


def _parts(prompt: Conversation) -> tuple[tuple[str, ...], list[str]]:
    """Its roles and its texts."""
    if isinstance(prompt, str):
        return (), [prompt]
    return tuple(message["role"] for message in prompt), [message["content"] for message in prompt]


def _bytes(text: str) -> int:
    """A tokenizer may normalise text, which spells some characters out."""
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))


def _marker(row: Row) -> str | None:
    return found[1] if isinstance(row.prompt, str) and (found := TEMPLATED.match(row.prompt)) else None


def _earlier_turns(row: Row) -> Iterator[tuple[Conversation, str]]:
    """Each unmasked response in a prompt, after what it answers. A greeting before any user message is none."""
    # `generate` writes a row for each turn, and only that row says whether the turn was truncated.
    is_generated_turn = "turn" in row.columns and "finish_reason" in row.columns
    if isinstance(row.prompt, str) or is_generated_turn or parse_number(row.columns.get("last_turn_only")):
        return
    prompt = row.prompt
    was_asked = False
    for place, message in enumerate(prompt):
        was_asked |= message["role"] == "user"
        if was_asked and message["role"] == "assistant" and message.get("loss", True):
            yield prompt[:place], message["content"]


def _last_reply(row: Row) -> list[str]:
    """None is needed if the prompt holds earlier ones."""
    for name in TOOL_CALL_FIELDS:
        if row.columns.get(name):
            raise BadRow(f"the row has `{name}`, and tool calls are not supported. {describe_renaming(name)}")
    if _is_target_masked(row):
        return []
    if isinstance(reply := row.columns.get("answer") if row.reply is None else row.reply, str):
        return [reply]
    if not any(_earlier_turns(row)):
        raise BadRow("no reply to learn from. Expected `completion`, `output`, `answer` or an assistant's message.")
    return []


def _get_target_name(row: Row) -> str:
    return "completion" if "completion" in row.replies else "chosen"


def _is_target_masked(row: Row) -> bool:
    name = _get_target_name(row)
    return name in row.masked_responses or _is_truncated_to_nothing(row, name)


def _is_truncated_to_nothing(row: Row, name: str) -> bool:
    """Without an end-of-turn token, an empty response has no target at all."""
    return name in row.replies and not row.replies[name].rstrip("\ufffd").strip() and is_truncated(row.columns, name)


def _is_fully_masked(row: Row) -> bool:
    if row.replies:
        is_masked = _is_target_masked(row)
    else:
        messages = row.prompt if isinstance(row.prompt, list) else []
        is_masked = row.columns.get("answer") is None and any("loss" in message for message in messages)
    return is_masked and not any(_earlier_turns(row))


def _check_binary_labels(rows: Sequence[Row]) -> None:
    """In a file of class indices or ratings, a label of 0 or less need not mark an undesirable response."""
    labelled = [(row, label) for row in rows if (label := get_label(row.columns)) is not None]
    paths = {row.path for row, label in labelled if label <= 0}
    for row, label in labelled:
        if row.path in paths and label not in (0, 1) and not math.isnan(label):
            raise UserError(
                f"{row.path}:{row.line}: `label` is {label:g}, but SFT reads it as 1 (train) or 0 (skip). "
                "If it is a class or a rating, rename it with data.columns.unused_label=label."
            )


def _has_zero_weight(row: Row) -> bool:
    weight = get_row_weight(row.columns)
    if weight not in (None, 0, 1):
        raise UserError(
            f"{row.path}:{row.line}: the row's weight is {weight:g}, and only 0 and 1 are supported. "
            "To ignore the column, rename it with data.columns.unused_weight=NAME."
        )
    return weight == 0


def _skip_rows(rows: Sequence[Row], should_skip: Callable[[Row], bool], reason: str) -> list[Row]:
    warn_of((row for row in rows if should_skip(row)), f"{reason}, and are skipped")
    return [row for row in rows if not should_skip(row)]


def _ranked(rows: Sequence[Row]) -> Sequence[Row]:
    """A file of rankings, such as OpenAssistant's, has prompts with one reply or none too."""
    if not any("ranked_replies" in row.columns for row in rows):
        return rows
    warn_of((row for row in rows if "chosen" not in row.replies), "have no ranked replies, and are skipped")
    return [row for row in rows if "chosen" in row.replies]


def _pair(row: Row) -> tuple[str, str]:
    if "chosen" not in row.replies:
        raise BadRow("no pair. Expected `chosen` and `rejected`, or `ranked_replies`.")
    if row.masked_responses:
        raise BadRow(f"a loss flag masks `{row.masked_responses[0]}`, and a preference pair needs both responses.")
    return row.replies["chosen"], row.replies["rejected"]


def _scores(row: Row) -> tuple[float, ...]:
    for names in SCORE_COLUMNS:
        try:
            scores = tuple(float(row.columns[name]) for name in names)  # a table's cells are text
        except (KeyError, TypeError, ValueError):
            continue
        if all(map(math.isfinite, scores)):
            return scores
    raise BadRow("this algorithm.loss needs numbers in `chosen_score` and `rejected_score`.")
