//! The link: the protocol between `agentctl` and the worker.
//!
//! Each connection opens with `SERVICE KEY\n`, and the worker answers with one byte or hangs up. The
//! services that only `agentctl` may use can be opened once, which it does before any other code runs.

pub mod credentials;
mod ports;
mod recipe;
pub mod tls;
mod volumes;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

pub use ports::{HTTP_PORT, IMAGES_PORT, PROXY_PORT, SQL_PORT};
pub use recipe::{Added, Addition, PushFailed, Recipe};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
pub use volumes::{FetchFailed, Fetched, Merged, Mount, Overlaid, Plan, VolumeCall};
use wire::ToolCall;

pub use crate::frame::{MAX_FRAME_BYTES, receive, receive_bytes, send, send_bytes};
use crate::host::{Ending, ModelCall, ToolResult};
use crate::workspace::FileChange;

/// The variables that tell `agentctl init` where the link is, and its key.
pub const ADDRESS_VARIABLE: &str = "PG_AGENTS_LINK";
pub const KEY_VARIABLE: &str = "PG_AGENTS_LINK_KEY";
/// A port of the worker's that a pod must not be able to reach.
pub const CANARY_VARIABLE: &str = "PG_AGENTS_CANARY";
/// The start of the error of a pod that could reach the canary.
pub const OPEN_NETWORK: &str = "NetworkPolicy is not enforced: an agent's pod reached";
/// The subcommand that is PID 1 of a spare: it waits for a run, and then does as `init` does.
pub const STAND_BY: &str = "stand-by";
/// The bytes that follow a `Launch`. The second has a `Job::Program` killed, and its files saved.
pub const HEARTBEAT: u8 = b'.';
pub const INTERRUPT: u8 = b'!';
pub const SOCKET_NAME_BYTES: usize = 32;
pub const WORKSPACE: &str = "/workspace";
/// What `agentctl init` exits with when its worker has hung up or fallen silent.
pub const WORKER_IS_GONE: i32 = 69;

pub const TASK_STATEMENT: &str = "SELECT row_to_json(task)::text
    FROM (SELECT i.message_id, i.sender_agent_id, i.schema_type, i.content,
                 (SELECT m.attachments FROM agents.messages m WHERE m.id = i.message_id), a.output_schema,
                 (SELECT d.spec ->> 'instructions' FROM agents.agent_definitions d WHERE d.id = a.definition_id LIMIT 1) AS instructions
          FROM (SELECT * FROM agents.inbox LIMIT 1) i, agents.agents a
          WHERE a.id = (SELECT agents.current_agent_id())) task";
pub const SUBMIT_STATEMENT: &str = "SELECT agents.submit($1::jsonb)";
pub const FAIL_STATEMENT: &str = "SELECT agents.report_failure($1)";
/// The relay passes these on even for a run that may send no SQL of its own.
pub const AGENTCTL_STATEMENTS: [&str; 3] = [TASK_STATEMENT, SUBMIT_STATEMENT, FAIL_STATEMENT];

pub type Channel = BufReader<UnixStream>;

/// Without the key nobody can find a run's socket, even where sandboxes share a volume or a port.
pub fn socket_name(key: &str) -> String {
    format!("{:.SOCKET_NAME_BYTES$}", crate::workspace::hash(format!("socket {key}").as_bytes()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Service {
    /// A spare's first connection. It is answered once a run takes the spare, which then sends one byte.
    StandBy,
    /// A `Launch` and then heartbeats come from the worker, and `Report`s from the sandbox.
    Control,
    Stdout,
    Stderr,
    /// The model gateway.
    Http,
    /// The Postgres protocol.
    Sql,
    /// `HostCall`s, each answered with a `Result<_, Stopped>`.
    Host,
    /// The worker sends the saved workspace, and then the sandbox sends `Save`s.
    Files,
    /// `VolumeCall`s.
    Volumes,
    /// An HTTP proxy to the hosts that are allowed, and the route for credentials.
    Proxy,
    /// One `Recipe`.
    Images,
    /// An MCP server's stdin and stdout. A runtime gets the arguments of `exec`, and answers with a `CommandOutput`.
    Server,
}

impl Service {
    pub fn named(name: &str) -> Option<Service> {
        serde_json::from_value(name.into()).ok()
    }

    pub fn opens_once(self) -> bool {
        !matches!(self, Service::Http | Service::Sql | Service::Proxy | Service::Images)
    }

    pub async fn open(self, socket: UnixStream, key: &str) -> io::Result<Channel> {
        let mut channel = BufReader::new(socket);
        channel.write_all(format!("{self:?} {key}\n").as_bytes()).await?;
        channel.read_u8().await?;
        Ok(channel)
    }
}

/// What to run.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub job: Job,
    /// What this sandbox may open, besides `Control`, `Stdout`, `Stderr` and `Files`.
    pub services: Vec<Service>,
    /// The run's key, for SQL and the gateway.
    pub key: String,
    /// The definition's variables, and those that name the run.
    pub env: BTreeMap<String, String>,
    /// Those that the agent held when its run began.
    pub credentials: Vec<credentials::Credential>,
    /// The sandbox stops when the worker has been silent for this long.
    pub lease: Duration,
    pub max_workspace_bytes: u64,
    pub confinement: Confinement,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerCommand {
    pub command: Vec<String>,
    /// The folder that it starts in, from the workspace.
    pub cwd: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// The built-in loop, with the command that the run's previous sandbox deferred.
    Loop(Option<ToolCall>),
    Program(Vec<String>),
    /// An MCP server on stdio.
    Server(ServerCommand),
    /// A shared sandbox that runs the commands of other agents.
    Runtime,
}

/// What a model is told of a command.
#[derive(Default, Serialize, Deserialize)]
pub struct CommandOutput {
    pub text: String,
    pub is_error: bool,
}

/// What `agentctl` does before any program starts, besides installing its seccomp filter.
#[derive(Default, Serialize, Deserialize)]
pub struct Confinement {
    /// The rlimits that stand in for missing cgroups.
    pub processes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub file_bytes: Option<u64>,
    /// What a pod checks that its cluster enforces.
    pub requires_closed_network: bool,
    pub required_process_limit: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The workspace is restored, and the program is about to begin.
    Started,
    /// All output has been sent, and the workspace saved. A signal counts as 128 plus its number.
    Exited {
        code: i32,
        is_out_of_memory: bool,
    },
    /// The program exited with 0 or was interrupted, or the loop ended, but some files were not saved.
    NotSaved(String),
    /// This command has not started, because it needs a new sandbox with more mount points.
    Deferred {
        call: ToolCall,
        unsaved: Option<String>,
    },
    StartFailed(String),
    Broken(String),
}

#[derive(Serialize, Deserialize)]
pub enum HostCall {
    Open,
    TakeInbox,
    CallModel(ModelCall),
    CallTool(ToolCall),
    /// Its files are those of the `Save` that came before it.
    RecordResult(ToolResult),
    RecordNotice(String),
    OfferResult(Value),
    OpenTasks,
    ListCredentials,
    End(Ending),
}

/// The worker answers with `Result<Vec<Hash>, SaveError>`: the chunks that it lacks, or why it refuses. Those
/// chunks follow, a frame each, and then one byte comes back.
#[derive(Serialize, Deserialize)]
pub struct Save {
    pub changes: Vec<FileChange>,
    /// The changes are to be committed with the next tool result, not at once.
    pub awaits_result: bool,
}
