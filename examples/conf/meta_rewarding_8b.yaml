defaults:
  - meta_rewarding
  - paper: meta_rewarding
  - cluster: 8b
