# Model-labelled, from the fix in commit 42a9f88.
rationale: |
  An agent's status and result come from its task with the highest id. Ids are taken at insert, so a task
  whose transaction commits late has an early id. Once that task has run, the agent still reports the result
  from before it. The last task should be the one that closed last.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/22_status.sql:
        - [49, 50]
    graders_match_only_if_reported_on: [sql/22_status.sql]
