//! The messages of `Service::Volumes`. A volume is named by the path at which it is mounted.
//!
//! The worker speaks first, with the list of `Overlaid` volumes.

use serde::{Deserialize, Serialize};

use crate::workspace::{FileChange, Region, SaveError};

#[derive(Serialize, Deserialize)]
pub enum VolumeCall {
    /// Names the volumes that the sandbox has in full, and is answered with a `Plan`.
    Plan(Vec<String>),
    /// Answered with a `Fetched`. If that is no error, two lists of `FileChange`s bring the volume up to date, each
    /// followed by the chunks of its files: one from the worker's cache, and one from the database.
    Fetch(String),
    /// Answered with the entries that the sandbox last had in that part of an overlaid volume, as `FileChange`s.
    Recall { path: String, region: Region },
    /// Answered as a `Save` is, but with a `Merged` in place of the last byte.
    Save { path: String, changes: Vec<FileChange> },
}

/// A volume that the back end has mounted, as an overlay on the worker's cached copy.
#[derive(Serialize, Deserialize)]
pub struct Overlaid {
    pub mount: Mount,
    /// Where the sandbox may read the upper layer.
    pub upper: String,
    /// All the folders of the lower layer.
    pub folders: Vec<String>,
}

/// For an overlaid volume, what the sandbox has now at and above the paths that are about to change.
pub type Fetched = Result<Vec<FileChange>, FetchFailed>;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct FetchFailed(pub String);

/// The conflicts, or why nothing was saved.
pub type Merged = Result<Vec<String>, SaveError>;

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// Any other volume is to be emptied.
    pub mounts: Vec<Mount>,
    pub notices: Vec<String>,
    /// A volume needs a mount point, which only a new sandbox can have.
    pub needs_restart: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub path: String,
    pub is_writable: bool,
    pub max_bytes: u64,
    /// It begins empty, whatever was at its path.
    pub is_new: bool,
    pub is_stale: bool,
}
