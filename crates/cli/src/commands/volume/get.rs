//! `volume get`: copies files out, without replacing the folder's own repositories and secrets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use client::database::Database;
use client::terminal::Stream;
use client::volumes::get_folder;
use uuid::Uuid;

use super::gitignore::is_gits_own;
use super::secrets;
use super::selection::is_included;
use super::upload::with_hint;

fn is_repository(path: &Path) -> bool {
    path.file_name().is_some_and(|name| is_gits_own(Path::new(name)))
}

/// A volume's `.git` would take back the commits made since `put` and
/// bring hooks that an agent wrote, and its `.env` was written by an agent that never saw the real one.
pub async fn copy(db: &Database, source: Uuid, folder: &Path, included: &[PathBuf]) -> anyhow::Result<()> {
    // Whether each such path was there before anything was written to it.
    let mut was_there = BTreeMap::<PathBuf, bool>::new();
    let skips = |path: &Path| {
        // The volume's configuration lacks the credentials, so not even `--include` replaces one.
        let is_protected = |part: &&Path| {
            secrets::is_git_config(part)
                || !is_included(included, path) && (is_repository(part) || secrets::is_secret(folder, part))
        };
        let parts: Vec<_> = path.ancestors().filter(is_protected).collect();
        parts.into_iter().rev().any(|part| {
            *was_there.entry(part.to_owned()).or_insert_with(|| {
                folder.join(part).symlink_metadata().is_ok_and(|it| is_repository(part) || !it.is_dir())
            })
        })
    };
    let copied = get_folder(&db.0, source, folder, skips).await;
    for (path, is_kept) in &was_there {
        let name = path.display();
        if *is_kept && secrets::is_git_config(path) {
            Stream::Err.say(format!("Kept your own {name}."));
        } else if *is_kept {
            Stream::Err.say(format!("Kept your own {name}. To replace it, pass --include {name}."));
        } else if is_repository(path) {
            Stream::Err.say(format!(
                "Copied {name}. Git runs what its hooks and config name, so read those if an agent could write them."
            ));
        }
    }
    for link in copied.map_err(with_hint)? {
        Stream::Err.say(format!("The link {link} could lead out of the folder."));
    }
    Ok(())
}
