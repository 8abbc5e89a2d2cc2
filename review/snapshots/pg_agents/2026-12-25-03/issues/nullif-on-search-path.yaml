# Model-labelled, from the fix in commit c0cef2a.
rationale: |
  The function runs under the agent's search path, and is meant to qualify every name. NULLIF looks its =
  operator up on that path, so another operator can be put in its place.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/53_sql_tool.sql:
        - [24, 24]
    graders_match_only_if_reported_on: [sql/53_sql_tool.sql]
