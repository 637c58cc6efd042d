# @package _global_
# What the runs of examples/constraints/online.py share. Paths start from the repository's root.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: results/online-data/train.jsonl
  validation: results/online-data/validation.jsonl

rewards:
  - examples/constraints/task.py:passes

generation:
  num_responses: 4
  max_new_tokens: 40
  temperature: 0.8
  prompts_per_chunk: 32

optim:
  lr: 3.0e-5
  betas: [0.9, 0.99]

trainer:
  global_batch_size: 8
  max_steps: 16

exp_manager:
  rollouts_interval: 5
