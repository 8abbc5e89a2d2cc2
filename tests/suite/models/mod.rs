//! What models really say, and what the built-in loop tells them.

mod ambiguity;
mod chatting;
mod numbers;
mod reading;
mod strikes;
mod structured;
mod tables;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pg_agents_tests::Worker;
use pg_agents_tests::provider::{Api, Call, Reply};
use serde_json::{Value, json};

use crate::teams::team::Team;

/// A team whose model plays the replies that it is given, one agent after another.
struct Stage {
    team: Team,
    replies: Arc<Mutex<VecDeque<Reply>>>,
    _worker: Worker,
}

impl Stage {
    async fn new(api: Api) -> Stage {
        let replies = Arc::new(Mutex::new(VecDeque::<Reply>::new()));
        let script = replies.clone();
        let team = Team::scripted(api, move |_| {
            let mut replies = script.lock().unwrap();
            if replies.len() > 1 { replies.pop_front().unwrap() } else { replies[0].clone() }
        })
        .await;
        let worker = team.worker().without_docker().start().await;
        Stage { team, replies, _worker: worker }
    }

    /// Runs an agent of `spec` until it ends, and returns its result and its calls. The last reply repeats.
    async fn play(&self, spec: Value, replies: impl IntoIterator<Item = Reply>) -> (Value, Vec<Call>) {
        *self.replies.lock().unwrap() = replies.into_iter().collect();
        let before = self.team.provider.calls().len();
        self.team.alice.define("player", spec).await;
        let result = self.team.alice.run(json!({"definition": "player", "prompt": "Go"})).await;
        self.team.assert_provider_accepted_all();
        (result, self.team.provider.calls().split_off(before))
    }

    /// The result of an agent that must complete, and how many calls it made.
    async fn result(&self, spec: Value, replies: impl IntoIterator<Item = Reply>) -> (Value, usize) {
        let (result, calls) = self.play(spec, replies).await;
        assert_eq!(result["status"], "completed", "{result}");
        (result["final_result"].clone(), calls.len())
    }
}

fn submit(result: Value) -> Reply {
    Reply::tool("submit", json!({"result": result}))
}

fn sql(query: &str) -> Reply {
    Reply::tool("sql", json!({"query": query}))
}

fn counter() -> Value {
    json!({"output_schema": {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer", "minimum": 1}}}})
}
