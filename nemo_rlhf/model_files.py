"""A model's files in Hugging Face's format, from the Hub, a folder or a `.nemo` archive."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, GenerationConfig

from nemo_rlhf.errors import UserError
from nemo_rlhf.hub_timeouts import clamp_hub_timeouts
from nemo_rlhf.nemo_archive.reading import converted, is_archive
from nemo_rlhf.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter
from nemo_rlhf.tokenizer_loading import load_tokenizer

INDEX = "model.safetensors.index.json"
METADATA_PATTERNS = ("*.json", "*.jinja", "*.model", "*.txt")
WEIGHTS_PATTERN = "model*.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")


def resolve_revision(path: str, setting: str = "model.path", revision: str | None = None) -> str | None:
    """Return the commit to which `revision` of a Hub model points, or None for a local model."""
    if not _is_local(path):
        return _download(path, f"{setting}={path}", revision, METADATA_PATTERNS).name
    if revision:
        raise UserError(f"model.revision={revision} applies to a Hub id, but {setting}={path} is a local path.")
    return None


class ModelFiles:
    """Opening one reads its config and tokenizer. The weights are fetched only when they are asked for.

    A PEFT adapter takes its config from its base model, and also its tokenizer unless it has one.
    """

    def __init__(self, path: str, setting: str = "model.path", revision: str | None = None) -> None:
        self.path, self.name = path, f"{setting}={path}"
        given = Path(path).expanduser()
        self._local = converted(given, self.name) if is_archive(given) else given if given.is_dir() else None
        self.revision = resolve_revision(path, setting, revision)
        """The Hub commit from which every file is read, or None for a local model."""
        self.folder = folder = self._fetch(*METADATA_PATTERNS)
        self.adapter = self._read_adapter()
        self.base: ModelFiles = self._open_base_model(self.adapter) if self.adapter else self
        """The model that has the config and the weight files: this one, unless it is an adapter."""
        if not (self.base.folder / "config.json").is_file():
            raise UserError(f"{self.name} has no config.json, so it is not a model in Hugging Face's format.")
        self.tokenizer_source = self if any((folder / name).is_file() for name in TOKENIZER_FILES) else self.base
        try:
            self.config = AutoConfig.from_pretrained(self.base.folder, trust_remote_code=False)
            self._check_config()
            self.tokenizer = load_tokenizer(self.tokenizer_source.folder, self.config)
            if self.tokenizer_source is not self and (folder / "chat_template.jinja").is_file():
                self.tokenizer.chat_template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
            self.generation_config = self._read_generation_config()
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.name}: {error}") from error

    @property
    def eos_token_ids(self) -> set[int]:
        named = (source.eos_token_id for source in (self.config, self.generation_config, self.tokenizer))
        return {token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}

    def write_generation_config(self, folder: Path, stop_ids: Iterable[int]) -> None:
        settings = self.generation_config.to_diff_dict() | {"eos_token_id": sorted(stop_ids)}
        settings.pop("_from_model_config", None)
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))

    def fingerprint(self) -> str:
        """A hash that tells models apart without reading them whole: config, tokenizer, each weight's first row."""
        digest = hashlib.sha256()
        for pattern in ("config.json", "generation_config.json", "tokenizer*", "chat_template.jinja"):
            for path in sorted(filter(Path.is_file, self.folder.glob(pattern))):
                digest.update(path.read_bytes())
        if self.adapter:
            digest.update(self.base.fingerprint().encode() + self.adapter.compute_digest())
            return digest.hexdigest()
        for name, path in sorted(self.weight_files.items()):
            with safe_open(path, "pt") as file:
                weight = file.get_slice(name)
                digest.update((weight[:1] if len(weight.get_shape()) > 1 else weight[...]).float().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        if self.adapter:
            raise UserError(
                f"{self.name} is a PEFT adapter, but a merged model is required here. "
                f"Write one with: nemo-rlhf export {self.path} output=DIRECTORY"
            )
        folder = self._fetch(WEIGHTS_PATTERN)
        paths = [folder / "model.safetensors"]
        if not paths[0].is_file() and (folder / INDEX).is_file():
            paths = [folder / name for name in set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())]
        files: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {path.name} of {self.name}: {error}") from error
        return files

    def has_weight_files(self) -> bool:
        return any(self._fetch(WEIGHTS_PATTERN).glob(WEIGHTS_PATTERN))

    def _read_adapter(self) -> PeftAdapter | None:
        if not (self.folder / ADAPTER_CONFIG).is_file():
            return None
        has_adapter_weights = (self._fetch(ADAPTER_WEIGHTS) / ADAPTER_WEIGHTS).is_file()
        if not (self.folder / INDEX).is_file() and not self.has_weight_files():
            return PeftAdapter(self.folder, self.name)
        if has_adapter_weights:
            raise UserError(
                f"{self.name} has both a model's weights and {ADAPTER_WEIGHTS}, and the adapter may or may not be "
                "merged already. Copy either the model's files or the adapter's to a directory of their own."
            )
        return None

    def _open_base_model(self, adapter: PeftAdapter) -> "ModelFiles":
        setting = "base_model_name_or_path"
        try:
            if _is_local(adapter.base_path):
                return _BaseModelFiles(adapter.base_path, setting)
            return _BaseModelFiles(adapter.base_path, setting, adapter.base_revision)
        except UserError as error:
            raise UserError(f"Cannot open the base model in the {ADAPTER_CONFIG} of {self.name}: {error}") from error

    def _read_generation_config(self) -> GenerationConfig:
        for directory in (self.folder, self.base.folder):
            if (directory / "generation_config.json").is_file():
                return GenerationConfig.from_pretrained(directory)
        return GenerationConfig.from_model_config(self.config)

    def _check_config(self) -> None:
        """Any architecture will do."""

    def _fetch(self, *patterns: str) -> Path:
        return self._local or _download(self.path, self.name, self.revision, patterns)


class _BaseModelFiles(ModelFiles):
    def _open_base_model(self, adapter: PeftAdapter) -> ModelFiles:
        raise UserError(f"{self.name} is itself a PEFT adapter. Merge it first with `nemo-rlhf export`.")


def _is_local(path: str) -> bool:
    expanded = Path(path).expanduser()
    return is_archive(expanded) or expanded.is_dir()


def _download(repository: str, name: str, revision: str | None, patterns: Iterable[str]) -> Path:
    """Return the snapshot directory, whose name is the commit."""
    clamp_hub_timeouts()
    try:
        # Without local_files_only, huggingface_hub 1.33 lists a commit's files over the network even in offline mode.
        directory = snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), local_files_only=is_offline_mode()
        )
        return Path(directory)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        at_revision = f" at revision {revision}" if revision else ""
        raise UserError(f"{name} is not a folder, and the Hub did not give it{at_revision}: {cause}") from error
