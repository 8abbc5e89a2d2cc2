//! The other servers that speak Chat Completions, as their docs, sources and users' reports show them.

use serde_json::{Value, json};

use super::call::{list, string};
use super::rules::{Rejection, require};
use super::{Call, Usage};

/// A call is answered in the dialect whose [`Dialect::model`] it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI, or on Messages Anthropic.
    Maker,
    Azure,
    Gemini,
    Xai,
    Groq,
    Mistral,
    OpenRouter,
    DeepSeek,
    Ollama,
    Vllm,
    LlamaCpp,
}

use Dialect::*;

impl Dialect {
    pub const OTHERS: [Self; 10] =
        [Azure, Gemini, Xai, Groq, Mistral, OpenRouter, DeepSeek, Ollama, Vllm, LlamaCpp];

    /// The `upstream_model` that is answered in this dialect.
    pub fn model(self) -> String {
        format!("as-{self:?}").to_lowercase()
    }

    /// The model option `dialect`, which stands in for the host by which a hosted server is known.
    pub fn option(self) -> String {
        if matches!(self, Ollama | Vllm | LlamaCpp) {
            "compatible".into()
        } else {
            format!("{self:?}").to_lowercase()
        }
    }

    pub(super) fn of(model: &str) -> Self {
        let is_named = |dialect: &Self| model.starts_with("as-") && dialect.model() == model;
        Self::OTHERS.into_iter().find(is_named).unwrap_or(Maker)
    }

    pub(super) fn check(self, call: &Call) -> Result<(), Rejection> {
        let refused: &[&str] = match self {
            Azure => &["max_tokens"],
            Gemini | Groq => &["prompt_cache_key", "service_tier", "store"],
            Mistral => {
                &["prompt_cache_key", "service_tier", "store", "stream_options", "max_completion_tokens"]
            }
            DeepSeek if call.body["response_format"]["type"] == "json_schema" => &["response_format"],
            _ => &[],
        };
        for field in refused {
            require(call.body.get(field).is_none(), format!("property '{field}' is unsupported"))?;
        }
        let user_after_tool =
            call.items().windows(2).any(|two| two[0]["role"] == "tool" && two[1]["role"] == "user");
        require(self != Mistral || !user_after_tool, "Unexpected role 'user' after role 'tool'")
    }

    /// The status and the body of an error.
    pub(super) fn error(self, rejection: &Rejection) -> (u16, Value) {
        let (status, code, message) = self.reworded(rejection).unwrap_or((
            rejection.status,
            rejection.code.filter(|_| matches!(self, Azure | Groq)),
            &rejection.message,
        ));
        let body = match self {
            Gemini => {
                let name = if status == 429 { "RESOURCE_EXHAUSTED" } else { "INVALID_ARGUMENT" };
                json!([{"error": {"code": status, "message": message, "status": name}}])
            }
            Xai => json!({"code": "Client specified an invalid argument", "error": message}),
            Mistral => {
                json!({"object": "error", "message": message, "type": "invalid_request_error", "code": "3051"})
            }
            OpenRouter if !matches!(status, 401 | 402) => {
                let metadata = json!({"raw": json!({"error": {"message": message}}).to_string()});
                let error =
                    json!({"code": status, "message": "Provider returned error", "metadata": metadata});
                return (200, json!({"error": error}));
            }
            Ollama => json!({"error": message}),
            OpenRouter | Vllm | LlamaCpp => {
                json!({"error": {"code": status, "message": message, "type": code}})
            }
            Maker | Azure | Groq | DeepSeek => json!({"error": {"code": code, "message": message}}),
        };
        (status, body)
    }

    /// Its own status, code and words for the errors that a client has to tell apart.
    fn reworded(self, rejection: &Rejection) -> Option<(u16, Option<&'static str>, &'static str)> {
        let plain = |status, words| (status, None, words);
        Some(match (rejection.code?, self) {
            ("context_length_exceeded", Gemini) => plain(
                400,
                "The input token count (9000) exceeds the maximum number of tokens allowed (8000).",
            ),
            ("context_length_exceeded", Xai) => {
                plain(400, "This model's maximum prompt length is 8000 but the request contains 9000 tokens.")
            }
            ("context_length_exceeded", Groq) => {
                plain(400, "Please reduce the length of the messages or completion.")
            }
            ("context_length_exceeded", Ollama) => plain(400, "the input length exceeds the context length"),
            ("context_length_exceeded", LlamaCpp) => {
                (400, Some("exceed_context_size_error"), "It is too long")
            }
            ("context_length_exceeded", Mistral | OpenRouter | DeepSeek | Vllm) => {
                plain(400, "This model's maximum context length is 8000 tokens.")
            }
            ("rate_limit_exceeded", Gemini) => {
                plain(429, "You exceeded your current quota, please check your plan and billing details.")
            }
            ("insufficient_quota", Gemini) => plain(429, "Your prepayment credits are depleted."),
            ("insufficient_quota", Xai) => {
                plain(429, "Your team has either used all available credits or reached its limit.")
            }
            ("insufficient_quota", Groq) => {
                (400, Some("blocked_api_access"), "Your organization is blocked.")
            }
            ("insufficient_quota", OpenRouter | DeepSeek | Mistral) => plain(402, "Add more to go on."),
            ("invalid_api_key", Gemini) => plain(400, "API key not valid. Please pass a valid API key."),
            ("invalid_api_key", Xai) => plain(400, "Incorrect API key provided: sk***et."),
            _ => return None,
        })
    }

    /// `usage.output` is all that is billed, `thinking` included.
    pub(super) fn usage(self, usage: Usage, thinking: u64) -> Value {
        let mut counts = json!({
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output - if matches!(self, Gemini | Xai) { thinking } else { 0 },
            "total_tokens": usage.input + usage.output,
        });
        counts["prompt_tokens_details"] = json!({"cache_write_tokens": usage.cache_write});
        match self {
            DeepSeek => counts["prompt_cache_hit_tokens"] = usage.cache_read.into(),
            _ => counts["prompt_tokens_details"]["cached_tokens"] = usage.cache_read.into(),
        }
        if self != Gemini {
            counts["completion_tokens_details"] = json!({"reasoning_tokens": thinking});
        }
        counts
    }

    /// Turns OpenAI's chunks for `body` into this server's.
    pub(super) fn rework_stream(self, body: &Value, chunks: &mut Vec<Value>) {
        let finish = |chunks: &[Value]| {
            chunks
                .iter()
                .position(|chunk| chunk["choices"][0]["finish_reason"].is_string())
                .expect("a reason")
        };
        match self {
            Azure => {
                chunks.insert(0, json!({"id": "", "model": "", "choices": [], "prompt_filter_results": []}))
            }
            // Each call comes whole, with no index or with the same one.
            Gemini | Ollama => {
                chunks.retain(|chunk| chunk["choices"][0]["delta"]["tool_calls"].is_null());
                for call in list(&body["choices"][0]["message"]["tool_calls"]) {
                    let mut call = call.clone();
                    if self == Ollama {
                        call["index"] = 0.into();
                    }
                    chunks.insert(
                        finish(chunks),
                        json!({"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}),
                    );
                }
            }
            Groq | Mistral => {
                let last = finish(chunks);
                chunks.truncate(last + 1);
                let holder = if self == Groq { &mut chunks[last]["x_groq"] } else { &mut chunks[last] };
                holder["usage"] = body["usage"].clone();
            }
            // It can count as it goes.
            Vllm if body["usage"].is_object() => {
                let writing =
                    |chunk: &&mut Value| !string(&chunk["choices"][0]["delta"]["content"]).is_empty();
                for chunk in chunks.iter_mut().filter(writing) {
                    chunk["usage"] =
                        json!({"prompt_tokens": body["usage"]["prompt_tokens"], "completion_tokens": 1});
                }
            }
            _ => {}
        }
    }
}
