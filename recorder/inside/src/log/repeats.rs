//! Notices large writes whose bytes have been logged before, as when a program reads a file again.
//!
//! Most never come again, so a few of their words are all that is looked at the first time. The second
//! time they go into the page store, and from then on an event only names them.

use alloc::vec::Vec;

use pinball_format::event::ObjectId;

/// A shorter write is cheaper to log again than to fetch in a replay.
pub const LEAST_BYTES: usize = 32 << 10;
const SLOTS: usize = 1 << 13;
const SAMPLES: usize = 16;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The hash of some words of the last bytes that came here.
    sample: u64,
    /// Bytes with that sample that have been stored.
    stored: Option<ObjectId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Sighting {
    First,
    /// The caller must now store them under this name.
    Second(ObjectId),
    Stored(ObjectId),
}

#[derive(Default)]
pub struct Repeats(Vec<Slot>);

impl Repeats {
    pub fn look_up(&mut self, bytes: &[u8]) -> Sighting {
        let step = (bytes.len() - 8) / (SAMPLES - 1);
        let words: [[u8; 8]; SAMPLES] =
            core::array::from_fn(|at| *bytes[at * step..].first_chunk().unwrap_or(&[0; 8]));
        let sample = ObjectId::of(words.as_flattened()).0 as u64;
        self.0.resize(SLOTS, Slot::default());
        let slot = &mut self.0[sample as usize % SLOTS];
        if slot.sample != sample {
            *slot = Slot { sample, stored: None };
            return Sighting::First;
        }
        let id = ObjectId::of(bytes);
        if slot.stored.replace(id) == Some(id) {
            Sighting::Stored(id)
        } else {
            Sighting::Second(id)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_differ_between_the_samples_are_not_taken_for_stored_ones() {
        let (mut repeats, mut bytes) = (Repeats::default(), alloc::vec![7; LEAST_BYTES]);
        let id = ObjectId::of(&bytes);
        let seen = [(); 3].map(|()| repeats.look_up(&bytes));
        assert_eq!(seen, [Sighting::First, Sighting::Second(id), Sighting::Stored(id)]);
        bytes[100] = 8;
        assert_eq!(repeats.look_up(&bytes), Sighting::Second(ObjectId::of(&bytes)));
    }
}
