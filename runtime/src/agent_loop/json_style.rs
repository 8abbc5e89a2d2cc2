//! `tool_style: json`, for models that have no tool calling: the server holds the reply to a schema.

use pg_agents_wire::json::clean;
use pg_agents_wire::{Api, ToolCall, ToolSpec};
use serde_json::{Map, Value, json};

/// A longer bound makes a grammar that llama.cpp refuses.
const LONGEST_REPETITION: u64 = 1_000;

/// The request field that holds a reply to `schema`. Messages has none that local servers take.
pub(super) fn format(api: Api, schema: &Value) -> Option<(String, Value)> {
    let mut named = json!({"name": "reply", "strict": false, "schema": simplified(schema)});
    match api {
        Api::Chat => Some(("response_format".into(), json!({"type": "json_schema", "json_schema": named}))),
        Api::Responses => {
            named["type"] = "json_schema".into();
            Some(("text".into(), json!({"format": named})))
        }
        Api::Messages => None,
    }
}

pub(super) fn call_schema(tools: &[ToolSpec]) -> Value {
    let call = |tool: &ToolSpec| {
        let properties = json!({"tool": {"const": tool.name}, "arguments": tool.parameters});
        json!({"type": "object", "properties": properties, "required": ["tool", "arguments"]})
    };
    let mut schema = json!({"anyOf": tools.iter().map(call).collect::<Vec<_>>()});
    if let Some(definitions) = tools.iter().find_map(|tool| tool.parameters.get("$defs")) {
        schema["$defs"] = definitions.clone();
    }
    schema
}

/// Keeps only the keywords that a grammar can enforce. The result is checked against the real schema.
pub(super) fn simplified(schema: &Value) -> Value {
    let simplify = |(keyword, value): (&String, &Value)| {
        let kept = match (keyword.as_str(), value) {
            ("type" | "enum" | "const" | "required" | "$ref" | "minimum" | "maximum", _) => value.clone(),
            ("additionalProperties", Value::Bool(_)) => value.clone(),
            ("items" | "additionalProperties", _) => simplified(value),
            ("anyOf" | "oneOf", Value::Array(schemas)) => schemas.iter().map(simplified).collect(),
            ("properties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.iter().map(|(name, schema)| (name, simplified(schema))).collect()
            }
            ("minLength" | "maxLength" | "minItems" | "maxItems", _)
                if value.as_u64()? <= LONGEST_REPETITION =>
            {
                value.clone()
            }
            _ => return None,
        };
        Some((keyword.clone(), kept))
    };
    Value::Object(schema.as_object().into_iter().flatten().filter_map(simplify).collect::<Map<_, _>>())
}

/// The JSON that a reply consists of, which may be in a Markdown fence.
pub(super) fn json_in(text: &str) -> serde_json::Result<Value> {
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    serde_json::from_str(&clean(fenced.map_or(text, |inner| inner.trim_start_matches("json"))))
}

/// The call that a reply stands for, if it is one.
pub fn call_in(text: &str, id: String) -> Option<ToolCall> {
    let call = json_in(text).ok()?;
    let arguments = call.get("arguments").map_or("{}".into(), Value::to_string);
    Some(ToolCall { id, name: call["tool"].as_str()?.into(), arguments })
}
