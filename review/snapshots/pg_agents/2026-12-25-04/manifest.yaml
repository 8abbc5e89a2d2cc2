source:
  vcs: local
  root: code
split: test
bundle:
  source_commit: 4111a4b88dc944e28f15678257e225ae41a0a18b
  include:
    - scripts/with-docker
    - sql/00_schemas.sql
