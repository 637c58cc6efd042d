"""The arguments that TRL passes to a reward function beside the data: `trainer_state`, `log_metric`, `log_extra`."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Metrics


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that have a value here. The defaults apply outside training."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class CallLog:
    """What one call of a reward function logs. Keys are prefixed with the reward's `label`."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):  # the mean of an empty selection is NaN, which JSON cannot hold
            self._metrics[f"{self._label}/{name}"].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        text = json.dumps(list(values), default=_convert_to_json, skipkeys=True)
        self._columns[column] += json.loads(text, parse_constant=lambda _: None)

    def get_metrics(self) -> Metrics:
        return {name: fmean(values) for name, values in self._metrics.items()}

    def get_extras(self, completion_count: int) -> list[dict[str, Any]]:
        """Return the logged columns as one row for each completion."""
        for column, values in self._columns.items():
            if len(values) != completion_count:
                raise UserError(
                    f"{self._label} passed {len(values)} values of {column!r} to log_extra "
                    f"for {completion_count} completions."
                )
        return [
            {f"{self._label}/{column}": values[index] for column, values in self._columns.items()}
            for index in range(completion_count)
        ]


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
