# The main settings of a reward model, at their defaults. `--help` lists all of them.
model:
  path: ???
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1

data:
  train: ???
  validation: null

algorithm:
  centering: 0.01

optim:
  lr: 1.0e-5
  schedule: cosine

trainer:
  max_epochs: 1
  max_steps: -1
  global_batch_size: 16
  precision: auto
  seed: 0

exp_manager:
  explicit_log_dir: null
