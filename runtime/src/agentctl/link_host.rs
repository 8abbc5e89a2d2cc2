//! The built-in loop's `Host` inside a sandbox: it runs `exec` here, and asks the worker for the rest.

use std::io;

use pg_agents_runtime::host::{
    Briefing, Ending, Failure, Host, Inbox, ModelCall, ModelOutcome, Stopped, ToolOutcome, ToolResult,
};
use pg_agents_runtime::link::{self, Channel, HostCall};
use pg_agents_runtime::transcript::Event;
use pg_agents_wire::ToolCall;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::exec;
use crate::files::Files;
use crate::process::Launcher;
use pg_agents_wire::json::storable_text;

pub struct LinkHost {
    channel: Mutex<Channel>,
    /// Held from a command's start until its result is recorded, so that its changes are its own.
    machine: Mutex<(Launcher, Files)>,
}

fn broken(error: io::Error) -> Stopped {
    Stopped(format!("the link to the worker broke: {error}"))
}

impl LinkHost {
    pub fn new(channel: Channel, launcher: Launcher, files: Files) -> LinkHost {
        LinkHost { channel: Mutex::new(channel), machine: Mutex::new((launcher, files)) }
    }

    async fn ask<T: DeserializeOwned>(&self, call: HostCall) -> Result<T, Stopped> {
        let mut channel = self.channel.lock().await;
        link::send(&mut *channel, &call).await.map_err(broken)?;
        drop(call);
        link::receive(&mut *channel, usize::MAX).await.map_err(broken)?
    }

    async fn exec(&self, call: ToolCall) -> Result<Event, Stopped> {
        let (launcher, files) = &mut *self.machine.lock().await;
        let (mut text, mut is_error) = exec::run(launcher, &call.arguments).await;
        if let Some(warning) = files.save(true).await.map_err(broken)? {
            (text, is_error) = (format!("{text}\n[{warning}]"), true);
        }
        let text = storable_text(text.as_bytes());
        self.record_result(ToolResult { call_id: call.id, text, is_error, files: Vec::new() }).await
    }
}

impl Host for LinkHost {
    async fn open(&self) -> Result<Briefing, Stopped> {
        self.ask(HostCall::Open).await
    }

    async fn take_inbox(&self) -> Result<Inbox, Stopped> {
        self.ask(HostCall::TakeInbox).await
    }

    async fn call_model(&self, call: ModelCall) -> Result<ModelOutcome, Stopped> {
        self.ask(HostCall::CallModel(call)).await
    }

    async fn call_tool(&self, call: ToolCall) -> Result<ToolOutcome, Stopped> {
        if call.name == "exec" {
            return self.exec(call).await.map(ToolOutcome::Recorded);
        }
        self.ask(HostCall::CallTool(call)).await
    }

    async fn record_result(&self, result: ToolResult) -> Result<Event, Stopped> {
        self.ask(HostCall::RecordResult(result)).await
    }

    async fn record_notice(&self, text: String) -> Result<Event, Stopped> {
        self.ask(HostCall::RecordNotice(text)).await
    }

    async fn offer_result(&self, result: Value) -> Result<Option<Failure>, Stopped> {
        self.ask(HostCall::OfferResult(result)).await
    }

    async fn end(&self, ending: Ending) -> Result<(), Stopped> {
        self.ask(HostCall::End(ending)).await
    }
}
