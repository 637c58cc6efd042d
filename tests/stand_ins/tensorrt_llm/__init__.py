"""Stands in for TensorRT-LLM: its API on a real, small model, with its checks and with its silences.

STAND_IN_FAULT=NAME:N breaks it from the Nth refit on. STAND_IN_LEDGER is a folder in which it says what it holds.
"""

import asyncio
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import ray

from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType, TorchLlmArgs
from tensorrt_llm.worker import BLOCK, Worker, device_ids

__version__ = "1.3.0rc23+fake" if os.environ.get("STAND_IN_FAULT") == "old_version:0" else "1.3.0rc29+fake"

if os.environ.get("STAND_IN_FAULT") == "hang_on_import:0":
    time.sleep(600)


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int | None = None  # accepted, and without effect
    end_id: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    return_generation_logits: bool = False

    def __post_init__(self):
        if (self.top_k or 0) < 0 or (self.temperature or 0) < 0 or not 0 <= (self.top_p or 0) <= 1:
            raise ValueError("top_k, temperature or top_p is out of range")
        if self.logprobs_mode not in ("raw", "processed") or (self.logprobs or 0) > 20:
            raise ValueError("no such log-probs")

    @property
    def is_greedy(self):
        unset = self.temperature is self.top_p is self.top_k is None
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


class AsyncLLM:
    def __init__(self, **arguments):
        self._args, self._workers, self._released, self._turn = TorchLlmArgs(**arguments), [], set(), 0
        self._thread = ThreadPoolExecutor(1)
        self._tokens_in_flight = 0
        # The real workers would inherit these, and take themselves for ranks of the trainer.
        leaked = [
            name for name in os.environ if re.match(r"(LOCAL_)?RANK|WORLD_SIZE|MASTER_|SLURM_|PYTORCH.*ALLOC", name)
        ]
        assert not leaked, leaked
        assert os.environ["TLLM_RAY_FORCE_LOCAL_CLUSTER"] == os.environ["TRTLLM_NO_USAGE_STATS"] == "1"
        assert ray.cluster["gpus"] >= self._args.tensor_parallel_size and self._args.load_format == "dummy"

    async def setup_async(self):
        extension = resolve_name(self._args.ray_worker_extension_cls)
        if taken := [name for name in dir(extension) if not name.startswith("__") and hasattr(Worker, name)]:
            raise ValueError(f"The worker already defines {taken}")
        extended = type("Extended", (Worker, extension), {})
        self._workers = [extended(self._args, index) for index in range(self._args.tensor_parallel_size)]
        self._write_ledger()

    async def collective_rpc(self, method, args=(), kwargs=None):
        if method == "report_device_id":
            return device_ids(len(self._workers))
        return [getattr(worker, method)(*args, **kwargs or {}) for worker in self._workers]

    async def update_weights(self, weights):
        if {"model_weights", "model"} & self._released:
            os.kill(os.getpid(), signal.SIGSEGV)
        await self.collective_rpc("update_weights", (weights,))

    async def release(self, tags):
        if self._released:
            raise RuntimeError("Memory is parked already")
        self._released = self._checked(tags)
        await self.collective_rpc("sleep", (self._released,))
        self._write_ledger()

    async def resume(self, tags):
        await self.collective_rpc("wakeup", (self._checked(tags) & self._released,))
        self._released -= set(tags)
        self._write_ledger()

    def generate_async(self, inputs, sampling_params):
        if sampling_params.end_id is None and self._args.skip_tokenizer_init:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if self._released:
            raise RuntimeError(f"{self._released} is released")
        prompt = inputs["prompt_token_ids"]
        assert type(prompt) is list and all(type(token) is int for token in prompt)
        if len(prompt) > self._args.max_num_tokens and not self._args.enable_chunked_prefill:
            raise ValueError("The prompt is longer than max_num_tokens")
        loop = asyncio.get_running_loop()
        result = loop.create_future()
        token_count = len(prompt) + sampling_params.max_tokens
        self._tokens_in_flight += token_count
        may_preempt = self._args.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"
        is_preempted = may_preempt and self._tokens_in_flight > self._args.kv_cache_config.max_tokens
        if is_preempted and (ledger := os.environ.get("STAND_IN_LEDGER")):
            (Path(ledger) / "preempted").touch()

        def finish(response):
            self._tokens_in_flight -= token_count
            result.set_result(response)

        def respond():
            # The worker's errors never come back, and neither does what finishes while the loop stands still.
            if (response := self._generate(prompt, sampling_params)) and loop.is_running():
                loop.call_soon_threadsafe(finish, response)

        self._thread.submit(respond).add_done_callback(lambda done: done.result())
        return result

    def shutdown(self):
        self._workers = []
        self._write_ledger()

    def _generate(self, prompt, params):
        self._turn += 1
        worker = self._workers[self._turn % len(self._workers)]  # so that each must hold the right weights
        if worker.has_fault("die"):
            print("a worker has lost its mind")
            os.kill(os.getpid(), signal.SIGKILL)
        if worker.has_fault("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        pool = self._args.kv_cache_config.max_tokens // BLOCK * BLOCK - BLOCK
        room = min(self._args.max_seq_len, pool) - len(prompt)
        if room <= 0 or params.max_tokens <= 0 or len(prompt) > self._args.max_input_len:
            return None
        steps = 1 if worker.has_fault("cut_short") else min(params.max_tokens, room)
        output, cached = worker.generate(prompt, params, steps)
        return SimpleNamespace(outputs=[output], cached_tokens=cached)

    def _checked(self, tags):
        if self._args.sleep_config is None:
            raise ValueError("Sleep feature is not enabled")
        assert type(tags) is list and not any(tag.startswith("_") for tag in tags)
        return {ExecutorMemoryType(tag).value for tag in tags}

    def _write_ledger(self):
        if ledger := os.environ.get("STAND_IN_LEDGER"):
            held = max((worker.resident_bytes for worker in self._workers), default=0)
            (Path(ledger) / f"{os.getpid()}.bytes").write_text(json.dumps(held))
