# @package _global_
# The settings of Self-Rewarding (arXiv 2401.10020). data.seed takes its instruction and judging examples.
data:
  seed: ???

generation:
  num_responses: 4
  max_new_tokens: 1024  # ours: the paper gives no limit
  temperature: 0.7
  top_p: 0.9

judge:
  calibration: never
  num_judgments: 3
  score: sampled
  temperature: 0.7
  top_p: 0.9

algorithm:
  beta: 0.1
  min_margin: 0
  noise_margin: 0

seed_stage:
  lr: 5.5e-6
  global_batch_size: 16

optim:
  lr: 1.0e-6
  min_lr_ratio: 0.1

trainer:
  max_iterations: 2  # the seed stage makes the paper's M1, and these make M2 and M3
  global_batch_size: 16
  save_interval: 200
