"""The experiment's task, on which its figures rest."""

from collections import Counter
from itertools import combinations, islice
from pathlib import Path

import pytest
import task
from run import DEMO_CURRICULUM
from scripted import here
from seed_examples import REASONS, seed_examples

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.records import Completion, Prompt, as_tokens
from nemo_rlhf.rewards.functions import FunctionReward
from nemo_rlhf.rewards.judge import JudgePrompt

ROOT = Path(__file__).parents[2]
GOOD = "Wolves often hunt in packs across the northern forests."


@pytest.mark.parametrize(
    ("constraint", "reply", "flaw"),
    [
        ("no_commas", GOOD, None),
        ("no_commas", GOOD.replace("packs", "packs,"), "disobeys"),
        ("include_word", GOOD.replace("Wolves often", "Often a wolf will"), None),
        ("include_word", GOOD.replace("often", "soften"), "disobeys"),
        ("avoid_word", GOOD, "disobeys"),
        ("avoid_word", GOOD.replace("often", "mostly"), None),
        ("quoted", f'"{GOOD}"', None),
        ("quoted", '"Wolves" often hunt in packs across the northern "forests."', "disobeys"),
        ("no_commas", "Wolves often hunt in packs in forests.", "too_short"),
        ("no_commas", GOOD.replace("Wolves", "Dogs"), "off_topic"),
        ("no_commas", f"One sentence about wolves: {GOOD}", "echo"),
    ],
)
def test_the_checker(constraint, reply, flaw):
    request = task.request(task.ASKS[0], task.RULES[constraint][0], "wolves", constraint, "often")
    assert task.flaw(request, reply, "stop") == flaw
    columns = {name: [value] * 2 for name, value in request.items() if name != "prompt"}
    assert task.passes([request["prompt"]] * 2, [reply] * 2, ["stop", "length"], **columns) == [flaw is None, 0]


def test_the_splits_share_no_topic_and_no_wording():
    def parts(split):
        for request in islice(task.requests(split, list(task.RULES)), 2000):
            ask, _, rule = request["prompt"].replace(f'"{request["word"]}"', "W").partition(". ")
            yield from (request["topic"], ask.replace(request["topic"], "T"), rule)

    for a, b in combinations([set(parts(split)) for split in task.SPLITS], 2):
        assert len(b) == 24 + 3 + 4 * 3 and not a & b


@pytest.mark.parametrize("name", ["demo", "experiment"])
def test_seed_examples_are_balanced_and_ask_as_the_judge_will(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config(METHODS["self_rewarding"], [], ROOT / f"examples/conf/{name}.yaml")
    assert config.judge.verifier is None and not config.seed_stage.shuffle
    own = [
        {"prompt": "?", "topic": "owls", "completion": text, "finish_reason": "stop"}
        for text in (
            "Owls often hunt small mice, voles and moths at night.",
            "Every one of the owls sleeps through the day.",
        )
    ] + [{"prompt": "?", "topic": "owls", "completion": "Owls, in short, hunt often.", "finish_reason": "stop"}]
    examples = list(seed_examples(own, list(task.RULES), [(3, "any any any flaw"), (3, "any any flaw instructions")]))
    assert len(examples) == 6 * config.seed_stage.global_batch_size
    judging = [example for example in examples if "Score:" in example["completion"]]
    assert Counter(example["completion"].endswith("5") for example in judging) == {True: 21, False: 21}
    for example in judging:
        _, reply, request = (line.partition(": ")[2] for line in example["prompt"][0]["content"].splitlines())
        assert example["prompt"] == JudgePrompt(config.judge)([{"role": "user", "content": request}], reply)
        assert ("," in reply) or not example["completion"].startswith(REASONS["no_commas"][0])


def test_the_demos_judge_learns_that_a_judgment_is_no_reply():
    own = [
        {
            "prompt": "?",
            "topic": "owls",
            "completion": "Owls hunt small mice and voles at night.",
            "finish_reason": "stop",
        }
    ]
    examples = list(seed_examples(own, ["no_commas"], DEMO_CURRICULUM))
    judging = [one for one in examples if one["prompt"] != "?"]
    scores = [one["completion"][-1] for one in judging if "Score:" in one["prompt"][0]["content"]]
    assert len(scores) > 20 and set(scores) == {"1"}


def test_checker_runs_as_reward_function():
    request = next(task.requests("train", ["no_commas"], ""))
    prompt = Prompt([{"role": "user", "content": request.pop("prompt")}], as_tokens([1]), request, was_text=True)
    texts = [f"Many people like {request['topic']}{mark} and some study it every single day." for mark in ("", ",")]
    reward = FunctionReward(f"{task.__file__}:passes", [prompt], here)
    scores = reward([prompt] * 2, [Completion(as_tokens([1]), text, "stop") for text in texts], [0, 0])
    assert [score.value for score in scores] == [1, 0]
