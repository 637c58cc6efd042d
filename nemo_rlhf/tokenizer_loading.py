"""Loads a model's tokenizer and checks that it preserves text."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

PROBE_TEXT = "Hello world, 2 + 2 = 4.\nNext line"


def load_tokenizer(source: str | Path, config: Any = None) -> Any:
    """Prefer the declared class, unless it corrupts text that `tokenizer.json` itself preserves.

    transformers 5 rebuilds the pipeline from the declared class. A byte-level vocabulary that is declared as
    `LlamaTokenizerFast`, like that of DeepSeek-R1-Distill-Llama, then loses all whitespace.
    """
    declared = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, mistral_format=False)
    if preserves_text(declared) or (Path(source).is_dir() and not Path(source, "tokenizer.json").is_file()):
        return declared
    serialized = PreTrainedTokenizerFast.from_pretrained(source)
    return serialized if preserves_text(serialized) else declared


def round_trip_probe(tokenizer: Any) -> str:
    token_ids = tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
    return tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


def preserves_text(tokenizer: Any) -> bool:
    """A leading space is allowed, since some tokenizers add one by design."""
    return round_trip_probe(tokenizer).removeprefix(" ") == PROBE_TEXT
