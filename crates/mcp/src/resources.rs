//! What an MCP client can read and subscribe to: message schemas, active agents and transcripts.

use std::time::Duration;

use client::newest;
use pg::{DbError, params};
use rmcp::model::{Resource, ResourceTemplate};
use serde_json::Value;
use tokio_postgres::types::Json;
use uuid::Uuid;

use crate::login::Login;

pub const JSON: &str = "application/json";
const SCHEMAS: &str = "pg-agents://schemas";
const AGENTS: &str = "pg-agents://agents";
const POLL: Duration = Duration::from_secs(1);

/// Of the caller's 10,000 newest agents, the first 200 that are at work.
fn active() -> String {
    format!(
        "SELECT a.id, a.name, a.type, a.parent_id, a.status, a.waiting_for
         FROM ({}) n, LATERAL (SELECT * FROM agents.agents a WHERE a.id = n.id OFFSET 0) a ORDER BY a.created_at DESC",
        newest::with_status("'{pending,running,waiting}'", "10000", "200")
    )
}

#[derive(Clone, Copy)]
pub enum Subject {
    Schemas,
    Agents,
    Agent(Uuid),
    Transcript(Uuid),
}

impl Subject {
    pub fn at(uri: &str) -> Option<Subject> {
        let Some(rest) = uri.strip_prefix(AGENTS) else {
            return (uri == SCHEMAS).then_some(Subject::Schemas);
        };
        match rest.split('/').collect::<Vec<_>>()[..] {
            [""] => Some(Subject::Agents),
            ["", id] => id.parse().ok().map(Subject::Agent),
            ["", id, "transcript"] => id.parse().ok().map(Subject::Transcript),
            _ => None,
        }
    }

    pub async fn read(self, login: &Login) -> Result<Value, DbError> {
        let rows = |query: &str| format!("SELECT coalesce(jsonb_agg(r), '[]') FROM ({query}) r");
        match self {
            Subject::Schemas => {
                let query = "SELECT name, description, json_schema FROM agents.message_schemas ORDER BY name";
                login.call(&rows(query), params![]).await
            }
            Subject::Agents => login.call(&rows(&active()), params![]).await,
            Subject::Agent(id) => login.call("SELECT to_jsonb(agents.get_status($1))", params![id]).await,
            Subject::Transcript(id) => {
                login.call(&rows("SELECT * FROM agents.read_transcript($1)"), params![id]).await
            }
        }
    }

    /// Something small that changes when the resource does.
    pub async fn version(self, login: &Login) -> Result<Value, DbError> {
        match self {
            Subject::Transcript(id) => Ok(Subject::Agent(id).read(login).await?["message_count"].take()),
            other => other.read(login).await,
        }
    }

    /// Returns the next version. It fails once the caller may no longer read the resource.
    pub async fn change_from(self, login: &Login, seen: &Value) -> Result<Value, DbError> {
        loop {
            tokio::time::sleep(POLL).await;
            match self.version(login).await {
                Ok(version) if version == *seen => {}
                Err(DbError::Unavailable(_)) => {}
                outcome => return outcome,
            }
        }
    }
}

pub async fn list(login: &Login) -> Result<Vec<Resource>, DbError> {
    let sql =
        format!("SELECT coalesce(json_agg(json_build_array(r.id, r.name)), '[]') FROM ({}) r", active());
    let Json::<Vec<(Uuid, Option<String>)>>(active) = login.call(&sql, params![]).await?;
    let transcripts = active.into_iter().map(|(id, name)| {
        Resource::new(
            format!("{AGENTS}/{id}/transcript"),
            format!("Transcript of {}", name.unwrap_or(id.to_string())),
        )
    });
    let fixed = [Resource::new(SCHEMAS, "Message schemas"), Resource::new(AGENTS, "Active agents")];
    Ok(fixed.into_iter().chain(transcripts).map(|resource| resource.with_mime_type(JSON)).collect())
}

pub fn templates() -> Vec<ResourceTemplate> {
    [("{agent_id}", "An agent's status and result"), ("{agent_id}/transcript", "An agent's transcript")]
        .map(|(path, name)| ResourceTemplate::new(format!("{AGENTS}/{path}"), name).with_mime_type(JSON))
        .into()
}
