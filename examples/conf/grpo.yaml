# The main settings of GRPO, at their defaults. `--help` lists all of them.
model:
  path: ???
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1

data:
  train: ???
  validation: null

rewards: ???

generation:
  engine: auto
  num_responses: 8
  max_new_tokens: 512
  temperature: 1.0

algorithm:
  advantage: standardised
  averaging: token
  beta: 0.0
  clip_low: 0.2
  clip_high: 0.2
  passes: 1
  refit_interval: 1

optim:
  lr: 1.0e-6
  schedule: constant

trainer:
  max_epochs: 1
  max_steps: -1
  global_batch_size: 16
  precision: auto
  seed: 0

exp_manager:
  explicit_log_dir: null
