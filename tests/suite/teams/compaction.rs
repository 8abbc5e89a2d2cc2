//! A conversation that outgrows the model's context.

use std::sync::atomic::{AtomicUsize, Ordering};

use pg_agents_tests::provider::{Api, Call, Options, Provider, Reply};
use pg_agents_tests::{Postgres, uuid};
use serde_json::{Value, json};

use super::actor::assert_says;
use super::team::Team;

const WINDOW: u64 = 8_000;
const STEPS: usize = 30;

fn asks_for_a_summary(call: &Call) -> bool {
    call.turns().last().is_some_and(|turn| turn.text.contains("Summarize"))
}

/// Reads about 600 tokens a step, in two calls, which comes to more than twice the window.
fn reader() -> impl Fn(&Call) -> Reply + Send + Sync {
    let (steps, summaries) = (AtomicUsize::new(0), AtomicUsize::new(0));
    move |call| {
        if asks_for_a_summary(call) {
            return Reply::text(format!("Digest {}.", summaries.fetch_add(1, Ordering::Relaxed)));
        }
        let step = steps.fetch_add(1, Ordering::Relaxed);
        let page = |side| json!({"query": format!("SELECT rpad('Page {step}{side}', 900, ' and so on')")});
        match step {
            ..STEPS => Reply::tool("sql", page("a")).and_tool("sql", page("b")).reasoning("Read on"),
            _ => Reply::text("Read it all"),
        }
    }
}

/// Returns why the provider rejected each call that it did.
async fn read_past_the_window(api: Api, model_options: Value) -> Vec<String> {
    let provider =
        Provider::start_with(Options { context_window: WINDOW, ..Options::default() }, reader()).await;
    let team = Team::around(Postgres::start().await, api, provider).await;
    let _worker = team.worker().start().await;
    let register = "SELECT register_model('small', $1, 1, 2, $2)";
    team.db.admin().await.rows(register, &[&api.name(), &model_options]).await;
    team.define("reader", json!({"model": "small", "tools": ["sql"]})).await;

    let agent = team.spawn("reader", "Read the whole book").await;
    assert_eq!(team.alice.completed(agent).await["text"], "Read it all");

    // A later run, and a fork, begin from the summary too.
    let rejections = team.provider.rejections();
    team.tell(agent, "Was it good?").await;
    team.alice.completed(agent).await;
    let forks = team.alice.value("SELECT fork_agent($1, '{Was it long?}')", &[&agent]).await;
    team.alice.completed(uuid(&forks[0])).await;

    let calls = team.provider.calls();
    let summaries = team.provider.bills().len() - STEPS - 3;
    assert!((2..=8).contains(&summaries), "{api:?}: {summaries} summaries");
    for call in &calls[..calls.len() - 3] {
        assert!(asks_for_a_summary(call) || call.raw.contains("Read the whole book"), "the task was dropped");
    }
    let last = &calls.last().expect("a call").raw;
    assert_says(last, format!("Digest {}.", summaries - 1));
    assert!(!last.contains("Page 0a") && !last.contains("Digest 0."));

    let results = "SELECT content FROM read_transcript($1) WHERE role = 'tool'";
    let results = team.alice.column(results, &[&agent]).await;
    for step in 0..STEPS {
        assert_says(&results[2 * step], format!("Page {step}a"));
        assert_says(&results[2 * step + 1], format!("Page {step}b"));
    }
    rejections
}

#[tokio::test]
async fn a_filling_context_is_summarized_in_time_and_the_stored_transcript_stays_whole() {
    for api in Api::ALL {
        assert_eq!(read_past_the_window(api, json!({"context_window": WINDOW})).await, [""; 0], "{api:?}");
    }
}

#[tokio::test]
async fn a_context_of_unknown_size_is_summarized_when_the_provider_says_that_it_is_full() {
    for api in Api::ALL {
        let rejections = read_past_the_window(api, json!({})).await;
        assert!(
            !rejections.is_empty() && rejections.iter().all(|why| why.contains("exceed")),
            "{rejections:?}"
        );
    }
}
