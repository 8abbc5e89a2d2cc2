//! A private copy of the staged Postgres, whose extension files a test may change.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::postgres::{BIN, server_folder, succeed};

pub struct Install {
    root: TempDir,
}

/// One of the staged server's folders.
pub(crate) fn staged(option: &str) -> PathBuf {
    succeed(Command::new(BIN.join("pg_config")).arg(option)).trim().into()
}

impl Install {
    /// A server finds its files relative to its own binary. So only that is copied, and the rest are links.
    pub fn copy_of_staged() -> Self {
        let install = Self { root: server_folder() };
        for option in ["--bindir", "--pkglibdir", "--sharedir"] {
            let folder = install.folder(option);
            fs::create_dir_all(&folder).expect("a folder");
            let link = ["--recursive", "--symbolic-link", "--remove-destination"];
            succeed(Command::new("cp").args(link).arg(staged(option).join(".")).arg(folder));
        }
        fs::remove_file(install.server()).expect("the link is removed");
        fs::copy(BIN.join("postgres"), install.server()).expect("the server is copied");
        install
    }

    fn folder(&self, option: &str) -> PathBuf {
        self.root.path().join(staged(option).strip_prefix("/").expect("an absolute path"))
    }

    /// conda-forge's server does not notice that it was moved. From 18 on, it can be told.
    pub(crate) fn settings(&self) -> String {
        let sample =
            fs::read_to_string(staged("--sharedir").join("postgresql.conf.sample")).expect("a sample");
        match sample.contains("extension_control_path") {
            true => format!("extension_control_path = '{}'\n", self.folder("--sharedir").display()),
            false => String::new(),
        }
    }

    pub(crate) fn server(&self) -> PathBuf {
        self.folder("--bindir").join("postgres")
    }

    /// Runs `scripts/install-extension` from a copy of the checkout that also has these files in `sql/upgrades`.
    pub fn add_upgrades(&self, scripts: &[(String, &str)]) {
        let checkout = self.root.path().join("checkout");
        fs::create_dir_all(checkout.join("sql/upgrades")).expect("a folder");
        let mut copy = Command::new("cp");
        copy.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).args(["--recursive", "--parents"]);
        succeed(copy.args(["scripts", "sql", "review", "pg_agents/pg_agents.control"]).arg(&checkout));
        for (name, script) in scripts {
            fs::write(checkout.join("sql/upgrades").join(name), script).expect("an upgrade script");
        }
        let mut install = Command::new(checkout.join("scripts/install-extension"));
        install.arg(staged("--pkglibdir").join("pg_agents.so"));
        succeed(install.arg(self.folder("--pkglibdir")).arg(self.folder("--sharedir")));
    }
}
