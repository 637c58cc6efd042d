"""Several rewards as one."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Reward
from nemo_rlhf.records import Completion, Metrics, Prompt, Score
from nemo_rlhf.rewards.names import NO_REWARD, NOT_APPLICABLE

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """A score of `success` or more counts as one."""

    reward: Reward
    weight: float = 1.0
    success: float = 1.0


class WeightedRewards:
    """A weighted sum over the parts that apply to a prompt.

    A part does not apply if it reports `NOT_APPLICABLE`, or gives an unexplained None for all of two or more responses.
    A response that lacks any other score gets no reward at all, since leaving that score out would count it as 0.
    """

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self._warned_names: set[str] = set()

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        scores = {name: part.reward(prompts, replies, seeds) for name, part in self._parts.items()}
        groups: dict[Prompt, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            groups[prompt].append(index)
        applicable = {
            prompt: [name for name in scores if self._is_applicable(name, [scores[name][index] for index in indices])]
            for prompt, indices in groups.items()
        }
        return [
            self._compute_total({name: scores[name][index] for name in scores}, applicable[prompt])
            for index, prompt in enumerate(prompts)
        ]

    def metrics(self, scores: Iterable[Score]) -> Metrics:
        values: dict[str, list[float]] = defaultdict(list)
        asked: Counter[str] = Counter()
        logged: dict[str, list[float]] = defaultdict(list)
        for score in scores:
            for name, logged_value in score.logged_metrics.items():
                logged[name].append(logged_value)
            asked.update(list(score.parts))
            for name, value in score.parts.items():
                values[name] += [] if value is None else [value]
        metrics = {f"rewards/{name}/missing": 1 - len(values[name]) / count for name, count in asked.items()}
        for name in filter(values.get, values):
            metrics[f"rewards/{name}/mean"] = fmean(values[name])
            metrics[f"rewards/{name}/success"] = fmean(value >= self._parts[name].success for value in values[name])
        return metrics | {f"logged/{name}": fmean(logged[name]) for name in logged}

    def _is_applicable(self, name: str, group: Sequence[Score]) -> bool:
        """Decide from the scores that the part `name` gave to one prompt's responses."""
        if any(score.value is not None or score.missing_because not in (None, NOT_APPLICABLE) for score in group):
            return True
        is_ambiguous = len(group) == 1 and group[0].missing_because is None
        if is_ambiguous and len(self._parts) > 1 and name not in self._warned_names:
            self._warned_names.add(name)
            log.warning(
                "%s returned None for a prompt's only response, so that response gets no total reward. If None means "
                "that it does not apply to the row, write `%s.applies_to = lambda row: ...` below the function.",
                name,
                name,
            )
        return is_ambiguous

    def _compute_total(self, scores: Mapping[str, Score], applicable: Sequence[str]) -> Score:
        parts = {name: score.value for name, score in scores.items()}
        terms = {name: self._parts[name].weight * value for name, value in parts.items() if value is not None}
        for name, term in terms.items():
            if not math.isfinite(term):
                raise UserError(
                    f"The reward {name} must be finite, and is {parts[name]} with weight {self._parts[name].weight}."
                )
        missing_reasons = [scores[name].missing_because or NO_REWARD for name in applicable if name not in terms]
        if scores and not applicable:
            missing_reasons = [NO_REWARD]
        return Score(
            None if missing_reasons else sum(terms.values()),
            tuple(judgment for score in scores.values() for judgment in score.judgments),
            missing_reasons[0] if missing_reasons else None,
            parts,
            logged_metrics={name: value for score in scores.values() for name, value in score.logged_metrics.items()},
            extras={name: value for score in scores.values() for name, value in score.extras.items()},
        )
