import logging
import runpy
import sys
from pathlib import Path
from unittest import mock

import nemo_fixture as nemo
import pytest
import runs
import tiny
from huggingface_hub import constants
from ranks import on_ranks

from nemo_rlhf.cli import main
from nemo_rlhf.cli.aligner.table import TRANSLATED, rule_for
from nemo_rlhf.cli.aligner.translation import translate
from nemo_rlhf.cli.config import load_config, settings_of
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.train import train
from nemo_rlhf.errors import UserError

ROOT = Path(__file__).parents[2]
REQUIRED = "pretrained_checkpoint.restore_from_path=m model.data.train_ds.file_path=007"
# The settings of the command in Aligner's guide.
GUIDE = """
    trainer.num_nodes=1 trainer.devices=1 model.micro_batch_size=1 model.global_batch_size=4
    pretrained_checkpoint.restore_from_path={0}/llama.nemo
    model.data.train_ds.file_path={1}/sft.jsonl model.data.validation_ds.file_path={1}/sft.jsonl
    exp_manager.create_wandb_logger=false exp_manager.wandb_logger_kwargs.project=p
    exp_manager.wandb_logger_kwargs.name=n exp_manager.explicit_log_dir={0}/run
    ++model.sequence_parallel=false ++model.apply_rope_fusion=false
    trainer.self_rewarding.max_iterations=2 trainer.self_rewarding.max_epochs=1
    model.spin.ref_policy_kl_penalty=0.1 model.spin.use_meta_judge=false
    model.spin.length_params.max_length=4 model.data.train_ds.max_seq_length=4096
"""


def read(line, method="self_rewarding"):
    method, overrides, may_be_idle = translate(method, line.split(), {}, "")
    return method, load_config(METHODS[method], overrides, may_be_idle=may_be_idle)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "++model.optim.lr=4e-7 model.optim.sched.min_lr=1e-7 model.spin.length_control=[0,0.1] model.seed=3 "
            "trainer.precision=32 model.activations_checkpoint_granularity=full model.spin.meta_judge_pcnt=0.1",
            "optim.lr=4e-7 optim.min_lr_ratio=0.25 algorithm.length_control=[0,0.1] trainer.seed=3 "
            "trainer.precision=fp32 model.recompute_activations=true",
        ),
        (
            "model.spin.first_iteration_sft=True model.spin.ref_policy_kl_penalty=[1,0.2,0.3] model.optim.lr=1e-4",
            "data.seed=007 trainer.max_iterations=2 algorithm.beta=[0.2,0.3] optim.lr=1e-4 seed_stage.lr=1e-4",
        ),
        (
            "model.global_batch_size=8 trainer.self_rewarding.limit_train_batches=4 model.encoder_seq_length=4096 "
            "model.data.train_ds.max_seq_length=1900 trainer.self_rewarding.save_interval=0",
            "trainer.global_batch_size=8 data.prompts_per_iteration=32 model.max_seq_length=4096",
        ),
        (
            "trainer.self_rewarding.limit_val_batches=0 model.data.validation_ds.file_path=v",
            "data.validation=null",
        ),
        (
            "judge.temperature=0.2 model.spin.sampling_params.temperature=1 "
            "model.spin.judge_reward_regex=Pts:{{reward}}",
            r"judge.temperature=0.2 generation.temperature=1 judge.parser=Pts:([0-9]+(?:\.[0-9]+)?)",
        ),
    ],
)
def test_a_line_means_the_same_in_both_spellings(theirs, ours):
    expected = load_config(METHODS["self_rewarding"], f"model.path=m data.train=007 {ours}".split())
    assert read(f"{REQUIRED} {theirs}") == ("self_rewarding", expected)


def test_the_meta_judge_changes_the_method():
    method, config = read(f"{REQUIRED} model.spin.use_meta_judge=true model.spin.meta_judge_pcnt=0.1")
    assert (method, config.algorithm.judge_pair_share) == ("meta_rewarding", 0.1)


def test_each_setting_is_accounted_for(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nemo_rlhf"), "propagate", True)
    with caplog.at_level(logging.INFO, "nemo_rlhf"):
        read(f"{REQUIRED} model.micro_batch_size=1 model.spin.gt_reward_scale=2")
    assert "model.data.train_ds.file_path=007 -> data.train=007" in caplog.text
    assert "model.micro_batch_size=1 has no meaning here: `model.token_budget`" in caplog.text
    assert "algorithm.reward_scale has no effect" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.spin.llm_judge_prompt=Rate", r"judge\.template"),
        ("model.spin.sft_loss_weight=0.1", "their mean"),
        ("model.spin.use_meta_judge=no", "true or false"),
        ("model.optim.name=sgd", "AdamW"),
        ("trainer.precision=16-mixed", "bf16 or fp32"),
        ("trainer.self_rewarding.limit_train_batches=0.5", "number of rows"),
        ("trainer.self_rewarding.max_iterations=1 model.spin.first_iteration_sft=true", "train sft"),
        ("trainer.self_rewarding.max_iterations=many", "cannot be turned into"),
        ("model.spin.misspelt=1", r"no setting model\.spin\.misspelt"),
        ("seed_stage.lr=0.1", "no effect"),
        ("trainer.devices=8 trainer.num_nodes=2", "16 ranks(?s:.*)torchrun --nnodes 2 .* --nproc-per-node 8"),
    ],
)
def test_what_would_change_the_result_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        read(f"{REQUIRED} {setting}")


def test_devices_that_are_not_the_ranks_are_refused_with_the_torchrun_line(monkeypatch):
    line = ["examples/train_self_rewarding.py", "trainer.devices=8", "data.train=a b", "judge.server=secret"]
    monkeypatch.setattr(sys, "argv", line)
    monkeypatch.setattr(main, "_set_up_output", lambda: None)
    with mock.patch.dict("os.environ", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"), pytest.raises(SystemExit) as refusal:
        main.train_script("self_rewarding", line[0])
    assert str(refusal.value).endswith(
        "this job has 2. Start it with:\n  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d "
        "--rdzv-conf store_type=file --nproc-per-node 8 "
        "examples/train_self_rewarding.py trainer.devices=8 'data.train=a b' judge.server=..."
    )


def test_the_table_leads_to_real_settings_and_hides_none():
    ours = settings_of(METHODS["meta_rewarding"])
    assert {name for rule in TRANSLATED for name in rule.ours.split()} <= set(ours)
    assert [name for name in ours if rule_for(name)] == ["trainer.precision"]


def test_the_migration_page_is_current(capsys):
    runpy.run_path(str(ROOT / "tools/migration_page.py"))
    assert capsys.readouterr().out == (ROOT / "docs/user-guide/migration.md").read_text(), "Run `make docs`"


def run_line(world, folder, line):
    constants.HF_ASSETS_CACHE = str(folder / "cache")
    train(*read(line), world)


def test_the_guides_command_trains_an_archive_with_a_meta_judge_and_a_supervised_iteration(tmp_path, files):
    nemo.pack(nemo.lay_out(tmp_path / "llama", nemo.tensors(nemo.llama())))
    switches = "model.spin.use_meta_judge=true model.spin.first_iteration_sft=true model.spin.num_responses_to_gen=2"
    small = f"judge.template={files}/judge.jinja judge.max_new_tokens=4 meta_judge.max_new_tokens=4"
    small += " algorithm.drop_cut_off=false algorithm.min_margin=0 exp_manager.create_tensorboard_logger=false"
    on_ranks(1, run_line, tmp_path, f"{GUIDE.format(tmp_path, files)} {switches} {small} judge.min_accuracy=0")
    rows = [row for row in tiny.read_rows(tmp_path / "run/metrics.jsonl") if "train/loss" in row]
    assert [row["iteration"] for row in rows] == [0, 0, 1, 1]
    assert runs.steps_of(tmp_path / "run", "judge_pairs/count") == [3]
    assert "<extra_id_1>" in (tmp_path / "run/model/chat_template.jinja").read_text()
