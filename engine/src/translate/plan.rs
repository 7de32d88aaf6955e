//! Decides what goes into a fragment: a path of guest code inside one page.
//!
//! The path falls through conditional branches and calls. Where a branch profile is known, it is
//! *guided* instead: it follows jumps, and the likely side of each branch.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory};
use pinball_guest::GuestAddr;

use super::coverage::{self, Check};
use super::forms::Forms;
use super::item::{Item, MAX_FRAGMENT};
use super::loops;
use super::segments::{self, MAX_GROUP, Segment, zone};
use super::usage::Usage;
use crate::access::has_fixed_operands;
use crate::cache::{Allocation, CodeCache, EntryKind, ExitReason, Mode};
use crate::classify::{Addresses, Class, named_registers, needs_host_gs, uses_gs};
use crate::emit::{R10, R11, Reg};
use crate::features::Features;
use crate::observe::BranchProfile;
use crate::sampler::Sampler;

/// A fragment of this many instructions ends where it meets translated code. A shorter one
/// translates that code again, to save the jump there.
const WORTH_JOINING: usize = 12;
const WORTH_JOINING_GUIDED: usize = 24;
/// If a loop repeats more often than this, in 255ths, the code after it gets a fragment of its own.
const HOT_LOOP: u8 = 200;
/// Beyond this many translations of one address, a new allocation is converted to an old one.
const MAX_VERSIONS: usize = 3;
/// Where the counter can live, best first.
const COUNTER_HOMES: [Reg; 9] = [R11, 15, 14, 13, 12, 9, 8, 5, 3];

/// What shapes a fragment, besides its code.
pub(super) struct Constraints<'a> {
    pub breakpoints: &'a BTreeSet<GuestAddr>,
    /// The instructions that have used shadowed memory.
    pub sharing: &'a BTreeSet<GuestAddr>,
    pub sampler: Option<&'a Sampler>,
    pub mode: Mode,
    pub counts_pauses: bool,
    pub counts_blocks: bool,
    pub profile: Option<&'a BranchProfile>,
    /// Accesses are observed, which translated code can do only for fixed operands.
    pub observes_memory: bool,
    /// The fragment stays within these addresses.
    pub bounds: Range<GuestAddr>,
    /// Features whose first use must be noticed.
    pub unused_features: Features,
    /// Those whose instructions always run alone.
    pub stepped_features: Features,
}

impl Constraints<'_> {
    /// Whether an instruction must run alone, although it could be translated.
    #[inline]
    fn must_step(&self, instruction: &Instruction) -> bool {
        self.breakpoints.contains(&instruction.pc())
            || self.sampler.is_some_and(|sampler| sampler.wants(instruction))
            || needs_host_gs(instruction)
            || self.observes_memory && (!has_fixed_operands(instruction) || uses_gs(instruction))
            || self.mode == Mode::CheckedLane && !coverage::can_check(instruction)
    }
}

pub(super) struct Plan {
    pub pc: GuestAddr,
    pub kind: EntryKind,
    pub mode: Mode,
    pub items: Vec<Item>,
    pub segments: Vec<Segment>,
    /// The tests of a lane's rights, in the order of their items.
    pub checks: Vec<Check>,
    /// The address that comes after the last item.
    pub end: GuestAddr,
    /// How control leaves at `end`, if it can get there.
    pub ending: Option<ExitReason>,
    /// The fragment only converts to this state, and jumps to the translation for it.
    pub converts_to: Option<Allocation>,
    /// The next instruction reaches past the bytes that could be fetched.
    pub ran_out: bool,
    pub is_guided: bool,
    pub factory: InstructionInfoFactory,
    forms: Forms,
}

impl Plan {
    pub fn new() -> Self {
        Self {
            pc: GuestAddr::NULL,
            kind: EntryKind::USUAL,
            mode: Mode::Plain,
            checks: Vec::new(),
            items: Vec::with_capacity(MAX_FRAGMENT),
            segments: Vec::new(),
            end: GuestAddr::NULL,
            ending: None,
            converts_to: None,
            ran_out: false,
            is_guided: false,
            factory: InstructionInfoFactory::new(),
            forms: Forms::new(),
        }
    }

    pub fn is_linked(&self) -> bool {
        self.kind != EntryKind::BLOCK && !self.kind.is_single()
    }

    pub fn straddles(&self) -> bool {
        self.ran_out || self.end > self.pc.page_end()
    }

    /// Plans the fragment at `pc`. `code` starts with its page.
    pub fn make(
        &mut self,
        pc: GuestAddr,
        kind: EntryKind,
        code: &[u8],
        cache: &CodeCache,
        constraints: &Constraints,
    ) {
        self.items.clear();
        self.segments.clear();
        self.checks.clear();
        self.mode = constraints.mode;
        (self.pc, self.end, self.kind, self.ran_out) = (pc, pc, kind, false);
        self.is_guided = self.is_linked() && constraints.profile.is_some();
        let kinds = cache.entries_at(pc).map(|at| cache.entries[at as usize].kind.split());
        let states = kinds.filter(|it| it.1 == constraints.mode).filter_map(|it| it.0.state());
        let has_own = |state: Allocation| state != Allocation::USUAL;
        self.converts_to = kind.state().filter(|&state| has_own(state)).and_then(|_| {
            let (versions, oldest) = states.fold((0, None), |(n, _), state| (n + 1, Some(state)));
            oldest.filter(|_| versions >= MAX_VERSIONS)
        });
        if self.converts_to.is_some() {
            self.ending = Some(ExitReason::JUMP);
            return;
        }
        self.ending = self.decode(code, cache, constraints);
        if self.is_linked() {
            self.find_labels();
            // Unrolling would spread the counts from which the profile is yet to be made.
            if self.is_guided || !constraints.counts_blocks {
                loops::unroll(&mut self.items, self.is_guided);
            }
        }
        segments::cut(&self.items, &mut self.segments);
        if self.is_linked() {
            let is_called = kind == EntryKind::CALL || kind == EntryKind::INDIRECT_CALL;
            segments::place_tests(
                &self.items,
                &mut self.segments,
                is_called,
                zone(constraints.counts_blocks),
            );
        }
        if self.is_guided {
            segments::form_groups(&self.items, &mut self.segments);
        }
        if self.mode == Mode::CheckedLane {
            coverage::place_checks(&mut self.items, &mut self.factory, &mut self.checks);
        }
    }

    fn decode(
        &mut self,
        code: &[u8],
        cache: &CodeCache,
        constraints: &Constraints,
    ) -> Option<ExitReason> {
        let decoder_at = |pc: GuestAddr| {
            Decoder::with_ip(64, &code[pc.page_offset() as usize..], pc.0, DecoderOptions::NONE)
        };
        let mut decoder = decoder_at(self.pc);
        let limit = match self.kind {
            EntryKind::SINGLE | EntryKind::SINGLE_SHARED => 1,
            EntryKind::BLOCK => MAX_GROUP,
            _ => MAX_FRAGMENT,
        };
        let mut is_usual = self.kind.state().is_none_or(|state| state == Allocation::USUAL);
        loop {
            let instruction = decoder.decode();
            self.ran_out = decoder.last_error() == DecoderError::NoMoreBytes;
            let form = self.forms.of(&instruction);
            let is_pause = instruction.code() == Code::Pause;
            let class =
                if is_pause && !constraints.counts_pauses { Class::Plain } else { form.class };
            let needed = form.features;
            let is_barred =
                constraints.must_step(&instruction) || needed.meets(constraints.stepped_features);
            if !self.kind.is_single() && (is_barred || !class.is_translated()) {
                let is_syscall = class == Class::Syscall && !is_barred;
                return Some(if is_syscall { ExitReason::SYSCALL } else { ExitReason::SPECIAL });
            } else if !self.kind.is_single() && needed.meets(constraints.unused_features) {
                return Some(ExitReason::FIRST_USE);
            }
            let named = named_registers(&instruction);
            let displacement_at = if instruction.is_ip_rel_memory_operand() {
                decoder.get_constant_offsets(&instruction).displacement_offset() as u8
            } else {
                0
            };
            let class = if class.is_translated() { class } else { Class::Plain };
            let is_sharing = match self.kind {
                EntryKind::SINGLE => false,
                EntryKind::SINGLE_SHARED => true,
                _ => constraints.sharing.contains(&instruction.pc()),
            };
            let shared = is_sharing.then(|| Usage::of(&instruction, &mut self.factory)).flatten();
            // A label costs nothing after a call, and lets later fragments join this one there.
            let follows_call = self.items.last().is_some_and(|it| it.class.is_call());
            self.items.push(Item {
                shared,
                instruction,
                class,
                named,
                is_harmless: form.is_harmless,
                kills_flags: form.kills_flags,
                // Only a recorded lane has other threads to wait for.
                is_left_out: form.is_padding || is_pause && self.mode != Mode::CheckedLane,
                writes_r10: named >> R10 & 1 != 0,
                displacement_at,
                features: needed,
                is_label: follows_call,
                goes_back: false,
                is_followed: false,
                exit_odds: None,
            });
            self.end = instruction.next_pc();
            let is_call = class.is_call();
            is_usual = is_call || is_usual && named & (1 << R10 | 1 << R11) == 0;
            let is_turn = self.is_guided && matches!(class, Class::Jump | Class::Branch);
            if is_turn && self.follows_target(constraints) {
                self.end = instruction.target();
                decoder = decoder_at(self.end);
            } else if !class.falls_through() || is_call && !self.is_linked() {
                return None;
            }
            let could_join = || {
                let least = if self.is_guided { WORTH_JOINING_GUIDED } else { WORTH_JOINING };
                // A branch's profile comes from the count of the block after it, so that block
                // must be in this fragment.
                let hides_odds = constraints.counts_blocks && !self.is_guided && !is_call;
                is_usual
                    && self.items.len() >= least
                    && !hides_odds
                    && cache.find(self.end, EntryKind::USUAL.in_mode(self.mode)).is_some()
            };
            if self.items.len() == limit
                || !self.can_hold(self.end, constraints)
                || class != Class::Plain && (!self.is_linked() || could_join())
                || is_turn && class == Class::Branch && self.ends_in_loop()
            {
                return Some(ExitReason::JUMP);
            }
        }
    }

    /// Whether the last item, a branch, goes on into this fragment or mostly leaves for it.
    fn ends_in_loop(&self) -> bool {
        let likely_exit = self.items.last().filter(|it| it.exit_odds > Some(HOT_LOOP));
        let mut ways = likely_exit.and_then(Item::exit).into_iter().chain([self.end]);
        ways.any(|address| self.position_of(address).is_some())
    }

    fn can_hold(&self, address: GuestAddr, constraints: &Constraints) -> bool {
        constraints.bounds.contains(&address) && address.page_start() == self.pc.page_start()
    }

    /// Chooses the path after the last item, a jump or a branch, and returns whether that is its
    /// target. If the likely side closes a loop, that side becomes the exit.
    fn follows_target(&mut self, constraints: &Constraints) -> bool {
        let last = self.items.len() - 1;
        let Item { instruction, class, .. } = self.items[last];
        let (next, target) = (instruction.next_pc(), instruction.target());
        let odds = match class {
            Class::Jump => Some(u8::MAX),
            _ => constraints.profile.and_then(|odds| odds.odds_of_taking(next)),
        };
        let is_likely = odds > Some(u8::MAX / 2);
        let closes_loop = class == Class::Branch
            && self.position_of(if is_likely { target } else { next }).is_some();
        self.items[last].exit_odds = odds;
        if is_likely != closes_loop && !self.straddles() && self.can_hold(target, constraints) {
            self.items[last].invert();
        }
        self.items[last].is_followed
    }

    fn position_of(&self, address: GuestAddr) -> Option<usize> {
        if self.is_guided {
            self.items.iter().position(|it| it.instruction.pc() == address)
        } else if (self.pc..self.end).contains(&address) {
            self.items.binary_search_by_key(&address, |it| it.instruction.pc()).ok()
        } else {
            None
        }
    }

    fn find_labels(&mut self) {
        for index in 0..self.items.len() {
            let item = &self.items[index];
            if let Some(found) = item.exit().and_then(|exit| self.position_of(exit))
                && (!item.rarely_exits() || found <= index && item.exit_odds != Some(0))
            {
                self.items[found].is_label = true;
                self.items[index].goes_back = found <= index;
            }
        }
        if let Some(found) = self.ending.and_then(|_| self.position_of(self.end)) {
            self.items[found].is_label = true;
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
