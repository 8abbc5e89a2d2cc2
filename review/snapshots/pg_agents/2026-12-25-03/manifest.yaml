source:
  vcs: local
  root: code
split: valid
bundle:
  source_commit: f971943c0325766a0577f9c02aa4210b8cdec1a7
  include:
    - sql/53_sql_tool.sql
