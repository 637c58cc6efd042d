#!/usr/bin/env bash
# Self-Rewarding at TP2 × PP2 with a seed stage. Then its pairs go to `train dpo`, and its model to transformers.
source "$(dirname "$0")/common.sh"

launch 4 examples/train_self_rewarding.py model.path="$WORK/model" \
    model.tensor_model_parallel_size=2 model.pipeline_model_parallel_size=2 model.sequence_parallel=true \
    data.train="$WORK/prompts.jsonl" data.seed="$WORK/sft.jsonl" data.validation="$WORK/sft.jsonl" \
    generation.max_new_tokens=8 judge.max_new_tokens=4 algorithm.drop_cut_off=false algorithm.min_margin=0 judge.min_accuracy=0 \
    "algorithm.loss=[dpo,ipo]" seed_stage.lr=1e-3 optim.lr=1e-4 trainer.max_iterations=2 trainer.max_epochs=3 \
    "${ROLLOUT[@]}" exp_manager.explicit_log_dir="$WORK/run"

launch 2 examples/train_dpo.py model.path="$WORK/run/model" data.train="$WORK/run/iteration_2/pairs.jsonl" \
    algorithm.loss=rpo_sq trainer.precision=fp32 exp_manager.explicit_log_dir="$WORK/dpo"

python - "$WORK" <<'PYTHON'
import math
import os
import sys
from pathlib import Path
from statistics import fmean

import oracle
import tiny
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

run, tolerance = Path(sys.argv[1]) / "run", float(os.environ["TOLERANCE"])
metrics = tiny.read_rows(run / "metrics.jsonl")
losses = [[row["train/loss"] for row in metrics if "train/loss" in row and row["iteration"] == n] for n in range(3)]
assert list(map(len, losses)) == [1, 3, 3], losses
assert losses[1][0] == approx(math.log(2), abs=tolerance) and losses[1][2] < losses[1][0] - 0.01, losses
assert losses[2][0] == approx(25, abs=100 * tolerance) and losses[2][2] < 24, losses  # IPO starts from (1 / 2β)²
assert max(row.get("refit/logprob_gap", 0) for row in metrics) < tolerance

model, tokenizer = oracle.load(run / "model"), AutoTokenizer.from_pretrained(run / "model")
logprobs = []
for row in tiny.read_rows(run.parent / "sft.jsonl"):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
    logprobs += oracle.logprobs(model, prompt["input_ids"], tokenizer.encode(row["completion"] + "<|im_end|>")).tolist()
assert [row["val/nll"] for row in metrics if "val/nll" in row][-1] == approx(-fmean(logprobs), abs=tolerance)

board = EventAccumulator(str(run / "tensorboard")).Reload()
assert [event.value for event in board.Scalars("train/loss")] == approx([loss for part in losses for loss in part])

gaps = [pair["chosen_score"] - pair["rejected_score"] for pair in tiny.read_rows(run / "iteration_2/pairs.jsonl")]
first_step = tiny.read_rows(run.parent / "dpo/metrics.jsonl")[0]
assert len(gaps) == 7 and min(gaps) > 0 and first_step["train/loss"] == approx(fmean(gap**2 for gap in gaps))
PYTHON
