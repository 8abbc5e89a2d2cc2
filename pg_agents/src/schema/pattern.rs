//! What a schema's regular expressions cost to compile and to match.

use std::collections::HashMap;

use regex_syntax::ast::{self, Ast};
use regex_syntax::hir::{self, Class, Hir, HirKind};

use super::at;
use crate::refusal::Refusal;

const MOST_PATTERNS: usize = 64;
const MOST_BYTES: usize = 2_000;
/// Character ranges in all the patterns, with each counted repetition written out.
const MOST_RANGES: u64 = 200_000;

#[derive(Default)]
pub struct Patterns {
    steps: HashMap<String, u64>,
    ranges: u64,
}

impl Patterns {
    /// Returns the most steps that the pattern can take for one byte.
    pub fn add(&mut self, what: &str, path: &str, pattern: &str) -> Result<u64, Refusal> {
        if let Some(steps) = self.steps.get(pattern) {
            return Ok(*steps);
        }
        let refuse = |problem: &str, hint: &str| {
            Refusal::bad_input(format!("{what} has an unusable pattern {}: {problem}", at(path)), hint)
        };
        if self.steps.len() == MOST_PATTERNS {
            return Err(refuse(
                &format!("a schema may have {MOST_PATTERNS} different ones"),
                "Use fewer patterns.",
            ));
        }
        if pattern.len() > MOST_BYTES {
            return Err(refuse(&format!("it is longer than {MOST_BYTES} bytes"), "Shorten it, or use enum."));
        }
        let parsed = parse(pattern).map_err(|problem| {
            refuse(
                &problem,
                "Patterns must match in linear time: no backreferences, look-around or inline flags.",
            )
        })?;
        self.ranges = self.ranges.saturating_add(measure(&parsed, ranges_in));
        if self.ranges > MOST_RANGES {
            return Err(refuse(
                "it repeats too much",
                "Use * or + with maxLength, in place of a large count.",
            ));
        }
        let steps = measure(&parsed, |_| 1);
        self.steps.insert(pattern.to_owned(), steps);
        Ok(steps)
    }
}

fn parse(pattern: &str) -> Result<Hir, String> {
    let translated = jsonschema_regex::to_rust_regex(pattern).unwrap_or(pattern.into());
    let mut parser = ast::parse::ParserBuilder::new().nest_limit(50).build();
    let tree = parser.parse(&translated).map_err(|error| {
        // The translation disguises a backreference, so the original has the better message.
        ast::parse::Parser::new().parse(pattern).err().unwrap_or(error).kind().to_string()
    })?;
    ast::visit(&tree, NoFlags)?;
    hir::translate::Translator::new().translate(&translated, &tree).map_err(|error| error.kind().to_string())
}

/// JSON Schema has no inline flags, and ignoring case in a wide class takes milliseconds each time.
struct NoFlags;

impl ast::Visitor for NoFlags {
    type Output = ();
    type Err = String;

    fn visit_pre(&mut self, tree: &Ast) -> Result<(), String> {
        let has_flags = match tree {
            Ast::Group(group) => group.flags().is_some_and(|flags| !flags.items.is_empty()),
            other => matches!(other, Ast::Flags(_)),
        };
        if has_flags { Err("inline flags are not supported".to_owned()) } else { Ok(()) }
    }

    fn finish(self) -> Result<(), String> {
        Ok(())
    }
}

/// The length of a pattern with its repetitions written out, where `class` gives the length of a class.
fn measure(pattern: &Hir, class: fn(&Class) -> u64) -> u64 {
    match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len() as u64,
        HirKind::Class(set) => class(set).max(1),
        HirKind::Capture(group) => measure(&group.sub, class).saturating_add(1),
        HirKind::Repetition(repeat) => {
            let copies = repeat.max.unwrap_or(repeat.min).max(1);
            measure(&repeat.sub, class).saturating_mul(copies.into()).saturating_add(1)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().fold(0, |sum, part| sum.saturating_add(measure(part, class)))
        }
    }
}

fn ranges_in(class: &Class) -> u64 {
    match class {
        Class::Unicode(class) => class.ranges().len() as u64,
        Class::Bytes(class) => class.ranges().len() as u64,
    }
}
