//! `tool_style: json`, for models that have no tool calling: the server holds the reply to a schema.

use serde_json::{Map, Value, json};
use wire::schema::MAX_REPETITION;
use wire::{Api, ToolSpec};

/// The request field that holds a reply to `schema`. Messages has none that local servers take.
pub(super) fn format(api: Api, schema: &Value) -> Option<(&'static str, Value)> {
    let mut named = json!({"name": "reply", "strict": false, "schema": simplified(schema)});
    match api {
        Api::Chat => Some(("response_format", json!({"type": "json_schema", "json_schema": named}))),
        Api::Responses => {
            named["type"] = "json_schema".into();
            Some(("text", json!({"format": named})))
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
            // Without the keyword beside it, it would forbid what that allows.
            ("items", _) if schema.get("prefixItems").is_some() => json!({}),
            ("additionalProperties", _) if schema.get("patternProperties").is_some() => true.into(),
            ("additionalProperties", Value::Bool(_)) => value.clone(),
            ("items" | "additionalProperties", _) => simplified(value),
            ("anyOf" | "oneOf", Value::Array(schemas)) => schemas.iter().map(simplified).collect(),
            ("properties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.iter().map(|(name, schema)| (name, simplified(schema))).collect()
            }
            ("minLength" | "maxLength" | "minItems" | "maxItems", _) if value.as_u64()? <= MAX_REPETITION => {
                value.clone()
            }
            _ => return None,
        };
        Some((keyword.clone(), kept))
    };
    let mut kept: Map<_, _> = schema.as_object().into_iter().flatten().filter_map(simplify).collect();
    // OpenAI refuses an array that does not say what is in it.
    if schema["type"] == "array" {
        kept.entry("items").or_insert(json!({}));
    }
    kept.into()
}
