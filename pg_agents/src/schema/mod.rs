//! JSON Schema validation that is safe inside a backend.
//!
//! The validator can't be interrupted, and a stack overflow would restart the cluster. So a schema is
//! measured before it is compiled (`outline`, `expansion`, `pattern`), and a value before it is checked (`fuel`).

mod expansion;
mod formats;
mod fuel;
mod implied_types;
mod matcher;
mod mistakes;
mod outline;
mod pattern;
mod rewriting;
mod syntax;
mod wording;

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use implied_types::ImpliedTypes;
use jsonschema::error::ValidationErrorKind;
use jsonschema::{ValidationError, Validator};
use outline::Outline;
use pgrx::pg_extern;
use rewriting::{Rewriter, Strictness};
use serde_json::Value;
use wording::{SIMPLIFY, at};

use crate::json::{self, Limits};
use crate::refusal::{OrRaise, Refusal, excerpt};

const LIMITS: Limits = Limits { bytes: 64 << 10, depth: 32, hint: SIMPLIFY };
const CACHED_SCHEMAS: usize = 16;

thread_local! {
    /// The most recently used first.
    static CACHE: RefCell<VecDeque<Rc<Schema>>> = const { RefCell::new(VecDeque::new()) };
}

/// A new schema is also checked for likely mistakes. A stored one is not, so that it keeps working.
#[pg_extern]
fn check_schema(what: &str, schema: &str, is_new: bool) {
    let schema = Schema::cached(what, schema).or_raise();
    let mut mistakes =
        schema.outline.nodes.iter().filter_map(|node| Some((&node.path, node.mistake.as_ref()?)));
    if is_new && let Some((path, mistake)) = mistakes.next() {
        Refusal::bad_input(format!("{what} has a mistake {}: {}", at(path), mistake.problem), &mistake.hint)
            .raise();
    }
}

#[pg_extern]
fn schema_violation(what: &str, schema: &str, json: &str) -> Option<String> {
    violation(what, schema, json, Strictness::Standard).or_raise()
}

#[pg_extern]
fn result_violation(schema: &str, json: &str) -> Option<String> {
    violation("the result", schema, json, Strictness::Result).or_raise()
}

fn violation(
    what: &str,
    schema: &str,
    json: &str,
    strictness: Strictness,
) -> Result<Option<String>, Refusal> {
    let value = json::MESSAGE.parse(what, json)?;
    if schema == "true" {
        return Ok(None);
    }
    Schema::cached(&format!("the schema of {what}"), schema)?.violation(what, &value, strictness)
}

struct Schema {
    text: String,
    /// Boxed, since the outline holds the addresses of its parts.
    document: Box<Value>,
    outline: Outline,
    implied_types: ImpliedTypes,
    validator: Validator,
    /// `None` if it has no format or implied type to enforce.
    result_validator: Option<Validator>,
}

impl Schema {
    fn cached(what: &str, text: &str) -> Result<Rc<Schema>, Refusal> {
        CACHE.with_borrow_mut(|cache| {
            let known =
                cache.iter().position(|schema| schema.text == text).and_then(|index| cache.remove(index));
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
        let document = Box::new(LIMITS.parse(what, text)?);
        let outline = Outline::of(what, &document)?;
        expansion::check(what, &outline)?;
        let implied_types = implied_types::find(&document);
        let build = |strictness| {
            Rewriter { outline: &outline, implied_types: &implied_types, strictness, keys: &BTreeSet::new() }.build(&document).map_err(|error| {
                Refusal::bad_input(
                    format!("{what} is not a valid JSON Schema {}", describe(&error)),
                    "Correct the schema at that path. Drafts 4, 6, 7, 2019-09 and 2020-12 are understood.",
                )
            })
        };
        let validator = build(Strictness::Standard)?;
        let is_stricter = !implied_types.is_empty() || outline.nodes.iter().any(|node| node.has_format);
        let result_validator = is_stricter.then(|| build(Strictness::Result)).transpose()?;
        Ok(Schema { text: text.to_owned(), document, outline, implied_types, validator, result_validator })
    }

    fn violation(
        &self,
        what: &str,
        value: &Value,
        strictness: Strictness,
    ) -> Result<Option<String>, Refusal> {
        let too_much_work = || {
            Refusal::past_limit(
                format!("{what} would take too much work to check against its schema"),
                "Make the value smaller or shallower, or give the schema fewer alternatives and simpler patterns.",
            )
        };
        if !fuel::can_check(&self.outline, value) {
            return Err(too_much_work());
        }
        let validator = match &self.result_validator {
            _ if !self.outline.own_key_steps.is_empty() => {
                &self.validator_for_keys_of(value, strictness).ok_or_else(too_much_work)?
            }
            Some(validator) if strictness == Strictness::Result => validator,
            _ => &self.validator,
        };
        if validator.is_valid(value) {
            return Ok(None);
        }
        if !fuel::can_explain(&self.outline, value) {
            return Ok(Some("at /: the value is invalid, and too large to say where".to_owned()));
        }
        Ok(validator.validate(value).err().map(|error| describe(&error)))
    }

    /// `None` if the value has too many keys.
    fn validator_for_keys_of(&self, value: &Value, strictness: Strictness) -> Option<Validator> {
        let (mut keys, mut parts) = (BTreeSet::new(), vec![value]);
        while let Some(part) = parts.pop() {
            parts.extend(part.as_array().into_iter().flatten());
            for (key, member) in part.as_object().into_iter().flatten() {
                keys.insert(key.as_str());
                parts.push(member);
            }
        }
        let rewriter =
            Rewriter { outline: &self.outline, implied_types: &self.implied_types, strictness, keys: &keys };
        fuel::can_match_keys(&self.outline, &keys).then(|| rewriter.build(&self.document).ok())?
    }
}

fn describe(error: &ValidationError) -> String {
    let is_short = match error.instance().as_ref() {
        Value::String(text) => text.len() <= 100,
        Value::Array(_) | Value::Object(_) => false,
        _ => true,
    };
    let problem = if is_short { error.to_string() } else { error.masked_with("the value").to_string() };
    let example = match error.kind() {
        ValidationErrorKind::Format { format } => {
            formats::example(format).map(|it| format!(", such as \"{it}\""))
        }
        _ => None,
    };
    format!("{}: {}{}", at(error.instance_path().as_str()), excerpt(&problem), example.unwrap_or_default())
}
