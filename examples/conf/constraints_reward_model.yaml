defaults:
  - reward_model
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: results/online-data/contrasts.jsonl
  validation: results/online-data/validation_pairs.jsonl

optim:
  lr: 1.0e-4
  betas: [0.9, 0.99]
  warmup_steps: 3

trainer:
  global_batch_size: 8
