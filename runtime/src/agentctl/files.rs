//! Restoring and saving `/workspace` over the link.

use std::io;
use std::path::Path;

use pg_agents_runtime::link::{self, Channel, MAX_FRAME_BYTES, Save, WORKSPACE};
use pg_agents_runtime::workspace::{CHUNK_BYTES, Folder, Hash, Manifest};
use tokio::io::AsyncReadExt;

pub struct Files {
    channel: Channel,
    folder: Folder,
    limit: u64,
}

impl Files {
    pub async fn restore(mut channel: Channel, limit: u64) -> io::Result<Files> {
        let saved = Manifest(link::receive(&mut channel, usize::MAX).await?);
        let next_chunk = async || link::receive_bytes(&mut channel, CHUNK_BYTES).await;
        let folder = Folder::restore(Path::new(WORKSPACE), saved, next_chunk).await?;
        Ok(Files { channel, folder, limit })
    }

    /// Returns a warning if the changes could not be saved. They are then offered again with the next ones.
    pub async fn save(&mut self, awaits_result: bool) -> io::Result<Option<String>> {
        let warn = |reason: &dyn std::fmt::Display| {
            Some(format!(
                "The changes to {WORKSPACE} were not saved, and will be lost when this run ends: {reason}."
            ))
        };
        let scan = match self.folder.scan(self.limit) {
            Ok(scan) => scan,
            Err(error) => return Ok(warn(&error)),
        };
        let changes = self.folder.changes(&scan);
        if !changes.is_empty() {
            let save = serde_json::to_vec(&Save { changes, awaits_result })?;
            if save.len() > MAX_FRAME_BYTES {
                return Ok(warn(&"too many files changed at once; keep some of them in /tmp"));
            }
            link::send_bytes(&mut self.channel, &save).await?;
            let wanted: Vec<Hash> = match link::receive(&mut self.channel, usize::MAX).await? {
                Ok(wanted) => wanted,
                Err::<_, String>(reason) => return Ok(warn(&reason)),
            };
            for hash in wanted {
                link::send_bytes(&mut self.channel, &scan.chunk(&hash)?).await?;
            }
            self.channel.read_u8().await?;
        }
        self.folder.mark_saved(scan);
        Ok(None)
    }
}
