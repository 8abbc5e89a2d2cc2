//! The roles that may use agents, and the worker's login.

use anyhow::ensure;
use base::secret::Secret;
use client::database::Database;
use client::terminal::{Stream, Style};
use pg::{Target, params};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::args::Args;

/// The path that a role starts with in this database: the most specific setting, or else the server's.
const SEARCH_PATH: &str = "
    SELECT coalesce(
        (SELECT substr(setting, length('search_path=') + 1)
         FROM pg_db_role_setting s, unnest(s.setconfig) setting
         WHERE starts_with(setting, 'search_path=') AND s.setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = $1))
           AND s.setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
         ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
        ($servers_path),
        (SELECT boot_val FROM pg_settings WHERE name = 'search_path'))";
const PATH_IN_FILE: &str =
    "SELECT f.setting FROM pg_file_settings f WHERE f.name = 'search_path' AND f.applied";
/// Only a superuser may read the file. This session began with the same path, unless its role has its own.
const OWN_FIRST_PATH: &str = "
    SELECT reset_val FROM pg_settings WHERE name = 'search_path' AND NOT EXISTS (
        SELECT FROM pg_db_role_setting s, unnest(s.setconfig) setting
        WHERE starts_with(setting, 'search_path=') AND pg_get_userbyid(s.setrole) = session_user)";
const MAY_ALTER: &str = "
    SELECT me.rolsuper OR r.oid = me.oid OR me.rolcreaterole AND NOT r.rolsuper
           AND (current_setting('server_version_num')::int < 160000 OR pg_has_role(r.oid, 'MEMBER WITH ADMIN OPTION'))
    FROM pg_roles r, pg_roles me WHERE r.rolname = $1 AND me.rolname = current_user";

pub async fn add_members(db: &Database, args: &Args, done: &mut Vec<String>) -> anyhow::Result<()> {
    let me: String = db.value("SELECT current_user::text", params![]).await?;
    let mut members: Vec<_> = args.members().collect();
    if members.is_empty() && !args.upgrade {
        members.push((&me, "agents_user"));
    }
    for (role, group) in members {
        ensure!(exists(db, role).await?, "there is no role \"{role}\"; make it with CREATE ROLE first");
        db.script(&format!("GRANT {group} TO {}", escape_identifier(role))).await?;
        done.push(match extend_search_path(db, role).await? {
            true => format!("{role} is a member of {group}, with the schema agents on its search_path."),
            false => format!("{role} is a member of {group}. You may not alter it, so it must add agents to its own search_path."),
        });
    }
    Ok(())
}

async fn exists(db: &Database, role: &str) -> anyhow::Result<bool> {
    db.value("SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = $1)", params![role]).await
}

/// Returns false if we may not alter that role.
async fn extend_search_path(db: &Database, role: &str) -> anyhow::Result<bool> {
    let is_superuser: bool = db.value("SELECT current_setting('is_superuser')::bool", params![]).await?;
    let servers_path = if is_superuser { PATH_IN_FILE } else { OWN_FIRST_PATH };
    let path: String = db.value(&SEARCH_PATH.replace("$servers_path", servers_path), params![role]).await?;
    if path.split(',').any(|schema| schema.trim().trim_matches('"') == "agents") {
        return Ok(true);
    }
    if !db.value::<bool>(MAY_ALTER, params![role]).await? {
        return Ok(false);
    }
    let path = if path.trim().is_empty() { "agents".to_owned() } else { format!("{path}, agents") };
    let database: String = db.value("SELECT quote_ident(current_database())", params![]).await?;
    // The role wrote that path itself, so it is passed as a value and never as SQL.
    db.execute("SELECT set_config('search_path', $1, true)", params![path]).await?;
    db.script(&format!(
        "ALTER ROLE {} IN DATABASE {database} SET search_path FROM CURRENT;
         SET LOCAL search_path = pg_catalog, pg_temp",
        escape_identifier(role)
    ))
    .await?;
    Ok(true)
}

pub struct WorkerLogin {
    role: String,
    target: Target,
    /// Set if the password is new.
    url: Option<String>,
    has_tls: bool,
}

pub async fn prepare_worker(
    db: &Database,
    args: &Args,
    is_plain: bool,
) -> anyhow::Result<Option<WorkerLogin>> {
    let (role, is_new) = (escape_identifier(&args.worker), !exists(db, &args.worker).await?);
    // An upgrade leaves the logins as they are, and the worker's may have any name.
    if is_new && args.upgrade {
        return Ok(None);
    } else if is_new {
        db.script(&format!("CREATE ROLE {role}")).await?;
    }
    if is_new && is_plain {
        // Only a member may end a frozen worker's session, which may be holding locks.
        db.script(&format!("GRANT {role} TO agents_owner")).await?;
    }
    db.script(&format!("GRANT agents_worker TO {role}")).await?;
    let (target, mut url) = (Target::parse(None)?, None);
    if is_new || args.new_password {
        let password = Secret::random();
        target.learn_login_rules(&db.0).await?;
        // Hashed here where the server allows, and kept out of the statement, which `log_statement = ddl` would log.
        let stored = match target.login_rules().needs_plain_text {
            true => password.expose().to_owned(),
            false => postgres_protocol::password::scram_sha_256(password.expose().as_bytes()),
        };
        let alter = format!("ALTER ROLE {role} LOGIN PASSWORD {}", escape_literal(&stored));
        db.execute("SELECT set_config('agents.statement', $1, false)", params![alter]).await?;
        db.script("DO $$ BEGIN EXECUTE current_setting('agents.statement'); END $$; RESET agents.statement")
            .await?;
        url = Some(target.url_for(&args.worker, &password));
    }
    let has_tls = db.value("SELECT current_setting('ssl')::bool", params![]).await?;
    Ok(Some(WorkerLogin { role: args.worker.clone(), target, url, has_tls }))
}

impl WorkerLogin {
    pub fn show(self) {
        let WorkerLogin { role, target, url, has_tls } = self;
        if let Some(url) = url {
            Stream::Err.say(format!("{} is the worker's login. Its password is shown only now:", role));
            Stream::Out.say(format!("DATABASE_URL={url}"));
            let left_out = target.left_out_of(&url).join(", ");
            if !left_out.is_empty() {
                Stream::Err.say(format!("That URL lacks your {left_out}, since it is for another role, over TCP. Add what the worker needs."));
            }
        } else {
            Stream::Err.say(format!("{} is the worker's login, and keeps its password.", role));
        }
        if target.is_remote() && !has_tls {
            Stream::Err.say("The server has ssl = off. Turn it on, since the worker's URL requires TLS.");
        }
        let database = escape_identifier(target.database());
        let kind = if target.is_remote() { "hostssl" } else { "host" };
        Stream::Err.line(&[Style::Dim.of(format!(
            "pg_hba.conf must let the worker and its agents in, with a line such as:\n  {kind} {database} \
         {},+agents_agent WORKER_ADDRESS/32 scram-sha-256\nThen start `pg-agents worker` with that URL and a \
         provider's key, and run `pg-agents doctor`.",
            role
        ))]);
    }
}
