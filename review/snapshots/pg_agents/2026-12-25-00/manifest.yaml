source:
  vcs: local
  root: code
split: train
bundle:
  source_commit: 5dd75ef1c24bca34c6822a276fe24967f23f6506
  include:
    - sql/22_status.sql
    - sql/36_spawn.sql
    - sql/47_workers.sql
