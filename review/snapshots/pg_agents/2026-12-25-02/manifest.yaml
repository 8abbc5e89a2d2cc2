source:
  vcs: local
  root: code
split: valid
bundle:
  source_commit: 3497d71486201b5a10409ba067f5f70db92cd44e
  include:
    - sql/20_identity.sql
    - sql/51_tools.sql
