//! A scripted reply: which requests it fits, and what it says to one.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use uuid::Uuid;
use wire::items::{Said, Speaker};
use wire::{Api, ToolCall};

/// About what English has.
pub const BYTES_PER_TOKEN: usize = 4;

/// `script_model` has checked it. Its counts are floats, since JSON Schema takes 5.0 for an integer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    when: String,
    context: String,
    step: Option<f64>,
    times: Option<f64>,
    text: String,
    #[serde(deserialize_with = "even_if_null")]
    result: Option<Value>,
    calls: Vec<Call>,
    pub error: Option<String>,
    pub status: Option<f64>,
    output_tokens: Option<f64>,
    pub delay_seconds: f64,
}

fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

#[derive(Deserialize)]
struct Call {
    tool: String,
    #[serde(default)]
    arguments: Map<String, Value>,
}

/// A request, in any of the APIs.
pub struct Conversation {
    /// The tasks and tool results since the model last spoke.
    newest: String,
    /// All its text, with the instructions.
    whole: String,
    /// One more than the model's replies so far.
    pub step: u64,
    has_submit: bool,
    cap: Option<u64>,
}

pub struct Output {
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The request's cap ended it.
    pub is_cut: bool,
}

impl Conversation {
    pub fn read(api: Api, body: &Value) -> Conversation {
        let instructions = body.get("instructions").unwrap_or(&body["system"]);
        let mut items = vec![json!({"role": "system", "content": instructions}).to_string()];
        match &body[api.conversation()] {
            Value::Array(given) => items.extend(given.iter().map(Value::to_string)),
            text => items.push(json!({"role": "user", "content": text}).to_string()),
        }
        let said: Vec<_> = items.iter().map(|item| Said::of(&[item])).collect();
        let is_model = |said: &Said| said.speaker == Speaker::Assistant;
        let since_reply = said.rsplit(is_model).next().unwrap_or_default();
        let lines = |said: &Said| format!("{}\n", said.text);
        let replies = said.windows(2).filter(|pair| !is_model(&pair[0]) && is_model(&pair[1])).count();
        let mut tools = body["tools"].as_array().into_iter().flatten();
        Conversation {
            newest: since_reply.iter().filter(|said| said.speaker != Speaker::System).map(lines).collect(),
            whole: said.iter().map(lines).collect(),
            step: replies as u64 + 1,
            has_submit: tools.any(|tool| tool.get("function").unwrap_or(tool)["name"] == "submit"),
            cap: api.cap_fields().iter().find_map(|name| body[name].as_u64()),
        }
    }
}

impl Reply {
    pub fn fits(&self, conversation: &Conversation, uses: u64) -> bool {
        conversation.newest.contains(&self.when)
            && conversation.whole.contains(&self.context)
            && self.step.is_none_or(|step| step as u64 == conversation.step)
            && self.times.is_none_or(|times| uses < times as u64)
    }

    pub fn output(&self, conversation: &Conversation, request_bytes: usize) -> Output {
        let call = |name: &str, arguments: Value| ToolCall {
            id: format!("call_{}", Uuid::new_v4().simple()),
            name: name.to_owned(),
            arguments: arguments.to_string(),
        };
        let mut text = self.text.clone();
        let mut calls: Vec<_> = self.calls.iter().map(|it| call(&it.tool, json!(it.arguments))).collect();
        match &self.result {
            Some(result) if conversation.has_submit => calls.push(call("submit", json!({"result": result}))),
            Some(result) => text = result.to_string(),
            None => {}
        }

        let tokens = |bytes: usize| bytes.div_ceil(BYTES_PER_TOKEN).max(1) as u64;
        let written = text.len() + calls.iter().map(|it| it.name.len() + it.arguments.len()).sum::<usize>();
        let wanted = self.output_tokens.map_or(tokens(written), |count| count as u64);
        let output_tokens = wanted.min(conversation.cap.unwrap_or(wanted));
        let is_cut = output_tokens < wanted;
        if is_cut {
            text.truncate(text.floor_char_boundary(text.len() * output_tokens as usize / wanted as usize));
            calls.clear();
        }
        Output { text, calls, input_tokens: tokens(request_bytes), output_tokens, is_cut }
    }
}
