//! The model behind a team. A test plays the agents that have a name; the rest follow one-line orders.
//!
//! | An agent's latest order | Its model |
//! |---|---|
//! | `You are NAME` | waits for the test, which holds that name's [`Actor`] |
//! | `Say TEXT` | replies with the text |
//! | `Use TOOL ARGUMENTS` | calls the tool, then replies with its result |
//! | `Hang` | never answers |

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pg_agents_tests::provider::{Call, Puppet, Reply, Role};
use serde_json::{Value, json};
use uuid::Uuid;

#[derive(Clone, Default)]
pub struct Cast(Arc<Mutex<HashMap<String, Puppet>>>);

impl Cast {
    pub fn actor(&self, name: &str, id: Uuid) -> Actor {
        Actor { id, model: self.puppet(name) }
    }

    fn puppet(&self, name: &str) -> Puppet {
        self.0.lock().expect("nothing panics under this lock").entry(name.to_owned()).or_default().clone()
    }

    pub fn reply_to(&self, call: &Call) -> Reply {
        let mut result = None;
        for turn in call.turns().into_iter().rev() {
            if turn.role == Role::Tool {
                result.get_or_insert(turn.text);
            } else if turn.role == Role::User {
                let line = turn.text.lines().next().unwrap_or_default();
                if let Some(name) = line.strip_prefix("You are ") {
                    return self.puppet(name).defer(call);
                } else if let Some(text) = line.strip_prefix("Say ") {
                    return Reply::text(text);
                } else if let Some((tool, arguments)) =
                    line.strip_prefix("Use ").and_then(|o| o.split_once(' '))
                {
                    return result.map_or_else(|| Reply::raw_tool(tool, arguments), Reply::text);
                } else if line == "Hang" {
                    return Reply::hang();
                }
            }
        }
        Reply::error(400, "this conversation has no order in it")
    }
}

/// The order to call one tool.
pub fn order(tool: &str, arguments: Value) -> String {
    format!("Use {tool} {arguments}")
}

/// The order to sleep for longer than any test lasts.
pub fn nap() -> String {
    order("sleep", json!({"seconds": 86_400}))
}

pub fn give_up() -> String {
    order("report_failure", json!({"message": "It can't be done"}))
}

/// An agent whose every step the test chooses.
pub struct Actor {
    pub id: Uuid,
    pub model: Puppet,
}

impl Actor {
    pub async fn replies(&self, reply: Reply) {
        self.model.take().await.answer(reply);
    }

    pub async fn says(&self, text: &str) {
        self.replies(Reply::text(text)).await;
    }

    /// Calls a tool, and does not wait for its result.
    pub async fn begins(&self, tool: &str, arguments: Value) {
        self.replies(Reply::tool(tool, arguments)).await;
    }

    /// Waits for the agent's next step, and returns the latest tool result that it is shown.
    pub async fn is_told(&self) -> String {
        self.model.peek().await.last_tool_result().expect("a tool result")
    }

    /// The same for a tool that answers in JSON, as all but `exec` do.
    pub async fn outcome(&self) -> Value {
        let text = self.is_told().await;
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("a tool result is no JSON: {text}"))
    }

    /// Calls a tool that must work, and returns its result.
    pub async fn uses(&self, tool: &str, arguments: Value) -> Value {
        self.begins(tool, arguments.clone()).await;
        let result = self.outcome().await;
        assert!(result["hint"].is_null(), "{tool} {arguments} failed: {result}");
        result
    }

    /// Calls a tool that must fail, and returns its error and hint.
    pub async fn is_refused(&self, tool: &str, arguments: Value) -> Value {
        self.begins(tool, arguments.clone()).await;
        let result = self.outcome().await;
        assert!(
            result["error"].is_string() && result["hint"].is_string(),
            "{tool} {arguments} gave {result}"
        );
        result
    }

    pub async fn queries(&self, query: &str) -> Value {
        self.uses("sql", json!({"query": query})).await
    }

    /// Runs a script that must succeed, and returns what it printed.
    pub async fn runs(&self, script: &str) -> String {
        self.begins("exec", shell(script)).await;
        let result = self.is_told().await;
        assert!(result.starts_with("exited with code 0"), "{script}: {result}");
        result.split_once("[stdout]\n").map_or("", |(_, printed)| printed).to_owned()
    }
}

/// The arguments of `exec` for a script.
pub fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-ec", script]})
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: impl ToString) {
    let (text, words) = (text.to_string(), words.to_string());
    assert!(text.contains(&words), "no {words:?} in {text:.2000}");
}
