# `make demo`: a short version of the experiment, with one of its constraints.
defaults:
  - experiment
  - _self_

data:
  train: results/demo-data/train.jsonl
  seed: results/demo-data/seed.jsonl
  validation: results/demo-data/validation.jsonl
  judge_validation: null
  prompts_per_iteration: 48

judge:
  num_judgments: 1
  temperature: 0

trainer:
  max_iterations: 2

exp_manager:
  explicit_log_dir: results/demo
