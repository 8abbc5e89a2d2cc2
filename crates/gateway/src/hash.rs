//! The hash by which items and the prefixes of requests are recognized.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(Rust, packed)]
pub struct Hash(u128);

impl Hash {
    pub fn of(text: &str) -> Hash {
        Hash::of_bytes(text.as_bytes())
    }

    pub fn of_bytes(bytes: &[u8]) -> Hash {
        Hash(blake3::hash(bytes).as_bytes()[..16].iter().fold(0, |hash, &byte| hash << 8 | u128::from(byte)))
    }

    /// The hash of a sequence that goes on with `next`.
    pub fn then(self, next: Hash) -> Hash {
        Hash::of_bytes([{ self.0 }.to_le_bytes(), { next.0 }.to_le_bytes()].as_flattened())
    }

    pub fn low_bits(self) -> i64 {
        self.0 as i64
    }

    pub fn from_hex(hex: &str) -> Hash {
        Hash(u128::from_str_radix(hex, 16).unwrap_or_default())
    }

    pub fn hex(self) -> String {
        format!("{:032x}", { self.0 })
    }
}
