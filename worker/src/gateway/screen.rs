//! The allow-list. What it does not know might cost more than its bytes and its cap, or reach state
//! that all agents share at the provider, so it is refused by name unless an admin allowed it.

use pg_agents_wire::Api;
use serde_json::Value;

const COMMON_FIELDS: &[&str] = &["temperature", "top_p", "tool_choice", "metadata", "stream"];
const OPENAI_FIELDS: &[&str] = &[
    "parallel_tool_calls",
    "top_logprobs",
    "user",
    "safety_identifier",
    "prompt_cache_key",
    "stream_options",
];
const RESPONSES_FIELDS: &[&str] = &["text", "include", "max_tool_calls", "truncation"];
const CHAT_FIELDS: &[&str] = &[
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "seed",
    "stop",
    "response_format",
    "reasoning_effort",
    "verbosity",
    "functions",
    "function_call",
    // Those of local servers.
    "top_k",
    "min_p",
    "repeat_penalty",
    "repetition_penalty",
    "chat_template_kwargs",
];
const MESSAGES_FIELDS: &[&str] = &["top_k", "stop_sequences", "thinking"];

const PLAIN_ITEMS: &[&str] =
    &["message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"];
const PLAIN_PARTS: &[&str] = &[
    "text",
    "input_text",
    "output_text",
    "refusal",
    "reasoning_text",
    "thinking",
    "redacted_thinking",
    "tool_use",
    "tool_result",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// What needs an admin's leave.
    pub special: Vec<String>,
    pub images: u64,
    /// The bytes of inline images, which are billed by the picture.
    pub image_bytes: u64,
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Findings {
    pub fn add(&mut self, other: &Findings) {
        other.special.iter().for_each(|name| self.note(name));
        self.images += other.images;
        self.image_bytes += other.image_bytes;
    }

    pub fn note(&mut self, name: &str) {
        // Past a hundred kinds, one that nobody can allow stands for the rest.
        let name = if self.special.len() < 100 { &name[..name.floor_char_boundary(100)] } else { "" };
        if !self.special.iter().any(|noted| noted == name) {
            self.special.push(name.to_owned());
        }
    }

    /// Screens a field of a request, other than its model, cap and conversation.
    pub fn field(&mut self, api: Api, name: &str, value: &Value) {
        let is_openai = api != Api::Messages;
        let is_plain = match (name, api) {
            ("tools", _) => return list(value).iter().for_each(|tool| self.tool(tool)),
            ("system", Api::Messages) => return self.content(value),
            ("cache_control", Api::Messages) => return self.cache_control(value),
            ("reasoning", Api::Responses) => {
                return self.keys(name, value, &["effort", "summary", "generate_summary"]);
            }
            ("output_config", Api::Messages) => return self.keys(name, value, &["effort", "format"]),
            ("instructions" | "input", Api::Responses) => value.is_string(),
            ("store", _) | ("background", Api::Responses) => is_openai && *value == false,
            ("service_tier", _) => {
                ["auto", if is_openai { "default" } else { "standard_only" }].contains(&string(value))
            }
            ("prompt_cache_retention", _) => is_openai && ["in_memory", "in-memory"].contains(&string(value)),
            ("n", Api::Chat) => *value == 1,
            ("modalities", Api::Chat) => list(value).iter().all(|modality| modality == "text"),
            _ if COMMON_FIELDS.contains(&name) || is_openai && OPENAI_FIELDS.contains(&name) => true,
            (_, Api::Responses) => RESPONSES_FIELDS.contains(&name),
            (_, Api::Chat) => CHAT_FIELDS.contains(&name),
            (_, Api::Messages) => MESSAGES_FIELDS.contains(&name),
        };
        if !is_plain {
            self.note(name);
        }
    }

    fn keys(&mut self, field: &str, value: &Value, plain: &[&str]) {
        for (key, value) in value.as_object().into_iter().flatten() {
            if !value.is_null() && !plain.contains(&key.as_str()) {
                self.note(&format!("{field}.{key}"));
            }
        }
    }

    fn tool(&mut self, tool: &Value) {
        match string(&tool["type"]) {
            "" | "function" | "custom" => self.cache_control(&tool["cache_control"]),
            hosted => self.note(hosted),
        }
    }

    pub fn item(&mut self, item: &Value) {
        match string(&item["type"]) {
            "" if item["role"].is_null() => self.note("item_reference (an item with only an id)"),
            "reasoning" if item["encrypted_content"].is_null() && item["content"].is_null() => {
                self.note("item_reference (reasoning without encrypted_content)");
            }
            "" | "reasoning" => {}
            "additional_tools" => {
                self.note("additional_tools");
                list(&item["tools"]).iter().for_each(|tool| self.tool(tool));
            }
            kind if PLAIN_ITEMS.contains(&kind) => {}
            kind => self.note(kind),
        }
        if !item["audio"].is_null() {
            self.note("audio");
        }
        self.cache_control(&item["cache_control"]);
        self.content(&item["content"]);
        self.content(&item["output"]);
    }

    fn content(&mut self, content: &Value) {
        if content.is_object() {
            self.part(content);
        }
        list(content).iter().filter(|part| !part.is_string()).for_each(|part| self.part(part));
    }

    fn part(&mut self, part: &Value) {
        if [part, &part["source"], &part["file"]].iter().any(|holder| !holder["file_id"].is_null()) {
            self.note("file_id");
        }
        match string(&part["type"]) {
            "input_image" | "image_url" | "image" => {
                let places = [&part["image_url"], &part["image_url"]["url"], &part["source"]["data"]];
                self.images += 1;
                self.image_bytes += places.map(|data| string(data).len() as u64).iter().sum::<u64>();
            }
            "" => self.note("content without a type"),
            kind if PLAIN_PARTS.contains(&kind) => {}
            kind => self.note(kind),
        }
        self.cache_control(&part["cache_control"]);
        self.content(&part["content"]);
    }

    fn cache_control(&mut self, control: &Value) {
        if !control["ttl"].is_null() && control["ttl"] != "5m" {
            self.note("cache_control.ttl");
        }
    }
}
