//! The requests that make, find, read, cancel and delete a batch at its provider.

use std::sync::Arc;

use bytes::BytesMut;
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use store::batch_apis::{Batch, Search};
use tokio::time::timeout;
use uuid::Uuid;
use wire::Api;
use wire::classify::{Class, classify};
use wire::json::{clean, storable_text};

use super::formats::{Item, Progress, RemoteBatch};
use crate::provider::Provider;

const MAX_LINE_BYTES: usize = 64 << 20;
/// Of 100 batches or files each.
const MAX_PAGES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Nothing was done, and the same request may succeed later.
    Transient,
    /// The provider may have done what was asked.
    Unsure,
    NotFound,
    TooLarge,
    Rejected,
}

#[derive(Debug, thiserror::Error)]
#[error("{words}")]
pub struct Fault {
    pub kind: FaultKind,
    pub words: String,
}

/// What a search for a batch whose id was not stored has shown.
pub enum Found {
    Batch(String),
    Nothing,
    /// One of Anthropic's may be it, which will show when that has ended.
    Undecided,
}

/// One batch's provider.
pub struct Remote {
    pub provider: Arc<Provider>,
    pub api: Api,
    pub batch: Uuid,
}

impl Remote {
    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.provider.url_of(self.api, path);
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.provider.request(method, self.api, url, Default::default())
    }

    /// The path of the provider's batches, followed by `rest`.
    fn path<'a>(&self, rest: &[&'a str]) -> Vec<&'a str> {
        let batches: &[&str] =
            if self.api == Api::Messages { &["messages", "batches"] } else { &["batches"] };
        [batches, rest].concat()
    }

    fn fault(&self, kind: FaultKind, what: &str) -> Fault {
        let what = storable_text(self.provider.redact(what).as_bytes());
        Fault { kind, words: format!("the provider {:?} {what:.500}", self.provider.name) }
    }

    async fn in_time<T>(&self, wait: impl Future<Output = reqwest::Result<T>>) -> Result<T, Fault> {
        match timeout(self.provider.silence_timeout(0), wait).await {
            Ok(Ok(done)) => Ok(done),
            Ok(Err(error)) if error.is_connect() => {
                Err(self.fault(FaultKind::Transient, "cannot be reached"))
            }
            Ok(Err(_)) => Err(self.fault(FaultKind::Unsure, "broke off its answer")),
            Err(_) => Err(self.fault(FaultKind::Unsure, "said nothing for its silence_timeout_seconds")),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Fault> {
        let response = self.in_time(request.send()).await?;
        let status = response.status().as_u16();
        if status < 300 {
            return Ok(response);
        }
        let text = self.in_time(response.text()).await.unwrap_or_default();
        let error = classify(self.api, status, &text);
        let kind = match (status, error.class) {
            // Its own words may quote part of the key.
            (_, Class::BadKey) => return Err(self.fault(FaultKind::Transient, "does not take its key")),
            (404 | 405 | 410 | 501, _) => FaultKind::NotFound,
            (413, _) => FaultKind::TooLarge,
            (529, _) | (429 | 409, _) | (_, Class::NoCredit) => FaultKind::Transient,
            (408 | 500.., _) => FaultKind::Unsure,
            _ => FaultKind::Rejected,
        };
        Err(self.fault(kind, &format!("answered {status}: {}", error.words)))
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value, Fault> {
        let text = self.in_time(self.send(request).await?.text()).await?;
        serde_json::from_str(&clean(&text)).map_err(|_| self.unreadable())
    }

    fn unreadable(&self) -> Fault {
        self.fault(FaultKind::Unsure, "gave an answer that is not its Batch API's")
    }

    async fn id_from(&self, request: RequestBuilder) -> Result<String, Fault> {
        self.json(request).await?["id"].as_str().map(str::to_owned).ok_or_else(|| self.unreadable())
    }

    fn file_name(&self) -> String {
        format!("pg_agents_{}.jsonl", self.batch.simple())
    }

    /// Returns the id of OpenAI's file.
    pub async fn upload(&self, payload: Vec<u8>) -> Result<String, Fault> {
        let form = Form::new()
            .text("purpose", "batch")
            .part("file", Part::bytes(payload).file_name(self.file_name()));
        self.id_from(self.request(Method::POST, &["files"], &[]).multipart(form)).await
    }

    /// What makes OpenAI's batch of a file.
    pub fn order_for(&self, file: &str) -> Vec<u8> {
        let endpoint = format!("/v1{}", self.api.path());
        let order = json!({"input_file_id": file, "endpoint": endpoint, "completion_window": "24h",
                           "metadata": {"pg_agents_batch": self.batch}});
        order.to_string().into()
    }

    pub async fn create(&self, body: Vec<u8>) -> Result<String, Fault> {
        let request = self.request(Method::POST, &self.path(&[]), &[]);
        self.id_from(request.header("content-type", "application/json").body(body)).await
    }

    pub async fn get(&self, id: &str) -> Result<RemoteBatch, Fault> {
        let batch = self.json(self.request(Method::GET, &self.path(&[id]), &[])).await?;
        RemoteBatch::read(self.api, &batch).ok_or_else(|| self.unreadable())
    }

    pub async fn cancel(&self, id: &str) -> Result<(), Fault> {
        self.send(self.request(Method::POST, &self.path(&[id, "cancel"]), &[])).await.map(drop)
    }

    /// The entries of a list, newest first, for as long as they are `recent`.
    async fn list(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        recent: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>, Fault> {
        let cursor = if self.api == Api::Messages { "after_id" } else { "after" };
        let mut entries: Vec<Value> = Vec::new();
        for _ in 0..MAX_PAGES {
            let after = entries.last().and_then(|last| last["id"].as_str()).map(|id| (cursor, id));
            let query: Vec<_> = query.iter().copied().chain([("limit", "100")]).chain(after).collect();
            let mut page = self.json(self.request(Method::GET, path, &query)).await?;
            let Value::Array(data) = page["data"].take() else { return Err(self.unreadable()) };
            let is_last = page["has_more"] != true || !data.last().is_some_and(&recent);
            entries.extend(data);
            if is_last {
                return Ok(entries);
            }
        }
        Err(self.fault(FaultKind::Unsure, "has too long a list to search"))
    }

    /// OpenAI's batch is known by its file. Anthropic's has no mark but its results, so one of the right size is
    /// waited for. It may be somebody else's, and is never cancelled.
    pub async fn find(&self, batch: &Batch, search: &Search) -> Result<Found, Fault> {
        let recent = |entry: &Value| match &entry["created_at"] {
            Value::String(time) => *time >= search.since_text,
            time => time.as_i64().is_none_or(|time| time >= search.since_epoch),
        };
        let entries = self.list(&self.path(&[]), &[], recent).await?;
        let read = |entry| RemoteBatch::read(self.api, entry);
        if self.api != Api::Messages {
            let ours = entries.iter().filter_map(read).find(|it| it.input_file == batch.file_id);
            return Ok(ours.map_or(Found::Nothing, |it| Found::Batch(it.id)));
        }
        let mut found = Found::Nothing;
        for other in entries.iter().filter(|entry| recent(entry)).filter_map(read) {
            if other.call_count != batch.call_count as u64 || search.known_ids.contains(&other.id) {
                continue;
            } else if other.progress == Progress::Running {
                found = Found::Undecided;
                continue;
            }
            let first = match self.results(&other.id).await {
                Err(fault) if fault.kind == FaultKind::NotFound => continue,
                lines => lines?.next().await?.unwrap_or_default(),
            };
            if Item::read(self.api, &first).is_some_and(|item| item.batch == self.batch) {
                return Ok(Found::Batch(other.id));
            }
        }
        Ok(found)
    }

    /// `id` is that of OpenAI's file, or of Anthropic's batch. Its `results_url` is not followed, so that the key
    /// goes only to the operator's address.
    pub async fn results(&self, id: &str) -> Result<Lines<'_>, Fault> {
        let path = if self.api == Api::Messages {
            self.path(&[id, "results"])
        } else {
            vec!["files", id, "content"]
        };
        let response = self.send(self.request(Method::GET, &path, &[])).await?;
        Ok(Lines { remote: self, response, unread: BytesMut::new() })
    }

    /// Deletes OpenAI's file, or Anthropic's batch. One that is gone already is no fault.
    pub async fn delete(&self, id: &str) -> Result<(), Fault> {
        let path = if self.api == Api::Messages { self.path(&[id]) } else { vec!["files", id] };
        match self.send(self.request(Method::DELETE, &path, &[])).await {
            Err(fault) if fault.kind != FaultKind::NotFound => Err(fault),
            _ => Ok(()),
        }
    }

    /// Deletes the files that an earlier attempt uploaded for this batch, whose ids may never have been stored.
    pub async fn delete_uploads(&self) -> Result<(), Fault> {
        if self.api == Api::Messages {
            return Ok(());
        }
        let files = match self.list(&["files"], &[("purpose", "batch")], |_| true).await {
            Err(fault) if matches!(fault.kind, FaultKind::NotFound | FaultKind::Rejected) => return Ok(()),
            files => files?,
        };
        let name = self.file_name();
        for file in files.iter().filter(|file| file["filename"] == *name) {
            self.delete(file["id"].as_str().unwrap_or_default()).await?;
        }
        Ok(())
    }
}

/// Results, as they arrive.
pub struct Lines<'a> {
    remote: &'a Remote,
    response: Response,
    unread: BytesMut,
}

impl Lines<'_> {
    pub async fn next(&mut self) -> Result<Option<String>, Fault> {
        let mut searched = 0;
        let length = loop {
            if let Some(end) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                break searched + end + 1;
            } else if self.unread.len() > MAX_LINE_BYTES {
                return Err(self.remote.fault(FaultKind::Rejected, "sent a result of more than 64 MiB"));
            }
            searched = self.unread.len();
            match self.remote.in_time(self.response.chunk()).await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.is_empty() => return Ok(None),
                None => break self.unread.len(),
            }
        };
        Ok(Some(clean(&String::from_utf8_lossy(&self.unread.split_to(length))).into_owned()))
    }
}
