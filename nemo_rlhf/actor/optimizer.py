"""Megatron's AdamW, with gradient buffers, clipping and fp32 master weights."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_rlhf.actor.gathering import gather_directly
from nemo_rlhf.actor.settings import OptimSettings
from nemo_rlhf.kernels.training import accumulate
from nemo_rlhf.rounding import RoundingKeys, offset_master_weights

# Gathered over gloo on one replica's host. The default would gather it on every GPU.
RESHARDABLE = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "distrib_optim_fully_reshardable_mem_efficient": True,
    "chained_optim_avoid_prefix": True,
}


class OptimizerState:
    """Only its tensors are saved. What Megatron keeps around them depends on the layout, and on nothing else."""

    def __init__(self, tree: dict[Any, Any], steps: int) -> None:
        self._tree, self._steps = tree, steps
        leaves = (leaf for leaf in nested_values(tree) if isinstance(leaf, ShardedBase))
        self.tensors = dict(enumerate(leaf for leaf in leaves if not self._is_zero(leaf)))

    def filled_with(self, tensors: dict[int, Tensor]) -> dict[Any, Any]:
        loaded = (tensors[number] for number in self.tensors)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, LocalNonpersistentObject):
                return leaf.unwrap()
            if not isinstance(leaf, ShardedBase):
                return leaf
            return leaf.data.zero_() if self._is_zero(leaf) else next(loaded)

        return dict_list_map_outplace(fill, self._tree)

    def _is_zero(self, leaf: Any) -> bool:
        """Before the first step, the moments would make up over half of a checkpoint."""
        return self._steps == 0 and leaf.key.startswith("optimizer.state.exp_avg")


class Optimizer:
    def __init__(self, model: Any, settings: OptimSettings) -> None:
        config = model.config
        config.finalize_model_grads_func = finalize_model_grads
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=settings.distributed
        )
        self.replicated_model = DistributedDataParallel(config, buffers, model)
        for weight in model.parameters():
            if weight.requires_grad and weight.is_cpu and not config.gradient_accumulation_fusion:
                weight.register_post_accumulate_grad_hook(_add_to_main_gradient)
        options = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=settings.distributed,
        )
        self._megatron = get_megatron_optimizer(options, [self.replicated_model])
        for adam in self._adams:
            # Transformer Engine's own loader copies the moments, and for a while the GPU would hold them twice.
            vars(adam)["load_state_dict"] = partial(torch.optim.Optimizer.load_state_dict, adam)
        for optimizer in self._megatron.chained_optimizers:
            if settings.distributed and optimizer.optimizer is not None:
                gather_directly(optimizer, has_moments=lambda: self.steps > 0)
        self._settings = settings
        self.reset()

    @property
    def name(self) -> str:
        """Megatron takes Transformer Engine's fused Adam where it is installed, else apex's, else torch's."""
        kind = type(self._adams[0])
        return f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"

    @property
    def has_state(self) -> bool:
        """Whether it holds anything that a reset and the model's weights would not bring back."""
        return self.steps > 0 or self.replicated_model.config.bf16

    def gradients(self) -> Iterator[Tensor]:
        return (weight.main_grad for weight in self.replicated_model.parameters() if weight.requires_grad)

    def state(self) -> Iterator[Tensor]:
        """Adam's moments, and the master weights unless the model's own serve as those."""
        for adam, weight in self._weights():
            yield from (adam.state[weight][moment] for moment in ("exp_avg", "exp_avg_sq"))
            if self.replicated_model.config.bf16:
                yield weight

    def initialize_master_weights(self, keys: Mapping[Tensor, RoundingKeys]) -> None:
        """Set each master weight to a pseudorandom fp32 value that rounds to the model's bf16 weight.

        A master that started exactly at its weight would have to move half a bf16 step before the model changed.
        """
        self._megatron.reload_model_params()
        for weight, masters, start in self._iter_master_shards():
            offset_master_weights(masters, keys[weight], weight.shape[1:].numel(), start)

    def zero_grad(self) -> None:
        self.replicated_model.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def grad_norm(self) -> float:
        """Call it once between the backward pass and `step`, which Megatron would take whatever the norm."""
        self._megatron.prepare_grads()
        return float(self._megatron.get_grad_norm())

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        gradients = [weight.grad for _, weight in self._weights()]
        if gradients and 0 < (scale := self._settings.clip_grad / (grad_norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, scale)  # type: ignore[arg-type]
        for adam in self._adams:
            for group in adam.param_groups:
                # Megatron leaves `wd_mult` to its scheduler; without this, the norms would decay too.
                group.update(lr=lr, weight_decay=self._settings.weight_decay * group["wd_mult"])
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
        self.steps += 1
        self._megatron.step_with_ready_grads()

    def reset(self) -> None:
        """Zero Adam's state. It has to exist from the start, or Megatron can neither save nor load it."""
        for adam, weight in self._weights():
            adam.state[weight].update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        self._set_steps(0)

    def state_to_save(self, model_state: dict[str, Any]) -> OptimizerState:
        return OptimizerState(self._megatron.sharded_state_dict(model_state, metadata=RESHARDABLE), self.steps)

    def state_to_load(self, model_state: dict[str, Any], steps: int) -> OptimizerState:
        self._set_steps(1)  # Megatron would leave out a count of 0, and then miss it
        state = self._megatron.sharded_state_dict(model_state, is_loading=True, metadata=RESHARDABLE)
        return OptimizerState(state, steps)

    def load_state(self, state: dict[Any, Any], steps: int) -> None:
        """With torch's AdamW, Megatron's distributed optimizer trips over the step counts, so they are set aside."""
        optimizers = self._megatron.chained_optimizers  # experts that are shared out have one of their own
        for number, optimizer in enumerate(optimizers):
            own = state[number] if len(optimizers) > 1 else state
            moments = own.pop("param_state", None)
            optimizer.load_state_dict(own)
            for held in optimizer.optimizer.state.values():
                held.pop("step", None)
            if moments is not None:
                optimizer.load_parameter_state_from_fully_reshardable(moments)
        self._set_steps(steps)

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for adam in self._adams:
            for group in adam.param_groups:
                group["step"] = steps  # where apex and Transformer Engine count
        for adam, weight in self._weights():
            if isinstance(adam, torch.optim.AdamW):
                adam.state[weight]["step"] = torch.full((), float(steps), device=weight.device)

    def _iter_master_shards(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield each bf16 weight with this rank's master values and the flat index at which they start."""
        starts: dict[Tensor, int] = {}
        if self._settings.distributed:
            for optimizer in self._megatron.chained_optimizers:
                for weight in optimizer.model_param_gbuf_map if optimizer.optimizer is not None else ():
                    starts[weight] = optimizer._get_model_param_range_map(weight)["param"].start
        for weight in self.replicated_model.parameters():
            if (masters := getattr(weight, "main_param", None)) is not None:
                yield weight, masters, starts[weight] if self._settings.distributed else 0

    def _weights(self) -> Iterator[tuple[torch.optim.Optimizer, Tensor]]:
        return ((adam, weight) for adam in self._adams for group in adam.param_groups for weight in group["params"])

    @property
    def _adams(self) -> list[torch.optim.Optimizer]:
        return [one.optimizer for one in self._megatron.chained_optimizers if one.optimizer is not None]


def _add_to_main_gradient(weight: Any) -> None:
    """It runs ahead of Megatron's own hook, which then finds nothing to add."""
    if weight.grad is not None:
        accumulate(weight.main_grad, weight.grad)
        weight.grad = None
