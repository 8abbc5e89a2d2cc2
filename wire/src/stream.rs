//! Server-sent events: finding where each ends, and adding them up to the response that they stand for.

use serde_json::{Map, Value, json};

use crate::Api;
use crate::items::string;
use crate::json::{Fields, clean};

/// The length of the first whole event in `bytes`, looking for its end from `from` on.
pub fn event_length(bytes: &[u8], from: usize) -> Option<usize> {
    (from..bytes.len())
        .find(|&at| bytes[at] == b'\n' && (bytes[..at].ends_with(b"\n") || bytes[..at].ends_with(b"\n\r")))
        .map(|at| at + 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Content,
    /// The chunk of Chat Completions that has only usage.
    UsageOnly,
    Last,
}

#[derive(Debug)]
pub struct Assembly {
    api: Api,
    /// The response so far. Chat's message and Anthropic's blocks are put in at the end.
    response: Map<String, Value>,
    parts: Vec<Value>,
    /// Responses sends the whole response in its last event.
    verbatim: Option<String>,
    has_stopped: bool,
}

impl Assembly {
    pub fn new(api: Api) -> Assembly {
        Assembly { api, response: Map::new(), parts: Vec::new(), verbatim: None, has_stopped: false }
    }

    /// Whether the model said why it stopped, or the provider sent an error.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    pub fn add(&mut self, event: &[u8]) -> Piece {
        let event = String::from_utf8_lossy(event);
        let data = event.lines().filter_map(|line| line.strip_prefix("data:")).collect::<Vec<_>>().join("\n");
        let data = clean(data.trim());
        if data == "[DONE]" {
            return Piece::Last;
        }
        let Ok(Value::Object(mut event)) = serde_json::from_str(&data) else { return Piece::Content };
        let kind = event.get("type").map_or("", string).to_owned();
        if kind == "error" || event.get("error").is_some_and(Value::is_object) {
            let error = event.shift_remove("error").unwrap_or_else(|| event.into());
            self.response.insert("error".into(), error);
            self.has_stopped = true;
            return Piece::Last;
        }
        match self.api {
            Api::Responses => self.add_to_response(&kind, &data, event),
            Api::Chat => self.add_to_completion(event),
            Api::Messages => self.add_to_message(&kind, event),
        }
    }

    fn add_to_response(&mut self, kind: &str, data: &str, mut event: Map<String, Value>) -> Piece {
        match kind {
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.verbatim =
                    Fields::parse(data).ok().and_then(|event| event.get("response")).map(Into::into);
                self.has_stopped = true;
                return Piece::Last;
            }
            "response.output_item.done" => self.parts.extend(event.shift_remove("item")),
            _ => {}
        }
        Piece::Content
    }

    fn add_to_completion(&mut self, mut chunk: Map<String, Value>) -> Piece {
        let choice =
            chunk.shift_remove("choices").and_then(|mut choices| choices.get_mut(0).map(Value::take));
        let has_usage = chunk.get("usage").is_some_and(Value::is_object);
        self.response.extend(chunk.into_iter().filter(|(_, value)| !value.is_null()));
        let Some(Value::Object(mut choice)) = choice else {
            return if has_usage { Piece::UsageOnly } else { Piece::Content };
        };
        if let Some(reason) = choice.shift_remove("finish_reason").filter(Value::is_string) {
            self.response.insert("finish_reason".into(), reason);
            self.has_stopped = true;
        }
        self.parts.resize(1, json!({"role": "assistant", "content": null}));
        append(&mut self.parts[0], choice.shift_remove("delta").unwrap_or_default());
        Piece::Content
    }

    fn add_to_message(&mut self, kind: &str, mut event: Map<String, Value>) -> Piece {
        let mut object = |name| match event.shift_remove(name) {
            Some(Value::Object(object)) => object,
            _ => Map::new(),
        };
        match kind {
            "message_start" => {
                self.response = object("message");
                // The first count of output is provisional, and must not pass for the real one.
                if let Some(Value::Object(usage)) = self.response.get_mut("usage") {
                    usage.shift_remove("output_tokens");
                }
            }
            "content_block_start" => self.parts.push(object("content_block").into()),
            "content_block_delta" => {
                let mut delta = object("delta");
                delta.shift_remove("type");
                if let Some(block) = self.parts.last_mut() {
                    append(block, delta.into());
                }
            }
            "message_delta" => {
                self.response.extend(object("delta"));
                let counts = object("usage").into_iter().filter(|(_, count)| !count.is_null());
                if let Value::Object(usage) = self.response.entry("usage").or_insert(json!({})) {
                    usage.extend(counts);
                }
                self.has_stopped = true;
            }
            "message_stop" => return Piece::Last,
            _ => {}
        }
        Piece::Content
    }

    /// The response as a plain call would have returned it, as far as it came.
    pub fn finish(mut self) -> String {
        if let Some(verbatim) = self.verbatim {
            return verbatim;
        }
        let (name, output) = match self.api {
            Api::Responses => ("output", self.parts.into()),
            Api::Chat => {
                self.response.insert("object".into(), "chat.completion".into());
                let reason = self.response.shift_remove("finish_reason");
                ("choices", json!([{"index": 0, "message": self.parts.pop(), "finish_reason": reason}]))
            }
            Api::Messages => {
                for block in self.parts.iter_mut().filter_map(Value::as_object_mut) {
                    let input = block.shift_remove("partial_json");
                    if let Some(Ok(input)) = input.map(|input| serde_json::from_str(string(&input))) {
                        block.insert("input".into(), input);
                    }
                }
                ("content", self.parts.into())
            }
        };
        self.response.insert(name.into(), output);
        Value::Object(self.response).to_string()
    }
}

/// Adds a delta: text is appended, a list's entries are matched by `index`, and names are replaced.
fn append(whole: &mut Value, delta: Value) {
    match (whole, delta) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (Value::Object(fields), Value::Object(more)) => {
            for (name, value) in more {
                let is_name = ["role", "id", "type", "name"].contains(&name.as_str());
                let field = fields.entry(name).or_insert(Value::Null);
                if !is_name || string(field).is_empty() {
                    append(field, value);
                }
            }
        }
        (Value::Array(entries), Value::Array(more)) => {
            for entry in more {
                let index = entry.get("index").cloned();
                match entries
                    .iter_mut()
                    .find(|earlier| index.is_some() && earlier.get("index") == index.as_ref())
                {
                    Some(earlier) => append(earlier, entry),
                    None => entries.push(entry),
                }
            }
        }
        (whole, delta) => *whole = delta,
    }
}
