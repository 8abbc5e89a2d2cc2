//! The built-in loop's only way to the database, models and tools: directly in the worker, or over a sandbox's link.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use wire::dialect::Dialect;
use wire::{Api, ToolCall, ToolSpec};

use crate::transcript::Event;
use crate::workspace::FileChange;

/// The run is over: it was cancelled, or its worker or its lease is gone.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("the run has stopped: {0}")]
pub struct Stopped(pub String);

/// Whatever a method returns as an event is already durable.
pub trait Host: Sync {
    fn open(&self) -> impl Future<Output = Result<RunContext, Stopped>> + Send;

    /// Closes the tasks that have been answered, and records the tasks and replies that have come.
    fn take_inbox(&self) -> impl Future<Output = Result<Inbox, Stopped>> + Send;

    /// The tasks that the model has been shown and has not answered, oldest first.
    fn open_tasks(&self) -> impl Future<Output = Result<Vec<String>, Stopped>> + Send;

    fn call_model(&self, call: ModelCall) -> impl Future<Output = Result<ModelOutcome, Stopped>> + Send;

    /// Runs a tool. Its effect and its result are committed together.
    fn call_tool(&self, call: ToolCall) -> impl Future<Output = Result<ToolOutcome, Stopped>> + Send;

    /// Records the result of a call that the host did not run itself.
    fn record_result(&self, result: ToolResult) -> impl Future<Output = Result<Event, Stopped>> + Send;

    /// Records a message from the loop to the model.
    fn record_notice(&self, text: String) -> impl Future<Output = Result<Event, Stopped>> + Send;

    /// Offers a reply that called no tool as the result of the oldest open task. Returns what is wrong with it.
    fn offer_result(&self, result: Value) -> impl Future<Output = Result<Option<Failure>, Stopped>> + Send;

    /// The `AGENTS.md` files as they are now. Only a sandbox has any.
    fn read_agents_md(&self) -> impl Future<Output = Result<Option<String>, Stopped>> + Send {
        async { Ok(None) }
    }

    /// The loop's last call.
    fn end(&self, ending: Ending) -> impl Future<Output = Result<(), Stopped>> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolStyle {
    Native,
    /// Tools are described in the prompt, and the reply is held to a JSON schema.
    Json,
}

/// What the loop needs to know of the model that it is talking to.
#[derive(Debug, Serialize, Deserialize)]
pub struct ModelContext {
    pub name: String,
    pub is_fallback: bool,
    pub api: Api,
    pub dialect: Dialect,
    pub tool_style: ToolStyle,
    /// The server can hold this model's reply to a JSON schema.
    pub structured_output: bool,
    pub context_window: Option<u64>,
    pub params: Map<String, Value>,
    /// Equal across a tree, so that the provider routes forks and the rows of a batch to one cache.
    pub cache_key: Option<String>,
    /// The provider finds a cached prefix only where a request has marked its end.
    pub needs_cache_breakpoints: bool,
    /// Identifies the model, prompt and tool list. Each reply records it.
    pub setup: String,
}

/// What the loop needs to know for one run.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunContext {
    pub model: ModelContext,
    pub instructions: Option<String>,
    pub output_schema: Option<Value>,
    pub tools: Vec<ToolSpec>,
    /// Those of the tools that are the built-in ones for files, and not an owner's of the same name.
    pub file_tools: Vec<String>,
    pub reads_agents_md: bool,
    /// False for a daemon, whose task ends on an overflow, so that its next task starts with an empty context.
    pub compacts: bool,
    /// The transcript, from what the latest compaction kept.
    pub events: Vec<Event>,
    /// False if the last reply was for tasks that have ended, or for a fork's source.
    pub resumes: bool,
    pub is_new_fork: bool,
    /// The memory of the call in which the last run went to sleep.
    pub memory: Option<String>,
}

/// Any tool but the two that end a task.
pub fn is_work_tool(name: &str) -> bool {
    !["submit", "report_failure"].contains(&name)
}

impl RunContext {
    pub fn has_work_tools(&self) -> bool {
        self.tools.iter().any(|tool| is_work_tool(&tool.name))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inbox {
    pub events: Vec<Event>,
    pub state: InboxState,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum InboxState {
    /// The loop should take a step.
    Work,
    End(Ending),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ModelCall {
    pub body: String,
    pub purpose: Purpose,
    /// For an agent's first call, a hash of the beginning that others may share, if that is long enough to be cached.
    pub shared_prefix: Option<u64>,
    /// What the loop knows that is not in the transcript, for the next run if this one sleeps in the call.
    pub memory: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Purpose {
    Step,
    /// A step whose reply is a tool call written as JSON text.
    JsonStep,
    /// A summary of the events before this index.
    Summary {
        keeps_from: i32,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ModelOutcome {
    Recorded(Event),
    /// The request is too long for the model, or a summary came back empty, cut, or as a tool call.
    Overflow(String),
    /// Another model is to take this step, so the request must be written for that one.
    Switched(ModelContext),
    Failed(Failure),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToolOutcome {
    Recorded(Event),
    /// A call of `submit`, which the completion check rejected.
    CheckFailed(Event),
    /// The call waits for other agents, a person or a time. The next run makes it again.
    Asleep,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ToolResult {
    pub call_id: String,
    pub text: String,
    pub is_error: bool,
    /// What a command changed in `/workspace`.
    pub files: Vec<FileChange>,
    /// The images and PDFs that the model is to see.
    pub media: Vec<ToolFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ToolFile {
    pub name: Option<String>,
    pub base64: String,
}

impl ToolFile {
    pub fn new(name: Option<String>, content: &[u8]) -> ToolFile {
        ToolFile { name, base64: BASE64_STANDARD.encode(content) }
    }

    pub fn content(&self) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(&self.base64).ok()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ending {
    /// No task is open.
    Done,
    Asleep,
    /// Another run goes on from here: the worker is shutting down, or the agent has new tools.
    Moved,
    Failed(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub code: ErrorCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    ExitCode,
    NoResult,
    CheckFailed,
    BudgetExceeded,
    StepLimit,
    ContextOverflow,
    ModelError,
    Refused,
    FilesNotSaved,
    OutOfMemory,
    StartFailed,
}

impl Failure {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Failure {
        Failure { code, message: message.into() }
    }
}
