"""An archive's tokenizer as one of transformers', with the chat format in which NeMo talks to the model."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import LlamaTokenizer

from nemo_rlhf.errors import UserError
from nemo_rlhf.hub_timeouts import clamp_hub_timeouts
from nemo_rlhf.nemo_archive.architecture import section
from nemo_rlhf.nemo_archive.layout import TOKENIZER
from nemo_rlhf.tokenizer_loading import load_tokenizer

REMEDY = "Name the tokenizer yourself: nemo-rlhf export ARCHIVE output=FOLDER tokenizer=HUB_ID_OR_FOLDER"
PROBE = "The quick brown fox asked:  what's 1024 × 3.5?\n\n\tﬁn, Ünï 日本 🙂"
NEMO_MARKERS = {
    "system_turn_start": "<extra_id_0>",
    "turn_start": "<extra_id_1>",
    "end_of_turn": "\n",
    "end_of_name": "\n",
}
NEMO_CHAT = """\
{{- system_turn_start + "System" + end_of_name -}}
{{- (messages[0].content if messages[0].role == "system" else "") + end_of_turn -}}
{%- for message in messages if message.role in ("user", "assistant") -%}
    {{- turn_start + message.role | capitalize + end_of_name + message.content + end_of_turn -}}
{%- endfor -%}
{{- turn_start + "Assistant" + end_of_name if add_generation_prompt else "" -}}
"""


def tokenizer_of(folder: Path, nemo: dict[str, Any], chosen: str | None) -> Any:
    """`chosen` is the user's own choice, as a Hub id or a folder."""
    settings = section(nemo, "tokenizer")
    if chosen:
        tokenizer = _from_transformers(chosen)
    elif (folder / TOKENIZER).is_dir():
        return _from_transformers(str(folder / TOKENIZER))
    elif extras := [key for key in ("special_tokens", "additional_special_tokens") if settings.get(key)]:
        raise UserError(f"it changes its tokenizer with tokenizer.{extras[0]}. {REMEDY}")
    elif settings.get("library") == "huggingface" and isinstance(settings.get("type"), str):
        tokenizer = _from_transformers(settings["type"])
    elif settings.get("library") == "sentencepiece" and isinstance(settings.get("model"), str):
        tokenizer = _from_sentencepiece(folder / Path(settings["model"].removeprefix("nemo:")).name)
    else:
        raise UserError(f"its tokenizer is neither SentencePiece's nor Hugging Face's. {REMEDY}")
    _set_chat_template(tokenizer, section(nemo, "data"))
    return tokenizer


def _from_transformers(name: str) -> Any:
    clamp_hub_timeouts()
    try:
        return load_tokenizer(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"the tokenizer {name} cannot be had: {cause}\n{REMEDY}") from error


def _from_sentencepiece(model: Path) -> Any:
    if not model.is_file():
        raise UserError(f"it lacks its tokenizer's file {model.name}. {REMEDY}")
    if not find_spec("sentencepiece"):
        raise UserError("its tokenizer needs SentencePiece: pip install sentencepiece protobuf")
    from sentencepiece import SentencePieceProcessor

    original = SentencePieceProcessor(model_file=str(model))
    with TemporaryDirectory() as folder:
        shutil.copyfile(model, Path(folder) / "tokenizer.model")
        tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    if len(tokenizer) != len(original) or tokenizer.encode(PROBE, add_special_tokens=False) != original.encode(PROBE):
        raise UserError(f"its SentencePiece model is not of Llama's kind, and would split text differently. {REMEDY}")
    return tokenizer


def _set_chat_template(tokenizer: Any, data: dict[str, Any]) -> None:
    """The format in which NeMo tuned the model comes first, then the tokenizer's own, then NeMo's default."""
    recorded = section(data, "chat_prompt_tokens") if data.get("chat") else {}
    markers = {key: recorded.get(key, default) for key, default in NEMO_MARKERS.items()}
    # With no marker to start a turn, the speakers' names in the data were the markers, and those are not recorded.
    if not markers["turn_start"] or (tokenizer.chat_template and not recorded):
        return
    if not all(isinstance(marker, str) for marker in markers.values()):
        raise UserError("its data.chat_prompt_tokens are not all text.")
    lines = [f"{{%- set {key} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for key, text in markers.items()]
    tokenizer.chat_template = "".join(lines) + NEMO_CHAT
    vocabulary = tokenizer.get_vocab()
    starts = [markers["system_turn_start"], markers["turn_start"]]
    tokenizer.add_tokens([marker for marker in starts if marker in vocabulary], special_tokens=True)
