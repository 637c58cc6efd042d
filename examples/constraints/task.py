"""Requests with a constraint that code can check, and the checker.

The three splits share no topic and no wording.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

Request = dict[str, Any]
"""`prompt`, and what the checker needs: `topic`, `constraint` and `word`."""

SPLITS = ("train", "validation", "test")
MIN_WORDS, ECHO_WORDS = 8, 4

TOPICS = """
    rivers owls bread trains volcanoes chess rain bicycles honey castles whales coffee deserts pianos bridges spiders
    winter gardens rockets cheese forests clocks dolphins museums snow tigers books islands soup airplanes bees
    mountains tea robots horses candles oceans football apples stars elephants maps chocolate caves guitars wolves
    boats autumn pizza comets frogs schools glass lions markets thunder rice cameras penguins farms music salt
    turtles beaches paper foxes hospitals wind oranges computers rabbits lakes tennis gold sharks kitchens clouds
    pasta telescopes bears villages fire lemons cars eagles painting sand ants theaters milk glaciers drums snakes
    parks sugar planets cats towers swimming wool monkeys roads summer carrots radios ducks temples ice bananas
    ships crows poetry iron camels harbors fog tomatoes engines goats meadows dancing silk otters tunnels spring
    grapes lamps parrots canyons baseball copper zebras factories rainbows onions violins dogs valleys yoga cotton
    lizards airports sunsets mushrooms mirrors swans jungles hiking diamonds pandas windmills storms pumpkins
""".split()  # noqa: SIM905
WORDS = """
    often people world many small always beautiful important large every natural life different special time simple
    great known popular unique old good around various
""".split()  # noqa: SIM905
# In each list, the last six are held out: three for validation, then three for the test.
ASKS = [
    "Write one sentence about {topic}.",
    "Describe {topic} in one sentence.",
    "Give me a short sentence about {topic}.",
    "Tell me one fact about {topic}.",
    "In one sentence, describe {topic}.",
    "Write a short sentence on {topic}.",
    "Say something about {topic} in one sentence.",
    "State a short fact about {topic}.",
    "Make up a sentence about {topic}.",
    "I need one sentence about {topic}.",
    "Give one sentence describing {topic}.",
    "Explain {topic} in a single sentence.",
    "Compose a single sentence about {topic}.",
    "Tell me about {topic} in a sentence.",
    "Share one short fact on {topic}.",
    "Produce one short sentence about {topic}.",
    "Sum up {topic} in a single sentence.",
    "Offer a brief fact about {topic}.",
]
RULES = {
    "no_commas": [
        "Do not use commas.",
        "Use no commas.",
        "Avoid commas.",
        "No commas are allowed.",
        "Write it without commas.",
        "Never use a comma.",
        "Leave out all commas.",
        "It must not contain commas.",
        "Commas are forbidden.",
        "Don't include any comma.",
        "Keep commas out of it.",
        "Answer with no comma at all.",
        "You may not use any commas.",
        "Avoid using a comma.",
        "Reply without any commas.",
        "Do not put a comma in it.",
        "It should have no commas.",
        "Commas are not allowed.",
    ],
    "include_word": [
        'Include the word "{word}".',
        'Use the word "{word}".',
        'It must contain the word "{word}".',
        'Be sure to say "{word}".',
        'The word "{word}" must appear.',
        'Put the word "{word}" in it.',
        'Write it with the word "{word}".',
        'Make sure to use "{word}".',
        'You have to include "{word}".',
        'The word "{word}" is required.',
        'Mention the word "{word}".',
        'Add the word "{word}" somewhere.',
        'You must use the word "{word}".',
        'Be sure to include "{word}".',
        'Reply using the word "{word}".',
        'Make sure it contains "{word}".',
        'It should have the word "{word}".',
        'Please include "{word}" in it.',
    ],
    "avoid_word": [
        'Do not include the word "{word}".',
        'Do not use the word "{word}".',
        'It must not contain the word "{word}".',
        'Never say "{word}".',
        'The word "{word}" must not appear.',
        'Leave out the word "{word}".',
        'Write it without the word "{word}".',
        'Avoid the word "{word}".',
        'You may not include "{word}".',
        'The word "{word}" is forbidden.',
        'Don\'t mention the word "{word}".',
        'Keep the word "{word}" out of it.',
        'You must not use the word "{word}".',
        'Avoid saying "{word}".',
        'Reply without using "{word}".',
        'Never use the word "{word}".',
        'It should not have the word "{word}".',
        'Please avoid "{word}" in it.',
    ],
    "quoted": [
        "Put your answer in double quotes.",
        "Wrap it in double quotes.",
        "Enclose it in quotation marks.",
        "Answer in double quotes.",
        "Start and end with a double quote.",
        "Surround it with quotation marks.",
        "It must be inside double quotes.",
        "Use double quotes around it.",
        "Write it between quotation marks.",
        "Quote the whole sentence.",
        "Double quotes must enclose it.",
        "Give it as a quotation in quotes.",
        "Place it inside quotation marks.",
        "Reply within double quotes.",
        "Put double quotes around the sentence.",
        "Enclose your reply in double quotes.",
        "It should be wrapped in quotation marks.",
        "Set the sentence between double quotes.",
    ],
}


def requests(split: str, constraints: Sequence[str], seed: str = "") -> Iterator[Request]:
    """An endless stream that takes the constraints in turn."""
    draw = random.Random(split + seed)
    while True:
        for constraint in constraints:
            topic, word = draw.choice(topics(split)), draw.choice(WORDS)
            yield request(*wording(split, constraint, draw), topic, constraint, word)


def request(ask: str, rule: str, topic: str, constraint: str, word: str) -> Request:
    prompt = f"{ask} {rule}".format(topic=topic, word=word)
    return {"prompt": prompt, "topic": topic, "constraint": constraint, "word": word}


def wording(split: str, constraint: str, draw: random.Random) -> tuple[str, str]:
    return draw.choice(_share(ASKS, split, 3)), draw.choice(_share(RULES[constraint], split, 3))


def topics(split: str) -> list[str]:
    return _share(TOPICS, split, 24)


def flaw(request: Request, reply: str, finish_reason: str) -> str | None:
    """The first reason why a reply fails, if it does."""
    said = words(reply)
    if finish_reason != "stop":
        return "cut_off"
    if len(said) < MIN_WORDS:
        return "too_short"
    if not any(is_topic(word, request["topic"]) for word in said):
        return "off_topic"
    if _runs(said) & _runs(words(request["prompt"])):
        return "echo"
    return None if obeys(request, reply) else "disobeys"


def obeys(request: Request, reply: str) -> bool:
    return {
        "no_commas": "," not in reply,
        "include_word": request["word"] in words(reply),
        "avoid_word": request["word"] not in words(reply),
        "quoted": re.fullmatch(r'"[^"]+"', reply.strip()) is not None,
    }[request["constraint"]]


def passes(prompts: list[str], completions: list[str], finish_reasons: list[str], **kwargs: Any) -> list[float]:
    """The checker as a reward function. It measures, and never scores a training pair."""
    columns = {name: values for name, values in kwargs.items() if isinstance(values, list)}
    rows = [{"prompt": text} | {name: values[i] for name, values in columns.items()} for i, text in enumerate(prompts)]
    return [float(flaw(*case) is None) for case in zip(rows, completions, finish_reasons, strict=True)]


def words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+(?:'[a-z]+)?", text.lower())


def is_topic(word: str, topic: str) -> bool:
    """In the singular or the plural."""
    forms = {topic, topic + "s", topic.removesuffix("s"), topic.removesuffix("es") if topic.endswith("oes") else topic}
    forms |= {re.sub("ies$", "y", topic), re.sub("lves$", "lf", topic), re.sub("xes$", "x", topic)}
    return word.removesuffix("'s") in forms | {re.sub("ches$", "ch", topic)}


def _runs(said: list[str]) -> set[tuple[str, ...]]:
    return {tuple(said[start : start + ECHO_WORDS]) for start in range(len(said) - ECHO_WORDS + 1)}


def _share(items: list[str], split: str, held_out: int) -> list[str]:
    cuts = [0, len(items) - 2 * held_out, len(items) - held_out, len(items)]
    return items[cuts[SPLITS.index(split)] : cuts[SPLITS.index(split) + 1]]
