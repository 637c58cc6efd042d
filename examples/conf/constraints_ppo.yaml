defaults:
  - ppo
  - task: constraints
  - _self_

critic:
  lr: 5.0e-5
