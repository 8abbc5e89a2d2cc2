//! Text that must not reach a log.

use serde::Deserialize;
use sha2::{Digest, Sha256};

#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Secret {
        Secret(text.into())
    }

    /// 256 bits, in hex.
    pub fn random() -> Secret {
        Secret(format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn hash(&self) -> [u8; 32] {
        Sha256::digest(&self.0).into()
    }

    /// Compares hashes, so that the time taken says nothing of the secret.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.hash() == <[u8; 32]>::from(Sha256::digest(offered))
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("[secret]")
    }
}

/// The error for `SETTING_env`, which should name a variable. A name with small letters may be the secret itself.
pub fn unset_variable(setting: &str, name: &str) -> String {
    match name.contains(char::is_lowercase) {
        true => format!("{setting}_env names no variable that is set. The secret itself goes in {setting}"),
        false => format!("{setting}_env names {name}, which is not set"),
    }
}
