"""TensorRT-LLM's `AsyncLLM`, on a Ray of its own. Runs in the engine's process."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import ray
import tensorrt_llm
import torch
from filelock import FileLock
from numpy.typing import NDArray
from tensorrt_llm.llmapi import llm_args

from nemo_rlhf.engines.external.backend import Backend, Bucket, Launch, Output, seed_of
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Request, Sampling, Tokens

EXTENSION = "nemo_rlhf.engines.external.trtllm_worker.Extension"
KV_CACHE, WEIGHTS = "kv_cache", "model_weights"
OBJECT_STORE_BYTES = 256 << 20  # only handles pass through it
QUEUED_BATCHES = 4  # enough requests in flight to keep the batch full
TOKENS_PER_BLOCK = 32  # the default of KvCacheConfig


class TrtllmBackend(Backend):
    def __init__(self, folder: Path) -> None:
        self._folder, self._loop = folder, asyncio.new_event_loop()
        # A result that arrives while the loop stands still is lost, so it runs all the time.
        Thread(target=self._loop.run_forever, daemon=True).start()
        self._released: list[str] = []
        self._llm: Any = None

    def version(self) -> str:
        return tensorrt_llm.__version__

    def start(self, launch: Launch) -> list[str]:
        self._launch, gpus = launch, launch.tensor_parallel_size
        self._tags = [tag.value for tag in llm_args.ExecutorMemoryType if not tag.value.startswith("_")]
        # Rays that start at the same moment choose the same free ports.
        with FileLock(self._folder.with_name(f"rlhf-ray-{os.getuid()}.lock")):
            ray.init(
                address="local",
                num_cpus=gpus + 1,
                num_gpus=gpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                _temp_dir=str(self._folder),
            )
        discarded = {KV_CACHE: "NONE", WEIGHTS: "NONE"}  # neither needs a copy on the host
        kv_cache_config = llm_args.KvCacheConfig(
            enable_block_reuse=True,
            max_tokens=launch.cache_tokens,
            use_kv_cache_manager_v2=False,  # in some releases it cannot release its memory
        )
        # The default policy reserves KV cache for every request's max_tokens, which keeps batches small.
        scheduler_config = llm_args.SchedulerConfig(
            capacity_scheduler_policy=llm_args.CapacitySchedulerPolicy.MAX_UTILIZATION
        )
        self._llm = tensorrt_llm.AsyncLLM(
            model=launch.write_model(self._folder),
            dtype=launch.dtype,
            load_format="dummy",
            skip_tokenizer_init=True,
            tensor_parallel_size=gpus,
            allreduce_strategy="NCCL",
            ray_worker_extension_cls=EXTENSION,
            max_batch_size=launch.max_samples,
            max_num_tokens=launch.token_budget,
            max_seq_len=launch.max_length,
            max_input_len=launch.max_length,
            enable_chunked_prefill=True,
            kv_cache_config=kv_cache_config,
            scheduler_config=scheduler_config,
            cuda_graph_config=llm_args.CudaGraphConfig(enable_padding=True, max_batch_size=launch.max_samples),
            sleep_config=llm_args.SleepConfig(restore_modes=discarded) if launch.sleeps else None,
        )
        self._run(self._llm.setup_async())
        return self._on_workers("report_device_id")

    def begin_refit(self) -> None:
        self._resume([tag for tag in self._released if tag != KV_CACHE])
        self._on_workers("spoil_weights")

    def load(self, bucket: Bucket) -> None:
        self._run(self._llm.update_weights(bucket))

    def end_refit(self) -> list[str]:
        self._run(self._llm.update_weights(None))
        return [name for names in self._on_workers("spoilt_weights") for name in names]

    def sleep(self) -> None:
        if self._launch.sleeps:
            self._resume(self._released)  # it refuses to release more while a part is released
            self._on_workers("forget_prefixes")
            self._run(self._llm.release(self._tags))
            self._released = list(self._tags)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Output]]:
        async def sample(request: Request) -> Output:
            result = await self._submit(request.prompt, sampling, logprobs=0, logprobs_mode=mode)
            [output] = result.outputs
            # Each entry may hold other tokens too, and in any order.
            logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
            return Output(list(output.token_ids), logprobs, result.cached_tokens)

        mode = "raw" if sampling.is_greedy else "processed"
        self._resume(self._released)
        # A request's own seed is not honoured in a batch, and every engine starts from the same one.
        self._on_workers("reseed", seed_of(requests))
        return self._as_they_finish(sample, requests, self._compute_concurrency(requests, sampling))

    def score(self, prompts: Sequence[Tokens], candidates: Tokens) -> Iterator[tuple[int, NDArray[np.float32]]]:
        async def read(prompt: Tokens) -> NDArray[np.float32]:
            one_step = Sampling(max_new_tokens=1, temperature=0, ignore_eos=True)
            [output] = (await self._submit(prompt, one_step, return_generation_logits=True)).outputs
            if output.generation_logits is None or len(output.generation_logits) == 0:
                raise UserError(
                    "It gave no logits for a one-token request. Use a later release, or judge.score=sampled"
                )
            logits = output.generation_logits[0, : self._launch.config["vocab_size"]].float().cpu()
            return logits.log_softmax(-1)[torch.from_numpy(candidates).long()].numpy()

        self._resume(self._released)
        return self._as_they_finish(read, prompts, QUEUED_BATCHES * self._launch.max_samples)

    def close(self) -> None:
        if self._llm:
            self._llm.shutdown()
            ray.shutdown()

    def _compute_concurrency(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Return the maximum number of requests in flight.

        In TensorRT-LLM 1.3, a preempted request resumes without the repetition penalty on the tokens that it has
        generated. With a penalty, submit only as many requests as the KV cache holds without preemption.
        """
        if sampling.repetition_penalty == 1:
            return QUEUED_BATCHES * self._launch.max_samples
        max_length = max(len(request.prompt) for request in requests) + sampling.max_new_tokens
        # One block covers rounding, and one the scheduler's lookahead.
        return max(1, self._launch.cache_tokens // (max_length + 2 * TOKENS_PER_BLOCK))

    def _submit(self, prompt: Tokens, sampling: Sampling, **options: Any) -> Awaitable[Any]:
        end_id, *other_stop_ids = self._launch.stop_ids
        parameters = tensorrt_llm.SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            end_id=end_id,
            stop_token_ids=None if sampling.ignore_eos else other_stop_ids or None,
            include_stop_str_in_output=True,  # or it drops a stop token other than `end_id`
            ignore_eos=sampling.ignore_eos,
            detokenize=False,
            **options,
        )
        return self._llm.generate_async(inputs={"prompt_token_ids": prompt.tolist()}, sampling_params=parameters)

    def _as_they_finish[Item, Result](
        self, request: Callable[[Item], Awaitable[Result]], items: Sequence[Item], concurrency: int
    ) -> Iterator[tuple[int, Result]]:
        async def numbered(place: int) -> tuple[int, Result]:
            async with semaphore:
                return place, await request(items[place])

        semaphore = asyncio.Semaphore(concurrency)
        futures = [asyncio.run_coroutine_threadsafe(numbered(place), self._loop) for place in range(len(items))]
        return (future.result() for future in as_completed(futures))

    def _run[Result](self, call: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def _resume(self, tags: list[str]) -> None:
        if tags:
            self._run(self._llm.resume(list(tags)))
            self._released = [tag for tag in self._released if tag not in tags]

    def _on_workers(self, method: str, *arguments: Any) -> list[Any]:
        return self._run(self._llm.collective_rpc(method, args=arguments))
