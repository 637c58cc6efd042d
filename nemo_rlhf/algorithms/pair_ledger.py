"""The account of an iteration's pairs: what was kept, what was dropped and why, and how the judge behaved."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from nemo_rlhf.records import Example, Prompt, Sample, Selection, get_template_fields

CAUSES = {
    "too_few_scores": "had fewer than two scored replies",
    "tie": "had replies that all scored the same",
    "small_margin": "had a gap under algorithm.min_margin",
    "within_noise": "had a gap within the judge's noise (algorithm.noise_margin)",
    "cut_off": "were cut off at generation.max_new_tokens",
    "duplicate": "repeated another reply",
    "no_readable_score": "had no judgment with a score in range",
    "judge_prompt_too_long": "made the judge's prompt too long",
    "no_answer_from_the_server": "got no judgment from the server",
    "too_long_for_the_reward_model": "were too long for a reward model",
    "no_reward": "got None from a reward",
}
UNSCORED = {"no_readable_score", "no_answer_from_the_server", "no_reward"}
HISTOGRAM_BINS, HISTOGRAM_WIDTH = 10, 30


class PairLedger:
    def __init__(self) -> None:
        self._examples: list[Example] = []
        self._rows: list[dict[str, Any]] = []
        self._outcomes: list[str] = []
        self._dropped_groups: Counter[str] = Counter()
        self._unscored: Counter[str] = Counter()
        self._observed: dict[str, list[float]] = defaultdict(list)

    def keep(self, prompt: Prompt, group: Sequence[Sample], chosen: Sample, rejected: Sample) -> None:
        roles = {chosen: "chosen", rejected: "rejected"}
        self._record(group, roles, otherwise="unpaired")
        row: dict[str, Any] = {
            "prompt": prompt.conversation,
            **get_template_fields(prompt.columns),
            "chosen": chosen.reply.text,
            "rejected": rejected.reply.text,
        }
        for sample, role in roles.items():
            row[f"{role}_score"] = sample.score.value
            row[f"{role}_finish_reason"] = sample.reply.finish_reason
            row[f"{role}_judgments"] = [{"text": one.text, "score": one.score} for one in sample.score.judgments]
            self._observed[f"pairs/{role}_score"].append(row[f"{role}_score"])
            self._observed[f"pairs/{role}_length"].append(len(sample.reply.tokens))
        if lead := len(chosen.reply.tokens) - len(rejected.reply.tokens):
            self._observed["pairs/chosen_is_longer"].append(lead > 0)
        self._rows.append(row | {"prompt_index": chosen.prompt_index, "kind": "reply"})
        scores = (row["chosen_score"], row["rejected_score"])
        self._examples.append(Example(prompt.tokens, (chosen.reply.tokens, rejected.reply.tokens), scores))

    def drop(self, group: Sequence[Sample], because: str) -> None:
        self._dropped_groups[because] += 1
        self._record(group, {}, otherwise=because)

    def selection(self) -> Selection:
        counts = {
            "pairs/count": len(self._examples),
            "replies/count": len(self._outcomes),
            "judge/count": len(self._observed["judge/wrote_score"]),
        }
        counts |= {f"pairs/dropped/{cause}": count for cause, count in self._dropped_groups.items()}
        counts |= {f"replies/unscored/{cause}": count for cause, count in self._unscored.items()}
        metrics = {name: fmean(values) for name, values in self._observed.items() if values} | counts
        failed = not self._observed["replies/score"] and bool(UNSCORED & set(self._unscored))
        return Selection(self._examples, self._outcomes, self._rows, metrics, self._summary(metrics), failed)

    def _record(self, group: Sequence[Sample], roles: Mapping[Sample, str], otherwise: str) -> None:
        for sample in group:
            self._outcomes.append(sample.score.missing_because or roles.get(sample, otherwise))
            self._observed["replies/length"].append(len(sample.reply.tokens))
            if sample.score.value is not None:
                self._observed["replies/score"].append(sample.score.value)
            elif sample.score.missing_because:
                self._unscored[sample.score.missing_because] += 1
            for judgment in sample.score.judgments:
                self._observed["judge/wrote_score"].append(judgment.written == "in_range")
                self._observed["judge/wrote_out_of_range"].append(judgment.written == "out_of_range")
                if judgment.mass is not None:
                    self._observed["judge/score_mass"].append(judgment.mass)

    def _summary(self, metrics: Mapping[str, float]) -> str:
        pairs, scores = len(self._examples), self._observed["replies/score"]
        prompts = pairs + self._dropped_groups.total()
        lines = [f"{pairs} pairs from {prompts} prompts" if pairs else f"no usable pair from {prompts} prompts"]
        lines += [f"  {count} of the prompts {CAUSES[cause]}" for cause, count in self._dropped_groups.most_common()]
        lines.append(f"{len(self._outcomes)} replies of {metrics['replies/length']:.0f} tokens on average")
        lines += [
            f"  {count} of the replies {CAUSES.get(cause, cause)}" for cause, count in self._unscored.most_common()
        ]
        lines.append(f"{len(scores)} scores, with a mean of {fmean(scores):.2f}" if scores else "no scores")
        return "\n".join(lines + _histogram(scores))


def _histogram(scores: Sequence[float]) -> list[str]:
    if not scores:
        return []
    step = 2.0 ** math.ceil(math.log2(max(max(scores) - min(scores), 1) / HISTOGRAM_BINS))
    counts = Counter(math.floor(score / step + 0.5) for score in scores)
    return [
        f"  {number * step:6.2f} {counts[number]:6} {'#' * math.ceil(HISTOGRAM_WIDTH * counts[number] / len(scores))}"
        for number in range(min(counts), max(counts) + 1)
    ]
