"""Functions as rewards: the built-in ones, and users' own, named as `path/to/file.py:function`."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from nemo_rlhf import rewards
from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Reward, Spread
from nemo_rlhf.records import Completion, Prompt, Score
from nemo_rlhf.rewards.names import BUILT_IN_FUNCTIONS, NO_REWARD, NOT_APPLICABLE, Entry
from nemo_rlhf.rewards.trl_arguments import CallLog, TrainerState
from nemo_rlhf.rewards.user_function import UserFunction, parse_score

SAMPLE_ARGUMENTS = ("prompts", "completions", "completion_ids", "finish_reasons")
CALL_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


def is_function(name: str) -> bool:
    return name in BUILT_IN_FUNCTIONS or ".py:" in name or name.endswith(".py")


class FunctionReward:
    """`f(prompts, completions, **columns)`, as in TRL: texts if the rows gave text, and messages if they gave those."""

    def __init__(
        self,
        name: str,
        prompts: Sequence[Prompt],
        spread: Spread,
        get_trainer_state: Callable[[], TrainerState] = TrainerState,
    ) -> None:
        """The function gets every argument that it accepts. A column of `prompts` is None where a row lacks it."""
        self._name = name
        self._spread = spread
        self._get_trainer_state = get_trainer_state
        self._user_function = None if name in BUILT_IN_FUNCTIONS else UserFunction(name)
        function = self._user_function.function if self._user_function else getattr(rewards, name)
        self._applies_to = getattr(function, "applies_to", None)

        column_names = {column for prompt in prompts for column in _get_columns(prompt)}
        self._columns = sorted(column_names - {*SAMPLE_ARGUMENTS, *CALL_ARGUMENTS})
        signature = inspect.signature(function)
        parameters = signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        available = [*SAMPLE_ARGUMENTS, *CALL_ARGUMENTS, *self._columns]
        self._argument_names = [argument for argument in available if takes_all or argument in parameters]
        try:
            signature.bind(**dict.fromkeys(self._argument_names))
        except TypeError as error:
            raise UserError(f"{name} cannot be called: {error}. The available arguments are {available}.") from error
        self._required_columns = [
            parameter.name
            for parameter in parameters.values()
            if parameter.name in self._columns
            and parameter.default is parameter.empty
            and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        return self._spread(self._score_shard, list(zip(prompts, replies, strict=True)))

    def _score_shard(self, samples: list[tuple[Prompt, Completion]]) -> list[Score]:
        rows = [self._build_row(prompt, response) for prompt, response in samples]
        indices = self._select_applicable(rows)
        scores = dict(zip(indices, self._score_rows([rows[index] for index in indices]), strict=True))
        return [scores.get(index, Score(None, missing_because=NOT_APPLICABLE)) for index in range(len(rows))]

    def _build_row(self, prompt: Prompt, response: Completion) -> dict[str, Any]:
        row = dict.fromkeys(self._columns) | _get_columns(prompt) | _build_sample_arguments(prompt, response)
        # The function may mutate its arguments, and a prompt's columns are reused for every response and epoch.
        return copy.deepcopy(row)

    def _select_applicable(self, rows: list[dict[str, Any]]) -> list[int]:
        if not (self._user_function and self._applies_to):
            return list(range(len(rows)))
        data_rows = [{name: row[name] for name in self._columns} | {"prompt": row["prompts"]} for row in rows]
        with self._user_function.guard_call():
            return [index for index, row in enumerate(data_rows) if self._applies_to(row)]

    def _score_rows(self, rows: list[dict[str, Any]]) -> list[Score]:
        if not rows:
            return []
        call_log = CallLog(Entry(self._name, 1).label)
        result = self._call_function(rows, call_log)
        values = [parse_score(value, self._name) for value in self._check_result(result, len(rows))]
        metrics = call_log.get_metrics()
        return [
            Score(
                value,
                missing_because=self._get_missing_reason(row) if value is None else None,
                logged_metrics=metrics,
                extras=extras,
            )
            for value, row, extras in zip(values, rows, call_log.get_extras(len(rows)), strict=True)
        ]

    def _call_function(self, rows: list[dict[str, Any]], call_log: CallLog) -> Any:
        available: dict[str, Any] = {name: [row[name] for row in rows] for name in [*SAMPLE_ARGUMENTS, *self._columns]}
        available["trainer_state"] = self._get_trainer_state()
        available["log_metric"] = call_log.log_metric
        available["log_extra"] = call_log.log_extra
        has_token_ids = None not in available["completion_ids"]
        if not has_token_ids:
            del available["completion_ids"]
        arguments = {name: available[name] for name in self._argument_names if name in available}
        if not self._user_function:
            return getattr(rewards, self._name)(**arguments)  # a built-in verifier bounds its own time
        try:
            return self._user_function(**arguments)
        except UserError as error:
            if not has_token_ids and "completion_ids" in str(error):
                raise UserError(f"{self._name} needs completion_ids, which responses read from a file lack.") from error
            raise

    def _check_result(self, result: Any, completion_count: int) -> list[Any]:
        is_scalar = not isinstance(result, Iterable) or getattr(result, "ndim", None) == 0
        if is_scalar or isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns"):
            raise UserError(
                f"{self._name} must return a list with a number or None for each completion, "
                f"and returned a value of type {type(result).__name__}."
            )
        values = list(result)
        if len(values) != completion_count:
            raise UserError(f"{self._name} returned {len(values)} scores for {completion_count} completions.")
        return values

    def _get_missing_reason(self, row: Mapping[str, Any]) -> str | None:
        """Classify the function's None for `row`. The result is None if only the other responses can tell."""
        if self._applies_to:
            return NO_REWARD
        # A built-in verifier's None depends on the row alone.
        if not self._user_function or any(row[column] is None for column in self._required_columns):
            return NOT_APPLICABLE
        return None


class VerifierFirst:
    """Scores by a verifier where it applies, stretched to the judge's scale, and by the judge elsewhere."""

    def __init__(self, verifier: Reward, judge: Reward, lowest: float, highest: float) -> None:
        self._verifier, self._judge, self._lowest, self._highest = verifier, judge, lowest, highest

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        verified = self._verifier(prompts, replies, seeds)
        if outside := [score.value for score in verified if score.value is not None and not 0 <= score.value <= 1]:
            raise UserError(f"judge.verifier must score from 0 to 1, and gave {outside[0]}.")
        rest = [index for index, score in enumerate(verified) if score.value is None]
        judged = iter(self._judge([prompts[i] for i in rest], [replies[i] for i in rest], [seeds[i] for i in rest]))
        span = self._highest - self._lowest
        return [
            replace(next(judged), logged_metrics=score.logged_metrics, extras=score.extras)
            if score.value is None
            else replace(score, value=self._lowest + span * score.value)
            for score in verified
        ]


def _get_columns(prompt: Prompt) -> dict[str, Any]:
    """Return the row's columns under their names in the file, as TRL does, and under their normalized names."""
    source_fields = {
        name: value for name, value in prompt.source_fields.items() if name not in ("prompt", "completion")
    }
    return source_fields | dict(prompt.columns)


def _build_sample_arguments(prompt: Prompt, response: Completion) -> dict[str, Any]:
    text = prompt.prefill + response.text
    arguments: dict[str, Any]
    if isinstance(prompt.conversation, str):
        arguments = {"prompts": prompt.conversation, "completions": text}
    elif prompt.was_text:
        arguments = {"prompts": prompt.conversation[-1]["content"], "completions": text}
    else:
        arguments = {"prompts": prompt.conversation, "completions": [{"role": "assistant", "content": text}]}
    is_from_file = bool(response.text) and len(response.tokens) == 0
    arguments["completion_ids"] = None if is_from_file else response.tokens.tolist()
    arguments["finish_reasons"] = response.finish_reason
    return arguments
