//! The gateway's routes, which stock SDKs call with a run's key.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base::secret::Secret;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use wire::{Api, embeddings, errors};

use crate::answer::Answer;
use crate::call::{Call, Output};
use crate::counting::COUNTING_PATHS;
use crate::gateway::Gateway;
use crate::refusal::{Refusal, RefusalKind};

const MAX_BODY_BYTES: usize = 32 << 20;
const PASSED_HEADERS: [&str; 2] = ["anthropic-version", "anthropic-beta"];
const JSON: [(&str, &str); 1] = [("content-type", "application/json")];
const EVENTS: [(&str, &str); 2] = [("content-type", "text/event-stream"), ("cache-control", "no-cache")];
/// How long a busy worker holds a stream's event, to send it with those that follow.
const GATHERING: Duration = Duration::from_millis(5);

impl Gateway {
    pub fn router(self: &Arc<Self>) -> Router {
        let endpoints = Api::ALL.map(|api| (api, Output::Reply, api.path())).into_iter();
        let endpoints = endpoints.chain([(Api::Chat, Output::Embeddings, embeddings::PATH)]);
        let routes = endpoints.fold(Router::new(), |routes, (api, output, path)| {
            let handler = move |State(gateway): State<Arc<Gateway>>, request| async move {
                match gateway.forward(api, output, request).await.unwrap_or_else(Answer::Refused) {
                    Answer::Stream(events) if gateway.ledger.is_busy() => respond_in_few_writes(events).await,
                    answer => respond(api, answer),
                }
            };
            routes.route(&format!("/v1{path}"), post(handler))
        });
        let routes = COUNTING_PATHS.into_iter().fold(routes, |routes, (api, path)| {
            let handler = move |State(gateway): State<Arc<Gateway>>, request| async move {
                match gateway.forward_count(api, path, request).await {
                    Ok(count) => (JSON, count).into_response(),
                    Err(answer) => respond(api, answer),
                }
            };
            routes.route(&format!("/v1{}/{path}", api.path()), post(handler))
        });
        routes.route("/v1/models", get(list_models)).fallback(not_found).with_state(self.clone())
    }

    async fn forward(
        self: &Arc<Self>,
        api: Api,
        output: Output,
        request: Request,
    ) -> Result<Answer, Refusal> {
        let (head, body) = request.into_parts();
        let client = self.client_for(&key_in(&head.headers)?).await?;
        // Before the body is read, so that one run can hold only so many in memory.
        let permit = client.in_flight.clone().acquire_owned().await.ok();
        let body = read_body(body).await?.into();
        let headers = passed_headers(api, &head.headers);
        let unwanted = CancellationToken::new();
        let _hung_up = unwanted.clone().drop_guard();
        let call = Call {
            items: client.items.clone(),
            client,
            api,
            body,
            headers,
            reply_to_event: None,
            cap: None,
            shared_prefix: None,
            watcher: None,
            unwanted,
        };
        Ok(self.call_for(output, call, permit).await)
    }

    async fn forward_count(&self, api: Api, path: &str, request: Request) -> Result<String, Answer> {
        let (head, body) = request.into_parts();
        let key = key_in(&head.headers)?;
        // A count makes no reservation, so only this lookup can refuse a run that has ended.
        let client = self.admit(&key, self.find_run(&key).await?);
        let _permit = client.in_flight.acquire().await;
        let body = read_body(body).await?;
        self.count_tokens(&client.run, (api, path), &passed_headers(api, &head.headers), &body).await
    }
}

fn passed_headers(api: Api, headers: &HeaderMap) -> HeaderMap {
    let passed =
        headers.iter().filter(|(name, _)| api == Api::Messages && PASSED_HEADERS.contains(&name.as_str()));
    passed.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn key_in(headers: &HeaderMap) -> Result<Secret, Refusal> {
    let text = |name| headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' ')).map(|(_, key)| key);
    text("x-api-key").or(bearer).map(Secret::new).ok_or_else(Refusal::dead_key)
}

async fn read_body(body: Body) -> Result<String, Refusal> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    // A client that is still sending would not see the refusal, so some of what is too much is read as well.
    while length <= 4 * MAX_BODY_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|_| Refusal::bad("the body broke off"))?;
        length += chunk.len();
        if length <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY_BYTES {
        return Err(RefusalKind::TooLarge.because("a request may be 32 MiB at most. Send less."));
    }
    String::from_utf8(bytes).map_err(|_| Refusal::bad("the body is not UTF-8"))
}

fn respond(api: Api, answer: Answer) -> Response {
    let (status, body, may_retry, retry_after) = match answer {
        Answer::Reply { body, .. } => return (JSON, body).into_response(),
        Answer::Stream(mut events) => {
            let events = stream::poll_fn(move |context| events.poll_recv(context)).map(Ok::<_, Infallible>);
            return (EVENTS, Body::from_stream(events)).into_response();
        }
        Answer::Error(error) => (error.status, error.body, error.may_retry, error.retry_after),
        Answer::Refused(refusal) => {
            let (status, code, may_retry) = refusal.kind.as_http();
            (status, errors::body(api, status, code, &refusal.message).to_string(), may_retry, None)
        }
    };
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let mut response = (status, JSON, [("x-should-retry", may_retry.to_string())], body).into_response();
    if let Some(pause) = retry_after {
        response.headers_mut().insert("retry-after", (pause.as_secs_f64().ceil() as u64).into());
    }
    response
}

/// The next event, with those that come soon after it. The stream's end is never held back.
async fn gather(events: &mut UnboundedReceiver<Bytes>) -> Option<Bytes> {
    let mut gathered = Vec::from(events.recv().await?);
    let more = async {
        while let Some(event) = events.recv().await {
            gathered.extend_from_slice(&event);
        }
    };
    let _ = timeout(GATHERING, more).await;
    Some(gathered.into())
}

/// Each write costs a system call here, and wakes the client.
async fn respond_in_few_writes(mut events: UnboundedReceiver<Bytes>) -> Response {
    let first = gather(&mut events).await;
    let rest = stream::unfold(events, async |mut events| Some((gather(&mut events).await?, events)));
    (EVENTS, Body::from_stream(stream::iter(first).chain(rest).map(Ok::<_, Infallible>))).into_response()
}

/// Where the path does not say which SDK is calling, its headers do.
fn api_of(headers: &HeaderMap) -> Api {
    if headers.contains_key("anthropic-version") { Api::Messages } else { Api::Chat }
}

/// One shape that both SDKs read.
async fn list_models(State(gateway): State<Arc<Gateway>>, headers: HeaderMap) -> Response {
    let run = match async { gateway.find_run(&key_in(&headers)?).await }.await {
        Ok(run) => run,
        Err(refusal) => return respond(api_of(&headers), Answer::Refused(refusal)),
    };
    let models = run.models();
    let describe = |id| {
        json!({"id": id, "object": "model", "type": "model", "display_name": id, "owned_by": "pg_agents",
               "created": 0, "created_at": "1970-01-01T00:00:00Z"})
    };
    let data: Vec<_> = models.iter().map(describe).collect();
    let list = json!({"object": "list", "data": data, "has_more": false, "first_id": models.first(), "last_id": models.last()});
    (JSON, list.to_string()).into_response()
}

async fn not_found(headers: HeaderMap) -> Response {
    let message = "the gateway serves POST /v1/responses, /v1/chat/completions, /v1/messages, /v1/embeddings, \
                 /v1/messages/count_tokens and /v1/responses/input_tokens, and GET /v1/models";
    respond(api_of(&headers), Answer::Refused(RefusalKind::NotFound.because(message)))
}
