//! The sandboxes that a worker has started ahead, as the host sees them.

use std::fs;

use crate::{Worker, eventually};

#[derive(Clone, Debug, PartialEq)]
pub struct Spare {
    /// `spare-UUID`, which its link folder, its cgroup and its container have in their names.
    pub name: String,
    /// Its PID 1.
    pub pid: i32,
}

impl Spare {
    pub fn container(&self) -> String {
        format!("pg-agents-{}", self.name)
    }
}

impl Worker {
    /// The names of its spares' link folders, including those that runs have taken.
    pub fn spare_folders(&self) -> Vec<String> {
        let folders = fs::read_dir(self.state_dir().join("link")).expect("the link folder").flatten();
        let names = folders.map(|folder| folder.file_name().to_string_lossy().into_owned());
        names.filter(|name| name.starts_with("spare-")).collect()
    }

    /// Waits until it has exactly this many, and all have started.
    pub async fn spares(&self, count: usize) -> Vec<Spare> {
        let mut spares = Vec::new();
        eventually(&format!("the worker has {count} spares"), async || {
            let names = self.spare_folders();
            let has_all = names.len() == count;
            spares = names.into_iter().filter_map(|name| Some(Spare { pid: pid_of(&name)?, name })).collect();
            has_all && spares.len() == count
        })
        .await;
        spares
    }
}

fn pid_of(spare: &str) -> Option<i32> {
    let processes = fs::read_dir("/proc").expect("/proc").flatten();
    processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|pid| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("cmdline") == "/.pg_agents/bin/agentctl\0stand-by\0" && read("mountinfo").contains(spare)
    })
}
