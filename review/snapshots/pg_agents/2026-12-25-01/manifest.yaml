source:
  vcs: local
  root: code
split: train
bundle:
  source_commit: 3497d71486201b5a10409ba067f5f70db92cd44e
  include:
    - worker/src/run/logins.rs
