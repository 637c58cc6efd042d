"""Users' reward functions and parsers: TRL's calling convention, return values, imports and timeouts."""

import sys
from dataclasses import replace
from textwrap import dedent

import pytest
import tiny
from pytest import approx
from ranks import on_ranks
from runs import logged, train
from scripted import QUESTION, given, here

from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Score, as_tokens
from nemo_rlhf.rewards import user_function
from nemo_rlhf.rewards.functions import FunctionReward
from nemo_rlhf.rewards.score_parser import ScoreParser, VerdictParser
from nemo_rlhf.rewards.settings import JudgeSettings, PairwiseSettings
from nemo_rlhf.rewards.user_modules import list_source_files
from nemo_rlhf.rewards.weighted import Part, WeightedRewards


def write_source(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(source))
    return path


def create_prompts(*rows):
    return [replace(QUESTION, columns=row, was_text=True) for row in rows]


def compute_scores(name, *texts):
    prompts = create_prompts({}) * len(texts)
    return [score.value for score in FunctionReward(name, prompts, here)(prompts, given(*texts), [])]


def compute_totals(name, prompts, *texts):
    """Return the totals of `[name, 0.2*format]`, where the format reward is always 1."""
    format_part = Part(lambda prompts, *_: [Score(1)] * len(prompts), weight=0.2)
    rewards = WeightedRewards({"task": Part(FunctionReward(name, prompts, here)), "format": format_part})
    return [score.value for score in rewards(prompts, given(*texts), [])]


TASK_REWARDS = """
    def parse_number(completions, **kwargs):
        return [float(text) if text.isdigit() else None for text in completions]

    def match_word(completions, word):
        return [None if w is None or not text else float(w == text) for text, w in zip(completions, word)]

    def score_math(completions, task):
        assert set(task) == {"math"}
        return parse_number(completions)

    score_math.applies_to = lambda row: row["task"] == "math"
"""


def test_none_for_single_response_is_not_zero(tmp_path, caplog):
    name = f"{write_source(tmp_path / 'tasks.py', TASK_REWARDS)}:parse_number"
    first, second = create_prompts({}, {})
    assert compute_totals(name, [first, second], "3", "three") == [3.2, None]
    assert "task.applies_to" in caplog.text
    assert compute_totals(name, [first, first, second, second], "3", "x", "y", "z") == [3.2, None, 0.2, 0.2]


def test_row_decides_whether_reward_applies_to_single_response(tmp_path):
    path = write_source(tmp_path / "tasks.py", TASK_REWARDS)
    prompts = create_prompts({"word": "a"}, {"word": "a"}, {})
    assert compute_totals(f"{path}:match_word", prompts, "a", "", "a") == [1.2, None, 0.2]
    assert compute_totals("math_answer", create_prompts({"answer": "7"}, {}), "7", "7") == [1.2, 0.2]
    math, other_math, chat = create_prompts({"task": "math"}, {"task": "math"}, {"task": "chat"})
    totals = compute_totals(f"{path}:score_math", [math, chat, other_math, other_math], "2", "2", "x", "y")
    assert totals == [2.2, 0.2, None, None]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("{0: 9.0, 1: 9.0}", "type dict"),
        ("{0.0, 1.0}", "type set"),
        ("'10'", "type str"),
        ("None", "type NoneType"),
        ("numpy.array(1.0)", "type ndarray"),
        ("[{'score': 1}, {'score': 0}]", "a number or None"),
        ("[1, float('-inf')]", "returned -inf"),
        ("numpy.array([numpy.inf, 1])", "returned inf"),
        ("[1]", "1 scores for 2 completions"),
        ("log_extra('note', [1]) or [1, 1]", "1 values of 'note'"),
    ],
)
def test_invalid_result_is_rejected_by_name(tmp_path, expression, message):
    path = write_source(tmp_path / "bad.py", f"import numpy\ndef bad_reward(log_extra): return {expression}")
    with pytest.raises(UserError, match=f"bad_reward .*{message}"):
        compute_scores(f"{path}:bad_reward", "a", "b")


def test_tensor_with_nan_is_accepted(tmp_path):
    path = write_source(tmp_path / "tensor.py", "import torch\ndef f(): return torch.tensor([2, torch.nan])")
    assert compute_scores(f"{path}:f", "a", "b") == [2, None]


def test_non_finite_model_score_is_rejected_by_name():
    rewards = WeightedRewards({"model": Part(lambda *_: [Score(float("nan"))])})
    with pytest.raises(UserError, match="reward model must be finite"):
        rewards([QUESTION], given("a"), [0])


ASYNC_REWARDS = """
    import asyncio

    semaphore = asyncio.Semaphore(1)

    async def measure(text):
        async with semaphore:
            await asyncio.sleep(0)
            return len(text)

    class LengthReward:
        async def __call__(self, completions, **kwargs):
            return await asyncio.gather(*map(measure, completions))

    length = LengthReward()

    async def hang(**kwargs):
        async with semaphore:
            await asyncio.sleep(60)

    hang.timeout = 0.1
"""


def test_async_rewards_share_event_loop_and_time_out(tmp_path):
    path = write_source(tmp_path / "asynchronous.py", ASYNC_REWARDS)
    assert compute_scores(f"{path}:length", "a", "bcd") == [1, 3]
    with pytest.raises(UserError, match="hang hung"):
        compute_scores(f"{path}:hang", "a")
    assert compute_scores(f"{path}:length", "ab", "") == [2, 0]


def test_kwargs_hold_completion_ids(tmp_path):
    path = write_source(tmp_path / "ids.py", "def f(**kwargs): return map(sum, kwargs['completion_ids'])")
    reward = FunctionReward(f"{path}:f", [QUESTION], here)
    assert reward([QUESTION], [replace(given("a")[0], tokens=as_tokens([4, 5]))], []) == [Score(9)]
    with pytest.raises(UserError, match="responses read from a file"):
        reward([QUESTION], given("a"), [])


def test_columns_keep_their_names_and_values(tmp_path, chat):
    source = """
        def f(completions, response, question, Answer, tests):
            assert question == ["Why?"] and Answer == ["yes"] and tests[0].pop() == 1
            return [float(text == expected) for text, expected in zip(completions, response)]
    """
    path = write_source(tmp_path / "columns.py", source)
    row = {"question": "Why?", "response": "Because.", "Answer": "yes", "tests": [1], "unused": 0}
    prompts = Datasets(chat, 999, here).prompts(read_rows(tiny.write_rows(tmp_path / "rows.jsonl", [row])), 1)
    reward = FunctionReward(f"{path}:f", prompts, here)
    assert [reward(prompts, given(text), [])[0].value for text in ("Because.", "No.")] == [1, 0]


LOGGING_REWARD = """
    import numpy

    def probe(completions, trainer_state, log_metric, log_extra, **kwargs):
        lengths = numpy.array([len(text) for text in completions])
        log_metric("length", lengths.mean())
        log_metric("max_steps", trainer_state.max_steps)
        log_metric("epoch", trainer_state.epoch)
        log_extra("length", lengths)
        if not trainer_state.is_world_process_zero:
            log_metric("second_rank", 5)
            log_extra("second_rank", [True] * len(completions))
        return [trainer_state.global_step] * len(completions)
"""


def train_and_resume(world, files, output_directory, settings):
    train(world, files, output_directory, f"{settings} trainer.max_steps=1", "grpo")
    train(world, files, output_directory, settings, "grpo")


def test_trainer_state_and_logging_on_two_ranks(files, tmp_path):
    path = write_source(tmp_path / "logging_reward.py", LOGGING_REWARD)
    run = tmp_path / "run"
    settings = f"rewards=[{path}:probe] generation.num_responses=3 exp_manager.rollouts_interval=1"
    on_ranks(2, train_and_resume, files, run, settings)
    assert logged(run, "rewards/probe/mean") == [(1, 0), (2, 1), (3, 2)]
    assert logged(run, "logged/probe/max_steps") == [(1, 1), (2, 3), (3, 3)]
    assert [value for _, value in logged(run, "logged/probe/epoch")] == approx([0, 1 / 3, 2 / 3])
    assert logged(run, "logged/probe/second_rank") == [(1, 5), (2, 5), (3, 5)]
    for step, mean_length in logged(run, "logged/probe/length"):
        rows = tiny.read_rows(run / f"rollouts/step_{step - 1}.jsonl")
        lengths = [len(row["completion"]) for row in rows]
        assert [row["extras"]["probe/length"] for row in rows] == lengths
        assert mean_length == approx(sum(lengths) / len(lengths))
        assert "probe/second_rank" not in rows[0]["extras"] and rows[-1]["extras"]["probe/second_rank"]


SIBLING_REWARD = """
    import helpers

    def f(completions):
        from tools.scaling import SCALE
        return [helpers.OFFSET + SCALE] * len(completions)
"""


def test_siblings_with_same_name_stay_separate(tmp_path):
    for name, value in {"first": 1, "second": 2}.items():
        write_source(tmp_path / name / "checks.py", SIBLING_REWARD)
        write_source(tmp_path / name / "helpers.py", "from constants import VALUE as OFFSET")
        write_source(tmp_path / name / "constants.py", f"VALUE = {value}")
        write_source(tmp_path / name / "tools/scaling.py", f"SCALE = {10 * value}")
        write_source(tmp_path / name / "unused.py", "raise AssertionError")
    search_path = list(sys.path)
    rewards = [FunctionReward(f"{tmp_path}/{name}/checks.py:f", [QUESTION], here) for name in ("first", "second")]
    assert [reward([QUESTION], given("a"), [])[0].value for reward in rewards * 2] == [11, 22, 11, 22]
    assert sys.path == search_path and not {"checks", "helpers", "tools"} & sys.modules.keys()
    expected_files = ["checks.py", "helpers.py", "tools/scaling.py", "constants.py"]
    assert list(list_source_files(tmp_path / "first/checks.py")) == expected_files


def test_relative_imports_in_package(tmp_path):
    write_source(tmp_path / "project/__init__.py", "")
    write_source(tmp_path / "project/base.py", "VALUE = 6")
    path = write_source(tmp_path / "project/checks.py", "from .base import VALUE\ndef f(): return [VALUE]")
    assert compute_scores(f"{path}:f", "a") == [6]
    assert set(list_source_files(path)) == {"project/checks.py", "project/base.py", "project/__init__.py"}


def test_siblings_do_not_replace_libraries(tmp_path):
    write_source(tmp_path / "colorsys.py", "raise AssertionError")
    path = write_source(tmp_path / "numpy.py", "import colorsys, numpy\ndef f(): return numpy.ones(1)")
    assert compute_scores(f"{path}:f", "a") == [1]
    write_source(tmp_path / "other/yaml.py", "")
    path = write_source(tmp_path / "other/checks.py", "import yaml")
    with pytest.raises(UserError, match="imports yaml, which is both"):
        compute_scores(f"{path}:f", "a")


def test_parser_function_times_out(tmp_path):
    path = write_source(tmp_path / "parsing.py", "import time\ndef f(text): time.sleep(60)\nf.timeout = 0.1")
    with pytest.raises(UserError, match=r"judge\.parser .* hung at line 2.*f\.timeout = SECONDS"):
        ScoreParser(JudgeSettings(parser=f"{path}:f", score="sampled"))("Score: 1")


def test_parser_pattern_times_out(monkeypatch):
    monkeypatch.setattr(user_function, "TIMEOUT", 0.1)
    pattern = r"(?:a+)+(\d)"
    for parser in (
        ScoreParser(JudgeSettings(parser=pattern)),
        VerdictParser("judge", PairwiseSettings(parser=pattern)),
    ):
        with pytest.raises(UserError, match=r"judge\.parser did not finish"):
            parser("a" * 60)
