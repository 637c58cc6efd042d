"""Adds to the files that transformers 5 writes the fields that transformers 4, and engines built on it, read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

type JsonObject = dict[str, Any]


def add_v4_config_fields(config: JsonObject) -> JsonObject:
    """Without `rope_theta` and `rope_scaling`, transformers 4 silently uses its default RoPE."""
    fields: JsonObject = {}
    if config.get("dtype"):
        fields["torch_dtype"] = config["dtype"]
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        fields["num_experts"] = config["num_local_experts"]
    scaling = dict(config.get("rope_parameters") or {})
    # transformers 5 prefers a `rope_scaling` that is already there, so the file would change its meaning.
    if "rope_theta" in scaling and not config.get("rope_scaling"):
        fields["rope_theta"] = scaling.pop("rope_theta")
        if scaling.get("rope_type", scaling.get("type", "default")) != "default":
            fields["rope_scaling"] = scaling
    return config | fields


def add_v4_tokenizer_fields(config: JsonObject) -> JsonObject:
    """Rename what transformers 4 fails on to the names that both versions read."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config


def make_v4_compatible(directory: Path) -> None:
    """Update the model's and the tokenizer's config in `directory`, where they exist."""
    update_json_file(directory / "config.json", add_v4_config_fields)
    update_json_file(directory / "tokenizer_config.json", add_v4_tokenizer_fields)


def update_json_file(path: Path, update: Callable[[JsonObject], JsonObject]) -> None:
    if not path.is_file():
        return
    original = json.loads(path.read_bytes())
    if (updated := update(original)) != original:
        path.write_text(json.dumps(updated, indent=2, sort_keys=True) + "\n")
