//! A root worker's help with overlays, on its own machine: unpacking a lower layer, and mounting over it.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chroot, setgid, setgroups, setuid};
use pg_agents_runtime::entry::{MERGED, NOBODY, UPPER};
use pg_agents_runtime::link;
use pg_agents_runtime::workspace::Folder;
use tokio::io::BufReader;

/// `redirect_dir` lets a lower folder be renamed, and only root may have it. `xino` keeps inode numbers constant.
const OPTIONS: &str = "redirect_dir=on,xino=on,metacopy=off,index=off";

/// Makes a folder of the changes and chunks on stdin. Agents wrote them, so it first confines itself to that folder.
pub fn unpack(folder: &str) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    fs::create_dir(folder)?;
    chown(folder, Some(NOBODY), Some(NOBODY))?;
    chroot(folder)?;
    std::env::set_current_dir("/")?;
    setgroups(&[])?;
    setgid(NOBODY.into())?;
    setuid(NOBODY.into())?;
    runtime.block_on(async {
        let mut pack = BufReader::with_capacity(1 << 20, tokio::io::stdin());
        let changes = link::receive(&mut pack, usize::MAX).await?;
        Ok(Folder::empty(Path::new("/")).apply(changes, &mut pack).await?)
    })
}

/// What is written to the overlay goes to a tmpfs at `place`.
pub fn mount_over(lower: &Path, place: &Path, size_mb: u64) -> anyhow::Result<()> {
    let [upper, work, merged] = [UPPER, "work", MERGED].map(|name| place.join(name));
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    fs::create_dir(place)?;
    mount(Some("tmpfs"), place, Some("tmpfs"), flags, Some(&*format!("mode=755,size={size_mb}m")))?;
    [&upper, &work, &merged].into_iter().try_for_each(fs::create_dir)?;
    chown(&upper, Some(NOBODY), Some(NOBODY))?;
    let options = format!(
        "lowerdir={},upperdir={},workdir={},{OPTIONS}",
        lower.display(),
        upper.display(),
        work.display()
    );
    Ok(mount(Some("overlay"), &merged, Some("overlay"), flags, Some(&*options))?)
}

/// Sandboxes that have them mounted keep them.
pub fn unmount_all(folder: &str) -> anyhow::Result<()> {
    for place in fs::read_dir(folder)? {
        let place = place?.path();
        // It may never have been mounted. If it still is, it can't be removed.
        let _ = umount2(&place, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        fs::remove_dir(place)?;
    }
    Ok(fs::remove_dir(folder)?)
}

pub fn mount_on_host(lower: &str, place: &str, size_mb: &str) -> anyhow::Result<()> {
    mount_over(Path::new(lower), Path::new(place), size_mb.parse()?)
}
