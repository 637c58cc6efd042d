# The main settings of Self-Rewarding, at their defaults. `--help` lists all of them.
model:
  path: ???
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1

data:
  train: ???
  validation: null
  seed: null
  prompts_per_iteration: null

generation:
  engine: auto
  num_responses: 4
  max_new_tokens: 512
  temperature: 0.7
  top_p: 0.9

judge:
  num_judgments: 3
  max_new_tokens: 256
  score: expected
  template: null
  min_accuracy: null
  calibration: auto

# A list gives one value for each iteration.
algorithm:
  loss: dpo
  beta: 0.1
  sft_weight: 0.0
  length_control: 0.0
  min_margin: 0.1
  noise_margin: 2.0

optim:
  lr: 1.0e-6
  schedule: cosine

trainer:
  max_iterations: 3
  max_epochs: 1
  max_steps: -1
  global_batch_size: 16
  precision: auto
  seed: 0

exp_manager:
  explicit_log_dir: null
