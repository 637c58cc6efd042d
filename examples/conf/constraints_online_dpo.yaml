defaults:
  - online_dpo
  - task: constraints
  - _self_

algorithm:
  sft_weight: 0.2
