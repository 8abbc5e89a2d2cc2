//! Structured output: an agent with an output schema and no tools replies with the result itself, which the
//! provider holds to the schema. It declares no tool, so it reports failure in a field that is added to the schema.

use serde_json::{Map, Value, json};
use wire::Api;
use wire::dialect::Dialect;

use super::json_style::simplified;

/// With a name such as `report_failure`, small models fill the field for any text that is about a failure.
pub(super) const FAILURE_FIELD: &str = "impossible";
const FAIL_IN_FIELD: &str = include_str!("prompts/fail_in_field.txt");
const FAIL_INSTEAD: &str = include_str!("prompts/fail_instead.txt");
/// Keywords by which an object may need keys that its `properties` don't list.
const OPEN_ENDED: [&str; 9] = [
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
    "if",
    "patternProperties",
    "minProperties",
    "dependentRequired",
    "dependentSchemas",
];

/// The request's field and its value. `None` if this API can't take the schema, which then gets `submit`.
pub(super) fn format(api: Api, dialect: Dialect, schema: &Value) -> Option<(&'static str, Value)> {
    if !can_add_failure_field(schema) {
        return None;
    }
    let mut schema = schema.clone();
    schema["type"] = "object".into();
    if fails_instead(api, dialect) {
        schema = or_failure(schema);
    } else {
        schema["properties"][FAILURE_FIELD] = json!({"type": "string"});
    }
    Some(match api {
        // Other servers enforce a schema that isn't strict too.
        Api::Chat => {
            let named = named(&schema, matches!(dialect, Dialect::OpenAi | Dialect::Azure));
            ("response_format", json!({"type": "json_schema", "json_schema": named}))
        }
        Api::Responses => {
            let mut format = named(&schema, true);
            format["type"] = "json_schema".into();
            ("text", json!({"format": format}))
        }
        Api::Messages => {
            ("output_config", json!({"format": {"type": "json_schema", "schema": closed(&schema, false)?}}))
        }
    })
}

pub(super) fn how_to_fail(api: Api, dialect: Dialect) -> &'static str {
    if fails_instead(api, dialect) { FAIL_INSTEAD } else { FAIL_IN_FIELD }
}

/// Hosted providers take no union at the root, so there the failure follows the result. A local server's grammar
/// does, and a small model needs it: offered a further field, it filled it in 12 rows of 100.
fn fails_instead(api: Api, dialect: Dialect) -> bool {
    api == Api::Chat && dialect == Dialect::Compatible
}

/// Whether a schema is an object to which the failure can be added without changing what it means.
pub(super) fn can_add_failure_field(schema: &Value) -> bool {
    lists_its_keys(schema) && schema["properties"].get(FAILURE_FIELD).is_none() && !refers_to_root(schema)
}

fn refers_to_root(schema: &Value) -> bool {
    match schema {
        Value::Object(fields) => fields.iter().any(|(keyword, value)| match value.as_str() {
            Some(target) => {
                keyword == "$ref" && !target.starts_with("#/$defs/") && !target.starts_with("#/definitions/")
            }
            None => refers_to_root(value),
        }),
        Value::Array(schemas) => schemas.iter().any(refers_to_root),
        _ => false,
    }
}

fn or_failure(mut schema: Value) -> Value {
    let mut union = json!({"type": "object"});
    for keyword in ["$defs", "definitions"] {
        if let Some(named) = schema.as_object_mut().and_then(|fields| fields.shift_remove(keyword)) {
            union[keyword] = named;
        }
    }
    let failure = json!({"type": "object", "properties": {FAILURE_FIELD: {"type": "string"}}, "required": [FAILURE_FIELD]});
    union["anyOf"] = vec![schema, failure].into();
    union
}

/// A schema as OpenAI's APIs take it. In a strict one every field is required, so the added one may be null.
fn named(schema: &Value, may_be_strict: bool) -> Value {
    let strict = may_be_strict.then(|| {
        let mut strict = schema.clone();
        strict["properties"][FAILURE_FIELD]["type"] = json!(["string", "null"]);
        let required = schema["required"].as_array().into_iter().flatten().cloned();
        strict["required"] = required.chain([FAILURE_FIELD.into()]).collect();
        closed(&strict, true)
    });
    let strict = strict.flatten();
    json!({"name": "reply", "strict": strict.is_some(), "schema": strict.unwrap_or_else(|| simplified(schema))})
}

fn lists_its_keys(schema: &Value) -> bool {
    let Some(properties) = schema["properties"].as_object().filter(|listed| !listed.is_empty()) else {
        return false;
    };
    let mut required = schema["required"].as_array().into_iter().flatten();
    schema.get("type").is_none_or(|kind| kind == "object" || *kind == json!(["object", "null"]))
        && schema.get("additionalProperties").is_none_or(|others| *others == false)
        && OPEN_ENDED.iter().all(|keyword| schema.get(keyword).is_none())
        && required.all(|name| name.as_str().is_some_and(|name| properties.contains_key(name)))
}

/// A schema in the subset that OpenAI's strict mode and Anthropic share: every value has a type, and every object
/// is closed. Bounds and patterns are left to the prompt and to Postgres.
fn closed(schema: &Value, must_require_all: bool) -> Option<Value> {
    let close = |inner: &Value| closed(inner, must_require_all);
    let close_each = |named: &Value| -> Option<Value> {
        named.as_object()?.iter().map(|(name, inner)| Some((name, close(inner)?))).collect()
    };
    let is = |kind: &str| {
        schema["type"] == kind || schema["type"].as_array().is_some_and(|kinds| kinds.contains(&kind.into()))
    };
    let mut kept = Map::new();
    let mut keep = |keyword: &str, value: Value| kept.insert(keyword.into(), value);
    let choices = wire::schema::choices(schema);
    if let Some(target) = schema.get("$ref") {
        keep("$ref", target.clone());
    } else if is("object") || schema.get("properties").is_some() {
        let required = schema.get("required").cloned().unwrap_or(json!([]));
        if !lists_its_keys(schema)
            || must_require_all && required.as_array()?.len() < schema["properties"].as_object()?.len()
        {
            return None;
        }
        keep("type", schema.get("type").cloned().unwrap_or("object".into()));
        keep("properties", close_each(&schema["properties"])?);
        keep("required", required);
        keep("additionalProperties", false.into());
    } else if let Some(union) = schema.get("anyOf").or(schema.get("oneOf")) {
        keep("anyOf", union.as_array()?.iter().map(close).collect::<Option<_>>()?);
    } else {
        let are_strings = choices.is_some_and(|choices| choices.iter().all(Value::is_string));
        keep("type", schema.get("type").cloned().or(are_strings.then(|| "string".into()))?);
        if is("array") {
            keep("items", close(schema.get("items").filter(|_| schema.get("prefixItems").is_none())?)?);
        } else if let Some(choices) = choices {
            keep("enum", choices.into());
        }
    }
    for keyword in ["$defs", "definitions"].into_iter().filter(|keyword| schema.get(keyword).is_some()) {
        keep(keyword, close_each(&schema[keyword])?);
    }
    Some(kept.into())
}

/// Whether a server's error is about the format, which not every one takes.
pub(super) fn is_refused_in(error: &str) -> bool {
    let error = error.to_lowercase();
    ["format", "schema", "output_config", "structured", "grammar"].iter().any(|word| error.contains(word))
}
