//! A program that calls a model over plain HTTP, on any of the three APIs.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{http, promptly};
use reqwest::header::HeaderMap;
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use uuid::Uuid;

#[derive(Clone)]
pub struct Caller {
    pub client: reqwest::Client,
    /// The server, with no path.
    pub origin: String,
    pub api: Api,
    pub model: String,
    pub key: String,
    pub agent: Uuid,
}

impl Caller {
    pub fn new(origin: String, api: Api, model: &str, key: &str) -> Self {
        Self { client: http(), origin, api, model: model.into(), key: key.into(), agent: Uuid::nil() }
    }

    /// A request with one user's message, and `fields` on top.
    pub fn request(&self, prompt: &str, fields: Value) -> Value {
        let mut body =
            json!({"model": self.model, self.conversation(): [{"role": "user", "content": prompt}]});
        if self.api == Api::Messages {
            body["max_tokens"] = json!(1_000);
        }
        merged(body, fields)
    }

    pub fn capped(&self, prompt: &str, cap: u64) -> Value {
        let field = match self.api {
            Api::Responses => "max_output_tokens",
            Api::Chat => "max_completion_tokens",
            Api::Messages => "max_tokens",
        };
        self.request(prompt, json!({field: cap}))
    }

    /// The field that holds the conversation.
    pub fn conversation(&self) -> &'static str {
        if self.api == Api::Responses { "input" } else { "messages" }
    }

    /// Adds the model's reply to `request` as it came, and then `next`.
    pub fn follow_up(&self, request: &mut Value, reply: &Value, next: Value) {
        let items = request[self.conversation()].as_array_mut().expect("a conversation");
        match self.api {
            Api::Responses => items.extend(reply["output"].as_array().expect("output").iter().cloned()),
            Api::Chat => items.push(reply["choices"][0]["message"].clone()),
            Api::Messages => items.push(json!({"role": "assistant", "content": reply["content"]})),
        }
        items.push(next);
    }

    /// A tool's definition.
    pub fn tool(&self, name: &str) -> Value {
        let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}});
        let function = json!({"name": name, "parameters": schema, "strict": false});
        match self.api {
            Api::Responses => merged(json!({"type": "function"}), function),
            Api::Chat => json!({"type": "function", "function": function}),
            Api::Messages => json!({"name": name, "input_schema": schema}),
        }
    }

    /// The result for the last tool call in `reply`.
    pub fn tool_result(&self, reply: &Value, text: &str) -> Value {
        let last = |items: &Value| items.as_array().and_then(|items| items.last()).expect("a call").clone();
        match self.api {
            Api::Responses => {
                json!({"type": "function_call_output", "call_id": last(&reply["output"])["call_id"], "output": text})
            }
            Api::Chat => {
                let call = last(&reply["choices"][0]["message"]["tool_calls"]);
                json!({"role": "tool", "tool_call_id": call["id"], "content": text})
            }
            Api::Messages => {
                let id = &last(&reply["content"])["id"];
                json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": text}]})
            }
        }
    }

    /// A POST with the headers that this API's SDK sends.
    pub fn prepare(&self, body: impl ToString) -> RequestBuilder {
        let post = self.client.post(format!("{}{}", self.origin, self.api.path()));
        let post = post.header("content-type", "application/json").body(body.to_string());
        match self.api {
            Api::Messages => post.header("x-api-key", &self.key).header("anthropic-version", "2023-06-01"),
            _ => post.bearer_auth(&self.key),
        }
    }

    /// Sends a request, and returns once the response has begun.
    pub async fn open(&self, body: impl ToString) -> Response {
        promptly("a response begins", self.prepare(body).send()).await.expect("a response")
    }

    pub async fn send(&self, body: impl ToString) -> Answer {
        Answer::read(self.api, self.open(body).await).await
    }

    pub async fn ask(&self, prompt: &str) -> Answer {
        self.send(self.request(prompt, json!({}))).await
    }

    /// Sends a request while the test goes on.
    pub fn begin(&self, body: Value) -> tokio::task::JoinHandle<Answer> {
        let caller = self.clone();
        tokio::spawn(async move { caller.send(body).await })
    }
}

/// `base` with the entries of `fields` set.
pub fn merged(mut base: Value, fields: Value) -> Value {
    let Value::Object(fields) = fields else { panic!("{fields} is no object") };
    base.as_object_mut().expect("an object").extend(fields);
    base
}

#[derive(Debug)]
pub struct Answer {
    pub api: Api,
    pub status: u16,
    pub headers: HeaderMap,
    /// As much of the body as arrived.
    pub body: String,
    /// The connection broke before the body's end.
    pub broken: bool,
}

impl Answer {
    pub async fn read(api: Api, mut response: Response) -> Self {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let mut body = Vec::new();
        let broken = loop {
            match promptly("a response ends", response.chunk()).await {
                Ok(Some(chunk)) => body.extend(chunk),
                end => break end.is_err(),
            }
        };
        Self { api, status, headers, body: String::from_utf8_lossy(&body).into_owned(), broken }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }

    #[track_caller]
    pub fn ok(&self) -> &Self {
        assert!(self.status == 200 && !self.broken, "{self:?}");
        self
    }

    pub fn events(&self) -> Vec<Value> {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter_map(|data| serde_json::from_str(data).ok()).collect()
    }

    /// What the model said in a successful answer, plain or streamed.
    #[track_caller]
    pub fn text(&self) -> String {
        let (in_event, in_body) = match self.ok().api {
            Api::Responses => ("/delta", "/output/0/content/0/text"),
            Api::Chat => ("/choices/0/delta/content", "/choices/0/message/content"),
            Api::Messages => ("/delta/text", "/content/0/text"),
        };
        let streamed = self.headers["content-type"].as_bytes().starts_with(b"text/event-stream");
        let (values, pointer) =
            if streamed { (self.events(), in_event) } else { (vec![self.json()], in_body) };
        values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
    }

    /// Asserts an error in the API's own shape, and returns its message.
    #[track_caller]
    pub fn error_message(&self) -> String {
        let body = self.json();
        assert!(self.status >= 400 && body["error"]["type"].is_string(), "{self:?}");
        assert_eq!(body["type"] == "error", self.api == Api::Messages, "{self:?}");
        body["error"]["message"].as_str().unwrap_or_else(|| panic!("no message in {self:?}")).to_owned()
    }

    /// Asserts an error with this status, whose message holds `words`.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &str) {
        assert_eq!(self.status, status, "expected a refusal for {words:?}: {self:?}");
        assert!(self.error_message().contains(words), "no {words:?} in {self:?}");
    }

    /// Asserts the refusal that tells an SDK not to try again, and that it names `whose` budget ran out.
    #[track_caller]
    pub fn out_of_budget(&self, whose: impl ToString) {
        self.refused(429, &whose.to_string());
        assert!(self.body.contains(r#""budget_exceeded""#), "{self:?}");
        assert_eq!(self.headers["x-should-retry"], "false");
    }
}
