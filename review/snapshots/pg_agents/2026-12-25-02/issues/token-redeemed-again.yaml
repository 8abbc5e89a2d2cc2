# Model-labelled, from the fix in commit 808afaf.
rationale: |
  named_agent redeems a token each time a tool is given it. After revoke_access, the bearer's next tool call
  with the same token silently gets the grants back, so the revocation does not hold.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/51_tools.sql:
        - [16, 19]
    graders_match_only_if_reported_on: [sql/51_tools.sql]
