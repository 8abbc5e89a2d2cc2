//! Spawning the agent of `run` or `chat`, with its volumes and attachments.

use std::path::PathBuf;

use client::database::Database;
use client::format;
use client::volumes::DEFAULT_MAX_MB;
use pg::params;
use rust_decimal::Decimal;
use serde_json::json;
use uuid::Uuid;

use super::attach::Attach;
use super::mount::{self, Mount};
use super::volume::upload::{self, Upload};

/// The options for a new agent, in `run` and `chat`.
#[derive(clap::Args)]
#[group(id = "spawn")]
pub struct Spawn {
    /// A name to find it by
    #[arg(long)]
    name: Option<String>,
    /// The model of its runs [default: the definition's, or the default model]
    #[arg(short, long)]
    model: Option<String>,
    /// The most that it and its descendants may spend [default: the definition's, or 1.00]
    #[arg(short, long, value_name = "USD", alias = "budget-usd", value_parser = format::parse_usd)]
    budget: Option<Decimal>,
    /// How long one run may take; 0 is no limit [default: the definition's]
    #[arg(long, value_name = "SECONDS", alias = "timeout-seconds")]
    timeout: Option<i32>,
    /// Show its replies while they are written [default: as its definition says]
    #[arg(long)]
    stream: bool,
    /// Give it a copy of a folder, at PATH or /workspace/NAME, read-only unless :rw follows (repeats)
    #[arg(long, value_name = "FOLDER[:PATH][:rw]", value_parser = Mount::parse)]
    mount: Vec<Mount>,
    /// The most that each copy may hold
    #[arg(long, value_name = "MB", default_value_t = DEFAULT_MAX_MB, value_parser = upload::max_mb())]
    mount_max_mb: u16,
    /// Copy this path of a mounted folder even if git ignores it or it holds secrets; . is everything (repeats)
    #[arg(long, value_name = "PATH", value_parser = upload::inner_path, requires = "mount")]
    mount_include: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Task {
    pub prompt: Option<String>,
    pub input: Option<String>,
    pub output_schema: Option<String>,
    pub attach: Attach,
}

impl Spawn {
    /// Makes the volumes and the agent in a transaction that the caller commits, so that Ctrl-C leaves neither.
    pub async fn uncommitted(&self, db: &Database, definition: &str, task: Task) -> anyhow::Result<Uuid> {
        db.script("BEGIN").await?;
        let upload =
            Upload { max_mb: self.mount_max_mb, included: &self.mount_include, flag_prefix: "--mount-" };
        let volumes = mount::upload(db, &self.mount, upload).await?;
        let sql = "SELECT agents.spawn_agent($1, $2, $3::jsonb, $4, $5::jsonb, $6, $7, $8, options => $9)";
        let Task { prompt, input, output_schema, attach } = task;
        let mut options = json!({"resources": volumes, "attachments": attach.upload(db).await?});
        if self.stream {
            options["stream"] = true.into();
        }
        let Spawn { model, timeout, name, .. } = self;
        let params =
            params![prompt, definition, input, *model, output_schema, self.budget, *timeout, *name, options];
        db.value(sql, params).await
    }
}
