//! Cuts a planned fragment into segments, and decides where each is counted and tested.
//!
//! The budget is tested only where control could otherwise go on for ever: before it goes backwards,
//! to another *zone* (an aligned piece of the address space) or through a register, and at the start of a called function. Between two tests
//! addresses therefore rise within one zone, which bounds how far a run can overshoot.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::{GuestAddr, PAGE};

use super::item::{Item, MAX_FRAGMENT};
use crate::classify::{Addresses, Class};

/// The most instructions in a group, whose length must fit a signed byte.
pub(super) const MAX_GROUP: usize = 100;

/// The bytes in a zone. Counted blocks are read at exact stops, which small zones make cheaper.
pub(super) const fn zone(counts_blocks: bool) -> u64 {
    if counts_blocks { PAGE / 8 } else { PAGE }
}

/// The most instructions that can run after the budget is spent: the rest of a fragment with its
/// copies of loops, a zone, and a group up to its test.
pub(crate) const fn max_overshoot(counts_blocks: bool) -> u64 {
    zone(counts_blocks) + (2 * MAX_FRAGMENT + MAX_GROUP) as u64
}

/// Instructions that run together unless one faults.
pub(super) struct Segment {
    pub items: Range<usize>,
    /// The items that are counted at once: its own, and those of any neighbours with only rare
    /// exits in between. Such an exit corrects the count.
    pub group: Range<usize>,
    /// The item before which the whole group is added to the counter, if that is one of its own.
    pub count_before: Option<usize>,
    /// That item overwrites the flags, so the counting may clobber them.
    pub flags_are_dead: bool,
    pub tests_budget: bool,
}

impl Segment {
    pub fn ends_group(&self) -> bool {
        self.items.end == self.group.end
    }

    /// Moves the counting to a place where the flags are dead, if there is one.
    fn seek_dead_flags(&mut self, items: &[Item]) -> bool {
        if let Some(killer) = self.items.clone().rfind(|&at| items[at].kills_flags) {
            (self.count_before, self.flags_are_dead) = (Some(killer), true);
        }
        self.flags_are_dead
    }
}

pub(super) fn cut(items: &[Item], segments: &mut Vec<Segment>) {
    let mut start = 0;
    for index in 0..items.len() {
        let class = items[index].class;
        if class == Class::Plain
            && index + 1 - start < MAX_GROUP
            && items.get(index + 1).is_some_and(|next| !next.is_label)
        {
            continue;
        }
        // A comparison and its branch stay together, so that the CPU can fuse them.
        let count_before = if class == Class::Branch { start.max(index.max(1) - 1) } else { index };
        let segment = Segment {
            items: start..index + 1,
            group: start..index + 1,
            count_before: Some(count_before),
            flags_are_dead: false,
            tests_budget: false,
        };
        segments.push(segment);
        start = index + 1;
    }
}

/// Whether control can go from the end of a segment to anywhere but further on in its zone.
fn can_loop(items: &[Item], segment: &Segment, zone: u64) -> bool {
    let Item { instruction, class, .. } = &items[segment.items.end - 1];
    let start = items[segment.items.start].instruction.pc();
    let escapes = |to: GuestAddr| to <= instruction.pc() || to.0 ^ start.0 >= zone;
    match class {
        Class::Return | Class::IndirectJump => true,
        Class::Jump => escapes(instruction.target()),
        Class::Branch | Class::ShortBranch if escapes(instruction.target()) => true,
        _ => escapes(instruction.next_pc()),
    }
}

/// Chooses the segments that test the budget. One test covers the segments after it, up to the
/// next place where control can come in.
pub(super) fn place_tests(items: &[Item], segments: &mut [Segment], is_called: bool, zone: u64) {
    let (mut stretch_start, mut is_covered) = (0, false);
    for index in 0..segments.len() {
        if items[segments[index].items.start].is_label {
            (stretch_start, is_covered) = (index, false);
        }
        if !is_covered && (index == 0 && is_called || can_loop(items, &segments[index], zone)) {
            let cheapest = (stretch_start..=index)
                .rev()
                .find(|&earlier| segments[earlier].seek_dead_flags(items));
            segments[cheapest.unwrap_or(index)].tests_budget = true;
            is_covered = true;
        }
    }
}

/// Joins segments across rare exits. A group is counted where it is tested, or else at its end.
pub(super) fn form_groups(items: &[Item], segments: &mut [Segment]) {
    let mut rest = segments;
    while let Some(start) = rest.first().map(|first| first.items.start) {
        let joins = |next: &&Segment| {
            let first = next.items.start;
            items[first - 1].rarely_exits()
                && !items[first].is_label
                && next.items.end - start <= MAX_GROUP
        };
        let last = rest[1..].iter().take_while(joins).count();
        let members;
        (members, rest) = rest.split_at_mut(last + 1);
        let group = start..members[last].items.end;
        let counted = members.iter().position(|it| it.tests_budget).unwrap_or(last);
        for (index, member) in members.iter_mut().enumerate() {
            member.group = group.clone();
            member.count_before = member.count_before.filter(|_| index == counted);
        }
    }
}
