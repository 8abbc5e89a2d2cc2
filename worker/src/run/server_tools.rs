//! The tools of an agent's MCP servers, named `SERVER__TOOL`.

use std::sync::Arc;

use pg_agents_wire::ToolSpec;
use serde::Deserialize;
use uuid::Uuid;

use crate::servers::Servers;

const MOST_NAME_BYTES: usize = 64;

#[derive(Deserialize, PartialEq, Eq)]
pub struct Attached {
    pub id: Uuid,
    prefix: String,
}

#[derive(Clone)]
pub struct ServerTool {
    /// As the model knows it.
    pub spec: ToolSpec,
    pub server: Uuid,
    /// What the server calls it, or why the server gave no list.
    pub own_name: Result<String, String>,
}

/// A name that every provider takes. One that had to be changed gets a hash, so that it stays unique.
fn tool_name(prefix: &str, own_name: &str) -> String {
    let is_fit = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    let name = [prefix, own_name].concat();
    if name.len() <= MOST_NAME_BYTES && name.as_bytes().iter().all(is_fit) {
        return name;
    }
    let start =
        name.bytes().take(MOST_NAME_BYTES - 7).map(|byte| if is_fit(&byte) { byte as char } else { '_' });
    format!("{}_{}", start.collect::<String>(), &blake3::hash(own_name.as_bytes()).to_hex()[..6])
}

/// A server that does not answer gets one tool, which says so: the agent goes on, and its model knows why.
pub async fn server_tools(servers: &Arc<Servers>, attached: &[Attached]) -> Vec<ServerTool> {
    let lists =
        futures_util::future::join_all(attached.iter().map(|server| servers.list_tools(server.id))).await;
    let mut tools: Vec<ServerTool> = Vec::new();
    for (Attached { id, prefix }, list) in attached.iter().zip(lists) {
        let offered = match list {
            Ok(list) => list.into_iter().map(|spec| (Ok(spec.name.clone()), spec)).collect(),
            Err(why) => {
                let description = format!("This server's tools can't be used: {why:.500}");
                let parameters = serde_json::json!({"type": "object", "properties": {}});
                vec![(Err(why), ToolSpec { name: "unavailable".into(), description, parameters })]
            }
        };
        for (own_name, spec) in offered {
            let spec = ToolSpec { name: tool_name(prefix, &spec.name), ..spec };
            if tools.iter().all(|tool| tool.spec.name != spec.name) {
                tools.push(ServerTool { spec, server: *id, own_name });
            }
        }
    }
    tools
}
