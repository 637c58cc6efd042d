"""A model that the actor and the engines can run: its weights by name, and its export."""

import copy
import json
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from nemo_rlhf.errors import UserError
from nemo_rlhf.export_compatibility import add_v4_config_fields, make_v4_compatible
from nemo_rlhf.families import Family, Window, family_of, refuse_unsupported
from nemo_rlhf.model_files import INDEX, ModelFiles
from nemo_rlhf.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX
from nemo_rlhf.protocols import LoraAdapter, Weights
from nemo_rlhf.template_defaults import add_template_defaults
from nemo_rlhf.tokenizer_loading import PROBE_TEXT, preserves_text, round_trip_probe

SHARD_BYTES = 2 << 30
SCALAR_HEAD, SCALAR_CLASS = "score.weight", "ForSequenceClassification"
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


class Pretrained(ModelFiles):
    """With a `scalar_head` it is a reward model or a critic. A language model gets a new head of zeros."""

    def __init__(
        self,
        path: str,
        setting: str = "model.path",
        scalar_head: bool = False,
        revision: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is the precision into which a PEFT adapter is merged. Default: that of its base model's files."""
        self.scalar_head = scalar_head
        self._dtype = dtype
        super().__init__(path, setting, revision)
        if not preserves_text(self.tokenizer):
            raise UserError(
                f"The tokenizer of {self.name} does not preserve text: {PROBE_TEXT!r} is decoded as "
                f"{round_trip_probe(self.tokenizer)!r}. Check tokenizer.json, and tokenizer_class in "
                "tokenizer_config.json."
            )
        if self.config.tie_word_embeddings and not scalar_head and self._has_distinct_lm_head():
            self.config.tie_word_embeddings = False
        if self.adapter and (unknown := sorted(self.adapter.weight_names - {*self.shapes, LM_HEAD})):
            raise UserError(f"{self.name} has a tensor for {unknown[0]}, which is not a weight of its base model.")

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def windows(self) -> list[Window]:
        return self.family.windows(self.config)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Every weight of the model, as its files have it. A tied one is listed once."""
        return dict(part for name, weight in self._layout.named_parameters() for part in _as_stored(name, weight.shape))

    def rotary_embedding(self) -> torch.nn.Module:
        return type(self._layout.model.rotary_emb)(self.config)

    def tensor(self, name: str) -> Tensor:
        if name == SCALAR_HEAD and self.config.architectures != [self.family.name + SCALAR_CLASS]:
            return torch.zeros(self.shapes[name])
        if self.adapter:
            replacement = self.adapter.replacements.get(name)
            weight = self._read_stored_weight(name) if replacement is None else replacement
            tensor = self.adapter.merge_weight(name, weight, self._merge_dtype)
        else:
            tensor = self._read_stored_weight(name)
        if tensor.shape != self.shapes[name]:
            raise UserError(
                f"{self.name}: {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(self.shapes[name])}."
            )
        return tensor

    def weights(self) -> Weights:
        return ((name, self.tensor(name)) for name in self.shapes)

    def checked(self, weights: Weights) -> Weights:
        """The same, provided that they are this model's, each once and none missing."""
        missing = dict(self.shapes)
        for name, tensor in weights:
            if missing.pop(name, None) != tensor.shape:
                raise RuntimeError(f"Refit sent {name} of shape {list(tensor.shape)}, which the model has no place for")
            yield name, tensor
        if missing:
            raise RuntimeError(f"Refit left out {', '.join(missing)}")

    def config_file(self) -> dict[str, Any]:
        """With the architecture's name, which transformers can do without and other engines cannot."""
        config = json.loads((self.base.folder / "config.json").read_bytes())
        config["architectures"] = [type(self._layout).__name__]
        config["tie_word_embeddings"] = self.config.tie_word_embeddings
        config["vocab_size"] = self.config.vocab_size
        return add_v4_config_fields(config)

    def export(
        self,
        weights: Weights,
        stop_ids: Collection[int],
        folder: Path,
        last_token: int = -1,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Write this model with other weights, holding one shard of them at a time. `last_token` ends a dialogue."""
        shards: list[list[str]] = []
        shard: dict[str, Tensor] = {}
        config, total_bytes = self._own_config(), 0

        def write_shard() -> None:
            save_file(shard, folder / f"{len(shards)}.part", metadata={"format": "pt"})
            shards.append(list(shard))
            shard.clear()

        for name, tensor in weights:
            if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
                write_shard()
            shard[name] = tensor.to("cpu", copy=True).contiguous()
            config.dtype, total_bytes = tensor.dtype, total_bytes + tensor.nbytes
        write_shard()
        _name_shards(folder, shards, total_bytes)

        if self.scalar_head:
            # transformers reads the reward at the last token that is not padding, and we trained the very last.
            config.pad_token_id = None if config.pad_token_id == last_token else config.pad_token_id
        else:
            self.write_generation_config(folder, stop_ids)
        config.save_pretrained(folder)
        self.export_tokenizer(folder, template_arguments)

    def export_tokenizer(self, directory: Path, template_arguments: Mapping[str, Any] | None = None) -> None:
        """Write the tokenizer, with `template_arguments` as the defaults of its chat templates."""
        original = self.tokenizer.chat_template
        try:
            if template_arguments and isinstance(original, dict):
                self.tokenizer.chat_template = {
                    name: add_template_defaults(template, template_arguments) for name, template in original.items()
                }
            elif template_arguments:
                self.tokenizer.chat_template = add_template_defaults(original, template_arguments)
            self.tokenizer.save_pretrained(directory)
        finally:
            self.tokenizer.chat_template = original
        make_v4_compatible(directory)

    def check_adapter_can_be_stacked(self) -> None:
        """Reject an initial adapter that `export_adapter` could not combine with a newly trained one."""
        if not self.adapter:
            return
        names = {*self.adapter.replacements, *(self.adapter.weight_names & {EMBEDDING, LM_HEAD})} - {SCALAR_HEAD}
        if names:
            raise UserError(
                f"{self.name} is a PEFT adapter that changes {min(names)}, which an adapter trained with "
                f"model.lora_rank cannot store. Merge it first: nemo-rlhf export {self.path} output=DIRECTORY"
            )

    def export_adapter(self, adapter: LoraAdapter, folder: Path) -> None:
        """Write `adapter` in PEFT's format. If this model is itself an adapter, the result includes its update."""
        if self.adapter:
            adapter = self.adapter.stack_adapter(adapter)
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.scalar_head else "CAUSAL_LM",
            "base_model_name_or_path": self.base.path if self.base.revision else str(self.base.folder.resolve()),
            "revision": self.base.revision,
            "r": adapter.rank,
            "lora_alpha": adapter.alpha,
            "target_modules": list(adapter.targets),
            "modules_to_save": ["score"] if self.scalar_head else None,
            "inference_mode": True,
        }
        folder.mkdir()
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
        weights = {KEY_PREFIX + name: tensor for name, tensor in adapter.weights.items()}
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    def _read_stored_weight(self, name: str) -> Tensor:
        files = self.base.weight_files
        if name not in files and name in (EMBEDDING, LM_HEAD) and self._is_declared_tied:
            # A checkpoint may store a tied weight under either of its names.
            name = next((alias for alias in (EMBEDDING, LM_HEAD) if alias in files), name)
        if name not in files:
            raise UserError(f"{self.name} lacks the weight {name}.")
        with safe_open(files[name], "pt") as file:
            return file.get_tensor(name)

    def _has_distinct_lm_head(self) -> bool:
        """A config may declare the head tied although it differs from the embedding, as after a LoRA merge."""
        if self.adapter and not self.adapter.keeps_weights_tied:
            if {EMBEDDING, LM_HEAD} & self.adapter.factors.keys():
                return True
            replacements = self.adapter.replacements
            if EMBEDDING in replacements and LM_HEAD in replacements:
                return not torch.equal(replacements[EMBEDDING], replacements[LM_HEAD])
            if EMBEDDING in replacements or LM_HEAD in replacements:
                return True
        if not self.base.has_weight_files() or not {EMBEDDING, LM_HEAD} <= self.base.weight_files.keys():
            return False
        return not torch.equal(self._read_stored_weight(EMBEDDING), self._read_stored_weight(LM_HEAD))

    @cached_property
    def _merge_dtype(self) -> torch.dtype:
        """An fp16 base model is merged in fp32, since only rounding to bf16 is unbiased."""
        dtype = self._dtype or self._read_stored_weight("model.norm.weight").dtype
        return dtype if dtype == torch.bfloat16 else torch.float32

    def _own_config(self) -> Any:
        config = copy.deepcopy(self.config)
        if self.scalar_head:
            config.num_labels, config.architectures = 1, [self.family.name + SCALAR_CLASS]
        return config

    def _check_config(self) -> None:
        config = self.config
        self._is_declared_tied = getattr(config, "tie_word_embeddings", False)
        if self.adapter and self.adapter.is_classifier:
            if SCALAR_HEAD not in self.adapter.replacements and SCALAR_HEAD not in self.base.weight_files:
                raise UserError(f"{self.name} has task_type=SEQ_CLS, but no {SCALAR_HEAD}.")
            config.architectures = [self.family.name + SCALAR_CLASS]
        if self.adapter and EMBEDDING in self.adapter.replacements:
            config.vocab_size = len(self.adapter.replacements[EMBEDDING])
        refuse_unsupported(config, ("ForCausalLM", *[SCALAR_CLASS] * self.scalar_head))
        config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @cached_property
    def _layout(self) -> Any:
        """The transformers model, with no memory behind its weights."""
        kind = AutoModelForSequenceClassification if self.scalar_head else AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(self._own_config())


def _name_shards(folder: Path, shards: list[list[str]], total_bytes: int) -> None:
    if len(shards) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}))


def _as_stored(name: str, shape: torch.Size) -> list[tuple[str, torch.Size]]:
    """In memory transformers stacks a layer's experts. In files, and for every engine, each has weights of its own."""
    layer, is_stacked, projections = name.partition(".experts.")
    if not is_stacked:
        return [(name, shape)]
    parts, (experts, rows, columns) = projections.removesuffix("_proj").split("_"), shape
    own = torch.Size([rows // len(parts), columns])
    return [(f"{layer}.experts.{expert}.{part}_proj.weight", own) for expert in range(experts) for part in parts]
