# Model-labelled, from the fix in commit 42a9f88.
rationale: |
  An idempotency key is looked up by owner, end user and spawner, whether or not the spawn is sealed. An agent
  can first spawn an ordinary child under the key that its owner's function uses. That function then gets this
  child, which the agent controls, in the place of a sealed one.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/36_spawn.sql:
        - [157, 163]
        - [177, 184]
    graders_match_only_if_reported_on: [sql/36_spawn.sql]
