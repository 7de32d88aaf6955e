//! The chained digest by which a replay knows that it still follows its recording.

use twox_hash::XxHash3_64;

/// A digest of every checked event of a stream so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chain(pub u64);

impl Chain {
    /// Adds the 16 general registers and `rip`. Flags are left out: CPUs differ in undefined ones.
    #[inline]
    pub fn add_registers(&mut self, general: &[u64; 16], rip: u64) {
        let mut bytes = [0; 17 * 8];
        for (slot, value) in bytes.chunks_exact_mut(8).zip(general.iter().chain([&rip])) {
            slot.copy_from_slice(&value.to_le_bytes());
        }
        self.add_bytes(&bytes);
    }

    /// Adds the bytes of an output.
    #[inline]
    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.0 = XxHash3_64::oneshot_with_seed(self.0, bytes);
    }
}
