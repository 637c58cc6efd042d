# The main settings of PPO, at their defaults. `--help` lists all of them.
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
  num_responses: 1
  max_new_tokens: 512
  temperature: 1.0

algorithm:
  beta: 0.05
  kl_in: reward
  gamma: 1.0
  lam: 0.95
  passes: 1
  mini_batches: 1

critic:
  path: null
  lr: 1.0e-5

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
