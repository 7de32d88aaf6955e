//! The list of the guest's mappings, and the choice of addresses for new ones.
//!
//! This is bookkeeping only: it makes no system call. Every address is in exactly one of three sets:
//! mapped, free, or reserved for the engine and the kernel.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use rangemap::{RangeMap, RangeSet};

use super::alias::{Alias, SpareAddresses, alignment_for, find_room};
use super::mapping::{Backing, Mapping};

/// Programs and libraries go here while there is room: near the code cache, and with return
/// addresses that fit 32 bits.
const CODE_ZONE: Range<u64> = 0x1000_0000..0x7000_0000;
/// For `MAP_32BIT`.
const LOW_ZONE: Range<u64> = 0x1_0000..0x7fff_0000;
/// The main stack's end. All other mappings go below it, and below the room that it may need.
const STACK_TOP: GuestAddr = GuestAddr(0x7efe_0000_0000);
pub const LARGEST_STACK: u64 = 32 << 30;
const GENERAL_ZONE: Range<u64> = 1 << 32..STACK_TOP.0 - 2 * LARGEST_STACK;
/// For our own mappings, when the engine's area is full.
const SPARE_ZONE: Range<u64> = 1 << 44..0x5000_0000_0000;
const HEAP_START: GuestAddr = GuestAddr(0x5555_6000_0000);

pub struct Map {
    mappings: RangeMap<GuestAddr, Mapping>,
    free: RangeSet<u64>,
    reserved: RangeSet<u64>,
    /// The last search found no hole of this size above this address, so the next can start there.
    search_hint: (u64, u64),
    /// How much lower than usual the zones for code and for other mappings end.
    shifts: [u64; 2],
    total_bytes: u64,
    /// What `brk` has handed out.
    pub heap: Range<GuestAddr>,
    pub stack: Range<GuestAddr>,
    /// The kernel made these mappings, for a process that we attached to, and gets them back.
    pub is_adopted: bool,
    /// The guest has called `mlockall` with `MCL_FUTURE`.
    pub locks_new_mappings: bool,
    /// Whether such a mapping has ever existed. Most programs then skip some searches.
    has_had_shadows: bool,
    has_had_unshared: bool,
}

impl Map {
    pub fn new(reserved: impl IntoIterator<Item = Range<u64>>) -> Self {
        let reserved: RangeSet<u64> = reserved.into_iter().collect();
        Self {
            mappings: RangeMap::new(),
            free: reserved.gaps(&GuestAddr::USER.raw()).collect(),
            reserved,
            search_hint: (u64::MAX, 0),
            shifts: [0; 2],
            total_bytes: 0,
            heap: HEAP_START..HEAP_START,
            stack: STACK_TOP..STACK_TOP,
            is_adopted: false,
            locks_new_mappings: false,
            has_had_shadows: false,
            has_had_unshared: false,
        }
    }

    #[inline]
    pub fn get(&self, address: GuestAddr) -> Option<&Mapping> {
        self.mappings.get(&address)
    }

    /// The whole mapping that holds an address.
    #[inline]
    pub fn around(&self, address: GuestAddr) -> Option<(&Range<GuestAddr>, &Mapping)> {
        self.mappings.get_key_value(&address)
    }

    /// The whole mappings that overlap a range.
    pub fn overlapping(
        &self,
        range: &Range<GuestAddr>,
    ) -> impl Iterator<Item = (&Range<GuestAddr>, &Mapping)> {
        self.mappings.overlapping(range.clone())
    }

    /// The mapped parts of a range, as a list that outlives changes to the map.
    pub fn parts(&self, range: &Range<GuestAddr>) -> Vec<(Range<GuestAddr>, Mapping)> {
        self.overlapping(range).map(|(each, it)| (overlap(each, range), it.clone())).collect()
    }

    /// The shadowed parts of a range.
    pub fn shadowed_parts(&self, range: &Range<GuestAddr>) -> Vec<(Range<GuestAddr>, Alias)> {
        let shadowed = |(each, it): (_, &Mapping)| match it.backing {
            Backing::Shadowed(alias) if !range.is_empty() => Some((overlap(each, range), alias)),
            _ => None,
        };
        self.overlapping(range).filter_map(shadowed).collect()
    }

    /// The alias of an address, if it is shadowed.
    pub fn shadow_alias(&self, address: GuestAddr) -> Option<Alias> {
        self.get(address).filter(|it| it.is_shadowed())?.alias()
    }

    /// Whether the memory that the kernel must read for `range` lies in several places.
    #[inline]
    pub fn is_scattered(&self, range: &Range<GuestAddr>) -> bool {
        self.has_had_shadows && !range.is_empty() && {
            let mut aliases =
                self.overlapping(range).map(|(_, it)| it.alias().filter(|_| it.is_shadowed()));
            aliases.next().is_some_and(|first| aliases.any(|other| other != first))
        }
    }

    /// False if no mapping is [`Backing::NotYetShared`].
    #[inline]
    pub fn may_have_unshared(&self) -> bool {
        self.has_had_unshared
    }

    pub fn is_free(&self, range: &Range<GuestAddr>) -> bool {
        self.free.get(&range.start.0).is_some_and(|hole| hole.end >= range.end.0)
    }

    pub fn is_reserved(&self, range: &Range<GuestAddr>) -> bool {
        self.reserved.overlaps(&range.raw())
    }

    /// Keeps the guest away from some free addresses, for good.
    pub fn reserve(&mut self, range: Range<u64>) {
        self.free.remove(range.clone());
        self.reserved.insert(range);
    }

    #[inline]
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// As the kernel would count it: the main stack is mapped whole, where the kernel's starts small.
    #[inline]
    pub fn size_in_use(&self) -> u64 {
        const FIRST_STACK: u64 = 132 << 10;
        self.total_bytes.saturating_sub(self.stack.length().saturating_sub(FIRST_STACK))
    }

    fn mapped_bytes(&self, range: &Range<GuestAddr>) -> u64 {
        self.overlapping(range).map(|(each, _)| overlap(each, range).length()).sum()
    }

    /// Moves the places of code, other mappings, the heap and the stack by random amounts, within
    /// what sanitizers expect. Nothing may be mapped yet.
    pub fn randomise(&mut self, mut random: impl FnMut() -> u64) {
        let [code, general, heap, stack] =
            [28, 38, 32, 32].map(|bits| random() % (1 << bits) / PAGE * PAGE);
        self.shifts = [code, general];
        (self.heap, self.stack) = ((HEAP_START + heap).span(0), (STACK_TOP - stack).span(0));
    }

    fn general_zone(&self) -> Range<u64> {
        GENERAL_ZONE.start..GENERAL_ZONE.end - self.shifts[1]
    }

    pub fn place_code(&self, length: u64, alignment: u64) -> Option<GuestAddr> {
        let find = |zone| find_room(&self.free, &zone, length, alignment);
        let near = find(CODE_ZONE.start..CODE_ZONE.end - self.shifts[0]);
        near.or_else(|| find(self.general_zone())).map(GuestAddr)
    }

    pub fn place_low(&self, length: u64) -> Option<GuestAddr> {
        find_room(&self.free, &LOW_ZONE, length, PAGE).map(GuestAddr)
    }

    pub fn place(&mut self, length: u64) -> Option<GuestAddr> {
        let zone = self.general_zone();
        let top = if length >= self.search_hint.0 { self.search_hint.1 } else { zone.end };
        let start = find_room(&self.free, &(zone.start..top), length, alignment_for(length))?;
        self.search_hint = (length, start + length);
        Some(GuestAddr(start))
    }

    /// Adds a mapping, over any that are there.
    pub fn insert(&mut self, range: Range<GuestAddr>, mapping: Mapping) {
        self.has_had_shadows |= mapping.is_shadowed();
        self.has_had_unshared |= mapping.is_not_yet_shared();
        self.total_bytes += range.length() - self.mapped_bytes(&range);
        self.free.remove(range.raw());
        self.mappings.insert(range, mapping);
    }

    pub fn remove(&mut self, range: &Range<GuestAddr>) {
        self.total_bytes -= self.mapped_bytes(range);
        self.mappings.remove(range.clone());
        self.free.extend(self.reserved.gaps(&range.raw()));
        let (least, top) = self.search_hint;
        if let Some(hole) = self.free.get(&range.start.0).filter(|it| it.end - it.start >= least) {
            self.search_hint.1 = top.max(hole.end.min(self.general_zone().end));
        }
    }

    /// Moves the mappings of a range.
    pub fn relocate(&mut self, range: &Range<GuestAddr>, to: GuestAddr) {
        let (parts, by) = (self.parts(range), to.0.wrapping_sub(range.start.0));
        self.remove(range);
        for (part, mapping) in parts {
            self.insert(part.start.wrapping_add(by)..part.end.wrapping_add(by), mapping.moved(by));
        }
    }
}

impl SpareAddresses for Map {
    fn set_aside(&mut self, length: u64) -> Option<Range<u64>> {
        let start = find_room(&self.free, &SPARE_ZONE, length, alignment_for(length))?;
        self.reserve(start..start + length);
        Some(start..start + length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RESERVED: Range<u64> = GENERAL_ZONE.end - 40 * PAGE..GENERAL_ZONE.end - 30 * PAGE;

    proptest! {
        #[test]
        fn a_new_mapping_takes_the_highest_hole_that_fits(steps in prop::collection::vec((1..12u64, any::<prop::sample::Index>(), any::<bool>()), 1..80)) {
            let (mut map, mut used) = (Map::new([RESERVED]), Vec::<Range<GuestAddr>>::new());
            for (pages, index, unmaps) in steps {
                if unmaps && !used.is_empty() {
                    map.remove(&used.swap_remove(index.index(used.len())));
                    continue;
                }
                let fits = |range: &Range<GuestAddr>| {
                    used.iter().chain([&GuestAddr::range(&RESERVED)]).all(|it| overlap(it, range).is_empty())
                };
                let candidates = (pages..).map(|back| GuestAddr(GENERAL_ZONE.end - back * PAGE).span(pages * PAGE));
                let expected = candidates.into_iter().find(fits).unwrap();
                assert_eq!(map.place(pages * PAGE), Some(expected.start));
                assert!(map.is_free(&expected) && !map.is_reserved(&expected));
                map.insert(expected.clone(), Mapping::zeros(b""));
                used.push(expected);
                assert_eq!(map.total_bytes(), used.iter().map(|it| it.length()).sum::<u64>());
            }
        }
    }

    #[test]
    fn unmapping_everything_leaves_reserved_addresses_reserved() {
        let mut map = Map::new([RESERVED]);
        map.remove(&GuestAddr::USER);
        assert!(!map.is_free(&GuestAddr::range(&RESERVED)));
    }

    #[test]
    fn a_moved_part_keeps_its_place_in_the_file_and_in_the_alias() {
        let (mut map, start, to) = (Map::new([]), GuestAddr(0x10_000), GuestAddr(0x90_000));
        let shadowed = Backing::Shadowed(Alias::between(start, 0x7000_0000));
        let mapping = Mapping::of_file(b"file", (1, 2), (start, 0x3000), true);
        map.insert(start.span(4 * PAGE), mapping.with_backing(shadowed));
        map.relocate(&(start + PAGE).span(PAGE), to);
        assert_eq!(map.get(to).unwrap().offset_of(to), 0x4000);
        assert_eq!(map.shadow_alias(to).unwrap().of(to), 0x7000_1000);
        assert!(map.is_free(&(start + PAGE).span(PAGE)));

        map.insert(to.page_end().span(PAGE), Mapping::zeros(b""));
        assert!(map.is_scattered(&to.span(PAGE + 1)) && !map.is_scattered(&to.span(PAGE)));
    }
}
