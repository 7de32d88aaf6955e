//! A last-level cache: 16 ways, lines of 64 bytes, and the least recently used line is evicted.

pub const LINE_BYTES: u64 = 64;
const WAYS: usize = 16;
pub const SMALLEST_BYTES: u64 = WAYS as u64 * LINE_BYTES;
pub const LARGEST_BYTES: u64 = 4 << 30;
/// No address has this line's number.
const EMPTY: u64 = u64::MAX;

pub struct Cache {
    /// Each line's number, and whether it is dirty. In each set, the most recently used comes first.
    sets: Vec<[(u64, bool); WAYS]>,
    /// The number of sets less one, if that is a power of two, which spares a division.
    mask: Option<u64>,
}

/// What an access found.
pub enum Lookup {
    Hit,
    /// With the number of the line that made room, if that was dirty.
    Miss(Option<u64>),
}

/// The numbers of the lines that hold some bytes.
#[inline]
pub fn lines(address: u64, size: u64) -> std::ops::Range<u64> {
    address / LINE_BYTES..address.saturating_add(size.max(1) - 1) / LINE_BYTES + 1
}

impl Cache {
    /// `bytes` is rounded down to whole sets.
    pub fn new(bytes: u64) -> Self {
        let sets = bytes.clamp(SMALLEST_BYTES, LARGEST_BYTES) / SMALLEST_BYTES;
        let mask = sets.is_power_of_two().then_some(sets - 1);
        Self { sets: vec![[(EMPTY, false); WAYS]; sets as usize], mask }
    }

    /// Uses a line. A write makes it dirty.
    #[inline]
    pub fn access(&mut self, line: u64, is_write: bool) -> Lookup {
        let index = self.mask.map_or_else(|| line % self.sets.len() as u64, |mask| line & mask);
        let set = &mut self.sets[index as usize];
        let lookup = if set[0].0 == line { Lookup::Hit } else { Self::promote(set, line) };
        set[0].1 |= is_write;
        lookup
    }

    fn promote(set: &mut [(u64, bool); WAYS], line: u64) -> Lookup {
        let mut moved = (line, false);
        for way in 0..WAYS {
            moved = std::mem::replace(&mut set[way], moved);
            if moved.0 == line {
                set[0] = moved;
                return Lookup::Hit;
            }
        }
        Lookup::Miss(moved.1.then_some(moved.0))
    }
}
