defaults:
  - self_rewarding
  - paper: self_rewarding
  - cluster: 8b
