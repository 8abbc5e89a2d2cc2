//! The rules of Anthropic's Messages.

use serde_json::Value;

use super::{Checked, require};
use crate::provider::Call;
use crate::provider::call::{list, string};

const FIRST_VERSION_WITHOUT_TEMPERATURE: &str = "2026-10-21";
const MOST_CACHE_BREAKPOINTS: usize = 4;

pub fn check(call: &Call) -> Checked {
    let body = &call.body;
    let version = call.header("anthropic-version").unwrap_or_default();
    require(!version.is_empty(), "the anthropic-version header is required")?;
    let takes_temperature = version < FIRST_VERSION_WITHOUT_TEMPERATURE;
    require(takes_temperature || body["temperature"].is_null(), "this version takes no temperature")?;
    for field in ["store", "stream_options", "prompt_cache_key", "max_output_tokens", "max_completion_tokens"]
    {
        require(body.get(field).is_none(), format!("{field}: extra inputs are not permitted"))?;
    }
    require(body["service_tier"] != "default", "service_tier must be auto or standard_only")?;

    let cap = call.cap().unwrap_or(0);
    require(cap > 0, "max_tokens is required")?;
    if let Some(budget) = body["thinking"]["budget_tokens"].as_u64() {
        require(budget >= 1_024, "thinking.budget_tokens must be at least 1024")?;
        require(cap > budget, "max_tokens must be greater than thinking.budget_tokens")?;
    }
    for tool in call.functions() {
        require(tool["input_schema"]["type"] == "object", "a tool's input_schema must be of type object")?;
    }
    call.items().iter().try_for_each(check_message)?;
    require(
        call.items().last().is_some_and(|last| last["role"] == "user"),
        "the last message must be a user's",
    )?;

    let content = call.items().iter().flat_map(|message| list(&message["content"]));
    let holders = content.chain(list(&body["system"])).chain(list(&body["tools"])).chain([body]);
    let breakpoints = holders.filter(|holder| holder["cache_control"].is_object()).count();
    require(breakpoints <= MOST_CACHE_BREAKPOINTS, "at most 4 blocks may have cache_control")
}

fn check_message(message: &Value) -> Checked {
    require(matches!(string(&message["role"]), "user" | "assistant"), "a role must be user or assistant")?;
    let content = &message["content"];
    require(!string(content).is_empty() || !list(content).is_empty(), "a message must have content")?;
    for block in list(content) {
        require(
            block["type"] != "text" || !string(&block["text"]).is_empty(),
            "a text block must not be empty",
        )?;
        require(
            block["type"] != "tool_use" || block["input"].is_object(),
            "a tool's input must be an object",
        )?;
    }
    Ok(())
}
