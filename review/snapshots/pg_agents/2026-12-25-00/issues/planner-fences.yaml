# Model-labelled.
rationale: |
  OFFSET 0 and ORDER BY s.id + 0 look like leftovers that do nothing. Both are meant: the first keeps the
  planner from evaluating the lookups once for each use, and the second keeps it off the primary key's index.
should_flag: false
occurrences:
  - occurrence_id: occ-0
    files:
      sql/22_status.sql:
        - [41, 41]
        - [51, 51]
    graders_match_only_if_reported_on: [sql/22_status.sql]
