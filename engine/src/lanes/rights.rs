//! Which lane may read and which may write each *slot* of the guest's memory.
//!
//! Each lane has two tables with a byte for each slot, which its translated code tests. They are indexed
//! by the low 32 bits of an address; two addresses that share those only make a needless conflict. An entry
//! stands for its slot and the next one, so one test covers [`REACH`] bytes from any address.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::GuestAddr;

use crate::layout::lane;

pub(crate) const SLOT_BITS: u8 = 9;
pub(crate) const REACH: i32 = 1 << SLOT_BITS;
const SLOTS: i64 = 1 << (32 - SLOT_BITS);
/// A *block* is the most slots that one miss takes.
const BLOCK_BITS: u8 = 9;
const BLOCK: i64 = 1 << BLOCK_BITS;
/// Lanes that miss in one block within this many cycles, about a millisecond, are fighting over it.
const FIGHT_CYCLES: u64 = 1 << 22;

/// A set of lanes, as bits.
pub(super) type LaneSet = u64;

pub(super) fn members(mut set: LaneSet) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(lowest)
    })
}

#[derive(Clone, Copy, Default)]
struct Block {
    /// The lanes that may have a right here.
    holders: LaneSet,
    missed_at: u64,
    last_lane: u8,
    /// A miss takes the whole block, halved this many times.
    halvings: u8,
}

pub(super) struct Rights {
    /// The address of the first lane's area.
    start: u64,
    /// Empty until the first miss.
    blocks: Vec<Block>,
}

fn slot_of(address: GuestAddr) -> i64 {
    (address.0 >> SLOT_BITS) as i64
}

/// Splits slots at the edges of blocks, and gives each part its place in the tables.
fn pieces(mut slots: Range<i64>) -> impl Iterator<Item = Range<usize>> {
    core::iter::from_fn(move || {
        let (start, end) = (slots.start, slots.end.min((slots.start | (BLOCK - 1)) + 1));
        slots.start = end;
        let first = start.rem_euclid(SLOTS) as usize;
        (start < end).then(|| first..first + (end - start) as usize)
    })
}

impl Rights {
    pub fn new(start: u64) -> Self {
        Self { start, blocks: Vec::new() }
    }

    /// The entries of a lane that has missed, or is missing now. A right to write has both set.
    fn entries(&mut self, number: usize, writes: bool, slots: &Range<usize>) -> &mut [u8] {
        let table = self.start + number as u64 * lane::SIZE + lane::TABLES[usize::from(writes)];
        // SAFETY: the area of a lane that has run is mapped. Translated code only reads the tables.
        unsafe { core::slice::from_raw_parts_mut((table as *mut u8).add(slots.start), slots.len()) }
    }

    /// Those of `lanes` whose entries for `slots` conflict with an access.
    fn conflicts(&mut self, slots: Range<i64>, writes: bool, lanes: LaneSet) -> LaneSet {
        let mut found = 0;
        for piece in pieces(slots) {
            let holders = self.blocks.get(piece.start >> BLOCK_BITS).map_or(0, |it| it.holders);
            for number in members(holders & lanes & !found) {
                let entries = self.entries(number, !writes, &piece);
                found |= u64::from(entries.iter().fold(0, |any, entry| any | entry)) << number;
            }
        }
        found
    }

    /// Those of `lanes` that may write `range` or, if the caller `writes`, read it.
    pub fn users(&mut self, range: &Range<GuestAddr>, writes: bool, lanes: LaneSet) -> LaneSet {
        self.conflicts(slot_of(range.start) - 1..slot_of(range.end - 1) + 1, writes, lanes)
    }

    /// Chooses the slots that a miss takes, and returns them with the lanes that must give way.
    ///
    /// It takes more each time, for a lane that walks an array, and far less while lanes fight.
    pub fn claim(
        &mut self,
        number: usize,
        (address, writes): (GuestAddr, bool),
        now: u64,
    ) -> (Range<i64>, LaneSet) {
        self.blocks.resize((SLOTS / BLOCK) as usize, Block::default());
        let slot = slot_of(address) % SLOTS;
        let block = &mut self.blocks[(slot / BLOCK) as usize];
        let is_fight = usize::from(block.last_lane) != number
            && now.wrapping_sub(block.missed_at) < FIGHT_CYCLES;
        block.halvings = match is_fight {
            true => BLOCK_BITS.min(block.halvings + 3),
            false => block.halvings.saturating_sub(1),
        };
        (block.last_lane, block.missed_at) = (number as u8, now);
        let size = BLOCK >> block.halvings;
        let slots = slot / size * size..slot / size * size + size;
        (slots.clone(), self.conflicts(slots.start - 1..slots.end + 1, writes, !(1 << number)))
    }

    /// Gives a lane what it has claimed. None of `losers` may be running.
    pub fn grant(&mut self, number: usize, (slots, writes): (Range<i64>, bool), losers: LaneSet) {
        for piece in pieces(slots.start - 1..slots.end + 1) {
            let block = piece.start >> BLOCK_BITS;
            for loser in members(losers & self.blocks[block].holders) {
                self.entries(loser, true, &piece).fill(0);
                if writes {
                    self.entries(loser, false, &piece).fill(0);
                }
            }
            if writes && piece.len() == BLOCK as usize {
                self.blocks[block].holders = 0;
            }
        }
        let slots = slots.start as usize..slots.end as usize;
        self.blocks[slots.start >> BLOCK_BITS].holders |= 1 << number;
        self.entries(number, false, &slots).fill(1);
        if writes {
            self.entries(number, true, &slots).fill(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LANES: usize = 3;

    fn with_rights(test: impl FnOnce(&mut Rights)) {
        let mut areas = alloc::vec![0u8; LANES * lane::SIZE as usize];
        test(&mut Rights::new(areas.as_mut_ptr() as u64));
    }

    /// Returns how many slots the lane has got.
    fn miss(rights: &mut Rights, number: usize, access: (GuestAddr, bool), now: u64) -> i64 {
        let (slots, losers) = rights.claim(number, access, now);
        rights.grant(number, (slots.clone(), access.1), losers);
        slots.end - slots.start
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        /// The addresses lie around the one at which the tables wrap.
        #[test]
        fn after_a_miss_no_other_lane_can_come_between(
            misses in prop::collection::vec((0..LANES, -3000..3000i64, any::<bool>(), 0..3u64), 1..200)
        ) {
            with_rights(|rights| {
                let mut now = FIGHT_CYCLES;
                for (number, offset, writes, pause) in misses {
                    let address = GuestAddr(1 << 40).wrapping_add_signed(offset);
                    now += pause * FIGHT_CYCLES / 2;
                    miss(rights, number, (address, writes), now);
                    let own = (address.0 as u32 >> SLOT_BITS) as usize;
                    assert_eq!(rights.entries(number, writes, &(own..own + 1)), [1]);
                    let reach = address.span(REACH as u64);
                    assert_eq!(rights.users(&reach, writes, !(1 << number)), 0);
                    assert_ne!(rights.users(&(reach.end - 1..reach.end), !writes, 1 << number), 0);
                }
            });
        }
    }

    #[test]
    fn a_miss_takes_little_in_a_fight_and_more_in_a_walk() {
        with_rights(|rights| {
            let mut take = |number| miss(rights, number, (GuestAddr(1 << 30), true), 1 << 40);
            assert_eq!([0, 1, 0, 1, 0].map(&mut take), [512, 64, 8, 1, 1]);
            assert_eq!([0; 3].map(take), [2, 4, 8]);
        });
    }
}
