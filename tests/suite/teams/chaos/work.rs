//! The work that the faults fall on. Each reply follows from the request alone, so a repeated call gets the same.
//!
//! - The tree: agent `n` leaves a note, spawns up to four children, leaves another, waits for them, leaves a third,
//!   and answers with the size of its subtree. Some run in containers.
//! - One busy agent in a container, so that there is always one to kill.
//! - Gluttons that share a small budget, so that some budget is always under strain.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pg_agents_tests::provider::{Call, Gate, Reply};
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::teams::team::{Team, each};

const NOTES: [&str; 3] = ["first", "second", "third"];

pub struct Roots {
    pub tree: Uuid,
    pub busy: Uuid,
    pub gluttons: Uuid,
}

pub struct Work {
    agents: usize,
    /// One for each fault. They hold the tree back, so that it can't finish before the last.
    pub gates: Vec<Gate>,
    /// How many of the tree's calls pass before each gate holds the rest.
    marks: Vec<usize>,
    calls: AtomicUsize,
    may_finish: AtomicBool,
}

fn sql(query: &str) -> Reply {
    Reply::tool("sql", json!({"query": query}))
}

impl Work {
    pub fn new(agents: usize, faults: usize, random: &mut StdRng) -> Self {
        // Every agent makes at least four calls.
        let stretch = agents * 4 / (faults + 1);
        Self {
            agents,
            gates: (0..faults).map(|_| Gate::new()).collect(),
            marks: (0..faults).map(|n| n * stretch + random.random_range(stretch / 2..stretch)).collect(),
            calls: AtomicUsize::new(0),
            may_finish: AtomicBool::new(false),
        }
    }

    pub async fn begin(&self, team: &Team) -> Roots {
        // A short cap keeps down what a call that died with its worker is charged.
        let register =
            "SELECT register_model(model, api, 1, 2, '{\"max_output_tokens\": 500, \"default\": true}')
                        FROM model_metadata WHERE model = 'scripted'";
        team.db.admin().await.execute(register).await;
        for can_spawn in [json!([]), json!(["auto", "isolated"])] {
            for sandbox in ["auto", "isolated"] {
                let spec = json!({
                    "tools": ["sql", "spawn_subagent", "await_many"], "sandbox": sandbox, "can_spawn": can_spawn,
                    "max_attempts": 100, "max_steps": 10_000, "timeout_seconds": 0,
                });
                team.define(sandbox, spec).await;
            }
        }
        let gluttons = team.alice.spawn(json!({"budget_usd": 0.1})).await;
        for _ in 0..3 {
            team.alice.spawn(json!({"definition": "auto", "prompt": "Eat", "parent_id": gluttons})).await;
        }
        let root = async |definition, prompt| {
            team.alice.spawn(json!({"definition": definition, "prompt": prompt, "budget_usd": 20})).await
        };
        Roots { gluttons, busy: root("isolated", "Keep busy").await, tree: root("auto", "0").await }
    }

    pub fn let_finish(&self) {
        self.may_finish.store(true, Ordering::Relaxed);
    }

    /// The notes that the tree must leave, in order.
    pub fn notes(&self) -> Vec<String> {
        (0..self.agents).flat_map(|n| NOTES.map(|note| format!("{n:03} {note}"))).collect()
    }

    pub fn reply_to(&self, call: &Call) -> Reply {
        let may_finish = self.may_finish.load(Ordering::Relaxed);
        match call.first_user_text().lines().next().expect("a task") {
            "Keep busy" if may_finish => Reply::text("Done"),
            "Eat" if may_finish => sql("SELECT 1").usage(1_000, 500),
            "Eat" => sql("SELECT pg_sleep(1)").usage(500, 400),
            "Keep busy" => sql("SELECT pg_sleep(1)"),
            number => {
                let reply = self.step(number.parse().expect("an agent's number"), call);
                let calls = self.calls.fetch_add(1, Ordering::Relaxed);
                match self.marks.iter().rposition(|mark| calls >= *mark) {
                    Some(fault) => reply.held_by(&self.gates[fault]),
                    None => reply,
                }
            }
        }
    }

    fn step(&self, n: usize, call: &Call) -> Reply {
        let note =
            |index: usize| json!({"query": format!("INSERT INTO notes VALUES ('{n:03} {}')", NOTES[index])});
        let results = call.tool_results();
        let results: Vec<Value> =
            results.iter().map(|r| serde_json::from_str(&r.text).expect("JSON")).collect();
        // A model's own statement may meet a statement_timeout, which Postgres sometimes words as a user's cancel.
        // No other fault may show: a cancel of the worker's own call would say that the database is unavailable.
        let timed_out = |result: &&Value| {
            result["error"].as_str().is_some_and(|it| it.starts_with("canceling statement"))
        };
        if let Some(failure) = results.iter().find(|result| result["error"].is_string() && !timed_out(result))
        {
            return Reply::tool("report_failure", json!({"message": format!("a tool failed: {failure}")}));
        }
        let children: Vec<_> = results.iter().filter_map(|result| result.get("agent_id")).collect();
        let is_written = |result: &&Value| result["rows_affected"] == 1;
        let last_note = results.iter().rfind(|result| is_written(result) || timed_out(result));
        if last_note.as_ref().is_some_and(timed_out) {
            return Reply::tool("sql", note(results.iter().filter(is_written).count()));
        }
        match call.step() - results.iter().filter(timed_out).count() {
            0 => (4 * n + 1..self.agents).take(4).fold(Reply::tool("sql", note(0)), |reply, child| {
                let definition = if child % 13 == 2 { "isolated" } else { "auto" };
                reply.and_tool(
                    "spawn_subagent",
                    json!({"definition": definition, "prompt": child.to_string()}),
                )
            }),
            1 if children.is_empty() => Reply::tool("sql", note(1)),
            1 => Reply::tool("sql", note(1))
                .and_tool("await_many", json!({"agents": children, "timeout_seconds": 3_600})),
            2 => Reply::tool("sql", note(2)).reasoning("Nearly there"),
            _ if children.is_empty() => Reply::text("1"),
            _ => {
                let awaited =
                    results.iter().find(|result| result.is_array()).expect("the children's results");
                let sizes = each(&each(awaited, "final_result"), "text");
                let sizes = sizes
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|size| size.as_str()?.parse::<usize>().ok());
                Reply::text((1 + sizes.sum::<usize>()).to_string())
            }
        }
    }
}
