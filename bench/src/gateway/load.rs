//! The clients: each makes one call after another, and every answer is checked.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pg_agents_tests::promptly;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Messages,
    StreamedMessages,
}

impl Api {
    pub fn model(self) -> &'static str {
        if self == Self::Chat { "bench" } else { "bench-messages" }
    }

    /// The path, the body's fields besides the model and the messages, and words from the end of a whole answer.
    fn wording(self) -> [&'static str; 3] {
        match self {
            Self::Chat => ["/v1/chat/completions", r#""max_completion_tokens":100"#, "scripted provider"],
            Self::Messages => ["/v1/messages", r#""max_tokens":100"#, "scripted provider"],
            Self::StreamedMessages => ["/v1/messages", r#""max_tokens":100,"stream":true"#, "message_stop"],
        }
    }
}

/// A server, and the key to call it with.
pub struct Target {
    address: String,
    key: String,
    /// A header that each response must have.
    header: Option<&'static str>,
    calls: Cell<u64>,
}

impl Target {
    pub fn new(origin: &str, key: &str) -> Self {
        let address = origin.trim_start_matches("http://").into();
        Self { address, key: key.into(), header: None, calls: 0.into() }
    }

    pub fn expecting(self, header: &'static str) -> Self {
        Self { header: Some(header), ..self }
    }

    pub fn calls_made(&self) -> u64 {
        self.calls.get()
    }

    /// The clients share the cores with what they measure, so they speak HTTP by hand, which is cheap.
    async fn call(&self, api: Api, socket: &mut TcpStream, filler: &str) -> Duration {
        // No two prompts are the same, so that neither gateway gains by having seen one before.
        let message = format!(r#"{{"role":"user","content":"{:032x} {filler}"}}"#, rand::random::<u128>());
        let (model, [path, fields, ending]) = (api.model(), api.wording());
        let body = format!(r#"{{"model":"{model}",{fields},"messages":[{message}]}}"#);
        let Target { address, key, .. } = self;
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {key}\r\n\
             anthropic-version: 2023-06-01\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );

        let (began, mut response) = (Instant::now(), Vec::with_capacity(4096));
        socket.write_all(request.as_bytes()).await.expect("the request is sent");
        while !is_whole(&response) {
            assert!(socket.read_buf(&mut response).await.expect("a response") > 0, "{address} hung up");
        }
        let (took, text) = (began.elapsed(), std::str::from_utf8(&response).expect("text"));
        assert!(text.starts_with("HTTP/1.1 200") && text.contains(ending), "{address}: {text}");
        assert!(self.header.is_none_or(|header| text.contains(header)), "no {:?} in {text}", self.header);
        self.calls.update(|calls| calls + 1);
        took
    }

    /// Calls over one connection until `period` has passed, and at least once.
    async fn call_for(&self, api: Api, period: Duration) -> Vec<Duration> {
        let filler = "The quick brown fox jumps over a lazy dog. ".repeat(47);
        let mut socket = TcpStream::connect(&self.address).await.expect("a connection");
        socket.set_nodelay(true).expect("a socket option");
        let began = Instant::now();
        let calls = async {
            let mut times = vec![self.call(api, &mut socket, &filler).await];
            while began.elapsed() < period {
                times.push(self.call(api, &mut socket, &filler).await);
            }
            times
        };
        promptly("the calls", calls).await
    }
}

fn is_whole(response: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = parsed.parse(response).expect("HTTP") else { return false };
    let header = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = header.and_then(|header| std::str::from_utf8(header.value).ok()?.parse::<usize>().ok());
    length.map_or_else(|| response.ends_with(b"\r\n0\r\n\r\n"), |length| response.len() >= head + length)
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
        target.call_for(Api::Chat, Duration::ZERO).await;
        target.call_for(Api::Chat, self.seconds(2)).await;
        let mut times = target.call_for(Api::Chat, self.seconds(5)).await;
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1_000.0
    }

    /// With one client for each target: for some seconds to warm up, and then for some that count.
    pub async fn calls_a_second(self, api: Api, targets: &[&Target], [warm_up, timed]: [u64; 2]) -> f64 {
        let all_for =
            |seconds| join_all(targets.iter().map(move |target| target.call_for(api, self.seconds(seconds))));
        all_for(warm_up).await;
        let began = Instant::now();
        let calls: usize = all_for(timed).await.iter().map(Vec::len).sum();
        calls as f64 / began.elapsed().as_secs_f64()
    }
}
