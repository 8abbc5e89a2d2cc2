//! Reading a value as its schema wants it, where only one reading is possible: `"3"` or `3.0` for an integer,
//! and an array or an object that was written inside a string. Postgres validates what comes out.

use serde_json::{Map, Value};
use wire::json::parse_unambiguous;
use wire::schema::{choices, target_of};

/// How many schemas may be looked at for one place in a value. References can form a circle.
const MAX_VISITS: u32 = 200;
const MAX_DEPTH: u32 = 64;

pub(super) fn coerce(value: &mut Value, schema: &Value) {
    coerce_at(value, &[schema], schema, 0);
}

/// `schemas` are alternatives: the value need fit only one.
fn coerce_at(value: &mut Value, schemas: &[&Value], root: &Value, depth: u32) {
    let (mut options, mut visits) = (Vec::new(), 0);
    schemas.iter().for_each(|schema| gather(schema, root, &mut options, &mut visits));
    if visits > MAX_VISITS || depth > MAX_DEPTH {
        return;
    }
    let allows = |kind: &str| options.iter().any(|option| allows(option, kind));
    if let Value::String(text) = value
        && !allows("string")
        && let Ok(inner) = parse_unambiguous(text)
        && (allows(kind_of(&inner)) || inner.is_number() && allows("integer"))
    {
        *value = inner;
    }
    let kind = kind_of(value);
    let fitting = options.iter().filter(|option| self::allows(option, kind));
    match value {
        Value::Number(number) if allows("integer") && !allows("number") => {
            if let Some((whole, fraction)) = number.as_str().split_once('.')
                && fraction.bytes().all(|digit| digit == b'0')
                && let Ok(whole) = whole.parse()
            {
                *number = whole;
            }
        }
        Value::Array(items) => {
            for (place, item) in items.iter_mut().enumerate() {
                let inner: Vec<_> = fitting.clone().map(|option| item_schema(option, place)).collect();
                coerce_at(item, &inner, root, depth + 1);
            }
        }
        Value::Object(fields) => {
            let mut meant: Vec<_> = fitting.collect();
            if meant.len() > 1 {
                meant.retain(|option| could_describe(option, fields, root));
            }
            for (name, field) in fields {
                let inner: Vec<_> = meant.iter().map(|option| field_schema(option, name)).collect();
                coerce_at(field, &inner, root, depth + 1);
            }
        }
        _ => {}
    }
}

/// Whether an object may be of this member of a union, going by its keys and by fields such as a discriminator.
fn could_describe(schema: &Value, fields: &Map<String, Value>, root: &Value) -> bool {
    let could_hold = |(name, field): (&String, &Value)| {
        let mut options = Vec::new();
        gather(field_schema(schema, name), root, &mut options, &mut 0);
        // A string is converted later, and may yet turn into a choice that is no string.
        let could_be = |choice: &Value| choice == field || !choice.is_string() && could_become(field, choice);
        options.iter().any(|option| {
            **option != false && choices(option).is_none_or(|choices| choices.iter().any(could_be))
        })
    };
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required.all(|name| fields.contains_key(name)) && fields.iter().all(could_hold)
}

fn could_become(value: &Value, choice: &Value) -> bool {
    let inner = value.as_str().and_then(|text| parse_unambiguous(text).ok());
    let value = inner.as_ref().unwrap_or(value);
    value == choice || value.is_number() && value.as_f64() == choice.as_f64()
}

/// Follows references and unions down to the schemas that say what a value is.
fn gather<'a>(schema: &'a Value, root: &'a Value, options: &mut Vec<&'a Value>, visits: &mut u32) {
    *visits += 1;
    let target = target_of(&schema["$ref"], root);
    let union = ["anyOf", "oneOf"].iter().find_map(|keyword| schema[keyword].as_array());
    // Any one part of an allOf allows at least all that the whole does.
    let target = target.or(schema["allOf"].get(0));
    let leaves_fields_open = schema["type"] == "object"
        && ["properties", "additionalProperties"].iter().all(|keyword| schema.get(keyword).is_none());
    match (target, union) {
        _ if *visits > MAX_VISITS => {}
        _ if schema.get("type").is_some() && !leaves_fields_open => options.push(schema),
        (Some(target), _) => gather(target, root, options, visits),
        (None, Some(union)) => union.iter().for_each(|option| gather(option, root, options, visits)),
        (None, None) => options.push(schema),
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    match (&schema["type"], choices(schema)) {
        (Value::String(only), _) => only == kind,
        (Value::Array(kinds), _) => kinds.iter().any(|one| one == kind),
        (_, Some(choices)) => choices.iter().any(|choice| kind_of(choice) == kind),
        _ if schema.get("properties").or(schema.get("required")).is_some() => kind == "object",
        _ => *schema != false,
    }
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Where a schema says nothing, this is `null`, which allows anything.
fn item_schema(schema: &Value, place: usize) -> &Value {
    match &schema["items"] {
        tuple @ Value::Array(_) => &tuple[place],
        rest => schema["prefixItems"].get(place).unwrap_or(rest),
    }
}

fn field_schema<'a>(schema: &'a Value, name: &str) -> &'a Value {
    let other = if schema.get("patternProperties").is_some() {
        &Value::Null
    } else {
        &schema["additionalProperties"]
    };
    schema["properties"].get(name).unwrap_or(other)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn coerced(schema: Value, text: &str) -> String {
        let mut value = serde_json::from_str(text).unwrap();
        coerce(&mut value, &schema);
        value.to_string()
    }

    #[test]
    fn a_value_changes_only_if_its_schema_leaves_one_reading() {
        let integer = json!({"type": "integer"});
        let optional = json!({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}], "$defs": {"n": integer}});
        let pets = json!({"type": "object", "oneOf": [
            {"properties": {"k": {"$ref": "#/$defs/cat"}, "n": integer}},
            {"properties": {"k": {"const": "dog"}, "n": {"type": "string"}}},
            {"properties": {"k": {"const": 1}, "n": {"type": "boolean"}}},
            {"required": ["wings"]},
        ], "$defs": {"cat": {"enum": ["cat"]}}});
        for (schema, written, read) in [
            (pets.clone(), r#"{"k":"cat","n":"2"}"#, r#"{"k":"cat","n":2}"#),
            (pets.clone(), r#"{"k":"cat","n":2.0}"#, r#"{"k":"cat","n":2}"#),
            (pets.clone(), r#"{"k":"dog","n":"2"}"#, r#"{"k":"dog","n":"2"}"#),
            (pets.clone(), r#"{"k":"1","n":"true"}"#, r#"{"k":1,"n":true}"#),
            (pets, r#"{"n":"2"}"#, r#"{"n":"2"}"#),
            (integer.clone(), "3.00", "3"),
            (integer.clone(), "3.5", "3.5"),
            (integer.clone(), r#""25000000000000000001.0""#, "25000000000000000001"),
            (integer.clone(), r#""007""#, r#""007""#),
            (optional, r#""3""#, "3"),
            (json!({"$ref": "#/$defs/a%20b", "$defs": {"a b": integer}}), r#""3""#, "3"),
            (json!({"type": "number"}), "3.0", "3.0"),
            (json!({"type": ["string", "integer"]}), r#""3""#, r#""3""#),
            (json!({}), r#""[1]""#, r#""[1]""#),
            (json!({"type": "array", "items": integer}), r#""[\"1\", 2.0]""#, "[1,2]"),
            (json!({"type": "array"}), r#""{}""#, r#""{}""#),
            (
                json!({"properties": {"a": {"type": "boolean"}}}),
                r#"{"a":"true","b":"true"}"#,
                r#"{"a":true,"b":"true"}"#,
            ),
            (
                json!({"oneOf": [{"properties": {"a": integer}}, {"type": "object"}]}),
                r#"{"a":"1"}"#,
                r#"{"a":"1"}"#,
            ),
            (json!({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}), r#""3""#, r#""3""#),
        ] {
            assert_eq!(coerced(schema.clone(), written), read, "{schema}");
        }
    }
}
