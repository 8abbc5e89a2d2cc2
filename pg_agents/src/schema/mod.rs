//! JSON Schema validation that is safe inside a backend.
//!
//! The validator can't be interrupted, and a stack overflow would restart the cluster. So a schema is
//! measured before it is compiled (`outline`, `expansion`, `pattern`), and a value before it is checked (`fuel`).

mod expansion;
mod fuel;
mod outline;
mod pattern;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use jsonschema::{PatternOptions, ValidationError, Validator};
use pgrx::pg_extern;
use serde_json::Value;

use crate::json::{self, Limits};
use crate::refusal::{OrRaise, Refusal, excerpt};
use outline::Outline;

const SIMPLIFY: &str = "Simplify the schema, or split the data into several messages with a schema each.";
const LIMITS: Limits = Limits { bytes: 64 << 10, depth: 32, hint: SIMPLIFY };
const CACHED_SCHEMAS: usize = 16;

thread_local! {
    /// The most recently used first.
    static CACHE: RefCell<VecDeque<Rc<Schema>>> = const { RefCell::new(VecDeque::new()) };
}

#[pg_extern]
fn check_schema(what: &str, schema: &str) {
    Schema::cached(what, schema).or_raise();
}

#[pg_extern]
fn schema_violation(what: &str, schema: &str, json: &str) -> Option<String> {
    let value = json::MESSAGE.parse(what, json).or_raise();
    if schema == "true" {
        return None;
    }
    Schema::cached(&format!("the schema of {what}"), schema).or_raise().violation(what, &value).or_raise()
}

struct Schema {
    text: String,
    outline: Outline,
    validator: Validator,
}

impl Schema {
    fn cached(what: &str, text: &str) -> Result<Rc<Schema>, Refusal> {
        CACHE.with_borrow_mut(|cache| {
            let known =
                cache.iter().position(|schema| schema.text == text).and_then(|place| cache.remove(place));
            let schema = match known {
                Some(schema) => schema,
                None => Rc::new(Schema::compile(what, text)?),
            };
            cache.push_front(schema.clone());
            cache.truncate(CACHED_SCHEMAS);
            Ok(schema)
        })
    }

    fn compile(what: &str, text: &str) -> Result<Schema, Refusal> {
        let mut document = LIMITS.parse(what, text)?;
        // Without a name of its own, "#" can only mean this document, and never a built-in one.
        if let Some(root) = document.as_object_mut() {
            root.retain(|keyword, value| !outline::is_identifier(keyword, value));
        }
        let outline = Outline::of(what, &document)?;
        expansion::check(what, &outline)?;
        let validator = jsonschema::options()
            .offline()
            // As in the current draft. The older ones' "regex" format would compile the value.
            .should_validate_formats(false)
            .with_pattern_options(PatternOptions::regex().size_limit(4 << 20).dfa_size_limit(256 << 10))
            .build(&document)
            .map_err(|error| {
                Refusal::bad_input(
                    format!("{what} is not a valid JSON Schema {}", describe(&error)),
                    "Correct the schema at that path. Drafts 4, 6, 7, 2019-09 and 2020-12 are understood.",
                )
            })?;
        Ok(Schema { text: text.to_owned(), outline, validator })
    }

    fn violation(&self, what: &str, value: &Value) -> Result<Option<String>, Refusal> {
        if !fuel::can_check(&self.outline, value) {
            return Err(Refusal::past_limit(
                format!("{what} would take too much work to check against its schema"),
                "Make the value smaller or shallower, or give the schema fewer alternatives and simpler patterns.",
            ));
        }
        if self.validator.is_valid(value) {
            return Ok(None);
        }
        if !fuel::can_explain(&self.outline, value) {
            return Ok(Some("at /: the value is invalid, and too large to say where".to_owned()));
        }
        Ok(self.validator.validate(value).err().map(|error| describe(&error)))
    }
}

fn describe(error: &ValidationError) -> String {
    let is_short = match error.instance().as_ref() {
        Value::String(text) => text.len() <= 100,
        Value::Array(_) | Value::Object(_) => false,
        _ => true,
    };
    let problem = if is_short { error.to_string() } else { error.masked_with("the value").to_string() };
    format!("{}: {}", at(error.instance_path().as_str()), excerpt(&problem))
}

/// Names a place by its JSON Pointer.
fn at(path: &str) -> String {
    format!("at {}", if path.is_empty() { "/".to_owned() } else { excerpt(path) })
}
