//! Decodes a fragment, cuts it into segments, and decides where each is counted and tested.
//!
//! The budget is tested only where control could otherwise go on for ever: before it goes backwards,
//! to another page or through a register, and at the start of a called function. Between two tests
//! addresses therefore rise within one page, which bounds how far a run can overshoot.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic};

use super::State;
use crate::access::has_fixed_operands;
use crate::cache::{Cache, Reason, Way};
use crate::classify::{Class, classify, kills_flags, named_registers, uses_gs};
use crate::emit::{R10, R11, Reg};
use crate::layout::{PAGE, page_of};

const MAX_FRAGMENT: usize = 200;
/// A segment's length fits a signed byte.
const MAX_SEGMENT: usize = 100;
/// The most instructions that can run after the budget is spent.
pub(crate) const MAX_OVERSHOOT: u64 = PAGE + 3 * MAX_FRAGMENT as u64;
/// A shorter fragment copies code that is already translated, to save the jump there.
const WORTH_JOINING: usize = 12;
/// Beyond this many translations of one address, a new state is converted to an old one.
const MAX_VERSIONS: usize = 3;
/// A loop is copied until it has about this many instructions, and at most this often.
const UNROLLED_LENGTH: usize = 40;
/// The same where blocks are counted. A counter in memory takes some eight cycles to rise, and each
/// copy has its own.
const UNROLLED_COUNTED_LENGTH: usize = 128;
const MOST_COPIES: usize = 4;
/// Where the counter can live, best first.
const COUNTER_HOMES: [Reg; 9] = [R11, 15, 14, 13, 12, 9, 8, 5, 3];

#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub instruction: Instruction,
    pub class: Class,
    /// The general registers that it names, as bits.
    pub named: u16,
    /// Where in it a displacement from `rip` lies; 0 if it has none.
    pub displacement_at: u8,
    /// A branch of this fragment leads here.
    pub is_label: bool,
    /// It is a loop's branch, and another copy of the loop follows in place of its target.
    pub is_unrolled: bool,
}

/// Instructions that run together unless one faults, and are counted together.
pub(crate) struct Segment {
    pub items: Range<usize>,
    /// The item before which the whole segment is added to the counter.
    pub count_before: usize,
    /// That item makes the flags before it dead.
    pub flags_are_dead: bool,
    pub tests_budget: bool,
}

/// What keeps an instruction out of a fragment.
pub(crate) struct Barriers<'a> {
    pub breakpoints: &'a BTreeSet<u64>,
    pub counts_pauses: bool,
    pub counts_blocks: bool,
    /// Accesses are observed, which translated code can do only for fixed operands.
    pub observes_memory: bool,
    /// The fragment ends here at the latest.
    pub end: u64,
}

pub(crate) struct Plan {
    pub pc: u64,
    pub way: Way,
    pub items: Vec<Item>,
    pub segments: Vec<Segment>,
    /// The address after the last item.
    pub end: u64,
    /// How control leaves at `end`, if it can get there.
    pub ending: Option<Reason>,
    /// The fragment only converts to this state, and jumps to the translation for it.
    pub adapts_to: Option<State>,
    /// The next instruction reaches past the bytes that could be fetched.
    pub ran_out: bool,
}

impl Plan {
    pub fn new() -> Self {
        let (items, segments) = (Vec::with_capacity(MAX_FRAGMENT), Vec::new());
        let way = Way::USUAL;
        Self { pc: 0, way, items, segments, end: 0, ending: None, adapts_to: None, ran_out: false }
    }

    pub fn is_linked(&self) -> bool {
        self.way != Way::BLOCK && self.way != Way::SINGLE
    }

    pub fn straddles(&self) -> bool {
        self.ran_out || self.end > page_of(self.pc) + PAGE
    }

    /// Plans the fragment that starts `code`, at `pc`.
    pub fn make(&mut self, pc: u64, way: Way, code: &[u8], cache: &Cache, barriers: &Barriers) {
        self.items.clear();
        self.segments.clear();
        (self.pc, self.end, self.way, self.ran_out) = (pc, pc, way, false);
        let states = cache.entries_at(pc).filter_map(|at| cache.entries[at as usize].way.state());
        let has_own = |state: State| state != State::USUAL;
        self.adapts_to = way.state().filter(|&state| has_own(state)).and_then(|_| {
            let (versions, oldest) = states.fold((0, None), |(n, _), state| (n + 1, Some(state)));
            oldest.filter(|_| versions >= MAX_VERSIONS)
        });
        if self.adapts_to.is_some() {
            self.ending = Some(Reason::JUMP);
            return;
        }
        self.ending = self.decode(code, cache, barriers);
        if self.is_linked() {
            self.find_labels();
            self.unroll_loops(if barriers.counts_blocks {
                UNROLLED_COUNTED_LENGTH
            } else {
                UNROLLED_LENGTH
            });
        }
        self.cut_segments();
        if self.is_linked() {
            self.place_tests();
        }
    }

    fn decode(&mut self, code: &[u8], cache: &Cache, barriers: &Barriers) -> Option<Reason> {
        let mut decoder = Decoder::with_ip(64, code, self.pc, DecoderOptions::NONE);
        let limit = match self.way {
            Way::SINGLE => 1,
            Way::BLOCK => MAX_SEGMENT,
            _ => MAX_FRAGMENT,
        };
        let mut is_usual = self.way.state().is_none_or(|state| state == State::USUAL);
        loop {
            let instruction = decoder.decode();
            self.ran_out = decoder.last_error() == DecoderError::NoMoreBytes;
            let is_idle = instruction.mnemonic() == Mnemonic::Pause && !barriers.counts_pauses;
            let class = if is_idle { Class::Plain } else { classify(&instruction) };
            let is_barred = barriers.breakpoints.contains(&self.end)
                || uses_gs(&instruction)
                || barriers.observes_memory && !has_fixed_operands(&instruction);
            if self.way != Way::SINGLE && (is_barred || !class.is_translated()) {
                let is_syscall = class == Class::Syscall && !is_barred;
                return Some(if is_syscall { Reason::SYSCALL } else { Reason::SPECIAL });
            }
            let named = named_registers(&instruction);
            let displacement_at = if instruction.is_ip_rel_memory_operand() {
                decoder.get_constant_offsets(&instruction).displacement_offset() as u8
            } else {
                0
            };
            let class = if class.is_translated() { class } else { Class::Plain };
            self.items.push(Item {
                instruction,
                class,
                named,
                displacement_at,
                is_label: false,
                is_unrolled: false,
            });
            self.end = instruction.next_ip();
            is_usual &= named & (1 << R10 | 1 << R11) == 0;

            let is_call = matches!(class, Class::Call | Class::IndirectCall);
            if !class.falls_through() || is_call && !self.is_linked() {
                return None;
            }
            let could_join = || {
                is_usual
                    && self.items.len() >= WORTH_JOINING
                    && cache.find(self.end, Way::USUAL).is_some()
            };
            if self.items.len() == limit
                || self.end >= barriers.end
                || page_of(self.end) != page_of(self.pc)
                || class != Class::Plain && (!self.is_linked() || could_join())
            {
                return Some(Reason::JUMP);
            }
        }
    }

    fn find_labels(&mut self) {
        for index in 0..self.items.len() {
            let Item { instruction, class, .. } = &self.items[index];
            let target = instruction.near_branch_target();
            if matches!(class, Class::Jump | Class::Branch | Class::ShortBranch)
                && (self.pc..self.end).contains(&target)
                && let Ok(found) =
                    self.items.binary_search_by_key(&target, |it| it.instruction.ip())
            {
                self.items[found].is_label = true;
            }
        }
    }

    /// The start of the short, straight loop that the item at `last` closes.
    fn loop_head(&self, last: usize) -> Option<usize> {
        let Item { instruction, class: Class::Branch, .. } = &self.items[last] else { return None };
        let ends_search =
            |it: &Item| it.is_label || !matches!(it.class, Class::Plain | Class::Branch);
        let head = self.items[..=last].iter().rposition(ends_search)?;
        let Item { instruction: first, class, .. } = &self.items[head];
        (*class == Class::Plain && first.ip() == instruction.near_branch_target()).then_some(head)
    }

    /// In a tight loop the budget test would cost as much as the work. Copies share one test, and
    /// save taken branches too.
    fn unroll_loops(&mut self, length: usize) {
        for last in (0..self.items.len()).rev() {
            let goes_back = |it: &Item| {
                it.class == Class::Branch
                    && it.instruction.near_branch_target() < it.instruction.ip()
            };
            let Some(head) = goes_back(&self.items[last]).then(|| self.loop_head(last)).flatten()
            else {
                continue;
            };
            let copies = (length / (last + 1 - head)).min(MOST_COPIES);
            if copies < 2 || self.items.len() + length > 2 * MAX_FRAGMENT {
                continue;
            }
            self.items.get_mut(last + 1).into_iter().for_each(|after| after.is_label = true);
            let mut body = self.items[head..=last].to_vec();
            (body[0].is_label, body[last - head].is_unrolled) = (false, true);
            self.items[head].is_label = false;
            self.items
                .splice(head..head, body.iter().cycle().take(body.len() * (copies - 1)).copied());
            self.items[head].is_label = true;
        }
    }

    fn cut_segments(&mut self) {
        let mut start = 0;
        for index in 0..self.items.len() {
            let class = self.items[index].class;
            if class == Class::Plain
                && index + 1 - start < MAX_SEGMENT
                && self.items.get(index + 1).is_some_and(|next| !next.is_label)
            {
                continue;
            }
            // A comparison and its branch stay together, so that the CPU can fuse them.
            let count_before =
                if class == Class::Branch { start.max(index.max(1) - 1) } else { index };
            let segment = Segment {
                items: start..index + 1,
                count_before,
                flags_are_dead: false,
                tests_budget: false,
            };
            self.segments.push(segment);
            start = index + 1;
        }
    }

    /// Whether control can go from the end of a segment to anywhere but further on in this page.
    fn can_loop(&self, segment: &Segment) -> bool {
        let Item { instruction, class, .. } = &self.items[segment.items.end - 1];
        let escapes = |to: u64| to <= instruction.ip() || page_of(to) != page_of(self.pc);
        match class {
            Class::Return | Class::IndirectJump => true,
            Class::Jump => escapes(instruction.near_branch_target()),
            Class::Branch | Class::ShortBranch if escapes(instruction.near_branch_target()) => true,
            _ => escapes(instruction.next_ip()),
        }
    }

    /// A test covers the segments after it, up to the next place where control can come in.
    fn place_tests(&mut self) {
        let is_called = self.way == Way::CALL || self.way == Way::INDIRECT_CALL;
        let (mut stretch_start, mut is_covered) = (0, false);
        for index in 0..self.segments.len() {
            let first = self.segments[index].items.start;
            let follows_call = first > 0
                && matches!(self.items[first - 1].class, Class::Call | Class::IndirectCall);
            if self.items[first].is_label || follows_call {
                (stretch_start, is_covered) = (index, false);
            }
            if !is_covered && (index == 0 && is_called || self.can_loop(&self.segments[index])) {
                let cheapest = (stretch_start..=index)
                    .rev()
                    .find(|&earlier| self.segments[earlier].seek_dead_flags(&self.items));
                self.segments[cheapest.unwrap_or(index)].tests_budget = true;
                is_covered = true;
            }
        }
    }

    /// The best register for the counter at an item: the one that is named last from there on,
    /// going round to the start as a loop would.
    pub fn least_needed_register(&self, index: usize) -> Reg {
        let mut free: u16 = COUNTER_HOMES.iter().map(|home| 1 << home).sum();
        for item in self.items[index..].iter().chain(self.items[..index].iter().rev()) {
            if free & !item.named == 0 {
                break;
            }
            free &= !item.named;
        }
        COUNTER_HOMES.into_iter().find(|home| free >> home & 1 != 0).unwrap_or(R11)
    }
}

impl Segment {
    /// Moves the counting to a place where the flags are dead, if there is one.
    fn seek_dead_flags(&mut self, items: &[Item]) -> bool {
        if let Some(killer) = self.items.clone().rfind(|&at| kills_flags(&items[at].instruction)) {
            (self.count_before, self.flags_are_dead) = (killer, true);
        }
        self.flags_are_dead
    }
}
