"""Print docs/user-guide/migration.md, from the table that translates NeMo-Aligner's settings."""

import json

from nemo_rlhf.cli.aligner.table import FIXED, LAUNCH, MEANINGLESS, TRANSLATED
from nemo_rlhf.cli.config import settings_of
from nemo_rlhf.cli.methods import METHODS

INTRODUCTION = """\
# Coming from NeMo-Aligner

<!-- Written by `make docs` from nemo_rlhf/cli/aligner/table.py and tools/migration_page.py. Edit those. -->

A command line for Aligner's `train_gpt_self_rewarding.py` (branch `degert/self-rewarding-trt`) runs here with another
script's name, under torchrun or [Slurm](clusters.md):

```bash
TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file \\
    --nproc-per-node 8 examples/train_self_rewarding.py trainer.num_nodes=1 trainer.devices=8 \\
    pretrained_checkpoint.restore_from_path=llama.nemo model.data.train_ds.file_path=train.jsonl \\
    model.global_batch_size=64 model.spin.use_meta_judge=true model.spin.length_params.max_length=1024
```

The job first prints what each setting became, and names those that have no meaning here. The run's `config.yaml` holds
this library's names. You can mix the two kinds, and where both set one thing, this library's name wins.

- A setting that you leave out has this library's default. The last column below shows where Aligner's differs.
  `min_lr` and `limit_train_batches` are relative to the rate and the batch, and take Aligner's if you give none.
- Aligner's YAML files are not read. Give what you changed in yours on the command line.
- The parallel sizes, `model.sequence_parallel`, `trainer.max_time`, `exp_manager.explicit_log_dir` and the loggers'
  settings keep their names.
- The model may be [a `.nemo` archive](export.md#reading-an-archive) of a Llama. `nemo-rlhf export` writes one too.
- The rubric is another, and [the method](self-rewarding.md) has other defaults. To score and pair as Aligner does, add
  `judge.score=sampled algorithm.min_margin=0`.
"""
SETTINGS = settings_of(METHODS["meta_rewarding"])


def names(text):
    return ", ".join(f"`{name}`" for name in text.split())


def shown(value):
    return value if isinstance(value, str) else json.dumps(value)


def defaults(rule):
    return "" if rule.default is None else f"{shown(rule.default)} / {shown(SETTINGS[rule.ours.split()[0]].default)}"


def section(title, header, rows):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


print(INTRODUCTION, end="")
section(
    "Translated",
    ["Aligner", "Here", "Note", "Default there / here"],
    [(names(rule.theirs), names(rule.ours), rule.note, defaults(rule)) for rule in LAUNCH + TRANSLATED],
)
section(
    "Refused, except for these values",
    ["Aligner", "Accepted", "Why, or instead"],
    [(names(rule.theirs), names(" ".join(map(shown, rule.only))), rule.note) for rule in FIXED],
)
section("Named and ignored", ["Aligner", "Why"], [(names(rule.theirs), rule.note) for rule in MEANINGLESS])
