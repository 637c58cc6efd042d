"""Reads a LoRA adapter in PEFT's format and merges it into its base model's weights."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import LoraAdapter
from nemo_rlhf.rounding import cast_weight, derive_rounding_keys, merge_low_rank, round_stochastically

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS"),
    # The others, such as PiSSA, OLoRA and LoftQ, also modify the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# These are computed here, follow from the stored tensors, or affect only training. Any other must be unset.
SUPPORTED_FIELDS = (
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "unsloth_fixed"),
)


class PeftAdapter:
    """Its tensors are indexed by the name of the base model's weight that they change."""

    def __init__(self, directory: Path, name: str) -> None:
        self._name = name
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        """B and A in fp32. The scale is folded into B, so the update is `B @ A`."""
        self.replacements: dict[str, Tensor] = {}
        """Weights that are stored whole: `modules_to_save`, biases and resized embeddings."""
        try:
            self._config = json.loads((directory / ADAPTER_CONFIG).read_bytes())
            self._check_config()
            self._index_tensors(load_file(directory / ADAPTER_WEIGHTS))
        except (OSError, ValueError, TypeError, AttributeError, re.error, SafetensorError) as error:
            raise UserError(f"Cannot read {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} of {name}: {error}") from error
        self.base_path: str = self._config["base_model_name_or_path"]
        self.base_revision: str | None = self._config.get("revision")
        self.is_classifier = self._config.get("task_type") == "SEQ_CLS"
        self.keeps_weights_tied = bool(self._config.get("ensure_weight_tying"))

    @property
    def weight_names(self) -> set[str]:
        return {*self.factors, *self.replacements}

    def merge_weight(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `weight` plus its update in `dtype`. Rounding to bf16 is unbiased, so a small update survives."""
        if name not in self.factors:
            return cast_weight(name, weight, dtype)
        b, a = self.factors[name]
        if weight.shape != (len(b), a.shape[1]):
            raise UserError(
                f"{self._name} has an update of shape {[len(b), a.shape[1]]} for {name}, "
                f"whose shape in {self.base_path} is {list(weight.shape)}."
            )
        keys = derive_rounding_keys(0, KEY_PREFIX + name, len(weight))
        if weight.dtype == dtype:
            return merge_low_rank(weight, b, a, keys)
        merged = merge_low_rank(weight.float(), b, a, keys)
        return round_stochastically(merged, keys) if dtype == torch.bfloat16 else merged

    def stack_adapter(self, adapter: LoraAdapter) -> LoraAdapter:
        """Return one adapter for the base model whose update is the sum of this one's and `adapter`'s."""
        weights = {name: tensor for name, tensor in adapter.weights.items() if ".lora_" not in name}
        terms = {name.removesuffix(".weight"): [factors] for name, factors in self.factors.items()}
        for name, a in adapter.weights.items():
            if name.endswith(".lora_A.weight"):
                module = name.removesuffix(".lora_A.weight")
                b = adapter.weights[f"{module}.lora_B.weight"].float() * (adapter.alpha / adapter.rank)
                terms.setdefault(module, []).append((b.cpu(), a.float().cpu()))
        rank = max(sum(len(a) for _, a in factors) for factors in terms.values())
        for module, factors in terms.items():
            stacked_a = torch.cat([a for _, a in factors])
            stacked_b = torch.cat([b for b, _ in factors], dim=1)
            padding = rank - len(stacked_a)
            weights[f"{module}.lora_A.weight"] = torch.nn.functional.pad(stacked_a, (0, 0, 0, padding))
            weights[f"{module}.lora_B.weight"] = torch.nn.functional.pad(stacked_b, (0, padding))
        return LoraAdapter(rank=rank, alpha=rank, targets=sorted(terms), weights=weights)

    def compute_digest(self) -> bytes:
        """Hash what the adapter computes. The path of its base model may change."""
        digest = hashlib.sha256()
        for name in sorted(self.weight_names):
            digest.update(name.encode())
            for tensor in self.factors.get(name, ()):
                digest.update(tensor.numpy().tobytes())
            if name in self.replacements:
                digest.update(self.replacements[name].float().numpy().tobytes())
        return digest.digest()

    def _check_config(self) -> None:
        for field in [*SUPPORTED_VALUES, *self._config]:
            value = self._config.get(field)
            if field in SUPPORTED_FIELDS or value in (None, False, [], {}, *SUPPORTED_VALUES.get(field, ())):
                continue
            raise UserError(
                f"{self._name} is a PEFT adapter with {field}={value!r}, which is not supported. "
                "Merge it with PEFT's merge_and_unload(), and use the merged model."
            )
        for field in ("base_model_name_or_path", "r", "lora_alpha"):
            if not self._config.get(field):
                raise UserError(f"The {ADAPTER_CONFIG} of {self._name} does not set {field}.")

    def _index_tensors(self, stored: dict[str, Tensor]) -> None:
        tensors = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in stored.items()}
        for key in list(tensors):
            if not (match := re.fullmatch(r"(.+)\.lora_(A\.weight|embedding_A)", key)):
                continue
            module = match[1]
            b_key = f"{module}.lora_{match[2].replace('A', 'B')}"
            a = tensors.pop(key).float()
            b = tensors.pop(b_key, torch.empty(0)).float()
            rank = self._get_module_option(module, "rank_pattern", "r")
            if a.ndim != 2 or b.ndim != 2 or len(a) != rank or b.shape[1] != rank:
                raise ValueError(f"{key} and {b_key} are not a pair of matrices of rank {rank}")
            alpha = self._get_module_option(module, "alpha_pattern", "lora_alpha")
            b = b * (alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))
            # PEFT stores the factors of an embedding for its transpose.
            self.factors[f"{module}.weight"] = (a.T, b.T) if match[2] == "embedding_A" else (b, a)
        for key, tensor in tensors.items():
            # After a resize, PEFT also stores the frozen original of a module in `modules_to_save`.
            if ".original_module." not in key:
                self.replacements[re.sub(r"\.(base_layer|modules_to_save)\.", ".", key)] = tensor
        if not self.weight_names:
            raise ValueError("it has no tensors")

    def _get_module_option(self, module: str, patterns_field: str, default_field: str) -> float:
        """The first pattern that matches the end of the module's name applies, as in PEFT."""
        patterns = self._config.get(patterns_field) or {}
        matches = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        return next(matches, self._config[default_field])
