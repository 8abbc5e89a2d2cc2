//! Putting one request to a server that is up.

use std::sync::Arc;
use std::time::Duration;

use pg_agents_runtime::link::{self, Channel};
use pg_agents_wire::ToolSpec;
use pg_agents_wire::json::clean;
use rmcp::model::{CallToolRequestParams, CallToolResult};
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Request;

const MAX_TOOLS: usize = 100;
const MAX_PAGES: usize = 20;
const MAX_LIST_BYTES: usize = 256 << 10;
/// The longest command, and the saving of its files.
const EXEC_TIMEOUT: Duration = Duration::from_secs(360);
const MAX_EXEC_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub enum Client {
    Mcp(Peer<RoleClient>),
    /// Its commands take turns.
    Runtime(Arc<Mutex<Channel>>),
}

pub enum Failure {
    /// The server is as it should be.
    Refused(String),
    Broken(String),
    HungUp,
}

impl From<ServiceError> for Failure {
    fn from(error: ServiceError) -> Failure {
        match error {
            ServiceError::McpError(refusal) => Failure::Refused(refusal.message.into_owned()),
            ServiceError::TransportClosed => Failure::HungUp,
            ServiceError::TransportSend(error) => {
                Failure::Broken(format!("The server could not be asked: {}", error.error))
            }
            ServiceError::ResponseTooLarge { max_line_length } => {
                Failure::Broken(format!("The server's answer has more than {max_line_length} bytes"))
            }
            error => Failure::Refused(format!("The server's answer is not valid: {error}")),
        }
    }
}

impl Client {
    pub async fn ask(&self, request: &Request, limit: Duration) -> Result<String, Failure> {
        let late = |_| Failure::Broken(format!("The server did not answer in {} seconds", limit.as_secs()));
        match (self, request) {
            (Client::Mcp(peer), Request::List) => timeout(limit, list(peer)).await.map_err(late)?,
            (Client::Mcp(peer), Request::Call { tool, arguments }) => {
                let arguments = arguments.as_object().cloned().unwrap_or_default();
                let call = peer.call_tool(CallToolRequestParams::new(tool.clone()).with_arguments(arguments));
                text_of(timeout(limit, call).await.map_err(late)??)
            }
            (Client::Runtime(channel), Request::Call { tool, arguments }) if tool == "exec" => {
                exec(channel, arguments).await
            }
            (Client::Runtime(_), _) => Err(Failure::Refused("A runtime has one tool, exec.".to_owned())),
        }
    }
}

async fn list(peer: &Peer<RoleClient>) -> Result<String, Failure> {
    let mut tools = Vec::new();
    for tool in peer.list_all_tools_with_max_pages(MAX_PAGES).await?.items {
        let mut parameters = (*tool.input_schema).clone();
        // Providers refuse a whole request for one tool whose schema lacks these.
        parameters.insert("type".to_owned(), json!("object"));
        parameters.entry("properties").or_insert_with(|| json!({}));
        let description = tool.description.unwrap_or_default().into_owned();
        tools.push(ToolSpec { name: tool.name.into_owned(), description, parameters: parameters.into() });
    }
    let text = clean(&json!(tools).to_string()).into_owned();
    if tools.len() > MAX_TOOLS || text.len() > MAX_LIST_BYTES {
        return Err(Failure::Refused(format!(
            "The server lists {} tools in {} bytes, and may list {MAX_TOOLS} in {MAX_LIST_BYTES}.",
            tools.len(),
            text.len()
        )));
    }
    Ok(text)
}

fn text_of(result: CallToolResult) -> Result<String, Failure> {
    let text_in = |block| {
        let block = json!(block);
        let text = block["text"].as_str().or(block["resource"]["text"].as_str()).or(block["uri"].as_str());
        text.map_or_else(|| format!("[content of the type {} is left out]", block["type"]), str::to_owned)
    };
    let text = match result.structured_content {
        Some(json) if result.content.is_empty() => json.to_string(),
        _ => result.content.iter().map(text_in).collect::<Vec<_>>().join("\n"),
    };
    if result.is_error == Some(true) { Err(Failure::Refused(text)) } else { Ok(text) }
}

async fn exec(channel: &Mutex<Channel>, arguments: &Value) -> Result<String, Failure> {
    let busy = |_| {
        Failure::Refused("The runtime is busy with others' commands, and did not run this one.".to_owned())
    };
    let mut channel = timeout(EXEC_TIMEOUT, channel.lock()).await.map_err(busy)?;
    let exchange = async {
        link::send(&mut *channel, &arguments.to_string()).await?;
        link::receive::<Result<String, String>>(&mut *channel, MAX_EXEC_BYTES).await
    };
    match timeout(EXEC_TIMEOUT, exchange).await {
        Ok(Ok(outcome)) => outcome.map_err(Failure::Refused),
        Ok(Err(_)) => Err(Failure::HungUp),
        Err(_) => Err(Failure::Broken("The runtime did not answer".to_owned())),
    }
}
