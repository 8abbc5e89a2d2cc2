//! What `agentctl enter` does on the worker's machine, before it execs bubblewrap.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The subcommand. Its arguments are an `Entry` as JSON, and then bubblewrap's command line.
pub const ENTER: &str = "enter";
/// Subcommands for the worker's cache of volumes. Each takes a folder.
pub const TRY_OVERLAY: &str = "try-overlay";
pub const UNPACK: &str = "unpack";
/// For Docker. The first takes a lower folder, a place to make and its megabytes; the second, a folder of such places.
pub const MOUNT_OVERLAY: &str = "mount-overlay";
pub const UNMOUNT_OVERLAYS: &str = "unmount-overlays";
/// The folders in an overlay's place: what a sandbox works in, and what it has changed.
pub const MERGED: &str = "merged";
pub const UPPER: &str = "upper";
/// The user and the group of every sandbox.
pub const NOBODY: u32 = 65534;
/// Holds the staged folders, in a mount namespace that only bubblewrap sees.
pub const STAGE: &str = "/tmp";

#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// Writing 0 to one of these files joins its cgroup.
    pub cgroups: Vec<PathBuf>,
    /// Folders of a root worker that `NOBODY` may not reach. Each is bind-mounted under `STAGE`.
    pub staged: Vec<PathBuf>,
    /// The index of a staged folder to mount an overlay on, and the megabytes that may be written to it.
    pub overlays: Vec<(usize, u64)>,
}

impl Entry {
    /// Where a staged folder is found.
    pub fn staged_path(index: usize) -> PathBuf {
        PathBuf::from(format!("{STAGE}/{index}"))
    }

    /// The place of the overlay on a staged folder.
    pub fn overlay_place(index: usize) -> PathBuf {
        PathBuf::from(format!("{STAGE}/overlay-{index}"))
    }
}
