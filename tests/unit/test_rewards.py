"""Sums of rewards, reward models, and the judges that compare or verify."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from scripted import QUESTION, Answering, given, here, model_of
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.records import Score, as_tokens
from nemo_rlhf.rewards.classifier import classify
from nemo_rlhf.rewards.functions import FunctionReward
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.names import parse_entry
from nemo_rlhf.rewards.pairwise import RoundRobin
from nemo_rlhf.rewards.reward_model import RewardModel
from nemo_rlhf.rewards.settings import PairwiseSettings, ReferenceJudgeSettings
from nemo_rlhf.rewards.weighted import Part, WeightedRewards


def constant(*values):
    return lambda *_: [Score(value) for value in values]


def test_a_missing_score_is_never_a_zero():
    """Three prompts with two replies each: `b` fails on one reply, then does not apply, and then nothing does."""
    a, b = constant(1, 0, 1, 0, None, None), constant(-4, None, None, None, None, None)
    rewards = WeightedRewards({"a": Part(a), "b": Part(b, weight=0.5)})
    scores = rewards([one for one in map(replace, [QUESTION] * 3) for _ in range(2)], given(*"abcdef"), range(6))
    assert [score.value for score in scores] == [-1, None, 1, 0, None, None]
    expected = {"a/missing": 1 / 3, "a/mean": 0.5, "a/success": 0.5, "b/missing": 5 / 6, "b/mean": -4, "b/success": 0}
    assert rewards.metrics(scores) == approx({f"rewards/{name}": value for name, value in expected.items()})


def test_a_lone_reply_on_which_a_reward_fails_has_none():
    failing = Part(lambda *_: [Score(None, missing_because="too_long_for_the_reward_model")])
    assert WeightedRewards({"a": Part(constant(1)), "b": failing})([QUESTION], given("a"), [0])[0].value is None


def test_a_function_may_ask_for_the_tokens(tmp_path):
    (tmp_path / "f.py").write_text("def f(completion_ids, **kwargs):\n    return map(sum, completion_ids)")
    reply = replace(given("a")[0], tokens=as_tokens([2, 5]))
    assert FunctionReward(f"{tmp_path}/f.py:f", [QUESTION], here)([QUESTION], [reply], [0]) == [Score(7)]


def test_rewards_are_named_with_or_without_a_weight():
    given = "rewards=[math_answer,-0.5*my/checks.py:polite,{name:runs/rm/model,weight:2},org/Athene-RM-8B]"
    entries = map(parse_entry, load_config(METHODS["grpo"], ["model.path=m", "data.train=t", given]).rewards)
    found = [(entry.label, entry.weight) for entry in entries]
    assert found == [("math_answer", 1), ("polite", -0.5), ("rm", 2), ("Athene-RM-8B", 1)]


def test_each_reply_gets_its_own_rows_answer_and_the_tag_that_the_template_wrote(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = tiny.CHATML.replace("assistant\n", "assistant\n<think>\n")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "?", "answer": f"So\n#### {n}"} for n in (5, 15)])
    prompts = [one for one in Datasets(Chat(tokenizer, []), 99, here).prompts(read_rows(rows), 1) for _ in range(3)]
    replies = given(*["Hm.</think>5", "Hm.</think>15", "It may be 5"] * 2)
    for name, expected in {"math_answer": [1, 0, 0, 0, 1, 0], "think_format": [1, 1, 0] * 2}.items():
        assert [score.value for score in FunctionReward(name, prompts, here)(prompts, replies, [])] == expected


def reward_model(folder):
    return RewardModel(ModelFiles(str(folder), "rewards"), torch.device("cpu"), torch.float32, here)


REPLIES = ["Yes.", "No, and here is why.", "", "No, and here is how!", "A"]


def ids_of(tokenizer, reply):
    messages = [*QUESTION.conversation, {"role": "assistant", "content": reply}]
    return tokenizer.apply_chat_template(messages)["input_ids"]


def test_a_model_of_skyworks_shape_reads_its_own_template_with_one_bos(tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    tiny.write_reward_model(tmp_path, tokenizer, max_position_embeddings=60, pad_token_id=0)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = [model(torch.tensor([ids_of(tokenizer, reply)])).logits.item() for reply in REPLIES]
    scores = reward_model(tmp_path)([QUESTION] * 6, given(*REPLIES, "long " * 60), [])
    assert [score.value for score in scores[:5]] == approx(expected, abs=1e-5)
    assert ids_of(tokenizer, "A").count(tokenizer.bos_token_id) == 1
    assert scores[5] == Score(None, missing_because="too_long_for_the_reward_model")


UNLIKE_LLAMA = {
    "gemma2": {"family": "gemma2", "head_dim": 8},
    "both_ways": {"is_causal": False},
    "dynamic_rope": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}


@pytest.mark.parametrize("name", tiny.FAMILIES | UNLIKE_LLAMA)
def test_texts_that_share_prefixes_get_the_numbers_that_they_would_get_alone(tmp_path, name):
    tiny.write_reward_model(tmp_path, **(tiny.FAMILIES | UNLIKE_LLAMA)[name])
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    long, other = np.random.default_rng(0).integers(3, 200, (2, 700), dtype=np.int32)
    texts = [other, long[:40], long, long[:1], np.concatenate([long[:35], other[:9]]), long[:40], other[5:]]
    expected = [model(torch.tensor(text)[None].long()).logits.item() for text in texts]
    read = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    assert classify(model, texts) == approx(expected, abs=2e-5)
    assert max(read) <= 1024 and (sum(read) < sum(map(len, texts))) == (name in tiny.FAMILIES)
    assert classify(model, []) == []


def edit(folder, change_weights, **config):
    save_file(change_weights(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: one for key, one in fields.items() if one is not None}))


def test_a_model_of_athenes_shape_is_read_at_a_closing_cls_token(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.cls_token = "<|endoftext|>"
    tiny.write_reward_model(tmp_path, tokenizer)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    states = [model.model(torch.tensor([[*ids_of(tokenizer, one), 0]])).last_hidden_state[0, -1] for one in REPLIES]
    expected = [model.score(state).item() for state in states]
    edit(
        tmp_path,
        lambda weights: {name.replace("score", "v_head"): one for name, one in weights.items()},
        architectures=["CustomAutoModelForSequenceClassification"],
        id2label=None,
        label2id=None,
    )
    scores = reward_model(tmp_path)([QUESTION] * 5, given(*REPLIES), [])
    assert [score.value for score in scores] == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("lost", "message"), [("score", "no weights for a reward head"), ("model.norm", "lacks the weights")]
)
def test_a_model_with_missing_weights_is_refused(tmp_path, lost, message):
    tiny.write_reward_model(tmp_path)
    edit(tmp_path, lambda weights: {name: one for name, one in weights.items() if name != f"{lost}.weight"})
    with pytest.raises(UserError, match=message):
        reward_model(tmp_path)([QUESTION], given("Yes."), [])


def round_robin(chat, answer, prompts, *texts):
    reward = RoundRobin("pairwise_judge", PairwiseSettings(score="sampled"), model_of(Answering(chat, answer)))
    return [score.value for score in reward(prompts, given(*texts), range(len(texts)))]


def test_a_pairwise_judge_meets_each_pair_in_both_orders(chat):
    def likes_high_numbers(asked):
        first, second = (part[0] for part in asked.split("number ")[1:])
        return "Hm." if first == "9" else f"Winner: {'A' if first > second else 'B'}."

    texts, lone = [f"number {n}" for n in (2, 1, 3, 9, 5, 5)], replace(QUESTION, given_reply="number 4")
    prompts = [*[QUESTION] * 4, lone, replace(QUESTION)]
    assert round_robin(chat, likes_high_numbers, prompts, *texts) == [0.5, 0, 1, None, 1, None]
    assert round_robin(chat, lambda _: "Winner: A.", prompts[:3], *texts[:3]) == [0.5] * 3


def test_a_reference_judge_sees_the_answer_and_what_it_cannot_score_is_missing(chat):
    def compares(asked):
        return "Score: 10." if "nonsense" in asked else f"Score: {int(asked.count('Paris') == 2)}."

    sampler, known = Answering(chat, compares), replace(QUESTION, columns={"answer": "Paris"})
    judge = Judge(ReferenceJudgeSettings(score="sampled"), model_of(sampler), "reference_judge")
    scores = judge([known, known, QUESTION, known], given("Paris", "Rome", "Paris", "nonsense"), range(4))
    assert [score.value for score in scores] == [1, 0, None, None] and len(sampler.asked) == 3
