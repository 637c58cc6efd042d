"""Lets an unmodified Megatron-Core run on a CPU. Never installed where there is a GPU.

Megatron's modules get a stand-in for the name `torch` in which "cuda" means the CPU. Other code keeps the real one,
but for two tensor methods, which cannot be redirected for one caller alone.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import mlp
from megatron.core.transformer.moe import token_dispatcher

from nemo_rlhf.kernels.training import SwiGlu

CPU = torch.device("cpu")


class _Overlay:
    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    """And its events. A CPU has done its work by the time that a call returns."""

    def wait_stream(self, _: object) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _ignoring_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, device=None, **kwargs: factory(*args, device=CPU if device == "cuda" else device, **kwargs)


def _type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers sort parameters by comparing this with names like "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    asked_by_optimizer = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core.optimizer")
    return result.replace("torch", "torch.cuda") if asked_by_optimizer and isinstance(result, str) else result


def _on_host(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _swiglu(gate_up: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Megatron's fused one would need a C++ compiler. No family has a bias here."""
    return SwiGlu.apply(gate_up)


def _weighted_swiglu(gate_up: torch.Tensor, _bias: None, shares: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return (_swiglu(gate_up) * shares).to(gate_up.dtype)


def _skipping_lone_ranks(collective: Callable[..., Any]) -> Callable[..., Any]:
    """These work in place, so a group of one has nothing to do. Gloo would still copy the whole model twice."""
    return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None


@functools.cache
def install() -> None:
    """Call this after importing the parts of Megatron that will run: it reaches only those."""
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: CPU,
        current_stream=_Stream,
        Stream=_Stream,
        stream=nullcontext,
        synchronize=torch.cpu.synchronize,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    factories = {name: _ignoring_cuda(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    stand_in = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in

    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(param_and_grad_buffer, name, _skipping_lone_ranks(getattr(param_and_grad_buffer, name)))
    mlp.bias_swiglu_impl, mlp.weighted_bias_swiglu_impl = _swiglu, _weighted_swiglu
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host
    megatron_random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    megatron_random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.Tensor.type = _type_name  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
