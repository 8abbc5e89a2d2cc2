//! The stored form of a run's password (RFC 5802), made without the server's 4,096 rounds.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::digest::InvalidLength;
use hmac::{Hmac, KeyInit, Mac};
use pgrx::pg_extern;
use sha2::{Digest, Sha256};

/// `key` must be random ASCII of about 256 bits. Rounds and a random salt only protect a guessable one.
#[pg_extern]
fn scram_verifier(key: &str) -> Result<String, InvalidLength> {
    let salt = &hmac(key.as_bytes(), b"pg_agents salt")?[..16];
    let salted = hmac(key.as_bytes(), &[salt, &1_u32.to_be_bytes()].concat())?;
    let stored_key = Sha256::digest(hmac(&salted, b"Client Key")?);
    let server_key = hmac(&salted, b"Server Key")?;
    Ok(format!(
        "SCRAM-SHA-256$1:{}${}:{}",
        STANDARD.encode(salt),
        STANDARD.encode(stored_key),
        STANDARD.encode(server_key)
    ))
}

fn hmac(key: &[u8], message: &[u8]) -> Result<[u8; 32], InvalidLength> {
    Ok(Hmac::<Sha256>::new_from_slice(key)?.chain_update(message).finalize().into_bytes().into())
}
