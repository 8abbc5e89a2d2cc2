//! The scripted model that we and the peers call. The prompt's first line says what it does.

use std::time::Instant;

use pg_agents_tests::promptly;
use pg_agents_tests::provider::{Call, Gate, Options, Provider, Reply};
use serde_json::json;
use tokio::sync::watch;

/// What each step reads: rows of 2 KB that Postgres can't compress.
pub const NOTES: &str = "
    CREATE TABLE public.notes (n int PRIMARY KEY, body text);
    INSERT INTO public.notes
    SELECT n, string_agg(md5(n || ' ' || word), ' ') FROM generate_series(0, 399) n, generate_series(1, 62) word GROUP BY n;
    GRANT SELECT ON public.notes TO PUBLIC";
const NOTE_BYTES: usize = 62 * 33 - 1;
const NOTE_COUNT: usize = 400;

/// A prompt that begins so is answered in JSON.
pub const TYPED: &str = "Classify ticket ";
/// This and a number has one note read: by the function `read_note` if that is a tool, or else by `sql`.
pub const LOOK_UP: &str = "Look up ";

#[derive(Clone, Copy)]
pub struct Tally {
    /// How many final answers the model has given.
    pub answers: usize,
    /// When the last of those calls arrived, and the size of its messages as JSON.
    pub arrived: Instant,
    pub conversation_bytes: usize,
}

pub struct Model {
    provider: Provider,
    tally: watch::Receiver<Tally>,
    /// Holds the answers to the prompt `Wait`.
    pub gate: Gate,
}

/// The final answer, if the prompt was carried out.
pub fn answer_to(prompt: &str) -> String {
    format!("Done: {prompt}")
}

pub fn steps_prompt(steps: usize) -> String {
    format!("Read notes: {steps}")
}

fn read_note(call: &Call, n: usize) -> Reply {
    if call.tool_names().iter().any(|name| name == "read_note") {
        return Reply::tool("read_note", json!({"n": n}));
    }
    Reply::tool("sql", json!({"query": format!("SELECT body FROM public.notes WHERE n = {n}")}))
}

fn reply_to(call: &Call, tally: &watch::Sender<Tally>, gate: &Gate) -> Reply {
    let task = call.first_user_text();
    let prompt = task.lines().next().unwrap_or_default();
    let mut answer = answer_to(prompt);
    if prompt == "Sleep" {
        return Reply::tool("sleep", json!({"seconds": 1_000_000}));
    }
    let number_after = |words| prompt.strip_prefix(words)?.parse::<usize>().ok();
    let notes =
        number_after("Read notes: ").map(|steps| 0..steps).or(number_after(LOOK_UP).map(|n| n..n + 1));
    if let Some(mut notes) = notes {
        let results = call.tool_results();
        if let Some(short) = results.iter().find(|result| result.text.len() < NOTE_BYTES) {
            answer = format!("A step gave no note: {}", short.text);
        } else if let Some(n) = notes.nth(results.len()) {
            return read_note(call, n % NOTE_COUNT);
        }
    }
    if prompt.starts_with(TYPED) {
        answer = json!({"text": answer, "urgent": false}).to_string();
    }
    let conversation_bytes = call.body["messages"].to_string().len();
    tally.send_modify(|tally| {
        *tally = Tally { answers: tally.answers + 1, arrived: call.arrived, conversation_bytes }
    });
    if prompt == "Wait" { Reply::text(answer).held_by(gate) } else { Reply::text(answer) }
}

impl Model {
    pub async fn start() -> Self {
        let (sender, tally) =
            watch::channel(Tally { answers: 0, arrived: Instant::now(), conversation_bytes: 0 });
        let gate = Gate::new();
        let held = gate.clone();
        let options = Options { enforce_rules: false, remember: false, ..Options::default() };
        let provider = Provider::start_with(options, move |call| reply_to(call, &sender, &held)).await;
        Self { provider, tally, gate }
    }

    pub fn url(&self) -> String {
        self.provider.url()
    }

    pub fn tally(&self) -> Tally {
        *self.tally.borrow()
    }

    /// Waits until it has given this many answers in all, for as long as they keep coming.
    pub async fn answered(&self, count: usize) -> Tally {
        let mut tally = self.tally.clone();
        while tally.borrow_and_update().answers < count {
            promptly("the next model call", tally.changed()).await.expect("the provider is up");
        }
        self.tally()
    }
}
