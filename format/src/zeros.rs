//! Memory that is all zeros, which no file needs to store.

/// Whether every byte is 0.
#[inline]
pub fn is_zero(bytes: &[u8]) -> bool {
    // An early exit inside a chunk would keep the loop from being vectorised.
    bytes.chunks(256).all(|chunk| chunk.iter().fold(0, |bits, byte| bits | byte) == 0)
}
