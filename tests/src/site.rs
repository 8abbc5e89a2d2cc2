//! A web server on loopback that remembers what it was sent: a tool's endpoint, or a webhook's receiver.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::response::Response;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

#[derive(Clone, Debug, Serialize)]
pub struct Visit {
    pub method: String,
    pub path_and_query: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

pub struct Site {
    /// `HOST:PORT`.
    pub address: String,
    visits: Arc<Mutex<Vec<Visit>>>,
    server: JoinHandle<()>,
}

impl Site {
    /// Where `answer` gives `None`, the request hangs.
    pub async fn start(answer: impl Fn(&Visit) -> Option<Response> + Clone + Send + Sync + 'static) -> Site {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let address = listener.local_addr().expect("its address").to_string();
        let visits = Arc::<Mutex<Vec<Visit>>>::default();
        let seen = visits.clone();
        let handle = move |request: Request| async move {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.expect("a body");
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let visit = Visit {
                method: head.method.to_string(),
                path_and_query: head.uri.to_string(),
                headers: head
                    .headers
                    .iter()
                    .map(|(name, value)| (name.to_string(), text(value.as_bytes())))
                    .collect(),
                body: text(&body),
            };
            let response = answer(&visit);
            seen.lock().expect("no panic under this lock").push(visit);
            match response {
                Some(response) => response,
                None => std::future::pending().await,
            }
        };
        let server =
            tokio::spawn(async { _ = axum::serve(listener, axum::Router::new().fallback(handle)).await });
        Site { address, visits, server }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.visits.lock().expect("no panic under this lock").clone()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.server.abort();
    }
}
