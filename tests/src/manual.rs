//! The manual's pages, for the tests that run their examples.

use std::path::Path;

/// `name` is a path in the checkout.
pub fn page(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name);
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// All of a page's code in one language. There must be some.
pub fn blocks(name: &str, language: &str) -> String {
    let (page, fence) = (page(name), format!("```{language}\n"));
    assert!(page.contains(&fence), "{name} has no {language}");
    page.split(&fence).skip(1).filter_map(|rest| rest.split("```").next()).collect()
}
