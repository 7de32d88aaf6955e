//! Decodes a fragment. It runs straight on through its conditional branches, unless their odds are
//! known: then it is *steered* the likely way, and through jumps, as long as it stays in its page.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic};

use super::State;
use super::segments::{MAX_GROUP, Segment, zone};
use crate::access::has_fixed_operands;
use crate::cache::{Cache, Reason, Way};
use crate::classify::{Class, classify, named_registers, uses_gs};
use crate::emit::{R10, R11, Reg};
use crate::layout::{PAGE, page_of};
use crate::observe::Odds;

pub(super) const MAX_FRAGMENT: usize = 200;
/// A shorter fragment copies code that is already translated, to save the jump there.
const WORTH_JOINING: usize = 12;
const WORTH_JOINING_STEERED: usize = 24;
/// The odds, in 255ths, under which an exit is better counted by itself than on the way to it.
const RARE: u8 = 64;
/// The odds of going round again over which what follows a loop gets a fragment of its own.
const HOT_LOOP: u8 = 200;
/// Beyond this many translations of one address, a new state is converted to an old one.
const MAX_VERSIONS: usize = 3;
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
    /// It is such a branch, and its label comes before it.
    pub goes_back: bool,
    /// It is a branch or a jump, and its target comes next.
    pub is_followed: bool,
    /// How often it leaves the fragment, in 255ths, if that is known.
    pub exit_odds: Option<u8>,
}

impl Item {
    /// Where a direct branch or a jump leaves for.
    pub fn exit(&self) -> Option<u64> {
        match (self.class, self.is_followed) {
            (Class::Branch, true) => Some(self.instruction.next_ip()),
            (Class::Jump | Class::Branch | Class::ShortBranch, false) => {
                Some(self.instruction.near_branch_target())
            }
            _ => None,
        }
    }

    pub fn rarely_exits(&self) -> bool {
        self.exit_odds.is_some_and(|odds| odds < RARE)
    }

    /// Swaps a branch's exit and the way on.
    pub fn turn(&mut self) {
        self.is_followed = !self.is_followed;
        self.exit_odds = self.exit_odds.map(|odds| u8::MAX - odds);
    }
}

/// What shapes a fragment, besides its code.
pub(crate) struct Barriers<'a> {
    pub breakpoints: &'a BTreeSet<u64>,
    pub counts_pauses: bool,
    pub counts_blocks: bool,
    pub odds: Option<&'a Odds>,
    /// Accesses are observed, which translated code can do only for fixed operands.
    pub observes_memory: bool,
    /// The fragment stays within these addresses.
    pub bounds: Range<u64>,
}

pub(crate) struct Plan {
    pub pc: u64,
    pub way: Way,
    pub items: Vec<Item>,
    pub segments: Vec<Segment>,
    /// The address that comes after the last item.
    pub end: u64,
    /// How control leaves at `end`, if it can get there.
    pub ending: Option<Reason>,
    /// The fragment only converts to this state, and jumps to the translation for it.
    pub adapts_to: Option<State>,
    /// The next instruction reaches past the bytes that could be fetched.
    pub ran_out: bool,
    pub is_steered: bool,
}

impl Plan {
    pub fn new() -> Self {
        Self {
            pc: 0,
            way: Way::USUAL,
            items: Vec::with_capacity(MAX_FRAGMENT),
            segments: Vec::new(),
            end: 0,
            ending: None,
            adapts_to: None,
            ran_out: false,
            is_steered: false,
        }
    }

    pub fn is_linked(&self) -> bool {
        self.way != Way::BLOCK && self.way != Way::SINGLE
    }

    pub fn straddles(&self) -> bool {
        self.ran_out || self.end > page_of(self.pc) + PAGE
    }

    /// Plans the fragment at `pc`. `code` starts with its page.
    pub fn make(&mut self, pc: u64, way: Way, code: &[u8], cache: &Cache, barriers: &Barriers) {
        self.items.clear();
        self.segments.clear();
        (self.pc, self.end, self.way, self.ran_out) = (pc, pc, way, false);
        self.is_steered = self.is_linked() && barriers.odds.is_some();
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
            // Copies would blur the odds that are yet to be learned.
            if self.is_steered || !barriers.counts_blocks {
                self.unroll_loops();
            }
        }
        self.cut_segments();
        if self.is_linked() {
            self.place_tests(zone(barriers.counts_blocks));
        }
        if self.is_steered {
            self.form_groups();
        }
    }

    fn decode(&mut self, code: &[u8], cache: &Cache, barriers: &Barriers) -> Option<Reason> {
        let decoder_at =
            |pc| Decoder::with_ip(64, &code[(pc % PAGE) as usize..], pc, DecoderOptions::NONE);
        let mut decoder = decoder_at(self.pc);
        let limit = match self.way {
            Way::SINGLE => 1,
            Way::BLOCK => MAX_GROUP,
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
                goes_back: false,
                is_followed: false,
                exit_odds: None,
            });
            self.end = instruction.next_ip();
            is_usual &= named & (1 << R10 | 1 << R11) == 0;

            let is_call = matches!(class, Class::Call | Class::IndirectCall);
            let is_turn = self.is_steered && matches!(class, Class::Jump | Class::Branch);
            if is_turn && self.steer(barriers) {
                self.end = instruction.near_branch_target();
                decoder = decoder_at(self.end);
            } else if !class.falls_through() || is_call && !self.is_linked() {
                return None;
            }
            let could_join = || {
                let least = if self.is_steered { WORTH_JOINING_STEERED } else { WORTH_JOINING };
                // The odds of a branch show only in the count of the block after it.
                let hides_odds = barriers.counts_blocks && !self.is_steered && !is_call;
                is_usual
                    && self.items.len() >= least
                    && !hides_odds
                    && cache.find(self.end, Way::USUAL).is_some()
            };
            if self.items.len() == limit
                || !self.can_hold(self.end, barriers)
                || class != Class::Plain && (!self.is_linked() || could_join())
                || is_turn && class == Class::Branch && self.ends_in_loop()
            {
                return Some(Reason::JUMP);
            }
        }
    }

    /// Whether the last item, a branch, goes on into this fragment or mostly leaves for it.
    fn ends_in_loop(&self) -> bool {
        let likely_exit = self.items.last().filter(|it| it.exit_odds > Some(HOT_LOOP));
        let mut ways = likely_exit.and_then(Item::exit).into_iter().chain([self.end]);
        ways.any(|address| self.position_of(address).is_some())
    }

    fn can_hold(&self, address: u64, barriers: &Barriers) -> bool {
        barriers.bounds.contains(&address) && page_of(address) == page_of(self.pc)
    }

    /// Chooses the way on from the last item, a jump or a branch, and returns whether that is its
    /// target. The likely way is left for the exit if it closes a loop.
    fn steer(&mut self, barriers: &Barriers) -> bool {
        let last = self.items.len() - 1;
        let Item { instruction, class, .. } = self.items[last];
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        let odds = match class {
            Class::Jump => Some(u8::MAX),
            _ => barriers.odds.and_then(|odds| odds.of_taking(next)),
        };
        let is_likely = odds > Some(u8::MAX / 2);
        let closes_loop = class == Class::Branch
            && self.position_of(if is_likely { target } else { next }).is_some();
        self.items[last].exit_odds = odds;
        if is_likely != closes_loop && !self.straddles() && self.can_hold(target, barriers) {
            self.items[last].turn();
        }
        self.items[last].is_followed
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
