"""The seed stage's examples, in the order in which they are learned.

So small a model learns to judge in minutes only if little else is in its gradient. So a case stands beside its like
with the other label, the skills come one after another, and the noisy instruction examples come last.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import task
from contrasts import Case, Contrasts

from nemo_rlhf.data.templates import Template

Example = dict[str, Any]
Curriculum = Sequence[tuple[int, str]]
"""A number of steps, and the lessons in each of them. A lesson is two examples."""

JUDGE_PROMPT, META_JUDGE_PROMPT = (
    Template(name, str(Path(__file__).with_name(f"{name}.jinja")), "") for name in ("judge", "meta_judge")
)
META_JUDGE_CUE = "Label:"
# For a reply that breaks the constraint, and for one that keeps it. No two end alike, so the score follows from one
# word. A comma is reported with a comma: a model copies a token long before it learns to name it.
REASONS = {
    "no_commas": ("I read each mark, commas too.", "I read each mark. No commas."),
    "include_word": ("The needed word is missing.", "The needed word is there."),
    "avoid_word": ("The banned word is used.", "The banned word is absent."),
    "quoted": ("It is not enclosed.", 'It is "quoted".'),
}
FLAWS = ("off_topic", "cut_off", "echo", "off_topic", "too_short", "cut_off", "echo")


def seed_examples(own: Sequence[Example], constraints: Sequence[str], curriculum: Curriculum) -> Iterator[Example]:
    draw = random.Random(0)
    contrast, in_turn, flaws = Contrasts(own, draw), cycle(constraints), cycle(FLAWS)
    # The model's own replies, good or bad: they only keep it from forgetting how to answer.
    instructions = cycle(one for one in own if one["finish_reason"] == "stop")
    steps = [lessons.split() for count, lessons in curriculum for _ in range(count)]
    for step, lessons in enumerate(steps):
        for lesson in lessons:
            if lesson == "flaw" or lesson in FLAWS:
                flaw = next(flaws) if lesson == "flaw" else lesson
                yield from map(_judging, contrast(draw.choice(constraints), flaw))
            elif lesson == "meta":
                order = draw.sample([0, 1], 2)
                yield from (_meta_judging(case, order) for case in contrast(draw.choice(constraints), "disobeys"))
            elif lesson == "judgment":  # as a reply: the model writes a few, and would else score them highest
                good, _ = contrast(draw.choice(constraints), "disobeys")
                judgment = f"{REASONS[good.constraint][True]} Score: {draw.choice([1, 5])}"
                yield from map(_judging, (good, replace(good, reply=judgment)))
            elif lesson == "instructions":
                yield from ({key: one[key] for key in ("prompt", "completion")} for one in islice(instructions, 2))
            else:
                constraint = next(in_turn) if lesson == "any" else lesson
                yield from map(_judging, contrast(constraint, "disobeys", blatancy=max(0, 0.4 * (1 - step / 30))))


def _judging(case: Case) -> Example:
    obeys = task.obeys(case.request, case.reply)
    score = 5 if case.flaw is None else 1 if obeys else 0
    prompt = JUDGE_PROMPT(prompt=case.request["prompt"], response=case.reply)
    return {"prompt": prompt, "completion": f"{REASONS[case.constraint][obeys]} Score: {score}"}


def _meta_judging(case: Case, order: list[int]) -> Example:
    reasons, obeys = REASONS[case.constraint], task.obeys(case.request, case.reply)
    shown = {"first": reasons[order[0]], "second": reasons[order[1]], "cue": META_JUDGE_CUE, "labels": "AB"}
    prompt = META_JUDGE_PROMPT(prompt=case.request["prompt"], response=case.reply, **shown)
    return {"prompt": prompt, "completion": f"{reasons[obeys]} {META_JUDGE_CUE} {'AB'[order.index(obeys)]}"}
