# Model-labelled, from the fix in commit 42a9f88.
rationale: |
  dead_runs counts a run that this database has never known as dead, so its sandbox is removed. Such a run may
  belong to a copy of the cluster on the same machine, whose live sandboxes are then killed. Only runs that
  are known to have ended should be returned.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/47_workers.sql:
        - [101, 106]
    graders_match_only_if_reported_on: [sql/47_workers.sql]
