"""Opening a model, and what other libraries read from its export."""

import json
import selectors
import shutil
import socket
from fnmatch import fnmatch
from pathlib import Path

import oracle
import pytest
import runs
import tiny
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers
from transformers import AutoConfig, AutoTokenizer

from nemo_rlhf import model_files
from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.export import export
from nemo_rlhf.cli.export_schema import ExportConfig
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.template_defaults import add_template_defaults, remove_template_defaults

FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
MESSAGES = [{"role": "user", "content": "hello"}]


class FakeHub:
    """One repository with two commits, in the place of `snapshot_download`."""

    def __init__(self, directory):
        self.directory = directory
        self.refs = {"main": FIRST_COMMIT, "v2": SECOND_COMMIT}
        tiny.write_model(directory / "remote" / FIRST_COMMIT)
        tiny.write_model(directory / "remote" / SECOND_COMMIT, seed=1)

    def download_snapshot(self, repository, revision, allow_patterns, local_files_only=False):
        commit = self.refs.get(revision or "main", revision)
        snapshot = self.directory / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in (self.directory / "remote" / commit).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns) and not (snapshot / path.name).exists():
                shutil.copy(path, snapshot)
        return str(snapshot)

    def read_weights(self, commit):
        return load_file(self.directory / "remote" / commit / "model.safetensors")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.setattr(model_files, "snapshot_download", hub.download_snapshot)
    return hub


def read_json(path):
    return json.loads(Path(path).read_text())


def export_weights(source, directory):
    directory.mkdir()
    source.export(source.weights(), source.eos_token_ids, directory)
    return directory


def test_large_hub_timeouts_are_accepted_by_selector(hub, monkeypatch):
    names = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    for name in names:
        monkeypatch.setattr(constants, name, 10**9)
    ModelFiles("owner/model")
    reader, writer = socket.socketpair()
    with reader, writer, selectors.DefaultSelector() as selector:
        selector.register(writer, selectors.EVENT_WRITE)
        assert all(selector.select(getattr(constants, name)) for name in names)


def test_weights_come_from_commit_of_config(hub, files):
    model = ModelFiles("owner/model")
    hub.refs["main"] = SECOND_COMMIT
    assert {path.parent.name for path in model.weight_files.values()} == {FIRST_COMMIT}
    tagged = Pretrained("owner/model", revision="v2")
    assert tagged.revision == SECOND_COMMIT
    torch.testing.assert_close(dict(tagged.weights()), hub.read_weights(SECOND_COMMIT))
    with pytest.raises(UserError, match="at revision v3"):
        ModelFiles("owner/model", revision="v3")
    with pytest.raises(UserError, match="is a local path"):
        ModelFiles(str(files / "model"), revision="v2")


def test_resume_export_and_branch_reuse_recorded_commit(hub, world, files, tmp_path):
    def read_recorded_commit(run):
        return yaml.safe_load((run / "config.yaml").read_text())["model_revision"]

    settings = "model.path=owner/model model.revision=v2 model.lora_rank=2 trainer.max_iterations=1"
    run = tmp_path / "run"
    runs.train(world, files, run, f"{settings} trainer.max_steps=1")
    hub.refs["v2"] = FIRST_COMMIT
    runs.train(world, files, run, settings)
    assert read_recorded_commit(run) == SECOND_COMMIT
    assert read_json(run / "model/adapter/adapter_config.json")["revision"] == SECOND_COMMIT

    export(str(run), load_config(ExportConfig, ["checkpoint=latest", f"output={tmp_path}/export/model"]), world)
    torch.testing.assert_close(runs.weights(tmp_path / "export"), runs.weights(run), atol=0, rtol=0)

    branch_settings = f"{settings} trainer.max_iterations=2 trainer.max_steps=1 branch.run={run} branch.iteration=1"
    runs.train(world, files, tmp_path / "branch", branch_settings)
    assert read_recorded_commit(tmp_path / "branch") == SECOND_COMMIT
    with pytest.raises(UserError, match=r"the contents of model\.path"):
        runs.train(world, files, run, f"{settings} model.revision={FIRST_COMMIT}")


@pytest.mark.parametrize("stored_head", ["distinct", "equal", "only"])
def test_head_is_untied_only_if_it_differs(tmp_path, stored_head):
    directory = Path(tiny.write_model(tmp_path / "model"))
    weights = load_file(directory / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = embedding.clone()
    if stored_head == "distinct":
        weights["lm_head.weight"][-1] += 1
    if stored_head == "only":
        del weights["model.embed_tokens.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, directory / "new", {"format": "pt"})
    (directory / "new").replace(directory / "model.safetensors")

    source = Pretrained(str(directory))
    exported = export_weights(source, tmp_path / "export")
    is_tied = stored_head != "distinct"
    assert source.config_file()["tie_word_embeddings"] == is_tied
    assert read_json(exported / "config.json")["tie_word_embeddings"] == is_tied
    torch.testing.assert_close(oracle.load(exported).state_dict(), oracle.load(directory).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 5e5}, tiny.LLAMA3_ROPE, tiny.YARN])
def test_export_has_rope_in_both_formats(tmp_path, rope):
    source = Pretrained(tiny.write_model(tmp_path / "model", rope_parameters=dict(rope)))
    exported = export_weights(source, tmp_path / "export")
    export(source.path, load_config(ExportConfig, [f"output={tmp_path}/copy"]), None)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    for config in (read_json(exported / "config.json"), read_json(tmp_path / "copy/config.json"), source.config_file()):
        assert config["rope_theta"] == rope["rope_theta"]
        assert config.get("rope_scaling") == (None if rope["rope_type"] == "default" else scaling)
        assert config["rope_parameters"] == rope
    assert AutoConfig.from_pretrained(exported).rope_parameters == rope
    assert read_json(exported / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_export_has_expert_count_in_both_formats(tmp_path):
    source = Pretrained(tiny.write_model(tmp_path / "model", **tiny.FAMILIES["qwen3_moe"]))
    exported = export_weights(source, tmp_path / "export")
    assert read_json(exported / "config.json")["num_experts"] == AutoConfig.from_pretrained(exported).num_experts == 4


def test_byte_level_tokenizer_declared_as_llama_preserves_spaces(tmp_path):
    directory = Path(tiny.write_model(tmp_path / "model"))
    config = read_json(directory / "tokenizer_config.json") | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    text = "hello there,  4 times\n"
    expected = Tokenizer.from_file(str(directory / "tokenizer.json")).encode(text).ids
    source = Pretrained(str(directory))
    for tokenizer in (source.tokenizer, AutoTokenizer.from_pretrained(export_weights(source, tmp_path / "export"))):
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == text


def test_lossy_tokenizer_is_rejected_except_for_reward_models(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    directory = tiny.write_model(tmp_path, tokenizer)
    ModelFiles(directory, "rewards")
    with pytest.raises(UserError, match=r"does not preserve text.*Helloworld"):
        Pretrained(directory)


@pytest.mark.parametrize("value", [False, True, -3, 0.5, 'a "b" \\ %} {{ é 🙂\n'])
def test_template_default_renders_like_argument(value):
    def render(template, **arguments):
        return tokenizer.apply_chat_template(MESSAGES, chat_template=template, tokenize=False, **arguments)

    tokenizer = tiny.byte_tokenizer()
    original = "\n {% macro show() %}{{ mode | tojson }}{% endmacro %}{{ show() }} {{ mode is defined }}"
    template = add_template_defaults(original, {"mode": value})
    assert render(template) == render(original, mode=value)
    assert render(template, mode="other") == render(original, mode="other")
    assert add_template_defaults(template, {"mode": 7}) == add_template_defaults(original, {"mode": 7})
    assert remove_template_defaults(template, ["mode"]) == original


def test_exported_template_defaults_to_training_arguments(world, files, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = (
        "{% if enable_thinking is defined and not enable_thinking %}Brief.{% endif %}" + tiny.CHATML
    )
    base = tiny.write_model(tmp_path / "base", tokenizer)
    settings = f"model.path={base} model.chat_template_kwargs.enable_thinking=false model.lora_rank=2"
    runs.train(world, files, tmp_path / "run", settings)
    expected = tokenizer.apply_chat_template(MESSAGES, tokenize=False, enable_thinking=False)
    for directory in ("model", "model/adapter", "iteration_1/model"):
        exported = AutoTokenizer.from_pretrained(tmp_path / "run" / directory)
        assert exported.apply_chat_template(MESSAGES, tokenize=False) == expected
        assert "Brief." not in exported.apply_chat_template(MESSAGES, tokenize=False, enable_thinking=True)

    # Reusing samples requires that the parent's export has the same template as the parent.
    settings += f" branch.run={tmp_path}/run branch.iteration=1 branch.reuse_samples=true trainer.max_steps=1"
    runs.train(world, files, tmp_path / "branch", settings)
