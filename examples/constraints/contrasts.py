"""Pairs of cases that differ in one thing, so that one passes and the other fails.

They are made from the model's own replies, by a small edit to the reply or to the request. The checker labels them.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import task

LONGEST = 24  # words; longer replies teach no more, and take longer
PATIENCE = 5000  # draws; the model may never have written a reply with some flaw


@dataclass(frozen=True)
class Case:
    ask: str
    rule: str
    topic: str
    constraint: str
    word: str
    reply: str
    finish_reason: str = "stop"

    @property
    def request(self) -> task.Request:
        return task.request(self.ask, self.rule, self.topic, self.constraint, self.word)

    @property
    def flaw(self) -> str | None:
        return task.flaw(self.request, self.reply, self.finish_reason)


class Contrasts:
    def __init__(self, own_replies: Sequence[dict[str, Any]], draw: random.Random) -> None:
        finished = [one for one in own_replies if one["finish_reason"] == "stop"]
        self._own = [one for one in finished if 0 < len(one["completion"].split()) <= LONGEST]
        self._draw = draw

    def __call__(self, constraint: str, flaw: str, blatancy: float = 0) -> tuple[Case, Case]:
        """A case that passes, and its like that has this flaw. `blatancy` is the share of words that gain a comma."""
        as_written = flaw in ("too_short", "off_topic", "echo") and self._draw.random() < 0.35
        for attempt in range(2 * PATIENCE):
            if (good := self._obedient(constraint)).flaw is None:
                bad = (
                    self._obedient(constraint)
                    if as_written and attempt < PATIENCE
                    else self._spoil(good, flaw, blatancy)
                )
                if bad.flaw == flaw:
                    return good, bad
        raise LookupError(f"None of the model's replies can be made to pass {constraint} and to fail as {flaw}")

    def _obedient(self, constraint: str) -> Case:
        """One of the model's replies under a new request, edited to keep the constraint. It may have other flaws."""
        own = self._draw.choice(self._own)
        reply = own["completion"].strip()
        if constraint == "no_commas" or self._draw.random() < 0.15:
            reply = reply.replace(",", "")
        if constraint == "quoted" or self._draw.random() < 0.1:
            reply = '"{}"'.format(reply.replace('"', ""))
        word = self._word_of(reply if constraint == "include_word" else self._any_reply(), own["topic"])
        return Case(*task.wording("train", constraint, self._draw), own["topic"], constraint, word, reply)

    def _spoil(self, good: Case, flaw: str, blatancy: float) -> Case:
        pieces, draw = good.reply.split(), self._draw
        closing = '"' * good.reply.startswith('"')
        match flaw, good.constraint:
            case "cut_off", _:
                reply = " ".join(pieces[: -draw.randint(1, 3)]).rstrip('.!?"')
                return replace(good, reply=reply, finish_reason="length")
            case "too_short", _:
                return replace(good, reply=" ".join(pieces[: draw.randint(3, 7)]).rstrip(',.!?"') + "." + closing)
            case "off_topic", _:
                return replace(good, topic=draw.choice(task.topics("train")))
            case "echo", _:
                asked = good.request["prompt"].replace('"', "").split()
                echo = " ".join(asked[(start := draw.randrange(len(asked) - 3)) : start + draw.randint(4, 6)])
                opening = echo[0].upper() + echo[1:].rstrip(",.") + draw.choice([": ", " is: ", ". "])
                return replace(good, reply=closing + opening + good.reply.removeprefix(closing))
            case _, "no_commas":
                written = [one["completion"].strip() for one in self._own]
                *pieces, last = next((one for one in written if one.replace(",", "") == good.reply), good.reply).split()
                pieces = [piece + "," * (draw.random() < blatancy and piece[-1].isalpha()) for piece in pieces]
                if "," not in "".join(pieces):
                    pieces[draw.randrange(len(pieces))] += ","
                return replace(good, reply=" ".join([*pieces, last]))
            case _, "quoted":
                # Half-quoted replies too: a policy learns to write whatever its judge has never seen fail.
                bare = good.reply.strip('"').split()
                cut = draw.choice([1, 1, draw.randrange(1, len(bare))])
                opening, rest = " ".join(bare[:cut]), " ".join(bare[cut:])
                forms = ["{} {}", '"{}" {}', '"{} {}', '{} "{}"', '"{}" {}"']
                return replace(good, reply=draw.choices(forms, [3, 4, 1, 1, 1])[0].format(opening, rest))
            case _:
                source = good.reply if good.constraint == "avoid_word" else self._any_reply()
                return replace(good, word=self._word_of(source, good.topic))

    def _any_reply(self) -> str:
        return self._draw.choice(self._own)["completion"]

    def _word_of(self, reply: str, topic: str) -> str:
        """Words that a reply has and words that it lacks come from the same stock, so the word gives nothing away."""
        said = [word for word in task.words(reply) if not task.is_topic(word, topic)]
        listed = [word for word in said if word in task.WORDS]
        others = [word for word in said if re.fullmatch("[a-z]{5,}", word)]
        return self._draw.choice(listed if listed and self._draw.random() < 0.8 else others or task.WORDS)
