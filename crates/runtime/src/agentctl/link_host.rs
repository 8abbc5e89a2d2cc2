//! The built-in loop's `Host` inside a sandbox: it runs commands and reads files here, and asks the worker for the rest.

use std::io;
use std::sync::OnceLock;

use pg_agents_runtime::host::{
    Ending, Failure, Host, Inbox, ModelCall, ModelOutcome, RunContext, Stopped, ToolOutcome, ToolResult,
};
use pg_agents_runtime::link::{self, Channel, CommandOutput, HostCall, credentials};
use pg_agents_runtime::transcript::Event;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use wire::ToolCall;

use crate::sandbox::Sandbox;
use crate::volumes::Volumes;
use crate::{agents_md, view};

const RESTARTED: &str =
    "[The sandbox was started anew to mount a volume, so /tmp was emptied before this command.]";

pub struct LinkHost {
    channel: Mutex<Channel>,
    /// Held from a command's start until its result is recorded, so that its changes are its own.
    sandbox: Mutex<Sandbox>,
    /// A command that waits for a new sandbox. The previous sandbox passes one in, and this one may pass one on.
    deferred: Mutex<Option<ToolCall>>,
    file_tools: OnceLock<Vec<String>>,
    /// What the next command's result must say of the volumes that were mounted to read `AGENTS.md`.
    /// `None` until they are.
    early_notices: Mutex<Option<Vec<String>>>,
}

fn broken(error: io::Error) -> Stopped {
    Stopped(format!("the link to the worker broke: {error}"))
}

impl LinkHost {
    pub fn new(channel: Channel, sandbox: Sandbox, deferred: Option<ToolCall>) -> LinkHost {
        LinkHost {
            channel: Mutex::new(channel),
            sandbox: Mutex::new(sandbox),
            deferred: Mutex::new(deferred),
            file_tools: OnceLock::new(),
            early_notices: Mutex::default(),
        }
    }

    pub fn into_parts(self) -> (Sandbox, Option<ToolCall>) {
        (self.sandbox.into_inner(), self.deferred.into_inner())
    }

    async fn ask<T: DeserializeOwned>(&self, call: HostCall) -> Result<T, Stopped> {
        let mut channel = self.channel.lock().await;
        link::send(&mut *channel, &call).await.map_err(broken)?;
        drop(call);
        link::receive(&mut *channel, usize::MAX).await.map_err(broken)?
    }

    async fn exec(&self, call: ToolCall, was_deferred: bool) -> Result<Event, Stopped> {
        let mut sandbox = self.sandbox.lock().await;
        let held = self.ask(HostCall::ListCredentials).await?;
        let held_before = std::mem::replace(&mut sandbox.launcher.credentials, held);
        let Some(CommandOutput { mut text, is_error }) =
            sandbox.run(&call.name, &call.arguments, true).await.map_err(broken)?
        else {
            *self.deferred.lock().await = Some(call);
            return Err(Stopped("a volume needs a new sandbox".to_owned()));
        };
        let mut notices = self.early_notices.lock().await.as_mut().map(std::mem::take).unwrap_or_default();
        if sandbox.launcher.credentials != held_before {
            notices.push(credentials::describe(&sandbox.launcher.credentials));
        }
        for notice in notices {
            text = format!("{}\n[{notice}]", text.trim_end_matches('\n'));
        }
        if was_deferred {
            text = format!("{}\n{RESTARTED}", text.trim_end_matches('\n'));
        }
        self.ask(HostCall::RecordResult(ToolResult {
            call_id: call.id,
            text,
            is_error,
            ..ToolResult::default()
        }))
        .await
    }

    async fn view_media(&self, call: ToolCall) -> Result<Event, Stopped> {
        let mounted = self.sandbox.lock().await.mount_volumes().await.map_err(broken)?;
        let mut result =
            ToolResult { call_id: call.id, text: mounted.notices.join("\n"), ..ToolResult::default() };
        match view::read(&call.arguments) {
            Ok(file) => result.media.push(file),
            Err(error) => {
                let advice =
                    if mounted.needs_restart { " A new volume is mounted by your next command." } else { "" };
                result.text =
                    format!("The file can't be shown: {error}.{advice} {}", result.text).trim_end().into();
                result.is_error = true;
            }
        }
        self.ask(HostCall::RecordResult(result)).await
    }
}

impl Host for LinkHost {
    async fn open(&self) -> Result<RunContext, Stopped> {
        let context: RunContext = self.ask(HostCall::Open).await?;
        self.file_tools.get_or_init(|| context.file_tools.clone());
        Ok(context)
    }

    async fn take_inbox(&self) -> Result<Inbox, Stopped> {
        self.ask(HostCall::TakeInbox).await
    }

    async fn call_model(&self, call: ModelCall) -> Result<ModelOutcome, Stopped> {
        self.ask(HostCall::CallModel(call)).await
    }

    async fn call_tool(&self, call: ToolCall) -> Result<ToolOutcome, Stopped> {
        if call.name == "exec" || self.file_tools.get().is_some_and(|names| names.contains(&call.name)) {
            return self.exec(call, false).await.map(ToolOutcome::Recorded);
        } else if call.name == "view_media" {
            return self.view_media(call).await.map(ToolOutcome::Recorded);
        }
        self.ask(HostCall::CallTool(call)).await
    }

    async fn record_result(&self, result: ToolResult) -> Result<Event, Stopped> {
        // The loop thinks that the deferred command was interrupted. Run it instead of recording that.
        let deferred = self.deferred.lock().await.take_if(|call| call.id == result.call_id);
        match deferred {
            Some(call) => self.exec(call, true).await,
            None => self.ask(HostCall::RecordResult(result)).await,
        }
    }

    async fn record_notice(&self, text: String) -> Result<Event, Stopped> {
        self.ask(HostCall::RecordNotice(text)).await
    }

    async fn open_tasks(&self) -> Result<Vec<String>, Stopped> {
        self.ask(HostCall::OpenTasks).await
    }

    async fn offer_result(&self, result: Value) -> Result<Option<Failure>, Stopped> {
        self.ask(HostCall::OfferResult(result)).await
    }

    async fn read_agents_md(&self) -> Result<Option<String>, Stopped> {
        let (mut sandbox, mut notices) = (self.sandbox.lock().await, self.early_notices.lock().await);
        if notices.is_none() {
            *notices = Some(sandbox.mount_volumes().await.map_err(broken)?.notices);
        }
        Ok(agents_md::read(sandbox.volumes.iter().flat_map(Volumes::paths).collect()))
    }

    async fn end(&self, ending: Ending) -> Result<(), Stopped> {
        self.ask(HostCall::End(ending)).await
    }
}
