defaults:
  - meta_rewarding
  - paper: meta_rewarding
  - cluster: 70b
