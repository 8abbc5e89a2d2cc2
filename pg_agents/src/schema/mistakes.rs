//! Schemas that are valid, and let through what their author plainly meant to refuse.
//!
//! JSON Schema ignores a keyword that it does not know, so `{"city": "string"}` takes any value.

use serde_json::{Map, Value};

use crate::refusal::excerpt;

const CONSTRAINTS: &str = "$ref type enum const format pattern minLength maxLength minimum maximum exclusiveMinimum \
    exclusiveMaximum multipleOf items prefixItems additionalItems unevaluatedItems contains minContains maxContains \
    minItems maxItems uniqueItems properties patternProperties additionalProperties unevaluatedProperties \
    propertyNames required minProperties maxProperties dependencies dependentRequired dependentSchemas allOf anyOf \
    oneOf not if then else";
const ANNOTATIONS: &str = "$schema $id id $anchor $dynamicAnchor $vocabulary $comment $defs definitions title \
    description default example examples deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema";
/// As JSON Schema, Python and SQL spell them.
const TYPE_NAMES: &str =
    "string number integer boolean array object str int float bool list dict text numeric date";

const LIST_FIELDS: &str = r#"List fields like {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}."#;

pub struct Mistake {
    pub problem: String,
    pub hint: String,
}

fn is_in(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

fn is_type_name(value: &Value) -> bool {
    value.as_str().is_some_and(|name| is_in(TYPE_NAMES, &name.to_lowercase()))
}

/// Whether a value reads as what a field should hold.
fn describes_a_field(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.len() == 1 && describes_a_field(&items[0]),
        Value::Object(members) => {
            members.contains_key("enum") || members.get("type").is_some_and(is_type_name)
        }
        _ => is_type_name(value),
    }
}

/// Short words are too often one letter apart by chance, as `note` and `not` are.
fn misspelt_keyword(word: &str) -> Option<&'static str> {
    let word = word.to_lowercase().replace(['_', '-'], "");
    CONSTRAINTS.split(' ').find(|keyword| {
        let keyword = keyword.to_lowercase();
        word == keyword
            || keyword.len() > 6
                && word.len().abs_diff(keyword.len()) <= 1
                && strsim::osa_distance(&word, &keyword) == 1
    })
}

fn keyword_of_another_type(schema: &Map<String, Value>) -> Option<Mistake> {
    let given = schema.get("type")?;
    let types = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
    let is_filled = |value: &Value| {
        value.get(0).is_some() || value.as_object().is_some_and(|members| !members.is_empty())
    };
    let (keyword, needed) = [("properties", "object"), ("required", "object"), ("items", "array")]
        .into_iter()
        .find(|(keyword, needed)| {
            schema.get(*keyword).is_some_and(is_filled) && types.iter().all(|name| name != needed)
        })?;
    Some(Mistake {
        problem: format!("\"{keyword}\" is for an {needed}, and would be ignored for the type {given}"),
        hint: r#"Change the type. A list of objects is {"type": "array", "items": {"type": "object", "properties": ...}}."#.to_owned(),
    })
}

/// Generators add keywords of their own, such as Pydantic's `discriminator`, so an unknown one alone is no mistake.
pub fn find(schema: &Map<String, Value>, is_root: bool) -> Option<Mistake> {
    let mistake = |problem: String, hint: &str| Some(Mistake { problem, hint: hint.to_owned() });
    let constraints: Vec<_> = schema.keys().filter(|key| is_in(CONSTRAINTS, key)).collect();
    let is_unconstrained = constraints.is_empty();
    let lists_no_fields = is_unconstrained
        || schema.get("type").is_some_and(|name| name == "object")
            && constraints.iter().all(|key| ["type", "required"].contains(&key.as_str()));
    let unknown = schema.iter().filter(|(key, _)| !is_in(CONSTRAINTS, key) && !is_in(ANNOTATIONS, key));
    for (key, value) in unknown.filter(|(key, _)| !key.starts_with("x-")) {
        let problem = format!("\"{}\" is not a keyword, and would be ignored", excerpt(key));
        if let Some(keyword) = misspelt_keyword(key) {
            return mistake(
                problem,
                &format!("Did you mean \"{keyword}\"? Begin a keyword of your own with x-."),
            );
        } else if is_root && is_unconstrained || lists_no_fields && describes_a_field(value) {
            return mistake(problem, LIST_FIELDS);
        }
    }
    if !is_root || !is_unconstrained {
        keyword_of_another_type(schema)
    } else if !schema.is_empty() && schema.values().all(is_type_name) {
        mistake("it names fields and their types, and would take any value".to_owned(), LIST_FIELDS)
    } else if schema.contains_key("$defs") || schema.contains_key("definitions") {
        let problem = "it uses none of its definitions, and would take any value".to_owned();
        mistake(problem, r##"Say which one applies, as in "$ref": "#/$defs/name"."##)
    } else {
        None
    }
}
