# Model-labelled, from the fix in commit 5469e54.
rationale: |
  The extension installs in a database of any encoding. One such as LATIN1 cannot store what models write, so
  agents fail later, far from the cause. The install should refuse all but UTF8 and SQL_ASCII.
should_flag: true
occurrences:
  - occurrence_id: occ-0
    files:
      sql/00_schemas.sql:
        - [5, 14]
    graders_match_only_if_reported_on: [sql/00_schemas.sql]
