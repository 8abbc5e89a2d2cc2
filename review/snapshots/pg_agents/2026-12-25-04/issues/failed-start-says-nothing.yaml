# Model-labelled, from the fix in commit e7088a9.
rationale: |
  If systemctl or the init script fails, set -e ends the script at once. The message that says where to look
  is printed only when the wait times out.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      scripts/with-docker:
        - [14, 26]
        - [40, 40]
    graders_match_only_if_reported_on: [scripts/with-docker]
