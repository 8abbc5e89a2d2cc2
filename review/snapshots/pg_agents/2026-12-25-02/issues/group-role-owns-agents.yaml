# Model-labelled, from the fix in commit 808afaf.
rationale: |
  identify accepts the group role agents_user itself as a caller. Any member can SET ROLE to it and own agents
  as that role, and so leave its own budget and limits behind.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/20_identity.sql:
        - [137, 147]
    graders_match_only_if_reported_on: [sql/20_identity.sql]
