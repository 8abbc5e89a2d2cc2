//! Rewrites a tool's schema for one server, since a schema that it rejects fails the whole request. What is removed
//! is put in the description for the model to read. The call is still checked against the schema as it was given.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use crate::Api;
use crate::dialect::Dialect;
use crate::items::string;

type Object = Map<String, Value>;

const TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Gemini refuses a keyword that it does not know.
const GEMINI_KEYWORDS: [&str; 16] = [
    "title",
    "description",
    "default",
    "nullable",
    "properties",
    "required",
    "items",
    "minimum",
    "maximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "$ref",
    "$defs",
    "definitions",
];
/// A longer bound makes a grammar that llama.cpp refuses.
pub const MAX_REPETITION: u64 = 1_000;
/// How many references and combiners are followed. The limit stops a schema that refers to itself.
const MAX_BRANCHES: u32 = 200;

pub fn acceptable(api: Api, dialect: Dialect, schema: Value) -> Value {
    let mut top = match schema {
        Value::Object(top) => top,
        _ => Map::new(),
    };
    // Neither Anthropic nor OpenAI takes anything but a plain object at the top.
    if COMBINERS.iter().chain(&["$ref"]).any(|keyword| top.contains_key(*keyword)) {
        flatten(&mut top);
    }
    move_to_description(&mut top, |keyword, _| ["enum", "const", "not"].contains(&keyword));
    if top.get("type").is_none_or(|kind| kind != "object") {
        top.insert("type".into(), "object".into());
    }
    if !top.get("properties").is_some_and(Value::is_object) {
        top.insert("properties".into(), json!({}));
    }
    if api == Api::Messages || dialect == Dialect::OpenRouter {
        describe_odd_names(&mut top);
    }
    let mut schema = Value::Object(top);
    fix(&mut schema, dialect);
    // Last, since what a reference points to may have just been moved.
    let root = schema.clone();
    describe_dangling_references(&mut schema, &root);
    schema
}

/// What a schema's `$ref` points to, if that is a part of `root`.
pub fn target_of<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()?)
}

/// The values that a schema's `const` or `enum` allows.
pub fn choices(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

fn describe_dangling_references(schema: &mut Value, root: &Value) {
    let Value::Object(fields) = schema else { return };
    move_to_description(fields, |keyword, value| {
        keyword == "$ref" && !target_of(value, root).is_some_and(Value::is_object)
    });
    for_each_inner(fields, |inner| describe_dangling_references(inner, root));
}

/// Gives the top every property of its branches, and requires those that each way of calling the tool does.
fn flatten(top: &mut Object) {
    let root = Value::Object(top.clone());
    let (properties, required) = fields_of(&root, &root, &mut MAX_BRANCHES.clone());
    top.insert("properties".into(), properties.into());
    top.insert("required".into(), required.into());
    top.shift_remove("$ref");
    move_to_description(top, |keyword, _| COMBINERS.contains(&keyword));
}

/// The properties that a schema may have, and the names that it always needs.
fn fields_of(schema: &Value, root: &Value, fuel: &mut u32) -> (Object, Vec<Value>) {
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    let mut required = schema["required"].as_array().cloned().unwrap_or_default();
    let target = target_of(&schema["$ref"], root);
    let branches = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    // One branch of each group must hold.
    let groups = target.into_iter().chain(branches("allOf")).map(|branch| vec![branch]);
    for group in groups.chain([branches("anyOf").collect(), branches("oneOf").collect()]) {
        let (mut offered, mut needed) = (Vec::<(String, Vec<Value>)>::new(), None::<Vec<Value>>);
        for branch in group {
            let Some(left) = fuel.checked_sub(1) else { break };
            *fuel = left;
            let (more, names) = fields_of(branch, root, fuel);
            for (name, property) in more {
                match offered.iter_mut().find(|(known, _)| *known == name) {
                    Some((_, forms)) if forms.contains(&property) => {}
                    Some((_, forms)) => forms.push(property),
                    None => offered.push((name, vec![property])),
                }
            }
            needed.get_or_insert_with(|| names.clone()).retain(|name| names.contains(name));
        }
        for (name, mut forms) in offered {
            let property = if forms.len() == 1 { forms.remove(0) } else { json!({"anyOf": forms}) };
            properties.entry(name).or_insert(property);
        }
        required.extend(needed.unwrap_or_default());
    }
    (properties, required)
}

/// Anthropic refuses a property with a name such as `$filter` or `ids[]`, though a call may have it.
fn describe_odd_names(top: &mut Object) {
    let is_plain = |name: &str| {
        (1..=64).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    let Some(Value::Object(properties)) = top.get_mut("properties") else { return };
    let odd = take_out(properties, |name, _| !is_plain(name));
    if odd.is_empty() {
        return;
    }
    let mut rest = json!({"properties": odd});
    if let Some(Value::Array(required)) = top.get_mut("required") {
        rest["required"] = required.extract_if(.., |name| odd.contains_key(string(name))).collect();
    }
    top.shift_remove("additionalProperties");
    describe(top, rest);
}

fn fix(schema: &mut Value, dialect: Dialect) {
    if !schema.is_object() {
        *schema = if *schema == false { json!({"description": "Leave this out."}) } else { json!({}) };
    }
    let Value::Object(fields) = schema else { return };
    modernize(fields);
    if dialect == Dialect::Gemini {
        if let Some(branches) = fields.shift_remove("oneOf") {
            fields.entry("anyOf").or_insert(branches);
        }
        if let Some(only) = fields.shift_remove("const") {
            fields.insert("enum".into(), json!([only]));
        }
    }
    move_to_description(fields, |keyword, value| !is_supported(dialect, keyword, value));
    // OpenAI refuses an array that does not say what is in it.
    if fields.get("type").is_some_and(|kind| types_in(kind).contains(&json!("array"))) {
        fields.entry("items").or_insert(json!({}));
    }
    for_each_inner(fields, |inner| fix(inner, dialect));
}

fn for_each_inner(fields: &mut Object, mut visit: impl FnMut(&mut Value)) {
    for (keyword, value) in fields {
        match (keyword.as_str(), value) {
            (
                "properties" | "patternProperties" | "dependentSchemas" | "$defs" | "definitions",
                Value::Object(schemas),
            ) => {
                schemas.values_mut().for_each(&mut visit);
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(schemas)) => {
                schemas.iter_mut().for_each(&mut visit);
            }
            ("items", inner)
            | (
                "additionalProperties"
                | "propertyNames"
                | "unevaluatedProperties"
                | "unevaluatedItems"
                | "not"
                | "if"
                | "then"
                | "else"
                | "contains",
                inner @ Value::Object(_),
            ) => visit(inner),
            _ => {}
        }
    }
}

/// Anthropic checks a schema against draft 2020-12, and many servers' tools are written to an older one.
fn modernize(fields: &mut Object) {
    fields.retain(|keyword, value| match keyword.as_str() {
        "$schema" | "id" => false,
        "required" => value.is_array(),
        "const" | "default" => true,
        _ => !value.is_null(),
    });
    if let Some(Value::Array(names)) = fields.get_mut("required") {
        let given = std::mem::take(names);
        given.into_iter().for_each(|name| names.extend((!names.contains(&name)).then_some(name)));
    }
    for (exclusive, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if fields.get(exclusive).is_some_and(Value::is_boolean)
            && fields.shift_remove(exclusive) == Some(true.into())
            && let Some(bound) = fields.shift_remove(bound)
        {
            fields.insert(exclusive.into(), bound);
        }
    }
    if fields.get("items").is_some_and(Value::is_array)
        && let Some(tuple) = fields.shift_remove("items")
    {
        fields.insert("prefixItems".into(), tuple);
        fields.shift_remove("additionalItems");
    }
}

fn types_in(kind: &Value) -> &[Value] {
    kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice)
}

fn is_supported(dialect: Dialect, keyword: &str, value: &Value) -> bool {
    match (keyword, dialect) {
        ("type", _) => types_in(value).iter().all(|kind| TYPES.contains(&string(kind))),
        ("enum", Dialect::Gemini) => {
            value.as_array().is_some_and(|choices| choices.iter().all(Value::is_string))
        }
        ("allOf" | "examples" | "prefixItems", Dialect::Gemini) => false,
        ("enum" | "examples" | "allOf" | "anyOf" | "oneOf" | "prefixItems", _) => value.get(0).is_some(),
        // llama.cpp turns a pattern into a grammar, and fails on all but the simplest.
        ("pattern", Dialect::Compatible) => {
            let pattern = string(value);
            pattern.starts_with('^')
                && pattern.ends_with('$')
                && !pattern.contains('\\')
                && !pattern.contains("(?")
        }
        ("pattern", _) => !["(?=", "(?!", "(?<", "\\p{"].iter().any(|syntax| string(value).contains(syntax)),
        ("minLength" | "maxLength" | "minItems" | "maxItems", Dialect::Compatible) => {
            value.as_u64().is_some_and(|bound| bound <= MAX_REPETITION)
        }
        (
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minContains" | "maxContains",
            Dialect::Xai,
        ) => false,
        ("format", Dialect::Gemini) => value == "date-time",
        (_, Dialect::Gemini) => GEMINI_KEYWORDS.contains(&keyword),
        _ => true,
    }
}

fn take_out(fields: &mut Object, is_unwanted: impl Fn(&str, &Value) -> bool) -> Object {
    let mut taken = Map::new();
    fields.retain(|name, value| {
        let goes = is_unwanted(name, value);
        if goes {
            taken.insert(name.clone(), value.take());
        }
        !goes
    });
    taken
}

fn move_to_description(fields: &mut Object, is_unwanted: impl Fn(&str, &Value) -> bool) {
    let taken = take_out(fields, is_unwanted);
    if !taken.is_empty() {
        describe(fields, taken.into());
    }
}

fn describe(fields: &mut Object, rest: Value) {
    let description = fields.entry("description").or_insert(Value::Null);
    *description = format!("{} It must also fit {rest}", string(description)).trim_start().into();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_claude(schema: Value) -> Value {
        acceptable(Api::Messages, Dialect::Anthropic, schema)
    }

    #[test]
    fn a_plain_schema_is_sent_as_it_is() {
        let properties =
            json!({"pattern": {"type": "string", "default": null}, "id": {"enum": [{"type": "array"}]}});
        let schema = json!({"type": "object", "properties": properties, "required": ["id"]});
        for dialect in [Dialect::OpenAi, Dialect::Xai, Dialect::Compatible] {
            assert_eq!(acceptable(Api::Chat, dialect, schema.clone()), schema);
        }
        assert_eq!(for_claude(json!(true)), json!({"type": "object", "properties": {}}));
    }

    #[test]
    fn alternatives_at_the_top_become_one_object_that_needs_what_all_of_them_need() {
        let way = |kind: &str, field: &str| json!({"properties": {"kind": {"const": kind}, field: {"type": "string"}}, "required": ["kind", field]});
        let sent = for_claude(json!({
            "allOf": [{"properties": {"team": {}}, "required": ["team"]}, {"$ref": "#"}],
            "oneOf": [{"$ref": "#/$defs/byId"}, way("name", "name")],
            "$defs": {"byId": way("id", "id")},
        }));
        assert!(
            COMBINERS.iter().all(|keyword| sent[keyword].is_null()) && sent["type"] == "object",
            "{sent}"
        );
        assert!(string(&sent["description"]).contains("oneOf"));

        let sent = for_claude(
            json!({"oneOf": [{"$ref": "#/$defs/byId"}, way("name", "name")], "$defs": {"byId": way("id", "id")}}),
        );
        let (kind, text) =
            (json!({"anyOf": [{"const": "id"}, {"const": "name"}]}), json!({"type": "string"}));
        assert_eq!(sent["properties"], json!({"kind": kind, "id": text, "name": text}));
        assert_eq!(sent["required"], json!(["kind"]));
    }

    #[test]
    fn a_keyword_that_one_server_refuses_is_described_to_that_one_alone() {
        for (keyword, value, refuser) in [
            ("exclusiveMinimum", json!(0), Dialect::Gemini),
            ("enum", json!([1, 2]), Dialect::Gemini),
            ("maxLength", json!(80), Dialect::Xai),
            ("maxLength", json!(50_000), Dialect::Compatible),
            ("pattern", json!("[0-9]+"), Dialect::Compatible),
        ] {
            let schema =
                json!({"type": "object", "properties": {"a": {"description": "A.", keyword: value}}});
            let described =
                json!({"description": format!("A. It must also fit {}", json!({keyword: value}))});
            assert_eq!(acceptable(Api::Chat, refuser, schema.clone())["properties"]["a"], described);
            assert_eq!(acceptable(Api::Chat, Dialect::OpenAi, schema.clone()), schema);
        }
    }

    #[test]
    fn a_reference_that_leads_nowhere_in_what_is_sent_is_described() {
        for (reference, is_kept) in [
            ("#/$defs/a%20b", true),
            ("#", true),
            ("#/definitions/missing", false),
            ("https://example.com/a.json", false),
            ("#/anyOf/0", false),
        ] {
            let list = json!({"type": "array", "items": {"$ref": reference}});
            let schema = json!({"properties": {"list": list}, "$defs": {"a b": {}}, "anyOf": [{}]});
            for dialect in [Dialect::OpenAi, Dialect::Gemini, Dialect::Anthropic] {
                let sent = &acceptable(Api::Chat, dialect, schema.clone())["properties"]["list"]["items"];
                assert_eq!(sent.get("$ref").is_some(), is_kept, "{sent}");
                assert!(sent.to_string().contains(reference));
            }
        }
    }

    #[test]
    fn older_drafts_and_odd_names_are_rewritten() {
        let sent = for_claude(json!({
            "$schema": "http://json-schema.org/draft-04/schema#",
            "properties": {
                "$top": {"type": "integer"},
                "age": {"minimum": 0, "exclusiveMinimum": true, "required": true, "description": null},
                "point": {"type": ["array", "null"], "items": [{"type": "number"}, true]},
            },
            "required": ["$top", "age", "age"],
            "additionalProperties": false,
        }));
        let point = json!({"type": ["array", "null"], "prefixItems": [{"type": "number"}, {}], "items": {}});
        let expected = json!({
            "type": "object",
            "properties": {"age": {"exclusiveMinimum": 0}, "point": point},
            "required": ["age"],
            "description": r#"It must also fit {"properties":{"$top":{"type":"integer"}},"required":["$top"]}"#,
        });
        assert_eq!(sent, expected);
    }
}
