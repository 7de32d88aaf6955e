//! Where the engine lives among the guest's addresses. No guest may map anything there.
//!
//! The *low area* lies under 2 GiB, so that translated code reaches its context and tables with
//! 32-bit addresses, and pushes host addresses that need no register. The *high area* holds the
//! image, its heap and the shadow stack, which has the host's return addresses. Either can lie anywhere that is free.

use core::ops::Range;

use pinball_guest::GuestAddr;
pub use pinball_guest::{PAGE, overlap};

/// The end of the addresses that a guest can use.
pub const USER_END: u64 = GuestAddr::USER_END.0;

const MIB: u64 = 1 << 20;

/// The size of the low area.
pub const LOW_SIZE: u64 = 254 * MIB;
/// The low area's usual place: just under the shadow memory of AddressSanitizer.
pub const LOW_BASE: u64 = 0x7000_0000;
/// The size of the high area. Most of it is never mapped.
pub const HIGH_SIZE: u64 = 1 << 39;
/// The high area's usual place: where sanitizers expect a program, and no kernel puts a library.
pub const HIGH_BASE: u64 = 0x5600_0000_0000;

/// The parts of the high area, from its start. The image itself comes first.
pub mod high {
    use core::ops::Range;

    /// The shadow stack: a slot for each value of `esp`, from [`SHADOW_STACK_BASE`] on.
    pub const SHADOW_STACK: Range<u64> = 1 << 32..(2 << 32) + (1 << 20);
    /// The odd offset makes a slot differ from its stack word in the low bits of its address too.
    /// Otherwise the CPU mistakes one for the other, and AMD's first-level cache holds only one.
    pub const SHADOW_STACK_BASE: u64 = SHADOW_STACK.start + 0x5_3800;
    /// The areas of the lanes.
    pub(crate) const LANES: Range<u64> = 9 << 30..(9 << 30) + super::lane::MOST * super::lane::SIZE;
    /// Their shadow stacks, which overlap. A slot holds only a guess, so that does no harm.
    pub(crate) const LANE_SHADOW_STACKS: Range<u64> =
        LANES.end..LANES.end + (1 << 32) + super::lane::GS_BASE.next_multiple_of(1 << 20);
    /// The stack of the image's first thread.
    pub const STACK: Range<u64> = HEAP.start - (2 << 20)..HEAP.start - (1 << 20);
    /// The image's heap.
    pub const HEAP: Range<u64> = 4 << 32..16 << 32;
    /// The rest, for the image's own use.
    pub const SPARE: Range<u64> = 16 << 32..super::HIGH_SIZE;
}

/// The parts of a lane's area, from its start. Translated code finds them relative to its GS base.
pub(crate) mod lane {
    use super::{MIB, PAGE};

    pub const MOST: u64 = 64;
    pub const SIZE: u64 = TABLES[1] + 8 * MIB + 18 * PAGE;
    pub const CONTEXT: u64 = 0;
    pub const SIGNALS: u64 = PAGE / 2;
    /// The rights to read, and those to write.
    pub const TABLES: [u64; 2] = [PAGE, PAGE + 8 * MIB];
    /// The base of its shadow stack, which must lie beyond all areas. For the odd part, see
    /// [`SHADOW_STACK_BASE`](super::high::SHADOW_STACK_BASE).
    pub const GS_BASE: u64 = MOST * SIZE + 0x5_3800;

    /// The displacement of a part from the GS base.
    pub const fn displacement(part: u64) -> i32 {
        part as i32 - GS_BASE as i32
    }
}

/// The parts of the low area, from its start. Only what is in use can be accessed, so that a guest's
/// wild pointer is likely to fault there as it would without us.
pub(crate) mod low {
    use core::ops::Range;

    use super::{MIB, PAGE};

    pub const WATCH_FILTERS: Range<u64> = 0x1_0000..0x3_0000;
    pub const SHADOW_LOOKUP: Range<u64> = 0x3_0000..0x5_0000;
    /// AMD's first-level cache holds only one of two lines whose pages have the same hash. Pages next
    /// to a round address, such as the top of the stack, all hash alike, so this one is far from round.
    pub const CONTEXT: u64 = 0xb_5000;
    /// A page that cannot be read, after one that can.
    pub const GUARD: u64 = CONTEXT + 2 * PAGE;
    /// Lanes need a readable page after it too.
    pub const AFTER_GUARD: Range<u64> = GUARD + PAGE..GUARD + 2 * PAGE;
    /// The tables for indirect jumps and for indirect calls.
    pub const BRANCH_TABLES: Range<u64> = MIB..MIB + MIB / 2;
    pub const LANE_BRANCH_TABLES: Range<u64> = MIB + MIB / 2..2 * MIB;
    pub const CODE: Range<u64> = 2 * MIB..82 * MIB;
    pub const STUBS: Range<u64> = 82 * MIB..106 * MIB;
    pub const EXITS: Range<u64> = 106 * MIB..142 * MIB;
    pub const ENTRIES: Range<u64> = 142 * MIB..166 * MIB;
    pub const BUCKETS: Range<u64> = 166 * MIB..170 * MIB;
    pub const FRAGMENTS: Range<u64> = 170 * MIB..182 * MIB;
    pub const SITES: Range<u64> = 182 * MIB..226 * MIB;
    pub const FEATURE_SITES: Range<u64> = 226 * MIB..242 * MIB;
    pub const COUNTERS: Range<u64> = 242 * MIB..246 * MIB;
    pub const TRACE: Range<u64> = 250 * MIB..254 * MIB;
}

/// The two areas of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Where the low area starts: a multiple of 2 MiB, such that it ends under 2 GiB.
    pub low: u64,
    /// Where the high area starts: a multiple of 2 MiB.
    pub high: u64,
}

impl Layout {
    /// The layout of every recording that starts its own program.
    pub const USUAL: Self = Self { low: LOW_BASE, high: HIGH_BASE };

    /// A layout that avoids `used`, which is sorted by start. The usual one, if that does.
    pub fn avoiding(used: &[Range<u64>]) -> Option<Self> {
        let place = |usual: u64, size: u64, within: Range<u64>| {
            let is_free = |start: u64| {
                start >= within.start
                    && start.saturating_add(size) <= within.end
                    && used.iter().all(|range| range.end <= start || range.start >= start + size)
            };
            let after_each =
                used.iter().filter_map(|range| range.end.checked_next_multiple_of(2 * MIB));
            [usual, within.start].into_iter().chain(after_each).find(|&start| is_free(start))
        };
        Some(Self {
            low: place(LOW_BASE, LOW_SIZE, 2 * MIB..1 << 31)?,
            high: place(HIGH_BASE, HIGH_SIZE, 1 << 32..0x7000_0000_0000)?,
        })
    }

    /// Both areas.
    pub fn areas(&self) -> [Range<u64>; 2] {
        [self.low..self.low + LOW_SIZE, self.high..self.high + HIGH_SIZE]
    }

    /// The addresses of a part of the high area.
    pub fn in_high(&self, part: Range<u64>) -> Range<u64> {
        self.high + part.start..self.high + part.end
    }

    pub(crate) fn in_low(&self, part: Range<u64>) -> Range<u64> {
        self.low + part.start..self.low + part.end
    }
}

/// The start of the page that holds `address`.
pub fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// The whole pages that `range` touches.
pub fn pages_of(range: &Range<u64>) -> Range<u64> {
    page_of(range.start)..page_of(range.end.saturating_add(PAGE - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_the_high_area_do_not_overlap() {
        use high::*;
        let parts = [SHADOW_STACK, LANES, LANE_SHADOW_STACKS, STACK, HEAP, SPARE];
        assert!(parts.is_sorted_by(|one, next| one.end <= next.start));
    }

    #[test]
    fn the_engine_moves_out_of_a_guests_way() {
        assert_eq!(
            Layout::avoiding(&[0x40_0000..0x50_0000, 1 << 32..1 << 33]),
            Some(Layout::USUAL)
        );
        let used = [0x40_0000..0x50_0000, 0x7100_0000..0x7100_1000, HIGH_BASE..HIGH_BASE + 1];
        let moved = Layout::avoiding(&used).unwrap();
        assert_eq!(moved, Layout { low: 0x60_0000, high: 1 << 32 });
        assert_eq!(Layout::avoiding(&[0..1 << 30, 1 << 30..1 << 31]), None);
    }
}
