#!/usr/bin/env bash
# SFT on two replicas learns seven replies by heart, in two launches. `generate` then says them, and stops.
source "$(dirname "$0")/common.sh"

SFT=(model.path="$WORK/model" data.train="$WORK/sft.jsonl" optim.lr=1e-2 trainer.max_epochs=120
    exp_manager.explicit_log_dir="$WORK/run" exp_manager.create_tensorboard_logger=false)
launch 2 examples/train_sft.py "${SFT[@]}" trainer.max_steps=60
python -m nemo_rlhf train sft "${SFT[@]}"

launch 2 -m nemo_rlhf generate model.path="$WORK/run/model" data.path="$WORK/prompts.jsonl" \
    generation.temperature=0 generation.max_new_tokens=20 "${ROLLOUT[@]}" output="$WORK/replies.jsonl"
python -m nemo_rlhf data "$WORK/sft.jsonl" > "$WORK/understood.jsonl"

python - "$WORK" <<'PYTHON'
import json
import sys
from pathlib import Path


def rows(name):
    return [json.loads(line) for line in (Path(sys.argv[1]) / name).read_bytes().splitlines()]


steps = [row for row in rows("run/metrics.jsonl") if "train/loss" in row]
assert [row["step"] for row in steps] == list(range(1, 121))
assert steps[0]["train/loss"] > 5 and steps[-1]["train/loss"] < 0.1, (steps[0], steps[-1])
replies = [(row["prompt"], row["completion"], row["finish_reason"]) for row in rows("replies.jsonl")]
assert len(replies) == 7
assert replies == [(row["prompt"], row["completion"], "stop") for row in rows("understood.jsonl")], replies
PYTHON
