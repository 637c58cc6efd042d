"""What a run writes down of itself, and by which it knows its own folder again."""

import json
from typing import Any

import torch

from nemo_rlhf.cli.config import as_plain
from nemo_rlhf.cli.engine_choice import engine_version
from nemo_rlhf.cli.model_revision import find_model_revision
from nemo_rlhf.cli.plans import Run
from nemo_rlhf.cli.rewards import list_reward_sources
from nemo_rlhf.cli.train_schemas import TrainConfig
from nemo_rlhf.data.sources import fingerprint
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.training.provenance import text_hash, versions
from nemo_rlhf.training.run_folder import FORMAT_VERSION
from nemo_rlhf.training.user_code import hash_source_files


def describe(method: str, config: TrainConfig, run: Run, templates: dict[str, str]) -> dict[str, Any]:
    """The contents of config.yaml. `sha256` identifies what each setting that names a file or a model points to."""
    session, settings = run.session, as_plain(config)
    settings["trainer"]["precision"] = "bf16" if session.dtype == torch.bfloat16 else "fp32"
    settings["model"]["max_seq_length"] = session.max_length
    initial = session.source
    if run.branch:
        initial = Pretrained(config.model.path, revision=find_model_revision(config.model, run.folder, run.branch))
    hashes = {"model.path": initial.fingerprint()} | run.fingerprints
    hashes |= {f"data.{name}": fingerprint(source, config.data) for name, source in config.data.sources.items()}
    hashes |= {f"{group}.template": text_hash(source) for group, source in templates.items()}
    hashes |= {f"code.{setting}": hash_source_files(files) for setting, files in list_reward_sources(config).items()}
    if arguments := config.model.chat_template_kwargs:
        hashes["chat.template"] = text_hash(templates["chat"] + json.dumps(arguments, sort_keys=True))
    if run.branch:
        settings["branch"]["run"], hashes["branch.run"] = str(run.branch.parent.path), session.source.fingerprint()
    if writer := settings.get("writer", {}).get("model"):
        hashes["writer.model"] = Pretrained(writer).fingerprint()
    return {
        "format_version": FORMAT_VERSION,
        "method": method,
        "started": session.today.isoformat(),
        **settings,
        "model_revision": initial.revision,
        "sha256": hashes,
        "versions": versions() | ({"engine": engine_version(run.generation.engine)} if run.generation else {}),
    }
