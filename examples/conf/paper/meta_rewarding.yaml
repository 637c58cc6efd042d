# @package _global_
# The settings of Meta-Rewarding (arXiv 2407.19594). data.seed takes its judging examples.
data:
  seed: ???
  prompts_per_iteration: 5000

generation:
  num_responses: 7
  max_new_tokens: 1024  # ours: the paper gives no limit
  temperature: 0.8
  top_p: 0.95

judge:
  calibration: never
  num_judgments: 11
  max_new_tokens: 384  # ours: room for the longest judgment that may be chosen
  score: sampled
  temperature: 0.8
  top_p: 0.95

meta_judge:
  score: sampled
  hide_scores: false

algorithm:
  beta: 0.1
  min_margin: 0
  noise_margin: 0
  length_control: [0, 0.32, 0.32, 0.4]
  judge_pair_share: [0.15, 0.15, 0]  # judge pairs in the first two iterations alone; the share is ours
  max_judgment_chars: [1100, 1000]

seed_stage:
  lr: 5.0e-8

optim:
  lr: 5.0e-6
  schedule: cosine

trainer:
  max_iterations: 4
  max_epochs: 10  # the paper then picks a checkpoint: give data.validation and trainer.select_by
  global_batch_size: 32
