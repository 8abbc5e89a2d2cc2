//! Copying a volume or a workspace into a folder. Agents wrote it, so nothing is written through a link.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path};
use std::pin::pin;

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};
use uuid::Uuid;

use crate::database::for_all_users;

/// `id` is a volume's, or an agent's for its workspace. Files that are in `folder` already are replaced, and none is
/// deleted. A path is left alone if `skips` says so. Returns the symbolic links that could lead outside.
///
/// It is one statement, so it sees one moment, and is part of the client's transaction if one is open.
pub async fn get_folder(
    client: &Client,
    id: Uuid,
    folder: &Path,
    mut skips: impl FnMut(&Path) -> bool,
) -> anyhow::Result<Vec<String>> {
    const READ: &str = "SELECT path, content, executable, target FROM agents.read_files($1)";
    let mut rows = pin!(client.query_typed_raw(&for_all_users(READ), [(id, Type::UUID)]).await?);
    // A refusal comes in place of the first row, and should leave no folder behind.
    let mut next = rows.try_next().await?;
    fs::create_dir_all(folder).with_context(|| format!("could not make {}", folder.display()))?;
    let mut outward = Vec::new();
    while let Some(row) = next {
        let (path, target): (&str, Option<&str>) = (row.try_get("path")?, row.try_get("target")?);
        if !skips(Path::new(path)) {
            if target.is_some_and(|target| !stays_inside(Path::new(path), Path::new(target))) {
                outward.push(path.to_owned());
            }
            write(folder, Path::new(path), &row)
                .with_context(|| format!("could not write {path:?} in {}", folder.display()))?;
        }
        next = rows.try_next().await?;
    }
    Ok(outward)
}

fn is_plain(part: Component) -> bool {
    matches!(part, Component::Normal(_))
}

/// A `..` after a name could follow another link, so only those at the start are allowed.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    ups < link.components().count() && parts().skip(ups).all(is_plain)
}

fn write(folder: &Path, relative: &Path, row: &Row) -> anyhow::Result<()> {
    let mut parents = relative.ancestors().skip(1).filter(|parent| *parent != Path::new(""));
    ensure!(
        relative.components().all(is_plain) && parents.all(|parent| !folder.join(parent).is_symlink()),
        "its path leads through a link"
    );
    let path = folder.join(relative);
    let (content, target): (Option<&[u8]>, Option<&str>) = (row.try_get("content")?, row.try_get("target")?);
    let old = fs::symlink_metadata(&path).ok();
    let is_folder = content.is_none() && target.is_none();
    match &old {
        Some(old) if old.is_dir() && is_folder => return Ok(()),
        Some(old) => {
            ensure!(!old.is_dir(), "a folder is in its place; remove that, or copy into an empty folder")
        }
        None => {}
    }
    let create = |place: &Path| {
        match (content, target) {
            (Some(content), _) => {
                let mode = if row.try_get("executable")? { 0o777 } else { 0o666 };
                File::options().write(true).create_new(true).mode(mode).open(place)?.write_all(content)?;
            }
            (_, Some(target)) => symlink(target, place)?,
            _ => fs::create_dir(place)?,
        }
        anyhow::Ok(())
    };
    if old.is_none() {
        return create(&path);
    } else if is_folder {
        fs::remove_file(&path)?;
        return create(&path);
    }
    // The old file stays until the new one is whole, in case the disk is full.
    let draft = path.with_file_name(format!(".pg-agents-{}", Uuid::new_v4()));
    create(&draft).and_then(|()| Ok(fs::rename(&draft, &path)?)).inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_stays_inside_only_if_no_chain_of_such_links_can_lead_out() {
        let stays = |link: &str, target: &str| stays_inside(Path::new(link), Path::new(target));
        assert!(stays("a", "b/c") && stays("a/b", "../c") && stays("a", "."));
        assert!(!stays("a", "/etc") && !stays("a", "..") && !stays("a/b", "../../c") && !stays("a", "b/.."));
    }
}
