defaults:
  - grpo
  - task: constraints
  - _self_
