//! A client of `pg-agents mcp`, on its stdin and stdout.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::operations::first_word;

pub struct Mcp {
    server: Child,
    answers: Lines<BufReader<ChildStdout>>,
    requests: u64,
}

impl Mcp {
    pub async fn start(mut program: Command) -> Self {
        let program = program.arg("mcp").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = program.kill_on_drop(true).spawn().expect("pg-agents mcp starts");
        let answers = BufReader::new(server.stdout.take().expect("its stdout")).lines();
        let mut client = Self { server, answers, requests: 0 };
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "0"}});
        client.request("initialize", hello).await.expect("the server greets");
        client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await;
        client
    }

    async fn send(&mut self, message: Value) {
        let stdin = self.server.stdin.as_mut().expect("its stdin");
        stdin.write_all(format!("{message}\n").as_bytes()).await.expect("the server reads");
    }

    pub async fn request(&mut self, method: &str, params: Value) -> Result<Value, String> {
        self.requests += 1;
        self.send(json!({"jsonrpc": "2.0", "id": self.requests, "method": method, "params": params})).await;
        loop {
            let line = self.answers.next_line().await.ok().flatten().ok_or("the server has gone")?;
            let mut answer: Value = serde_json::from_str(&line).map_err(|error| error.to_string())?;
            if answer["id"] == self.requests {
                let is_good = answer["error"].is_null() && answer["result"]["isError"] != true;
                return if is_good { Ok(answer["result"].take()) } else { Err(line) };
            }
        }
    }

    /// `text` is a resource's URI, a method, or a tool and its arguments.
    pub async fn call(&mut self, text: &str) -> Result<Value, String> {
        match first_word(text) {
            (uri, "") if uri.contains("://") => self.request("resources/read", json!({"uri": uri})).await,
            (method, "") => self.request(method, json!({})).await,
            (tool, arguments) => {
                let arguments: Value = serde_json::from_str(arguments).map_err(|error| error.to_string())?;
                self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
            }
        }
    }
}
