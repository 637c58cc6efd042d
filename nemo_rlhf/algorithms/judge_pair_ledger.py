"""The account of an iteration's judge pairs: what was kept, what was dropped and why, and the meta-judge's biases."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from nemo_rlhf.objectives.judge_pairing import JudgePair
from nemo_rlhf.records import Example, Message, Metrics, Sample, Selection, Tokens

CAUSES = {
    "no_dispute": "had no reply with two finished judgments of different scores",
    "no_verdict": "had no readable verdict",
    "one_slot": "met a meta-judge that named the same slot in every verdict of the iteration",
    "equal_ratings": "had judgments that were all rated alike",
    "equal_scores": "had the same score in the best and the worst judgment",
    "too_long": "had a best judgment over algorithm.max_judgment_chars",
    "over_share": "were beyond algorithm.judge_pair_share",
    "common_score": "would have made one score too common among the chosen judgments",
}


class JudgePairLedger:
    def __init__(self, disputed: Mapping[Sample, int], prompts: int) -> None:
        """`disputed` gives each sample that has verdicts its place among all the samples."""
        self._disputed, self._undisputed = disputed, prompts - len(disputed)
        self._outcomes: dict[Sample, str] = {}
        self._examples: list[Example] = []
        self._rows: list[dict[str, Any]] = []

    def drop(self, samples: Iterable[Sample], because: str) -> None:
        self._outcomes |= dict.fromkeys(samples, because)

    def keep(self, pair: JudgePair, judge_prompt: list[Message], tokens: Tokens, stop_ids: Collection[int]) -> None:
        self._outcomes[pair.sample] = "paired"
        chosen, rejected = (pair.sample.score.judgments[rated.place] for rated in (pair.chosen, pair.rejected))
        row: dict[str, Any] = {"prompt": judge_prompt, "chosen": chosen.text, "rejected": rejected.text}
        for role, rated in {"chosen": pair.chosen, "rejected": pair.rejected}.items():
            row[f"{role}_score"], row[f"{role}_rating"] = rated.score, rated.rating
            row[f"{role}_judgments"] = [{"text": row[role], "score": rated.score}]
        for role, judgment in {"chosen": chosen, "rejected": rejected}.items():
            row[f"{role}_finish_reason"] = "stop" if judgment.tokens[-1] in stop_ids else "length"
        self._rows.append(row | {"prompt_index": pair.sample.prompt_index, "kind": "judge"})
        self._examples.append(Example(tokens, (chosen.tokens, rejected.tokens), is_judge_pair=True))

    def added_to(self, replies: Selection) -> Selection:
        dropped = Counter(outcome for outcome in self._outcomes.values() if outcome != "paired")
        dropped += Counter(no_dispute=self._undisputed)
        metrics = self._biases() | {"judge_pairs/count": len(self._examples)}
        metrics |= {f"judge_pairs/dropped/{cause}": count for cause, count in dropped.items()}
        lines = [f"{len(self._examples)} judge pairs" if self._examples else "no judge pair is left"]
        lines += [f"  {count} of the prompts {CAUSES[cause]}" for cause, count in dropped.most_common()]
        if "meta_judge/first_slot" in metrics:
            lines.append(f"the meta-judge gave {metrics['meta_judge/first_slot']:.0%} of its wins to the first slot")
        # Judge pairs come first, so that a reader that takes the columns from the first rows finds the ratings.
        unrated = {"chosen_rating": None, "rejected_rating": None} if self._rows else {}
        return replace(
            replies,
            examples=[*self._examples, *replies.examples],
            pairs=[*self._rows, *({**row, **unrated} for row in replies.pairs)],
            judge_outcomes={self._disputed[sample]: outcome for sample, outcome in self._outcomes.items()},
            metrics=replies.metrics | metrics,
            summary="\n".join([replies.summary, *lines]),
        )

    def _biases(self) -> Metrics:
        """The share of wins that went to the first slot, to the higher score and to the longer judgment."""
        wins: dict[str, list[float]] = defaultdict(list)
        verdicts = [(sample.score, verdict) for sample in self._disputed for verdict in sample.verdicts]
        for score, verdict in verdicts:
            if verdict.first_wins is not None:
                m, n = verdict.first, verdict.second
                leads = {
                    "first_slot": 1,
                    "higher_score": score.finished[m] - score.finished[n],
                    "longer": len(score.judgments[m].text) - len(score.judgments[n].text),
                }
                for name, lead in leads.items():
                    if lead:
                        wins[name].append(verdict.first_wins if lead > 0 else 1 - verdict.first_wins)
        missing = sum(verdict.first_wins is None for _, verdict in verdicts)
        shares = {f"meta_judge/{name}": fmean(values) for name, values in wins.items()}
        return shares | {"meta_judge/count": len(verdicts), "meta_judge/missing": missing}
