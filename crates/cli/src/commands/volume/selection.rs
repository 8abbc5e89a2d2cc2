//! Which paths of a local folder are copied, and the report of those that are not.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use client::terminal::Stream;
use client::volumes::LocalFile;
use serde::Serialize;

use super::gitignore::Ignored;
use super::secrets;

/// How many paths are named for each reason.
const SHOWN: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Ignored,
    Secret,
    Redacted,
    Special,
    Worktree,
}

/// By path. A folder's ends with a slash, and stands for all that it holds.
#[derive(Default, Serialize)]
pub struct LeftOut(pub BTreeMap<String, Reason>);

impl LeftOut {
    pub fn covers(&self, path: &str) -> bool {
        self.0.contains_key(path)
            || path.match_indices('/').any(|(end, _)| self.0.contains_key(&path[..=end]))
    }

    pub fn print(&self, flag_prefix: &str) {
        let mut by_reason = BTreeMap::<_, Vec<&str>>::new();
        self.0.iter().for_each(|(path, reason)| by_reason.entry(*reason).or_default().push(path));
        for (reason, paths) in &by_reason {
            let what = match reason {
                Reason::Ignored => "what git ignores",
                Reason::Secret => "files that may hold secrets",
                Reason::Redacted => "the credentials and personal settings in",
                Reason::Special => "sockets, pipes and devices",
                Reason::Worktree => "what points git to a repository outside the folder",
            };
            let mut list = paths[..paths.len().min(SHOWN)].join(", ").replace('\n', "\\n");
            if paths.len() > SHOWN {
                list += &format!(" and {} more", paths.len() - SHOWN);
            }
            Stream::Err.say(format!("Left out {what}: {list}"));
        }
        if by_reason.keys().any(|reason| *reason != Reason::Special) {
            Stream::Err.say(format!("To keep a path as it is, pass {flag_prefix}include PATH."));
        }
    }
}

pub fn is_included(included: &[PathBuf], path: &Path) -> bool {
    included.iter().any(|it| path.starts_with(it))
}

pub struct Selection<'a> {
    root: PathBuf,
    included: &'a [PathBuf],
    ignored: Ignored,
    pub left_out: LeftOut,
}

impl<'a> Selection<'a> {
    pub fn new(root: &Path, included: &'a [PathBuf]) -> Selection<'a> {
        Selection {
            root: root.to_owned(),
            included,
            ignored: Ignored::of(root),
            left_out: LeftOut::default(),
        }
    }

    /// A folder must be asked about before what it holds.
    pub fn keeps(&mut self, path: &Path, metadata: &Metadata) -> bool {
        let is_folder = metadata.is_dir();
        let reason = if !is_folder && !metadata.is_file() && !metadata.is_symlink() {
            Some(Reason::Special)
        } else if is_included(self.included, path) {
            return true;
        } else if self.included.iter().any(|it| it.starts_with(path)) {
            None
        } else if metadata.is_file() && secrets::is_secret(&self.root, path) {
            Some(Reason::Secret)
        } else if metadata.is_file() && path.ends_with(".git") && self.points_outside(path) {
            Some(Reason::Worktree)
        } else {
            self.ignored.has(path, is_folder).then_some(Reason::Ignored)
        };
        match reason {
            Some(reason) => {
                self.left_out
                    .0
                    .insert(format!("{}{}", path.display(), if is_folder { "/" } else { "" }), reason);
            }
            None if is_folder => self.ignored.enter(path),
            None => {}
        }
        reason.is_none()
    }

    /// In a sandbox such a `.git` file fails every git command, even `git init`.
    fn points_outside(&self, git_file: &Path) -> bool {
        let file = self.root.join(git_file);
        let text = fs::read_to_string(&file).unwrap_or_default();
        text.strip_prefix("gitdir: ").is_some_and(|target| {
            let repository = file.with_file_name("").join(target.trim_end()).canonicalize();
            !repository.is_ok_and(|it| self.root.canonicalize().is_ok_and(|root| it.starts_with(root)))
        })
    }

    pub fn redact(&mut self, LocalFile { path, content, .. }: &mut LocalFile) {
        if let Some(content) = content
            && !is_included(self.included, Path::new(path))
            && let Some(redacted) = secrets::redacted(Path::new(path), content)
        {
            *content = redacted;
            self.left_out.0.insert(path.clone(), Reason::Redacted);
        }
    }
}
