"""A PEFT adapter as `model.path`, checked against PEFT."""

import json
import shutil

import oracle
import pytest
import runs
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.export import export
from nemo_rlhf.cli.export_schema import ExportConfig
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.pretrained import Pretrained

TOKEN_IDS = torch.arange(3, 30)[None]


def write_adapter(model, directory, magnitude=0.1, **options):
    """Save an adapter whose trainable tensors are all perturbed, and return PEFT's model."""
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(model, LoraConfig(**defaults | options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += magnitude * torch.randn_like(parameter)
    adapted.save_pretrained(directory)
    return adapted


def export_model(source, output):
    export(str(source), load_config(ExportConfig, [f"output={output}"]), None)
    return output


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual(TOKEN_IDS).logits, expected(TOKEN_IDS).logits, atol=1e-4, rtol=1e-4)


def update_adapter_config(directory, **fields):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def adapter_directory(files, tmp_path):
    write_adapter(oracle.load(files / "model"), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"layers.1.mlp.down_proj": 2}, "alpha_pattern": {"q_proj": 3}},
        {"layers_to_transform": [1], "modules_to_save": ["input_layernorm"], "bias": "all"},
    ],
)
def test_merged_weights_match_merge_and_unload(tmp_path, options):
    base = tiny.write_model(tmp_path / "base", family="qwen2")
    adapted = write_adapter(oracle.load(base), tmp_path / "adapter", **options)
    actual = dict(Pretrained(str(tmp_path / "adapter")).weights())
    torch.testing.assert_close(actual, dict(adapted.merge_and_unload().named_parameters()))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("options", "added_token_count", "is_tied"),
    [
        ({"target_modules": ["lm_head"]}, 0, False),
        ({"target_modules": ["embed_tokens"]}, 0, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 0, True),
        ({"modules_to_save": ["lm_head"]}, 0, False),
        ({"modules_to_save": ["embed_tokens"]}, 0, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 0, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 8, False),
        ({}, 8, True),
    ],
)
def test_adapter_on_tied_embeddings_matches_peft_logits(files, tmp_path, options, added_token_count, is_tied):
    base = oracle.load(files / "model")
    base.resize_token_embeddings(base.config.vocab_size + added_token_count, mean_resizing=False)
    adapted = write_adapter(base, tmp_path / "adapter", **options)
    merged = oracle.load(export_model(tmp_path / "adapter", tmp_path / "merged"))
    assert merged.config.tie_word_embeddings == is_tied
    assert_same_logits(merged, adapted)


def test_classifier_adapter_matches_peft_scores(files, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(files / "model", num_labels=1)
    adapted = write_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS")
    merged = export_model(tmp_path / "adapter", tmp_path / "merged")
    assert_same_logits(AutoModelForSequenceClassification.from_pretrained(merged), adapted)
    with pytest.raises(UserError, match="LlamaForSequenceClassification"):
        Pretrained(str(tmp_path / "adapter"))
    with pytest.raises(UserError, match="a merged model is required"):
        _ = ModelFiles(str(tmp_path / "adapter"), "rewards").weight_files


def test_merge_into_bf16_preserves_small_update(tmp_path):
    tiny.write_model(tmp_path / "fp32", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    shutil.copytree(tmp_path / "fp32", tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(tmp_path / "fp32", dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    name = "model.layers.0.mlp.down_proj.weight"
    initial = oracle.load(tmp_path / "base").get_parameter(name).detach()
    adapted = write_adapter(oracle.load(tmp_path / "base"), tmp_path / "adapter", magnitude=2e-4)
    expected = adapted.merge_and_unload().get_parameter(name).detach()

    def compute_retained_fraction(merged):
        return ((merged - initial) * (expected - initial)).sum() / (expected - initial).square().sum()

    merged = Pretrained(str(tmp_path / "adapter")).tensor(name)
    assert merged.dtype == torch.bfloat16
    assert compute_retained_fraction(merged) == pytest.approx(1, abs=0.05)
    assert compute_retained_fraction(expected.bfloat16()) < 0.5
    exact = Pretrained(str(tmp_path / "adapter"), dtype=torch.float32).tensor(name)
    torch.testing.assert_close(exact, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"future_option": 1}, "future_option=1"),
        ({"r": 8}, "matrices of rank 8"),
        ({"base_model_name_or_path": None}, "does not set base_model_name_or_path"),
        ({"base_model_name_or_path": "/missing/base/model"}, "Cannot open the base model"),
    ],
)
def test_unsupported_adapter_is_rejected_by_name(adapter_directory, fields, message):
    update_adapter_config(adapter_directory, **fields)
    with pytest.raises(UserError, match=message):
        Pretrained(str(adapter_directory))


def test_wrong_or_ambiguous_base_model_is_rejected(adapter_directory, tmp_path):
    for base, message in [
        (str(adapter_directory), "is itself a PEFT adapter"),
        (tiny.write_model(tmp_path / "shallow", num_hidden_layers=1), "layers.1.* not a weight of its base model"),
        (tiny.write_model(tmp_path / "wide", intermediate_size=64), r"update of shape \[32, 48\]"),
    ]:
        update_adapter_config(adapter_directory, base_model_name_or_path=base)
        with pytest.raises(UserError, match=message):
            list(Pretrained(str(adapter_directory)).weights())
    shutil.copytree(tmp_path / "wide", adapter_directory, dirs_exist_ok=True)
    with pytest.raises(UserError, match="may or may not be merged"):
        Pretrained(str(adapter_directory))


def test_fingerprint_depends_on_scale_and_base_but_not_on_base_path(adapter_directory, files, tmp_path):
    def compute_fingerprint(**fields):
        update_adapter_config(adapter_directory, **fields)
        return ModelFiles(str(adapter_directory)).fingerprint()

    original = compute_fingerprint()
    moved = shutil.copytree(files / "model", tmp_path / "moved")
    assert compute_fingerprint(base_model_name_or_path=str(moved)) == original
    assert compute_fingerprint(lora_alpha=1) != original
    other_base = tiny.write_model(tmp_path / "other", seed=1)
    assert compute_fingerprint(lora_alpha=12, base_model_name_or_path=other_base) != original


def test_lora_run_from_exported_adapter_exports_both_updates(world, files, tmp_path):
    settings = "trainer.max_steps=2 optim.lr=1e-2"
    first = tmp_path / "first/model"
    second = tmp_path / "second/model"
    runs.train(world, files, first.parent, f"{settings} model.lora_rank=2 model.chat_template=plain", "sft")
    reopened = Pretrained(str(first / "adapter"))
    torch.testing.assert_close(dict(reopened.weights()), runs.weights(first.parent))
    assert reopened.tokenizer.chat_template == ModelFiles(str(first)).tokenizer.chat_template != tiny.CHATML

    settings += f" model.path={first}/adapter model.lora_rank=3 model.lora_alpha=5 model.lora_targets=[q_proj]"
    runs.train(world, files, second.parent, settings, "sft")
    assert_same_logits(PeftModel.from_pretrained(oracle.load(files / "model"), second / "adapter"), oracle.load(second))
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(runs.weights(second.parent)[name], runs.weights(first.parent)[name])


def test_lora_run_rejects_initial_adapter_with_whole_weights(world, files, tmp_path):
    write_adapter(oracle.load(files / "model"), tmp_path / "adapter", modules_to_save=["input_layernorm"])
    with pytest.raises(UserError, match=r"changes model\.layers\.0\.input_layernorm\.weight"):
        runs.train(world, files, tmp_path / "run", f"model.path={tmp_path}/adapter model.lora_rank=2", "sft")
