# Model-labelled, from the fix in commit 78adda3.
rationale: |
  When the result is too long the function returns from inside the loop, and the remaining rows are never
  fetched. A SELECT that has an effect for each row is then run only in part, and commits, while the model is
  told only that the output was cut off.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/53_sql_tool.sql:
        - [19, 28]
    graders_match_only_if_reported_on: [sql/53_sql_tool.sql]
