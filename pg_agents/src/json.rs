//! Limits on JSON text, checked before anything recursive reads it.

use pgrx::pg_extern;
use serde_json::Value;

use crate::refusal::{OrRaise, Refusal};

pub struct Limits {
    pub bytes: usize,
    pub depth: usize,
    pub hint: &'static str,
}

pub const MESSAGE: Limits = Limits {
    bytes: 1 << 20,
    depth: 64,
    hint: "Split it, or keep the bulk in a table or a file and pass a reference to that.",
};

/// serde_json reads the string under these keys as more JSON, which no limit here would have seen.
const RESERVED_KEYS: [&str; 2] =
    [r#""$serde_json::private::RawValue":"#, r#""$serde_json::private::Number":"#];
/// The validator's arithmetic is exact, and can't be interrupted. A `jsonb` writes no exponents, and any `float8` fits.
const LONGEST_NUMBER: usize = 400;

#[pg_extern]
fn check_json(what: &str, json: &str) {
    MESSAGE.check(what, json).or_raise();
}

impl Limits {
    fn check(&self, what: &str, json: &str) -> Result<(), Refusal> {
        if json.len() > self.bytes {
            let message = format!("{what} is {} bytes, and the limit is {}", json.len(), self.bytes);
            return Err(Refusal::past_limit(message, self.hint));
        }
        let depth = depth_of(json);
        if depth > self.depth {
            let message = format!("{what} is nested {depth} levels deep, and the limit is {}", self.depth);
            return Err(Refusal::past_limit(message, "Flatten it."));
        }
        Ok(())
    }

    /// Parses the text form of a `jsonb`.
    pub fn parse(&self, what: &str, json: &str) -> Result<Value, Refusal> {
        self.check(what, json)?;
        if let Some(key) = RESERVED_KEYS.iter().find(|key| json.contains(**key)) {
            let key = key.trim_end_matches(':');
            return Err(Refusal::bad_input(format!("{what} has the reserved key {key}"), "Rename that key."));
        }
        let unreadable =
            |why: String, hint| Refusal::bad_input(format!("{what} cannot be read: {why}"), hint);
        let value =
            serde_json::from_str(json).map_err(|error| unreadable(error.to_string(), "Give it as JSON."))?;
        if has_long_number(&value) {
            let why = format!("a number has more than {LONGEST_NUMBER} digits");
            return Err(unreadable(why, "Write that number as a string."));
        }
        Ok(value)
    }
}

fn has_long_number(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.as_str().bytes().filter(u8::is_ascii_digit).count() > LONGEST_NUMBER,
        Value::Array(items) => items.iter().any(has_long_number),
        Value::Object(fields) => fields.values().any(has_long_number),
        _ => false,
    }
}

fn depth_of(json: &str) -> usize {
    let (mut depth, mut deepest, mut in_string) = (0_usize, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    deepest
}
