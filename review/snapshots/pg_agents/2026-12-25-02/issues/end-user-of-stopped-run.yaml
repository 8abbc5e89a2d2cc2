# Model-labelled.
rationale: |
  current_end_user reads runs where its neighbours read live_runs, so it answers for a run that has been
  stopped. That is meant: many policies read NULL as no limit, so a stopped run must keep its end user.
should_flag: false
occurrences:
  - occurrence_id: occ-0
    files:
      sql/20_identity.sql:
        - [87, 89]
    graders_match_only_if_reported_on: [sql/20_identity.sql]
