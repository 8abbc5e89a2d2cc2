//! The manual's pages, for the tests that run their examples.

/// `name` is a path in the checkout, or an absolute one.
pub fn page(name: &str) -> String {
    let path = std::path::Path::new(&crate::checkout("")).join(name);
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// All of a page's code in one language. There must be some.
pub fn blocks(name: &str, language: &str) -> String {
    let (page, fence) = (page(name), format!("```{language}\n"));
    assert!(page.contains(&fence), "{name} has no {language}");
    page.split(&fence).skip(1).filter_map(|rest| rest.split("```").next()).collect()
}
