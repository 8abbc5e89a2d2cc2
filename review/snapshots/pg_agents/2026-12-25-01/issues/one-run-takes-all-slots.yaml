# Model-labelled, from the fix in commit 808afaf.
rationale: |
  Nothing limits how many connection slots one run holds. A program with a pool of connections can take them
  all, and every other agent on the worker then waits for SQL until it ends.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      worker/src/run/logins.rs:
        - [38, 52]
    graders_match_only_if_reported_on: [worker/src/run/logins.rs]
