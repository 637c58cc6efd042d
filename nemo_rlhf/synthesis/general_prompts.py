"""General-purpose prompts for checking and calibrating a judge when a run has too few of its own."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import cycle
from random import Random

import yaml

HELD_OUT_TOPIC_COUNT = 64


def iter_general_prompts(held_out: bool) -> Iterator[tuple[str, str]]:
    """Yield (topic, prompt) indefinitely. Held-out prompts share no topic with the others."""
    source = yaml.safe_load((files("nemo_rlhf") / "synthesis" / "general_prompts.yaml").read_bytes())
    requests: Sequence[str] = source["requests"]
    topics = [topic.strip() for topic in source["topics"].split(",")]
    random = Random(0)
    random.shuffle(topics)
    for topic in cycle(topics[:HELD_OUT_TOPIC_COUNT] if held_out else topics[HELD_OUT_TOPIC_COUNT:]):
        yield topic, random.choice(requests).format(topic)
