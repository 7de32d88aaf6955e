//! How a checkpoint reaches the supervisor: in memory files, so that the guest need not wait until
//! it is compressed.
//!
//! A file is a series of parts. Each is the 32-bit lengths of an encoded
//! [`Label`](pinball_format::checkpoint::Label) and of a body, and then those two.

/// A file is sent once it has this many bytes.
pub const FILE_BYTES: u64 = 8 << 20;
/// A process waits while the files that have not been stored yet have this [`weight`].
pub const MOST_WAITING: i64 = 64 << 20;

/// What a file of this size adds to [`Control::waiting_checkpoints`](crate::Control). Even a small
/// one takes a descriptor.
pub fn weight(size: u64) -> i64 {
    size.clamp(1 << 20, MOST_WAITING as u64) as i64
}
