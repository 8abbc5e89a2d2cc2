//! `doctor`: checks each part of an installation, and says how to fix it.

mod holdups;
mod probes;
mod report;

use std::process::ExitCode;

use client::database::Database;
use client::terminal::print_json;
use pg::installed::Installed;
use pg::params;
use report::{Level, Report};
use serde::Deserialize;

use super::installation::{CORE, KIT, Mismatch, VERSION, fault};
use super::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The model to try, for at most 0.01 USD each (repeats) [default: the default model]
    #[arg(short, long)]
    model: Vec<String>,
    /// Spawn no agents, and so leave the sandbox and the providers unchecked
    #[arg(long, conflicts_with = "model")]
    no_probes: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Server {
    database: String,
    role: String,
    version: String,
    missing_groups: Vec<String>,
    is_member: bool,
    is_worker: bool,
    worker_logins: Vec<String>,
    /// Those that are superusers, or own a plain install.
    superuser_workers: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut report = Report { findings: Vec::new(), output: args.output };
    match Database::open().await {
        Ok(db) => examine(&db, &args, &mut report).await?,
        Err(error) => report.fail(
            "database",
            format!("{error:#}"),
            "Set DATABASE_URL, or PGHOST, PGUSER and PGDATABASE.",
        ),
    }
    if args.output.json {
        print_json(&serde_json::to_string(&report.findings)?);
    }
    Ok(if report.has_failure() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn examine(db: &Database, args: &Args, report: &mut Report) -> anyhow::Result<()> {
    // With no other schema on the path, objects are printed with theirs.
    db.script("BEGIN; SET LOCAL search_path = pg_catalog, pg_temp").await?;
    let server = db.row::<Server>(include_str!("server.sql"), params![]).await?;
    let exposures = db.rows::<Exposure>(include_str!("public.sql"), params![]).await?;
    db.script("COMMIT").await?;

    report.ok("database", format!("{} on Postgres {}, as {}", server.database, server.version, server.role));
    if check_install(db, report).await? {
        check_roles(&server, matches!(CORE.installed(db).await?, Installed::Plain(_)), report);
    }
    if !report.has_failure() {
        check_guarantees(db, report).await?;
    }
    if !report.has_failure() && !db.value::<bool>("SELECT agents.database_is_active()", params![]).await? {
        report.fail(
            "database",
            "it is a copy, from a dump or a TEMPLATE, so no worker runs on it",
            "If it may spend and call out, run as an admin: SELECT agents.activate_database();",
        );
    }
    if report.has_failure() {
        report.add("workers", Level::Skipped, "fix the above first", None);
    } else if let alive @ 1.. = db.live_workers().await? {
        report.ok("workers", format!("{alive} alive"));
    } else {
        let remedy = "Start one with `pg-agents worker` or `systemctl start pg-agents`. If it stops, its log says why.";
        report.fail("workers", "no worker is alive", remedy);
    }
    if !report.has_failure() {
        holdups::check(db, report).await?;
    }
    if args.no_probes || report.has_failure() {
        let why = if args.no_probes { "because of --no-probes" } else { "fix the above first" };
        report.add("sandbox", Level::Skipped, why, None);
        report.add("providers", Level::Skipped, why, None);
    } else {
        probes::run(db, &args.model, report).await?;
    }

    if exposures.is_empty() {
        report.ok("PUBLIC", "it gives agents no table, view, sequence or SECURITY DEFINER function");
    }
    for exposure in exposures {
        report.warn("PUBLIC", &exposure.finding, format!("Unless that is meant: {}", exposure.remedy));
    }
    Ok(())
}

#[derive(Deserialize)]
struct Exposure {
    finding: String,
    remedy: String,
}

/// Returns whether anything is installed.
async fn check_install(db: &Database, report: &mut Report) -> anyhow::Result<bool> {
    let (core, kit) = (CORE.installed(db).await?, KIT.installed(db).await?);
    if let Some(Mismatch { cause, remedy }) = CORE.mismatch(&core).or(KIT.mismatch(&kit)) {
        report.fail("extension", cause, remedy);
    } else if core == Installed::Nothing {
        report.fail(
            "extension",
            "this database lacks it",
            "As a role with CREATEROLE, run `pg-agents init`.",
        );
    } else {
        let form = if matches!(core, Installed::Plain(_)) { ", as plain SQL" } else { "" };
        report.ok("extension", format!("pg_agents {VERSION}{form}"));
    }
    Ok(core.version().is_some())
}

async fn check_guarantees(db: &Database, report: &mut Report) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Installation {
        is_extension: bool,
        allows_agent_sql: bool,
    }
    if let Some(fault) = fault(db).await? {
        let finding =
            format!("owners or grants are wrong, as after pg_restore --no-owner or --no-acl: {fault}");
        report.fail(
            "guarantees",
            finding,
            "As the role that installed or restored it, run `pg-agents init`.",
        );
        return Ok(());
    }
    match db.row("SELECT * FROM agents.installation()", params![]).await?.value {
        Installation { is_extension: true, .. } => {
            report.ok("guarantees", "all: the session guard checks agents' SQL, and the full validator their results")
        }
        Installation { allows_agent_sql: false, .. } => report.ok(
            "guarantees",
            "budgets, roles and row-level security hold, and no agent sends SQL of its own. \
             A schema that the plain validator cannot check is refused.",
        ),
        Installation { .. } => report.warn(
            "guarantees",
            "budgets, roles and row-level security hold, but agents' SQL has only the worker's screen, and no session \
             guard. Your functions and views that they can reach are not screened, nor are external runs.",
            "Unless that is meant: pg-agents init --allow-agent-sql=false",
        ),
    }
    Ok(())
}

fn check_roles(server: &Server, is_plain: bool, report: &mut Report) {
    if !server.missing_groups.is_empty() {
        let create: Vec<_> =
            server.missing_groups.iter().map(|group| format!("CREATE ROLE {group};")).collect();
        let remedy = match is_plain {
            true => "Undo any renaming, or run `pg-agents init` as the role that installed or restored it."
                .to_owned(),
            false => {
                format!("Undo any renaming, or make each role and its grants again: {}", create.join(" "))
            }
        };
        let verb = if create.len() == 1 { "is" } else { "are" };
        return report.fail("roles", format!("{} {verb} missing", server.missing_groups.join(", ")), remedy);
    }
    if server.is_member {
        report.ok("roles", format!("{} may use agents", server.role));
    } else if server.is_worker {
        let remedy = "Set DATABASE_URL to your own login. The worker's needs agents_worker alone.";
        report.fail("roles", format!("{} is a worker's login", server.role), remedy);
    } else {
        let remedy = format!(
            "Connect as a user of agents, or have the installer run: GRANT agents_user TO {};",
            server.role
        );
        report.fail(
            "roles",
            format!("{} is not a member of agents_user or agents_admin", server.role),
            remedy,
        );
    }
    for role in &server.superuser_workers {
        let remedy = "It needs agents_worker alone. `pg-agents init` makes such a login.";
        report.warn(
            "roles",
            format!("the worker's login {role} is a superuser, or owns the install"),
            remedy,
        );
    }
    if server.worker_logins.is_empty() {
        report.warn(
            "roles",
            "no login is a member of agents_worker",
            "As the role that installed it, run `pg-agents init`.",
        );
    }
}
