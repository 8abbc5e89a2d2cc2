//! The clients: each makes one call after another, and every answer is checked.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pg_agents_tests::{http, promptly};
use serde_json::json;
use uuid::Uuid;

pub const MODEL: &str = "bench";

/// A server, and the key to call it with.
pub struct Target {
    client: reqwest::Client,
    url: String,
    key: String,
    calls: Cell<u64>,
}

impl Target {
    pub fn new(origin: &str, key: &str) -> Self {
        Self {
            client: http(),
            url: format!("{origin}/v1/chat/completions"),
            key: key.into(),
            calls: 0.into(),
        }
    }

    pub fn calls_made(&self) -> u64 {
        self.calls.get()
    }

    async fn call(&self) -> Duration {
        // No two prompts are the same, so that neither gateway gains by having seen one before.
        let prompt =
            format!("{} {}", Uuid::new_v4(), "The quick brown fox jumps over a lazy dog. ".repeat(47));
        let messages = [json!({"role": "user", "content": prompt})];
        let body = json!({"model": MODEL, "max_completion_tokens": 100, "messages": messages}).to_string();
        let post =
            self.client.post(&self.url).bearer_auth(&self.key).header("content-type", "application/json");

        let began = Instant::now();
        let response = promptly("a call", post.body(body).send()).await.expect("a response");
        let status = response.status();
        let answer = response.text().await.expect("a body");
        let took = began.elapsed();
        assert!(status == 200 && answer.contains("scripted provider"), "{}: {status} {answer}", self.url);
        self.calls.update(|calls| calls + 1);
        took
    }

    /// Calls until `period` has passed, and at least once.
    async fn call_for(&self, period: Duration) -> Vec<Duration> {
        let began = Instant::now();
        let mut times = vec![self.call().await];
        while began.elapsed() < period {
            times.push(self.call().await);
        }
        times
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    Timed,
    /// A call or two for each client.
    Brief,
}

impl Load {
    fn seconds(self, seconds: u64) -> Duration {
        if self == Self::Timed { Duration::from_secs(seconds) } else { Duration::ZERO }
    }

    pub async fn median_ms(self, target: &Target) -> f64 {
        // The first call alone can outlast a warm-up, while LiteLLM imports what it needs.
        target.call().await;
        target.call_for(self.seconds(2)).await;
        let mut times = target.call_for(self.seconds(5)).await;
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1_000.0
    }

    /// With one client for each target, after a warm-up.
    pub async fn calls_a_second(self, targets: &[&Target]) -> f64 {
        let all_for =
            |seconds| join_all(targets.iter().map(move |target| target.call_for(self.seconds(seconds))));
        all_for(3).await;
        let began = Instant::now();
        let calls: usize = all_for(10).await.iter().map(Vec::len).sum();
        calls as f64 / began.elapsed().as_secs_f64()
    }
}
