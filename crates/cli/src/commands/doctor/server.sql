-- What the catalogue says of our roles. Any role may ask, whatever is installed.
WITH groups AS (
    SELECT name, to_regrole(name) AS role FROM unnest('{agents_user,agents_admin,agents_worker,agents_agent}'::text[]) name
), worker_logins AS (
    SELECT r.rolname, r.rolsuper OR pg_has_role(r.oid, to_regrole('agents_owner'), 'USAGE') AS rolsuper
    FROM pg_auth_members m JOIN pg_roles r ON r.oid = m.member
    WHERE m.roleid = to_regrole('agents_worker') AND r.rolcanlogin)
SELECT current_database() AS database, quote_ident(current_user) AS role,
       split_part(current_setting('server_version'), ' ', 1) AS version,
       ARRAY(SELECT name FROM groups WHERE role IS NULL) AS missing_groups,
       EXISTS (SELECT FROM groups WHERE name IN ('agents_user', 'agents_admin') AND pg_has_role(role, 'USAGE')) AS is_member,
       ARRAY(SELECT rolname FROM worker_logins) AS worker_logins,
       current_user IN (SELECT rolname FROM worker_logins) AS is_worker,
       ARRAY(SELECT rolname FROM worker_logins WHERE rolsuper) AS superuser_workers
