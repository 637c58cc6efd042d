"""Log-probs and optimizer steps on a model that is split among ranks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import safetensors.torch
import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import torch as _torch_format  # noqa: F401  for the CPU adapter
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from nemo_rlhf.actor import cpu
from nemo_rlhf.actor.lora import Adapters
from nemo_rlhf.actor.micro_batches import plan_micro_batches
from nemo_rlhf.actor.model import TreeGPT
from nemo_rlhf.actor.offload import Offloaded
from nemo_rlhf.actor.optimizer import Optimizer
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.actor.weights import WeightMap
from nemo_rlhf.attention.packing import pack
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import LoraAdapter, Loss, Weights
from nemo_rlhf.records import Example, Metrics, Readout, as_tokens
from nemo_rlhf.terms import mean_terms
from nemo_rlhf.world import PATIENCE, World

Outputs = dict[int, list[Tensor]]
"""For some examples, by their index: the model's rows for each completion."""

IDLE = Example(as_tokens([0]), (as_tokens([0]),))


class MegatronActor:
    """Without `optim` it is frozen, and holds neither gradients nor optimizer state.

    `seed` determines the initialization of LoRA adapters and the stochastic rounding of bf16 weights.
    """

    def __init__(
        self,
        source: Pretrained,
        settings: ActorSettings,
        optim: OptimSettings | None,
        world: World,
        dtype: torch.dtype,
        *,
        seed: int = 0,
    ) -> None:
        _start_megatron(source, settings, world)
        self.version = 0
        self._settings, self._world = settings, world
        self._seed = seed
        self._model = TreeGPT(source, settings, world.device, dtype)
        self._weight_map = WeightMap(self._model, source)
        world.gather(self._weight_map.load)
        self._adapters = Adapters(self._model, self._weight_map, source, settings, seed)
        self._trainable = Optimizer(self._model, optim) if optim else None
        self._initialize_master_weights()
        self._token_budget = settings.budget_on(world.device.type)
        self.movable_weights = Offloaded(self._model.parameters)
        self.movable_optimizer = Offloaded(lambda: self._optimizer.state(), lambda: self._optimizer.gradients())

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[list[Tensor]]:
        def keep(outputs: Outputs, **_: Any) -> Any:
            return {index: [part[:, 0].numpy() for part in parts] for index, parts in outputs.items()}

        found = self._share(self._run(examples, keep, Readout(temperature), training=False))
        by_index = {index: parts for micro_batch in found for index, parts in micro_batch.items()}
        return [[torch.from_numpy(part) for part in by_index[index]] for index in range(len(examples))]

    def train(self, examples: Sequence[Example], loss: Loss, lr: float) -> Metrics:
        """Take one optimizer step. If the loss or the gradient norm is not finite, only return `{"skipped": 1.0}`."""

        def total(outputs: Outputs) -> tuple[Tensor, Tensor, Metrics]:
            terms = [
                loss(examples[index], [part[:, 0] for part in parts], [part[:, -1] for part in parts])
                for index, parts in outputs.items()
            ]
            sums = {name: torch.stack([term[name] for term in terms]).sum() for name in terms[0]}
            count = torch.tensor(sum(loss.count(examples[index]) for index in outputs), dtype=torch.int)
            return sums["loss"].to(device), count.to(device), {name: value.item() for name, value in sums.items()}

        if not examples:
            return {}
        device = self._world.device
        self._optimizer.zero_grad()
        totals: Counter[str] = Counter()
        for sums in self._share(self._run(examples, total, loss.readout, training=True)):
            totals.update(sums)
        grad_norm = self._optimizer.grad_norm()
        if not math.isfinite(grad_norm + totals["loss"]):
            return {"skipped": 1.0}
        self._optimizer.step(lr, grad_norm)
        self.version += 1
        return mean_terms(totals, sum(map(loss.count, examples))) | {"grad_norm": grad_norm}

    def weights(self) -> Weights:
        return self._weight_map.stream(self._adapters.merged)

    def adapter(self) -> LoraAdapter | None:
        if not (rank := self._settings.lora_rank):
            return None
        local_weights = {name: weight.detach().to("cpu", copy=True) for name, weight in self._adapters.local_weights()}
        # Tensors cannot be unpickled once Megatron is imported, so the ranks exchange safetensors bytes.
        payloads = self._world.gather(lambda: safetensors.torch.save(local_weights))
        weights = {name: weight for payload in payloads for name, weight in safetensors.torch.load(payload).items()}
        return LoraAdapter(rank, self._settings.lora_scale * rank, self._adapters.targets, weights)

    def without_adapter(self) -> AbstractContextManager[None]:
        return self._adapters.off()

    def set_weights(self, weights: Weights) -> None:
        self._weight_map.load(weights)
        self._initialize_master_weights()
        self.version += 1

    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    def save(self, folder: str) -> None:
        state: dict[str, Any] = {"model": self._sharded_weights()}
        if self._trainable and self._trainable.has_state:
            tensors = self._trainable.state_to_save(state["model"]).tensors
            state |= {"optimizer": tensors, "optimizer_steps": self._trainable.steps}
        dist_checkpointing.save(state, folder)

    def load(self, folder: str) -> None:
        """A frozen actor takes the weights alone."""
        state, optimizer = {"model": self._sharded_weights()}, None
        try:
            common = dist_checkpointing.load_common_state_dict(folder) if self._trainable else {}
            if "optimizer_steps" in common:
                optimizer = self._optimizer.state_to_load(state["model"], common["optimizer_steps"])
            loaded = dist_checkpointing.load(state | ({"optimizer": optimizer.tensors} if optimizer else {}), folder)
        except (Exception, CheckpointException) as error:  # Megatron, torch and pickle each have their own
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(f"Cannot load the checkpoint {folder}: {cause}") from error
        self._model.load_state_dict(loaded["model"], strict=not self._settings.lora_rank)
        if optimizer:
            self._optimizer.load_state(optimizer.filled_with(loaded.get("optimizer", {})), common["optimizer_steps"])
        elif self._trainable:
            self._trainable.reset()
            self._initialize_master_weights()
        self.version += 1

    @property
    def optimizer_name(self) -> str:
        return self._optimizer.name

    @property
    def _optimizer(self) -> Optimizer:
        if self._trainable is None:
            raise RuntimeError("This actor is frozen")
        return self._trainable

    def _initialize_master_weights(self) -> None:
        if self._trainable and self._model.config.bf16:
            keys = self._weight_map.derive_rounding_keys(self._seed) | self._adapters.derive_rounding_keys(self._seed)
            self._trainable.initialize_master_weights(keys)

    def _sharded_weights(self) -> dict[Any, Any]:
        weights = self._model.sharded_state_dict()
        if not self._settings.lora_rank:
            return weights
        # The rest is still as it is in the model's files.
        return {name: entry for name, entry in weights.items() if getattr(entry.data, "requires_grad", False)}

    def _run(
        self, examples: Sequence[Example], finish: Callable[..., Any], readout: Readout, training: bool
    ) -> list[Any]:
        """Run this replica's micro-batches. The pipeline's last stage hands their outputs to `finish`."""
        plan = plan_micro_batches(
            examples,
            self._token_budget,
            replicas=parallel_state.get_data_parallel_world_size(),
            stages=self._settings.pipeline_model_parallel_size,
        )
        micro_batches = plan[parallel_state.get_data_parallel_rank()]
        if self._model.config.expert_model_parallel_size > self._settings.tensor_model_parallel_size:
            # The other replicas' tokens still need this one's experts.
            micro_batches = micro_batches + [[]] * (max(map(len, plan)) - len(micro_batches))

        def forward(remaining: Iterator[list[int]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            indices = next(remaining)
            rows = model(pack([examples[index] for index in indices] or [IDLE]), readout)
            return rows, partial(divide, indices) if indices else _nothing

        def divide(indices: list[int], rows: Tensor, **options: Any) -> Any:
            # On the host, where a loss's many tiny operations cost least.
            parts = iter(rows.cpu().split([len(tokens) for index in indices for tokens in examples[index].completions]))
            return finish({index: [next(parts) for _ in examples[index].completions] for index in indices}, **options)

        model = self._optimizer.replicated_model if training else self._model
        model.train(training)
        if not micro_batches:
            if training:  # the other replicas wait for this one's gradients, zero though they are
                finalize_model_grads([model], torch.zeros((), dtype=torch.int, device=self._world.device))
            return []
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=model,
            num_microbatches=len(micro_batches),
            seq_length=self._settings.tensor_model_parallel_size,  # unused: the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not training,
            collect_non_loss_data=not training,
        )

    def _share(self, results: list[Any]) -> list[Any]:
        """All replicas' results. The tensor-parallel ranks of a last stage have the same ones, so one speaks."""
        speaks = parallel_state.get_tensor_model_parallel_rank() == 0
        return [result for part in self._world.gather(lambda: results if speaks else []) for result in part]


def _nothing(rows: Tensor, non_loss_data: bool = False) -> Any:
    return {} if non_loss_data else (0 * rows.sum(), rows.new_zeros((), dtype=torch.int), {})


def _start_megatron(source: Pretrained, settings: ActorSettings, world: World) -> None:
    """All the actors of a process share one layout."""
    if world.device.type == "cpu":
        cpu.install()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            settings.tensor_model_parallel_size,
            settings.pipeline_model_parallel_size,
            expert_model_parallel_size=settings.expert_ranks(source.config),
            expert_tensor_parallel_size=1 if source.family.experts else None,
            distributed_timeout_minutes=int(PATIENCE.total_seconds() // 60),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # recomputation wants a state; nothing draws from it
