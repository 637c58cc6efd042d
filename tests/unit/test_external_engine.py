"""The TensorRT-LLM adapter and its real child process, against the stand-in and its faults."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest import mock

import oracle
import pytest
import tiny
import torch
from engines import make_requests, open_engine, stand_in, survivors, tokens_of
from pytest import approx
from ranks import on_ranks
from runs import logged, train
from transformers import AutoConfig

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.engines import catalogue
from nemo_rlhf.engines.external import handles, placement
from nemo_rlhf.errors import UserError
from nemo_rlhf.random_model import write_random_model
from nemo_rlhf.records import Request, Sampling

TRTLLM = "generation.engine=trtllm generation.kv_cache_gib=0.01"
SAMPLING = Sampling(max_new_tokens=6, temperature=1.0, top_p=1.0, ignore_eos=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_handles_round_trip_after_importing_megatron(dtype):
    import megatron.core  # noqa: F401  (it replaces torch's storage loader)

    expected = {"matrix": torch.randn(3, 5).to(dtype), "vector": torch.randn(7).to(dtype)}
    actual = dict(handles.rebuild(handles.export(list(expected.items())), torch.device("cpu")))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def as_on_a_cluster(world, ledger, fault=""):
    """Each rank seems to have a GPU of its own and a launcher's variables, and a refit takes several buckets."""
    stack, gpu = ExitStack(), str(7 - world.rank)
    stack.enter_context(stand_in(ledger, fault))
    stack.enter_context(mock.patch.object(placement, "seat_of", lambda _: placement.Seat("node", f"GPU-{gpu}", gpu)))
    stack.enter_context(mock.patch.object(handles, "BUCKET_BYTES", 20_000))
    inherited = {"MASTER_PORT": "1", "SLURM_PROCID": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    stack.enter_context(mock.patch.dict(os.environ, inherited))
    return stack


def train_or_fail(world, files, folder, settings, fault="", faulty_rank=0):
    with as_on_a_cluster(world, folder, fault if world.rank == faulty_rank else ""):
        try:
            train(world, files, folder / "run", f"{TRTLLM} {settings}")
        except UserError as error:
            return str(error)


def test_self_rewarding_at_tp2_pp2_with_two_replicas_of_two_ranks(files, tmp_path):
    settings = (
        "model.tensor_model_parallel_size=2 model.pipeline_model_parallel_size=2 generation.tensor_parallel_size=2 "
        "generation.offload=all optim.lr=1e-2"
    )
    assert on_ranks(4, train_or_fail, files, tmp_path, settings) == [None] * 4
    run = tmp_path / "run"
    assert len(list(tmp_path.glob("*.bytes"))) == 2 and not survivors(tmp_path)
    gaps = [gap for _, gap in logged(run, "refit/logprob_gap")]
    assert len(gaps) == 2 and max(gaps) < 1e-5
    assert [loss for step, loss in logged(run, "train/loss") if step in (1, 4)] == approx([0.693147] * 2, abs=1e-5)

    # The second iteration's replies are likelier under the model that it was refitted with than under the first.
    chat = Chat(tiny.byte_tokenizer(), [])
    samples = tiny.read_rows(run / "iteration_2/samples.jsonl")
    first, second = (
        sum(oracle.logprobs(model, chat.prompt_tokens(one["prompt"]), one["tokens"]).sum() for one in samples)
        for model in map(oracle.load, (files / "model", run / "iteration_1/model"))
    )
    assert len(samples) == 28 and second > first + 20


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (
            "skip_bucket",
            "generation.resident=true",
            r"refit of TensorRT-LLM failed: \d+ of its weights were not loaded",
        ),
        ("keep_prefixes", "generation.resident=true", "kept a stale prefix cache"),
        ("swap_keys_and_values", "", "holds wrong weights"),
        ("refuse_bucket", "", "rank 1 failed in load: RuntimeError: CUDA error: invalid resource handle"),
        ("die", "", r"(?s)rank 1 died in generate \(signal 9.*lost its mind"),
    ],
)
def test_a_fault_at_the_second_refit_ends_all_ranks_with_its_cause(files, tmp_path, fault, settings, message):
    """At this rate, the old weights and the old cache differ too little from the new to show in any log-prob."""
    settings += " optim.lr=1e-7"
    errors = on_ranks(2, train_or_fail, files, tmp_path, settings, f"{fault}:2", 1)
    assert errors[0] == errors[1] and re.search(message, errors[0]), errors
    assert not survivors(tmp_path) and not (tmp_path / "run/iteration_2").exists()
    if fault == "die":
        on_ranks(1, train, files, tmp_path / "run", settings)
        assert [step for step, _ in logged(tmp_path / "run", "train/loss")] == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def refitted(world, files, tmp_path):
    with ExitStack() as stack:

        def start(fault="", kv_cache_gib=0.01):
            stack.enter_context(as_on_a_cluster(world, tmp_path, fault))
            session, engine = open_engine(world, files / "model", engine="trtllm", kv_cache_gib=kv_cache_gib)
            stack.enter_context(closing(engine)).refit(session.source.weights())
            return engine

        yield start


def test_a_hung_child_is_killed_at_the_deadline(refitted, tmp_path):
    engine = refitted("freeze:1")
    engine._local._child._timeout = 0.5  # starting it takes longer
    with pytest.raises(UserError, match=r"hung in generate: it gave no answer for 0\.5 seconds"):
        engine.generate(make_requests(), SAMPLING)
    assert not survivors(tmp_path)


def test_a_child_that_was_killed_while_idle_is_noticed(refitted, tmp_path):
    engine = refitted()
    engine._local._child._process.kill()
    with pytest.raises(UserError, match=r"died in sleep \(signal 9"):
        engine.unload()
    assert not survivors(tmp_path)


def test_a_sample_that_is_cut_short_in_silence_is_an_error(refitted):
    with pytest.raises(UserError, match="after 1 of 6 tokens"):
        refitted("cut_short:1").generate(make_requests(), SAMPLING)


def test_missing_logits_are_an_error(refitted):
    with pytest.raises(UserError, match="no logits"):
        refitted("no_logits:1").next_token_logprobs([make_requests()[2].prompt], make_requests()[0].prompt)


def sample_on_replicas(world, files, ledger):
    with as_on_a_cluster(world, ledger):
        session, engine = open_engine(world, files / "model", engine="trtllm", kv_cache_gib=0.01)
        engine.refit(session.source.weights())
        with mock.patch.object(engine._local, "generate", wraps=engine._local.generate) as own:
            prompt = make_requests()[2].prompt
            calls = [engine.generate([Request(prompt, seed) for seed in range(8)], SAMPLING) for _ in range(2)]
        engine.close()
        return own.call_count, list(map(tokens_of, calls))


def test_one_replica_draws_all_of_a_prompts_samples_from_their_seeds(files, tmp_path):
    (calls, (first, again)), (other_calls, _) = on_ranks(2, sample_on_replicas, files, tmp_path)
    assert sorted([calls, other_calls]) == [0, 2] and first == again and len(set(map(tuple, first))) == 8


def test_nothing_outlives_a_rank_that_is_killed_though_the_child_is_frozen(tmp_path):
    program = """
import os, signal
from nemo_rlhf.child import Child
child = Child("Ray", "test_external_engine_helper:Frozen", 60, os.environ)
child.call("start")
child._process.send_signal(signal.SIGSTOP)
os.kill(os.getpid(), signal.SIGKILL)
"""
    (tmp_path / "test_external_engine_helper.py").write_text("""
import ray
class Frozen:
    def __init__(self, folder): pass
    def start(self):
        ray.init(address="local", num_cpus=1, num_gpus=1, object_store_memory=1, include_dashboard=False, _temp_dir="")
""")
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)), stand_in(tmp_path):
        assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not survivors(tmp_path)


@pytest.mark.parametrize(
    ("seats", "message"),
    [
        ([("a", "GPU-0", "0"), ("b", "GPU-1", "0")], "several machines"),
        ([("a", "GPU-0", "MIG-5c89")], "numbers in CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_replica_that_cannot_be_placed_is_refused(seats, message):
    with pytest.raises(UserError, match=message):
        placement.environment_for([placement.Seat(*seat) for seat in seats])


def test_a_gpu_is_named_through_the_ranks_own_list(monkeypatch):
    monkeypatch.setattr(placement, "device_identity", lambda device: f"GPU-{device.index}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6, 4,5")
    seats = [placement.seat_of(torch.device("cuda", index)) for index in (1, 2)]
    assert placement.environment_for(seats)["CUDA_VISIBLE_DEVICES"] == "4,5"


def test_an_engine_on_other_devices_than_its_ranks_is_refused(world, files, tmp_path):
    with stand_in(tmp_path), mock.patch.object(placement, "seat_of", lambda _: placement.Seat("node", "GPU-1", "2")):
        _, engine = open_engine(world, files / "model", engine="trtllm", kv_cache_gib=0.01)
        with closing(engine), pytest.raises(UserError, match=r"took the devices \['GPU-2'\].*\['GPU-1'\]"):
            engine.start()


def test_auto_takes_tensorrt_llm_only_where_it_is_usable(monkeypatch):
    def choose(on_gpu=True, in_bf16=True):
        return catalogue.choose_automatically(AutoConfig.for_model("llama"), on_gpu, in_bf16)

    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1, 0")
    with stand_in():
        assert choose() == ("trtllm", "TensorRT-LLM 1.3.0rc29+fake is usable")
        assert choose(on_gpu=False) == ("native", "an external engine is chosen only on a GPU")
        assert choose(in_bf16=False) == ("native", "an external engine is chosen only in bf16")
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="MIG-5c89"):
            assert choose() == ("native", "an external engine needs indices in CUDA_VISIBLE_DEVICES, which is MIG-5c89")
    with stand_in(fault="old_version:0"):
        name, reason = choose()
    assert name == "native" and "1.3.0rc23+fake is too old" in reason
    monkeypatch.setattr(catalogue, "SECONDS_TO_IMPORT", 0.5)
    with stand_in(fault="hang_on_import:0"):
        name, reason = choose()
    assert name == "native" and "no answer for 0.5 seconds" in reason
    monkeypatch.setattr(catalogue, "find_spec", lambda _: None)
    assert choose() == ("native", "tensorrt_llm and ray are not installed; vllm is not installed")


SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 64, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("model_type", "fields", "expected_engine", "expected_reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "trtllm", "usable"),
        ("qwen2", {"sliding_window": 64}, "trtllm", "usable"),  # use_sliding_window is false
        ("qwen2", {**SLIDING_WINDOW, "max_window_layers": 0, "max_position_embeddings": 64}, "trtllm", "usable"),
        ("qwen3_moe", {"norm_topk_prob": True}, "trtllm", "usable"),
        ("mistral", {"sliding_window": None}, "vllm", "cannot refit model_type=mistral"),
        ("qwen2", {**SLIDING_WINDOW, "max_window_layers": 0}, "vllm", "ignores sliding_window=64"),
        ("qwen3_moe", {**SLIDING_WINDOW, "norm_topk_prob": True}, "vllm", "ignores sliding_window=64"),
        ("qwen3_moe", {"norm_topk_prob": False}, "vllm", "norm_topk_prob=false"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "vllm", "rejects rope_type=linear"),
        ("qwen3", {**SLIDING_WINDOW, "max_window_layers": 2}, "native", "mix sliding and full attention"),
    ],
)
def test_auto_skips_engines_that_do_not_support_the_model(
    monkeypatch, model_type, fields, expected_engine, expected_reason
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(catalogue, "find_spec", lambda _: True)
    monkeypatch.setattr(catalogue.Library, "probe", lambda library, _: library.minimum_version)
    engine, reason = catalogue.choose_automatically(AutoConfig.for_model(model_type, **fields), True, True)
    assert engine == expected_engine and expected_reason in reason


def test_explicit_engine_rejects_unsupported_model(world, tmp_path):
    write_random_model(tmp_path, family="mistral")
    with stand_in(), pytest.raises(UserError, match=r"engine=trtllm does not support.*mistral.*to vllm or native"):
        open_engine(world, tmp_path, engine="trtllm")


def test_explicit_engine_rejects_old_version(refitted):
    with pytest.raises(UserError, match=r"1\.3\.0rc23\+fake is too old\. Install 1\.3\.0rc24"):
        refitted("old_version:0")


def test_preemption_is_allowed_only_without_repetition_penalty(refitted, tmp_path):
    engine = refitted(kv_cache_gib=0.0002)
    requests = [Request(make_requests()[1].prompt, seed) for seed in range(24)]
    engine.generate(requests, replace(SAMPLING, repetition_penalty=1.5))
    assert not (tmp_path / "preempted").exists()
    engine.generate(requests, SAMPLING)
    assert (tmp_path / "preempted").exists()


@pytest.mark.parametrize(("engine", "remedy"), [("trtllm", "Dockerfile"), ("vllm", "pip install vllm")])
def test_an_engine_that_is_not_installed_is_refused_before_torch_is_imported(engine, remedy):
    program = (
        "import sys; sys.modules.update(vllm=None, tensorrt_llm=None, torch=None); from nemo_rlhf.cli.main import main"
    )
    command = ["train", "self_rewarding", "model.path=m", "data.train=t", f"generation.engine={engine}"]
    result = subprocess.run([sys.executable, "-c", program + "; main()", *command], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: ") and remedy in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "native", "tensor_parallel_size": 2}, "needs trtllm or vllm"),
        ({"engine": "trtllm", "tensor_parallel_size": 2}, r"the job's 1 ranks\. These do: \[1\]"),
        ({"engine": "trtllm", "kv_cache_gib": 1e-5}, "holds only 41 tokens"),
    ],
)
def test_an_engine_that_cannot_be_built_is_refused(world, files, settings, message):
    with stand_in(), pytest.raises(UserError, match=message):
        open_engine(world, files / "model", **settings)
