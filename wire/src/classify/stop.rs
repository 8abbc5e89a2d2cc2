//! Why a reply ended, in each server's spelling.

use serde_json::Value;

use super::Class;
use super::provider_error::ProviderError;
use crate::Api;
use crate::items::string;
use crate::json::Fields;
use crate::reply::Reply;

const CUT: &[&str] = &[
    "length",
    "max_tokens",
    "max_output_tokens",
    // Anthropic stops a long turn with these, and expects to be asked to go on.
    "pause_turn",
    "server_timeout",
    "compaction",
    // vLLM stops a model that repeats itself.
    "repetition",
];
const CONTEXT_FULL: &[&str] = &["model_context_window_exceeded", "model_length"];
const REFUSED: &[&str] = &[
    "refusal",
    "content_filter",
    "schema_enforcement_failed",
    // Gemini's and Bedrock's, which routers pass on.
    "safety",
    "recitation",
    "blocklist",
    "prohibited_content",
    "spii",
    "content_filtered",
    "guardrail_intervened",
    // Z.ai's.
    "sensitive",
];
const BROKEN: &[&str] = &[
    "error",
    "abort",
    "network_error",
    // DeepSeek's.
    "insufficient_system_resource",
    // Gemini's and Bedrock's.
    "function_call_filter",
    "malformed_function_call",
    "malformed_model_output",
    "malformed_tool_use",
];

/// The class of a reply and the provider's reason for it, or the error that it ended with.
pub fn read(reply: &Reply) -> Result<(Class, String), ProviderError> {
    let holders = [Some(&reply.fields), reply.choice.as_ref()];
    let error = holders.into_iter().flatten().find_map(|holder| ProviderError::of(&holder.read("error")?));
    if let Some(error) = error {
        return Err(error);
    }
    let status = reply.fields.read::<String>("status").filter(|_| reply.api == Api::Responses);
    let reason: String = match &reply.choice {
        Some(choice) => choice.read("finish_reason"),
        None if reply.api == Api::Messages => reply.fields.read("stop_reason"),
        None => reply.fields.read::<Value>("incomplete_details").map(|it| string(&it["reason"]).into()),
    }
    .unwrap_or_default();
    // Gemini adds its own reason, as in "content_filter: RECITATION".
    let name = reason.split(':').next().unwrap_or_default().to_lowercase();
    let is_among = |names: &[&str]| names.contains(&name.as_str());
    let stopped = || format!("it stopped with {reason:?}");

    Ok(match (refusal_in(reply), status.as_deref()) {
        (Some(words), _) => (Class::Refused, words),
        _ if is_among(REFUSED) => (Class::Refused, explained(reply, stopped())),
        _ if is_among(BROKEN) => return Err(ProviderError::from_words(stopped())),
        (_, Some(status @ ("failed" | "cancelled"))) => {
            return Err(ProviderError::from_words(format!("its status is {status:?}")));
        }
        _ if is_among(CONTEXT_FULL) => (Class::Overflow, "it filled up during the reply".into()),
        _ if is_among(CUT) => (Class::Cut, stopped()),
        (_, Some("incomplete" | "in_progress" | "queued")) => (Class::Cut, stopped()),
        _ => (Class::Reply, String::new()),
    })
}

/// OpenAI's models decline in a field or a part of its own, and then stop as usual.
fn refusal_in(reply: &Reply) -> Option<String> {
    let refusal = |item: &&str| {
        let item = Fields::parse(item).ok()?;
        let parts = item.get("content").filter(|parts| parts.starts_with('[')).unwrap_or("[]");
        let parts: Vec<Value> = serde_json::from_str(parts).ok()?;
        let part = parts.iter().find(|part| part["type"] == "refusal");
        let field = item.read::<String>("refusal").filter(|words| !words.trim().is_empty());
        field.or(part.map(|part| string(&part["refusal"]).to_owned()))
    };
    reply.output.iter().filter(|item| item.contains(r#""refusal""#)).find_map(refusal)
}

/// Adds Anthropic's explanation, or the names of Azure's filters that fired.
fn explained(reply: &Reply, stopped: String) -> String {
    let details: Value = reply.fields.read("stop_details").unwrap_or_default();
    let filters: Value =
        reply.choice.as_ref().and_then(|choice| choice.read("content_filter_results")).unwrap_or_default();
    let fired = filters.as_object().into_iter().flatten().filter(|(_, result)| result["filtered"] == true);
    let categories: Vec<_> =
        details["category"].as_str().into_iter().chain(fired.map(|(name, _)| name.as_str())).collect();
    let words = details["explanation"].as_str().map_or(stopped, str::to_owned);
    if categories.is_empty() { words } else { format!("{words} ({})", categories.join(", ")) }
}
