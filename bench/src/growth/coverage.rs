//! Finds all that the product offers, so that nothing is missing from the list of operations.

use std::fs;

use pg_agents_tests::Worker;
use serde_json::{Value, json};

use super::operations::{Caller, Interface, List, Operation, first_word};
use super::site::Site;

const FUNCTIONS: &str = "SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = 'agents'::regnamespace";
const VIEWS: &str = "SELECT viewname FROM pg_views WHERE schemaname = 'agents'";
const ROUTERS: [&str; 3] = ["lib.rs", "actions.rs", "pages/mod.rs"];

fn texts(array: &Value, key: Option<&str>) -> Vec<String> {
    let text = |item: &Value| key.map_or(item, |key| &item[key]).as_str().expect("a name").to_owned();
    array.as_array().expect("a list").iter().map(text).collect()
}

/// The commands under this one that have none of their own.
fn commands(words: &[&str]) -> Vec<String> {
    let help = Worker::program().args(words).arg("--help").output().expect("pg-agents starts").stdout;
    let help = String::from_utf8_lossy(&help);
    let Some((_, listed)) = help.split_once("\nCommands:\n") else { return vec![words.join(" ")] };
    let names = listed.lines().map_while(|line| line.strip_prefix("  ")).map(|line| first_word(line).0);
    names
        .filter(|name| !["", "help"].contains(name))
        .flat_map(|name| commands(&[words, &[name]].concat()))
        .collect()
}

/// A running dashboard can't list its routes, so they are read from its source.
fn routes() -> Vec<String> {
    let source =
        ROUTERS.map(|file| fs::read_to_string(format!("crates/dashboard/src/{file}")).expect(file)).concat();
    source.split(".route(\"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0.to_owned())).collect()
}

async fn mcp_names(site: &mut Site) -> Vec<String> {
    let mut names = Vec::new();
    for (caller, method, list, key) in [
        (Caller::Owner, "tools/list", "tools", "name"),
        (Caller::Agent, "tools/list", "tools", "name"),
        (Caller::Owner, "resources/list", "resources", "uri"),
        (Caller::Owner, "resources/templates/list", "resourceTemplates", "uriTemplate"),
    ] {
        let answer = site.mcp(caller).request(method, json!({})).await.expect(method);
        names.extend(texts(&answer[list], Some(key)));
    }
    // Each active agent's transcript is listed too, and its template stands for them all.
    names.retain(|name| !name.ends_with("/transcript") || name.contains('{'));
    names
}

/// Whether a path fits a pattern, in which `{name}` stands for any one segment.
fn fits(path: &str, pattern: &str) -> bool {
    let (path, pattern) = (Vec::from_iter(path.split('/')), Vec::from_iter(pattern.split('/')));
    path.len() == pattern.len()
        && path.iter().zip(pattern).all(|(part, wanted)| wanted.starts_with('{') || *part == wanted)
}

fn exercises(Operation { interface, text, .. }: &Operation, name: &str) -> bool {
    match interface {
        Interface::Function => [' ', '.'].iter().any(|before| text.contains(&format!("{before}{name}("))),
        Interface::View => format!("{text} ").contains(&format!("FROM {name} ")),
        Interface::Cli => format!("{text} ").starts_with(&format!("{name} ")),
        Interface::Page | Interface::Mcp => fits(text.split([' ', '?']).next().unwrap_or_default(), name),
    }
}

/// Asserts that everything is timed or skipped, and that all that is skipped exists.
pub async fn assert_whole(list: &List, site: &mut Site) {
    let mut faults = Vec::new();
    for interface in Interface::ALL {
        let offered = match interface {
            Interface::Function => texts(&site.rig.superuser.column(FUNCTIONS, &[]).await, None),
            Interface::View => texts(&site.rig.superuser.column(VIEWS, &[]).await, None),
            Interface::Cli => commands(&[]),
            Interface::Page => routes(),
            Interface::Mcp => mcp_names(site).await,
        };
        let noun = interface.noun();
        assert!(offered.len() > 10, "too few of the kind {noun} were found: {offered:?}");
        let skipped = Vec::from_iter(list.skipped.iter().filter(|it| it.0 == interface).map(|it| &it.1));
        let is_timed = |name| list.timed.iter().any(|it| it.interface == interface && exercises(it, name));
        let missing = offered.iter().filter(|name| !is_timed(name) && !skipped.contains(name));
        faults.extend(missing.map(|name| format!("the {noun} {name} is neither timed nor skipped")));
        let gone = skipped.iter().filter(|name| !offered.contains(name));
        faults.extend(gone.map(|name| format!("there is no {noun} {name} to skip")));
    }
    assert!(faults.is_empty(), "bench/src/growth/operations.txt: {faults:#?}");
}
