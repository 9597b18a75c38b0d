//! Short names for content.

use sha2::{Digest, Sha256};

/// The first 16 hex digits of its SHA-256. Stored names are made with it, so it must not change.
pub fn short_hash(content: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(content)[..8])
}
