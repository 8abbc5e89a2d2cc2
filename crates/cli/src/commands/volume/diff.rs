//! `volume diff`: chooses the changes that go in the patch, and prints it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use client::database::{Database, explain, for_all_users};
use client::terminal::print_bytes;
use client::volumes::Listing;
use pg::params;
use tokio_postgres::Row;
use uuid::Uuid;

use super::gitignore::{EXCLUDE_FILE, GITIGNORE, Patterns, is_gits_own};
use super::patch::{self, Blob, ObjectFormat};
use super::secrets;
use super::selection::{LeftOut, Reason, Selection, is_included};
use super::upload::LARGEST_MB;

const GIT_CONFIG: &str = ".git/config";

/// What each path was, and what it is.
type Changes = BTreeMap<String, [Option<Blob>; 2]>;

/// Prints nothing unless it can print all.
pub async fn print(
    db: &Database,
    source: Uuid,
    folder: Option<&Path>,
    included: &[PathBuf],
) -> anyhow::Result<()> {
    let (mut changes, local) = match folder {
        Some(folder) => since_folder(db, source, folder, included).await?,
        None => (since_baseline(db, source).await?, LeftOut::default()),
    };
    // `git apply` refuses a patch that touches .git.
    changes.retain(|path, [old, new]| old != new && !is_gits_own(Path::new(path)));
    let (patterns, format) = read_settings(db, source, &changes).await?;

    let (mut left_out, mut patch) = (LeftOut::default(), Vec::new());
    for (name, [old, new]) in &changes {
        let path = Path::new(name);
        let is_optional = old.is_none() && !is_included(included, path);
        if is_optional && secrets::has_secret_name(path) {
            left_out.0.insert(name.clone(), Reason::Secret);
        } else if is_optional && let Some(part) = patterns.ignored_part(path, false) {
            left_out.0.insert(
                format!("{}{}", part.display(), if part == path { "" } else { "/" }),
                Reason::Ignored,
            );
        } else if is_optional && local.covers(name) {
            left_out.0.insert(name.clone(), Reason::Ignored);
        } else {
            patch::write(&mut patch, name, [old.as_ref(), new.as_ref()], format)?;
        }
    }
    print_bytes(&patch);
    left_out.print("--");
    Ok(())
}

/// The blob in three columns of a row, whose names have this prefix.
fn blob(row: &Row, prefix: &str) -> anyhow::Result<Option<Blob>> {
    let [content, executable, target] =
        ["content", "executable", "target"].map(|name| format!("{prefix}{name}"));
    let is_executable = row.try_get::<_, Option<bool>>(&*executable)? == Some(true);
    Ok(Blob::of(row.try_get(&*content)?, is_executable, row.try_get(&*target)?))
}

async fn query(db: &Database, sql: &str, params: pg::Params<'_>) -> anyhow::Result<Vec<Row>> {
    db.0.query_typed(&for_all_users(sql), params).await.map_err(explain)
}

async fn since_baseline(db: &Database, volume: Uuid) -> anyhow::Result<Changes> {
    let rows = query(db, "SELECT * FROM agents.changed_files($1)", params![volume]).await?;
    rows.into_iter().map(|row| Ok((row.try_get("path")?, [blob(&row, "old_")?, blob(&row, "")?]))).collect()
}

/// Also returns what `put` would leave out of the folder. The patch leaves that alone.
async fn since_folder(
    db: &Database,
    source: Uuid,
    folder: &Path,
    included: &[PathBuf],
) -> anyhow::Result<(Changes, LeftOut)> {
    let (mut changes, mut selection) = (Changes::new(), Selection::new(folder, included));
    for row in query(db, "SELECT * FROM agents.read_files($1)", params![source]).await? {
        changes.insert(row.try_get("path")?, [None, blob(&row, "")?]);
    }
    let keeps = |path: &Path, metadata: &_| !is_gits_own(path) && selection.keeps(path, metadata);
    for file in Listing::of(folder, LARGEST_MB, keeps)?.files() {
        let file = file?;
        changes.entry(file.path).or_default()[0] = Blob::of(file.content, file.is_executable, file.target);
    }
    Ok((changes, selection.left_out))
}

/// The source's own patterns for the folders of its new files, and its repository's format.
async fn read_settings(
    db: &Database,
    source: Uuid,
    changes: &Changes,
) -> anyhow::Result<(Patterns, ObjectFormat)> {
    const READ: &str = "SELECT path, agents.read_file($1, path) FROM unnest($2::text[]) path";
    let added = changes.iter().filter(|(_, [old, _])| old.is_none());
    let folders: BTreeSet<_> = added.flat_map(|(path, _)| Path::new(path).ancestors().skip(1)).collect();
    let mut files = vec![GIT_CONFIG.to_owned(), EXCLUDE_FILE.to_owned()];
    files.extend(folders.into_iter().map(|folder| folder.join(GITIGNORE).display().to_string()));

    let (mut patterns, mut format) = (Patterns::default(), ObjectFormat::Sha1);
    for row in query(db, READ, params![source, files]).await? {
        match (row.try_get(0)?, row.try_get::<_, Option<&[u8]>>(1)?) {
            (GIT_CONFIG, Some(config))
                if String::from_utf8_lossy(config).contains("objectformat = sha256") =>
            {
                format = ObjectFormat::Sha256;
            }
            (GIT_CONFIG, _) | (_, None) => {}
            (EXCLUDE_FILE, Some(file)) => patterns.add(Path::new(""), file),
            (path, Some(file)) => patterns.add(Path::new(path).parent().unwrap_or(Path::new("")), file),
        }
    }
    Ok((patterns, format))
}
