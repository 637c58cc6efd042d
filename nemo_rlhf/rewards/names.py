"""How a reward is named in the settings: `math_answer`, `0.5*checks.py:is_polite`, `judge`, or a model."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator

# Each with the column that it needs.
BUILT_IN_FUNCTIONS = {"math_answer": "answer", "think_format": None, "follows_instructions": "instruction_id_list"}
JUDGES = ("judge", "pointwise_judge", "pairwise_judge", "reference_judge")
# Values of `Score.missing_because`: the reward is undefined for the row, or it failed on the response.
NOT_APPLICABLE = "not_applicable"
NO_REWARD = "no_reward"
ENTRY = re.compile(r"(?: *([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) *\*)?(.*)", re.DOTALL)


class Entry(NamedTuple):
    name: str
    weight: float

    @property
    def label(self) -> str:
        """Its name in the metrics. A run's exported model goes by the run's name."""
        return re.split("[:/]", self.name.rstrip("/").removesuffix("/model"))[-1]


def parse_entry(text: str) -> Entry:
    weight, name = ENTRY.findall(text)[0]
    return Entry(name.strip(), float(weight or 1))


def _as_texts(entries: Any) -> Any:
    def as_text(entry: Any) -> Any:
        is_weighted = isinstance(entry, Mapping) and {"name"} <= set(entry) <= {"name", "weight"}
        return f"{float(entry.get('weight', 1))}*{entry['name']}" if is_weighted else entry

    return [as_text(entry) for entry in (entries if isinstance(entries, list | tuple) else [entries])]


def repeated_label(entries: Iterable[str]) -> str | None:
    labels = [parse_entry(entry).label for entry in entries]
    return next((label for label in labels if labels.count(label) > 1), None)


def _with_distinct_labels(entries: tuple[str, ...]) -> tuple[str, ...]:
    if label := repeated_label(entries):
        raise ValueError(f"two rewards would be logged as {label!r}")
    return entries


RewardNames = Annotated[tuple[str, ...], BeforeValidator(_as_texts), AfterValidator(_with_distinct_labels)]
