//! What a reader accepts, and so the most that a writer writes. `docs/format.md` lists them too.

/// Bytes in the manifest.
pub const MAX_MANIFEST_BYTES: u64 = 1 << 30;
/// Processes in a pinball.
pub const MAX_PROCESSES: usize = 1 << 20;
/// Files in a pinball, or members of an archive.
pub const MAX_FILES: usize = 4 * MAX_PROCESSES;
/// Tasks that live in one stream at once.
pub const MAX_TASKS: usize = 1 << 20;
/// Separate address ranges that one stream maps.
pub const MAX_RANGES: usize = 1 << 22;
/// Bytes in a `.address` file.
pub const MAX_ADDRESS_BYTES: u64 = 256 << 20;
/// Bytes in one encoded event.
pub const MAX_EVENT_BYTES: usize = 1 << 20;
/// Bytes in a frame's body, before or after compression.
pub const MAX_FRAME_BYTES: usize = 2 << 20;
/// How many times its size in the file a frame may unpack to.
pub const MAX_RATIO: usize = 4096;
/// How far the pieces of a page store may pass [`MAX_RATIO`] times its size. Pieces of zeros and
/// repeated ones take next to no room in the file.
pub const STORE_ALLOWANCE: u64 = 1 << 30;
/// Bytes in one piece of an object.
pub const MAX_PIECE_BYTES: usize = 1 << 20;
/// Frames in the page store.
pub const MAX_STORE_ENTRIES: usize = 1 << 24;
/// Bytes in the path of an object. The writer cuts a longer one short.
pub const MAX_PATH_BYTES: usize = 4096;

/// The most bytes that the pieces in the first `file_bytes` of a page store may add up to on every
/// machine.
pub fn most_piece_bytes(file_bytes: u64) -> u64 {
    file_bytes.saturating_mul(MAX_RATIO as u64).saturating_add(STORE_ALLOWANCE)
}
