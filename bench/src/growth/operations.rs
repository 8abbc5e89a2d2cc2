//! The lines of `operations.txt`, whose opening comment gives their form.

use std::fmt;
use std::fs;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    Function,
    View,
    Cli,
    Page,
    Mcp,
}

/// What ten times the data does to an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Its answer is no larger.
    Same,
    /// It returns or changes ten times as much.
    More,
    /// Its answer is no larger, but sums or searches ten times as many rows.
    Sum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Caller {
    Owner,
    Admin,
    /// The owner, acting for one end user.
    User,
    Agent,
}

pub struct Operation {
    pub interface: Interface,
    pub kind: Kind,
    pub caller: Caller,
    /// SQL that is run first, and not timed.
    pub setup: Option<String>,
    pub text: String,
}

#[derive(Default)]
pub struct List {
    pub timed: Vec<Operation>,
    /// The names of those that are left out for a reason.
    pub skipped: Vec<(Interface, String)>,
}

impl Interface {
    pub const ALL: [Self; 5] = [Self::Function, Self::View, Self::Cli, Self::Page, Self::Mcp];

    pub fn noun(self) -> &'static str {
        match self {
            Self::Function => "function",
            Self::View => "view",
            Self::Cli => "command",
            Self::Page => "dashboard page",
            Self::Mcp => "MCP call",
        }
    }
}

impl Kind {
    pub fn limit(self) -> f64 {
        if self == Self::Same { 2.0 } else { 12.0 }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { interface, kind, caller, text, .. } = self;
        write!(out, "{} {text}", format!("{interface:?} {kind:?} {caller:?}").to_lowercase())
    }
}

/// The first word, and the rest.
pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once(' ').map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

fn parse<T: DeserializeOwned>(word: &str) -> T {
    serde_json::from_value(json!(word)).unwrap_or_else(|error| panic!("operations.txt: {error}"))
}

/// The file is read at each run, so that a new line needs no build.
pub fn read() -> List {
    let mut list = List::default();
    let file = fs::read_to_string("bench/src/growth/operations.txt").expect("the list of operations");
    for line in file.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (interface, rest) = first_word(line);
        let (interface, (kind, rest)) = (parse(interface), first_word(rest));
        if kind == "skip" {
            let (names, _reason) = rest.split_once(": ").unwrap_or_else(|| panic!("no reason in: {line}"));
            list.skipped.extend(names.split(", ").map(|name| (interface, name.to_owned())));
            continue;
        }
        let (caller, rest) = first_word(rest);
        let (setup, text) =
            rest.split_once(" >> ").map_or((None, rest), |(setup, text)| (Some(setup.into()), text));
        list.timed.push(Operation {
            interface,
            kind: parse(kind),
            caller: parse(caller),
            setup,
            text: text.into(),
        });
    }
    list
}
