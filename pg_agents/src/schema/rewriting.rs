//! Builds a validator from a copy of a schema in which what the library can't match is left to our own matcher.

use std::collections::BTreeSet;
use std::sync::Arc;

use jsonschema::{Keyword, PatternOptions, ValidationError, Validator};
use serde_json::{Map, Value};

use super::formats;
use super::implied_types::ImpliedTypes;
use super::matcher::Matcher;
use super::outline::Outline;

/// Stands in the copy for a `pattern` that has look-around or flags.
const OWN_PATTERN: &str = "x-pg-agents-pattern";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    Standard,
    /// Formats and implied types are enforced too.
    Result,
}

pub struct Rewriter<'a> {
    pub outline: &'a Outline,
    pub implied_types: &'a ImpliedTypes,
    pub strictness: Strictness,
    /// The keys in the value to be checked. `patternProperties` has no hook for another matcher, so such a pattern
    /// there is replaced by a list of those that it matches.
    pub keys: &'a BTreeSet<&'a str>,
}

impl Rewriter<'_> {
    /// `document` is the one that was outlined, and not a clone, since subschemas are known by their addresses.
    pub fn build(&self, document: &Value) -> Result<Validator, ValidationError<'static>> {
        let matchers = self.outline.matchers.clone();
        let options = jsonschema::options()
            .offline()
            .should_validate_formats(false)
            .with_pattern_options(PatternOptions::regex().size_limit(4 << 20).dfa_size_limit(256 << 10))
            .with_keyword(OWN_PATTERN, move |_, pattern, _| {
                let (pattern, matcher) = pattern
                    .as_str()
                    .and_then(|pattern| matchers.get_key_value(pattern))
                    .ok_or_else(|| ValidationError::custom("this keyword is reserved"))?;
                Ok(Box::new(OwnPattern { pattern: pattern.clone(), matcher: matcher.clone() }))
            });
        let options = if self.strictness == Strictness::Result { formats::enforce(options) } else { options };
        options.build(&self.copy(document))
    }

    fn copy(&self, value: &Value) -> Value {
        match value {
            Value::Array(items) => items.iter().map(|item| self.copy(item)).collect(),
            Value::Object(members) if self.outline.has_subschema(value) => {
                let implied = self
                    .implied_types
                    .get(&std::ptr::from_ref(value))
                    .filter(|_| self.strictness == Strictness::Result);
                let given = members.iter().filter_map(|(keyword, value)| self.copy_keyword(keyword, value));
                given.chain(implied.map(|&name| ("type", name.into()))).collect()
            }
            Value::Object(members) => members.iter().map(|(key, value)| (key, self.copy(value))).collect(),
            scalar => scalar.clone(),
        }
    }

    fn copy_keyword<'k>(&self, keyword: &'k str, value: &Value) -> Option<(&'k str, Value)> {
        match (keyword, value) {
            // Without names, "#" can only mean this document, and never a built-in one or a part.
            ("$id" | "id", Value::String(_)) | (OWN_PATTERN, _) => None,
            // The format "regex" would compile the value, at no bounded cost.
            ("format", Value::String(name)) if formats::example(name).is_none() => None,
            ("pattern", Value::String(pattern)) if self.outline.matchers.contains_key(pattern) => {
                Some((OWN_PATTERN, value.clone()))
            }
            ("patternProperties", Value::Object(patterns)) => {
                Some((keyword, self.copy_key_patterns(patterns)))
            }
            _ => Some((keyword, self.copy(value))),
        }
    }

    fn copy_key_patterns(&self, patterns: &Map<String, Value>) -> Value {
        let copy = |(pattern, schema): (&String, &Value)| {
            let listed = self.outline.matchers.keys().position(|known| known == pattern).map(|number| {
                let matcher = &self.outline.matchers[pattern];
                any_of(number, self.keys.iter().copied().filter(|key| matcher.is_match(key)))
            });
            (listed.unwrap_or_else(|| pattern.clone()), self.copy(schema))
        };
        patterns.iter().map(copy).collect()
    }
}

/// A pattern for exactly these keys. Its first branch never matches, and keeps two equal lists apart.
fn any_of<'a>(number: usize, keys: impl Iterator<Item = &'a str>) -> String {
    let escaped: Vec<String> = keys.map(|key| key.escape_unicode().collect()).collect();
    if escaped.is_empty() { format!("a^{number}") } else { format!("a^{number}|^(?:{})$", escaped.join("|")) }
}

struct OwnPattern {
    pattern: String,
    matcher: Arc<Matcher>,
}

impl<'i> Keyword<'i> for OwnPattern {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        let mismatch = || ValidationError::custom(format!("the value does not match \"{}\"", self.pattern));
        self.is_valid(value).then_some(()).ok_or_else(mismatch)
    }

    fn is_valid(&self, value: &'i Value) -> bool {
        value.as_str().is_none_or(|text| self.matcher.is_match(text))
    }
}
