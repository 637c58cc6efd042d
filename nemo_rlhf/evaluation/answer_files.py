"""The files in which benchmarks' own harnesses expect a model's answers."""

import json
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nemo_rlhf.data.faults import report_faults
from nemo_rlhf.data.files import read_json_values
from nemo_rlhf.data.loss_masks import drop_response_annotations
from nemo_rlhf.data.rows import Row, read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.dialogues import Answered, Turn
from nemo_rlhf.evaluation.reasoning import split_reasoning
from nemo_rlhf.records import Completion, Conversation, Prompt, conversation_key, get_template_fields

MT_BENCH_TEMPERATURES = {"stem": 0.1, "humanities": 0.1} | dict.fromkeys(
    ("extraction", "math", "coding", "reasoning"), 0.0
)
MT_BENCH_USUAL_TEMPERATURE = 0.7
PREFIX_FIELD = "assistant_prefix"
ID_COLUMNS = {"arena_hard": "uid", "mt_bench": "question_id"}
# What Arena-Hard's style control counts, outside code blocks.
MARKDOWN = {
    "header_count": {f"h{level}": rf"^{'#' * level}\s" for level in range(1, 7)},
    "list_count": {"ordered": r"^\s*\d+\.\s", "unordered": r"^\s*[-*+]\s"},
    "bold_count": {mark * 2: rf"[{mark}]{{2}}[^{mark}\n]+[{mark}]{{2}}" for mark in "*_"},
}


def mt_bench_temperature(prompt: Prompt) -> float:
    return MT_BENCH_TEMPERATURES.get(str(prompt.columns.get("category")), MT_BENCH_USUAL_TEMPERATURE)


def check_questions(file_format: str, rows: Sequence[Row]) -> None:
    def fault(row: Row) -> str | None:
        if (column := ID_COLUMNS.get(file_format)) and row.columns.get(column) is None:
            return f"needs the benchmark's `{column}`"
        if file_format in ("alpaca_eval", "arena_hard") and not _is_one_turn(row):
            return "takes one turn, as text without a chat template"
        return None

    report_faults([f"{row.path}:{row.line}: format={file_format} {cause}." for row in rows if (cause := fault(row))])


def as_replies(answered: Answered, name: str) -> Iterator[dict[str, Any]]:
    columns = {key: value for key, value in answered.prompt.columns.items() if key not in ("later_turns", PREFIX_FIELD)}
    if answered.prompt.given_reply is not None:
        columns = drop_response_annotations(columns)
    for dialogue in answered.dialogues:
        for number, (conversation, reply, _) in enumerate(dialogue, 1):
            ours: dict[str, Any] = {"completion": reply.text, "finish_reason": reply.finish_reason}
            ours |= {"prompt_index": answered.prompt_index} | ({"turn": number} if len(dialogue) > 1 else {})
            if answered.prompt.prefill:
                ours[PREFIX_FIELD] = answered.prompt.prefill
            yield {"prompt": conversation, **ours} | columns | ours


def as_alpaca_eval(answered: Answered, name: str) -> Iterator[dict[str, Any]]:
    conversation: Any = answered.prompt.conversation
    row = {"instruction": conversation[-1]["content"], "output": _get_final_answer(answered.dialogues[0][0])}
    yield row | {"generator": name} | {key: value for key, value in answered.prompt.columns.items() if key == "dataset"}


def as_arena_hard(answered: Answered, name: str) -> Iterator[dict[str, Any]]:
    _, response, token_count = answered.dialogues[0][0]
    if token_count is None:
        token_count = len(response.tokens) - (response.finish_reason == "stop")
    thought, final_answer = split_reasoning(response.text, answered.prompt.prefill)
    content = {"answer": final_answer} if thought is None else {"thought": thought, "answer": final_answer}
    prose = re.sub("```[^`]*```", "``````", final_answer)
    counts = {
        group: {kind: len(re.findall(pattern, prose, re.MULTILINE)) for kind, pattern in patterns.items()}
        for group, patterns in MARKDOWN.items()
    }
    yield {
        "uid": answered.prompt.columns["uid"],
        "ans_id": uuid.uuid4().hex,
        "model": name,
        "messages": [*answered.prompt.conversation, {"role": "assistant", "content": content}],
        "tstamp": time.time(),
        "metadata": {"token_len": token_count, **counts},
    }


def as_mt_bench(answered: Answered, name: str) -> Iterator[dict[str, Any]]:
    yield {
        "question_id": answered.prompt.columns["question_id"],
        "answer_id": uuid.uuid4().hex,
        "model_id": name,
        "choices": [
            {"index": index, "turns": [_get_final_answer(turn) for turn in dialogue]}
            for index, dialogue in enumerate(answered.dialogues)
        ],
        "tstamp": time.time(),
    }


def _get_final_answer(turn: Turn) -> str:
    """AlpacaEval and MT-Bench have no field for reasoning, and judge the whole string as the answer."""
    return split_reasoning(turn.reply.text).answer.strip()


FORMATS: dict[str, Callable[[Answered, str], Iterator[dict[str, Any]]]] = {
    "replies": as_replies,
    "alpaca_eval": as_alpaca_eval,
    "arena_hard": as_arena_hard,
    "mt_bench": as_mt_bench,
}


def get_prompt_key(conversation: Conversation, columns: Mapping[str, Any]) -> str:
    """Identify a prompt by all that the chat template reads: its messages, tools and template arguments."""
    return json.dumps([conversation, get_template_fields(columns)], sort_keys=True)


def is_benchmark_file(path: str) -> bool:
    """Whether `path` has a benchmark's format, whose answers exclude the think block."""
    match next(read_json_values(path), (0, None))[1]:
        case {"choices": _} | {"generator": _, "output": _} | {"messages": [*_, {"content": {"answer": _}}]}:
            return True
    return False


def read_answers(path: str, questions: Sequence[Row]) -> list[Completion]:
    """The file's first answer to each question's first turn, from any of the formats."""
    first = next(read_json_values(path), (0, None))[1]
    answers: dict[Any, Completion]
    keys: list[Any]
    if isinstance(first, dict) and "choices" in first:
        answers, keys = _mt_bench_answers(path), [str(row.columns.get("question_id")) for row in questions]
    else:
        rows = [row for row in reversed(read_rows(path)) if "completion" in row.replies]
        key_functions = (_get_exact_key, _whole, _without_system)
        answers = {get_key(row): _answer(row) for get_key in key_functions for row in rows}
        # A file may lack the tools or have another system message, unless that is what tells two questions apart.
        distinct_questions = {_get_exact_key(row): row for row in questions}.values()
        key_counts = Counter(get_key(row) for get_key in key_functions for row in distinct_questions)
        candidate_keys = ([get_key(row) for get_key in key_functions] for row in questions)
        keys = [
            next((key for key in candidates if key in answers and key_counts[key] == 1), None)
            for candidates in candidate_keys
        ]
    if missing := [row for row, key in zip(questions, keys, strict=True) if key not in answers]:
        raise UserError(
            f"{path} has no answer to {len(missing)} of the {len(questions)} prompts, "
            f"first to {missing[0].path}:{missing[0].line}."
        )
    return [answers[key] for key in keys]


def _answer(row: Row) -> Completion:
    text = (row.columns.get(PREFIX_FIELD) or "") + row.replies["completion"]
    return Completion.given(text, row.columns.get("finish_reason") == "length")


def _get_exact_key(row: Row) -> tuple[str, str]:
    return "exact", get_prompt_key(row.prompt, row.columns)


def _whole(row: Row) -> tuple[str, str]:
    return "whole", conversation_key(row.prompt)


def _without_system(row: Row) -> tuple[str, str]:
    turns = row.prompt if isinstance(row.prompt, str) else [one for one in row.prompt if one["role"] != "system"]
    return "without system", conversation_key(turns)


def _is_one_turn(row: Row) -> bool:
    has_history = isinstance(row.prompt, str) or sum(message["role"] != "system" for message in row.prompt) > 1
    return not has_history and not row.columns.get("later_turns")


def _mt_bench_answers(path: str) -> dict[str, Completion]:
    answers = {}
    for line, row in read_json_values(path):
        match row:
            case {"question_id": question, "choices": [{"turns": [str(text) | {"content": str(text)}, *_]}, *_]}:
                answers[str(question)] = Completion.given(text)
            case _:
                raise UserError(f"{path}:{line}: an MT-Bench answer needs `question_id`, and `choices` with `turns`.")
    return answers
