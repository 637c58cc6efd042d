# `make experiment`: a small model learns to obey constraints from its own judgment. examples/constraints/run.py writes
# the data and runs this. Paths start from the repository's root.
defaults:
  - self_rewarding
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: results/experiment-data/train.jsonl
  seed: results/experiment-data/seed.jsonl
  validation: results/experiment-data/validation.jsonl
  judge_validation: results/experiment-data/validation_pairs.jsonl
  prompts_per_iteration: 128

seed_stage:
  lr: 1.0e-4
  global_batch_size: 8
  shuffle: false

generation:
  max_new_tokens: 40
  temperature: 0.9
  prompts_per_chunk: 64

judge:
  template: examples/constraints/judge.jinja
  num_judgments: 2
  max_new_tokens: 14

algorithm:
  sft_weight: 0.3
  min_margin: 2.5
  drop_cut_off: false

validation:
  reward: examples/constraints/task.py:passes

optim:
  lr: 5.0e-5
  schedule: linear
  min_lr_ratio: 0.15
  warmup_steps: 3
  betas: [0.9, 0.99]

trainer:
  max_iterations: 3
  max_epochs: 2
  global_batch_size: 8
  save_interval: 1000

exp_manager:
  explicit_log_dir: results/experiment
