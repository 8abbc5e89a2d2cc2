//! The valid name that a misspelt one is closest to.

use pgrx::{Array, pg_extern};

/// Edit distance is quadratic, and the start of a name is enough to recognise it.
const COMPARED_CHARS: usize = 64;

#[pg_extern]
fn nearest<'a>(name: &str, candidates: Array<'a, &'a str>) -> Option<String> {
    let folded = |text: &str| text.chars().take(COMPARED_CHARS).collect::<String>().to_lowercase();
    let name = folded(name);
    let distance = |candidate: &str| {
        pgrx::check_for_interrupts!();
        strsim::osa_distance(&name, &folded(candidate))
    };
    let ranked = candidates.iter().flatten().map(|candidate| (distance(candidate), candidate));
    ranked.min().map(|(_, candidate)| candidate.to_owned())
}
