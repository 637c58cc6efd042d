#!/usr/bin/env bash
# Meta-Rewarding at PP2. Then a branch pairs its samples again without judge pairs, and the report compares the two.
source "$(dirname "$0")/common.sh"

# A random model writes no cue, but now and then a digit.
launch 2 examples/train_meta_rewarding.py model.path="$WORK/model" model.pipeline_model_parallel_size=2 \
    data.train="$WORK/prompts.jsonl" data.validation="$WORK/sft.jsonl" generation.max_new_tokens=6 \
    judge.template="$WORK/judge.jinja" "judge.parser=([0-5])" judge.max_new_tokens=20 judge.min_accuracy=0 \
    meta_judge.score=sampled "meta_judge.labels=[1,2]" "meta_judge.parser=([12])" meta_judge.max_new_tokens=40 \
    algorithm.drop_cut_off=false algorithm.min_margin=0 algorithm.judge_pair_share=0.5 optim.lr=1e-3 \
    trainer.max_iterations=1 trainer.max_epochs=3 "${ROLLOUT[@]}" exp_manager.explicit_log_dir="$WORK/meta"

nemo-rlhf train meta_rewarding --config-path "$WORK/meta" --config-name config model.pipeline_model_parallel_size=1 \
    branch.run="$WORK/meta" branch.iteration=0 branch.reuse_samples=true algorithm.judge_pair_share=0 \
    exp_manager.explicit_log_dir="$WORK/plain"

nemo-rlhf report "$WORK/plain" "$WORK/meta" output="$WORK/both.html" csv="$WORK/both.csv"

python - "$WORK" <<'PYTHON'
import csv
import math
import os
import sys
from pathlib import Path

import tiny
from pytest import approx

work = Path(sys.argv[1])
meta, plain = (tiny.read_rows(work / run / "iteration_1/pairs.jsonl") for run in ("meta", "plain"))
judge_pairs = [pair for pair in meta if pair["kind"] == "judge"]
assert judge_pairs and all(pair["chosen_rating"] > pair["rejected_rating"] for pair in judge_pairs)
assert [pair["chosen"] for pair in meta[len(judge_pairs) :]] == [pair["chosen"] for pair in plain]

steps = [row for row in tiny.read_rows(work / "meta/metrics.jsonl") if "train/loss" in row]
assert steps[0]["train/batch_size"] == len(meta)
assert steps[0]["train/loss"] == approx(math.log(2), abs=float(os.environ["TOLERANCE"]))
assert steps[-1]["train/loss"] < 0.6, steps

rows = [row for row in csv.DictReader((work / "both.csv").open()) if row["minus_run"] == "plain"]
assert [float(row["value"]) for row in rows if row["metric"] == "replies/score"] == [0]
PYTHON
