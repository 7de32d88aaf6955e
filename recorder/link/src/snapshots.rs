//! Where the control file has the translations of a program.

use pinball_guest::PAGE;

/// One word of [`Control::snapshots`](crate::Control::snapshots). It is 0 until the supervisor has
/// looked in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotPlace {
    /// In the control file, on a page.
    pub offset: u64,
    /// In whole pages; 0 if there is no snapshot.
    pub size: u64,
    /// The bytes of its code that can run, in multiples of 64.
    pub live_bytes: u64,
    /// Its tags are those of an earlier recording.
    pub has_old_tags: bool,
    /// It has more than the cache has.
    pub is_new: bool,
}

impl SnapshotPlace {
    /// Never 0.
    pub fn to_word(self) -> u64 {
        let flags = 1 | u64::from(self.has_old_tags) << 1 | u64::from(self.is_new) << 2;
        (self.offset / PAGE) << 46 | (self.size / PAGE) << 28 | (self.live_bytes / 64) << 4 | flags
    }

    /// The inverse of [`Self::to_word`].
    pub fn from_word(word: u64) -> Self {
        Self {
            offset: (word >> 46) * PAGE,
            size: (word >> 28 & 0x3_ffff) * PAGE,
            live_bytes: (word >> 4 & 0xff_ffff) * 64,
            has_old_tags: word & 2 != 0,
            is_new: word & 4 != 0,
        }
    }
}
