//! The state of a fragment while its code is written: the register allocation, the instructions not
//! yet counted, and the branches not yet resolved.
//!
//! Two registers are borrowed: one counts instructions, and `r10` is scratch. When the guest names
//! the counter's register, the counter moves to one that it does not; when it names `r10`, it gets
//! it back until we need it again. Code is translated once for each [`Allocation`] in which it is
//! reached, so a hot loop settles in one that needs no moves. Calls, returns and indirect jumps use
//! [`Allocation::USUAL`].

use alloc::vec::Vec;

use iced_x86::{Instruction, Register};
use pinball_guest::GuestAddr;

use super::item::Item;
use super::plan::Plan;
use crate::cache::{Allocation, CodeCache, Entry, EntryKind, ExitReason, Fixup, Site};
use crate::classify::{Addresses, general_number};
use crate::context::Routines;
use crate::emit::{ADDRESS_32, Emitter, Host, Mem, R10, Reg};
use crate::features::Features;
use crate::layout::{Layout, low};
use crate::observe::Observer;

/// A branch whose target is looked for once the fragment is whole.
struct PendingBranch {
    pc: GuestAddr,
    branch: Host,
    reason: ExitReason,
    state: Allocation,
}

pub(super) struct Writer<'a> {
    pub cache: &'a mut CodeCache,
    pub observer: &'a mut Observer,
    pub plan: &'a Plan,
    /// The guest's code from the start of the fragment's page.
    pub code: &'a [u8],
    pub target: Target,
    pub routines: Routines,
    pub state: Allocation,
    /// Instructions completed, minus those in the counter.
    pub pending: i8,
    /// The allocation and the fixup of the last site. [`crate::handlers::preempt`] needs
    /// a site wherever the counter has moved.
    marked: Option<u8>,
    /// What the instructions since the last entry have needed.
    pub features: Features,
    /// The guest has `r10`, and its value is at home too.
    pub is_r10_at_home: bool,
    branches: Vec<PendingBranch>,
}

/// What stays the same from one translation to the next.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub layout: Layout,
    pub has_bmi2: bool,
    /// `loop` is one operation, as on AMD. On Intel it is several.
    pub has_fast_loop: bool,
    /// Every instruction gets a site, for a listing.
    pub marks_all: bool,
}

impl<'a> Writer<'a> {
    pub fn new(
        cache: &'a mut CodeCache,
        observer: &'a mut Observer,
        plan: &'a Plan,
        code: &'a [u8],
        target: Target,
    ) -> Self {
        let state = plan.kind.state().unwrap_or(Allocation::USUAL);
        let branches = Vec::with_capacity(plan.segments.len() + 1);
        Self {
            routines: *cache.routines(plan.mode),
            cache,
            observer,
            plan,
            code,
            target,
            state,
            pending: 0,
            marked: None,
            features: Features::default(),
            is_r10_at_home: false,
            branches,
        }
    }

    pub fn out(&mut self) -> &mut Emitter {
        &mut self.cache.code
    }

    pub fn add_entry(&mut self, pc: GuestAddr, kind: EntryKind) {
        let kind = kind.in_mode(self.plan.mode);
        self.is_r10_at_home = false;
        if self.cache.find(pc, kind).is_none() {
            let entry = Entry::new(pc, kind, self.cache.code.here());
            self.cache.add_entry(Entry { length: self.plan.items.len() as u8, ..entry });
        }
    }

    /// Makes the branch that ends at `branch` come back to the engine, in the present allocation.
    pub fn add_exit(
        &mut self,
        pc: GuestAddr,
        branch: Host,
        reason: ExitReason,
        pending: i8,
    ) -> u32 {
        self.cache.add_exit(pc, branch, reason, (self.state, self.plan.mode), pending)
    }

    /// Adds a site: a fault from here on is that of `item`, in the present allocation.
    #[inline]
    pub fn mark(&mut self, item: &Item, fixup: Fixup) {
        self.mark_if(true, item, fixup);
    }

    /// The same if `is_wanted`, or if the last site has another allocation or fixup. That cannot be
    /// predicted, so it takes no branch.
    #[inline]
    pub fn mark_if(&mut self, is_wanted: bool, item: &Item, fixup: Fixup) {
        let fixup = Fixup::ALL.iter().position(|&each| each == fixup).unwrap_or(0) as u8;
        let state_and_fixup = fixup << 5 | self.state.0;
        let differs = self.marked.replace(state_and_fixup) != Some(state_and_fixup);
        let site = Site {
            host: self.cache.code.here(),
            offset: item.instruction.pc().page_offset() as u16,
            pending: self.pending,
            state_and_fixup,
        };
        self.cache.sites.extend_with_first(usize::from(is_wanted | differs), &[site]);
    }

    pub fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        &self.code[instruction.pc().page_offset() as usize..][..instruction.len()]
    }

    /// Copies an instruction as it is.
    #[inline]
    pub fn copy_bytes(&mut self, instruction: &Instruction) {
        match self.code[instruction.pc().page_offset() as usize..].first_chunk::<16>() {
            Some(bytes) => self.cache.code.extend_with_first(instruction.len(), bytes),
            None => self.cache.code.extend(self.bytes_of(instruction)),
        }
    }

    /// Gives the guest the registers that an instruction names.
    #[inline]
    pub fn free_registers(&mut self, index: usize) {
        self.free_some(index, self.plan.items[index].named);
    }

    /// The same for some of them, as bits.
    #[inline]
    pub fn free_some(&mut self, index: usize, named: u16) {
        if named >> self.state.counter() & 1 != 0 {
            self.move_counter(self.plan.least_needed_register(index));
        }
        if named >> R10 & 1 != 0 {
            self.return_scratch();
        }
    }

    /// ```text
    /// mov [home + to], to
    /// mov to, counter
    /// mov counter, [home + counter]
    /// ```
    fn move_counter(&mut self, to: Reg) {
        let (from, routines) = (self.state.counter(), self.routines);
        if from != to {
            self.out().store(routines.home(to), to);
            self.out().copy(to, from);
            self.out().load(from, routines.home(from));
            self.state = Allocation(self.state.0 & !15 | to);
        }
    }

    /// Borrows `r10`. If the guest had it, its value is still there afterwards.
    pub fn take_scratch(&mut self) {
        if !self.state.has_scratch() {
            let home = self.routines.home(R10);
            if !self.is_r10_at_home {
                self.out().store(home, R10);
            }
            self.state = Allocation(self.state.counter());
        }
    }

    fn return_scratch(&mut self) {
        if self.state.has_scratch() {
            let home = self.routines.home(R10);
            self.out().load(R10, home);
            self.state.0 |= Allocation::GUEST_HAS_R10;
            self.is_r10_at_home = true;
        }
    }

    pub fn convert_to(&mut self, state: Allocation) {
        self.move_counter(state.counter());
        if state.has_scratch() { self.take_scratch() } else { self.return_scratch() }
    }

    /// Whether this is a block that leads on to others. An observer must see each by itself.
    pub fn links_blocks(&self) -> bool {
        self.plan.kind == EntryKind::BLOCK && !self.observer.is_active()
    }

    /// Emits a branch to a guest address, or to the engine.
    pub fn leave_by(&mut self, opcode: &[u8], pc: GuestAddr, reason: ExitReason) {
        let reason = match reason {
            ExitReason::JUMP | ExitReason::BRANCH if self.links_blocks() => ExitReason::TO_BLOCK,
            ExitReason::JUMP | ExitReason::BRANCH if !self.plan.is_linked() => ExitReason::UNLINKED,
            other => other,
        };
        if reason == ExitReason::TO_BLOCK {
            self.convert_to(Allocation::USUAL);
        }
        let branch = self.out().branch(opcode, 0);
        self.branches.push(PendingBranch { pc, branch, reason, state: self.state });
    }

    /// Links what can be linked at once. A target in another page waits for the engine, which
    /// knows whether that page's translations can be trusted.
    pub fn resolve_branches(&mut self) {
        let mode = self.plan.mode;
        for PendingBranch { pc, branch, reason, state } in self.branches.drain(..) {
            let is_near = pc.page_start() == self.plan.pc.page_start();
            let kind = reason.entry_kind(state).filter(|_| is_near);
            let entry = kind.and_then(|kind| self.cache.find(pc, kind.in_mode(mode)));
            match entry {
                // A page's fragments die together, so this link is never undone.
                Some(entry) => {
                    let target = self.cache.entries[entry as usize].host;
                    self.cache.code.retarget(branch, target);
                }
                None => _ = self.cache.add_exit(pc, branch, reason, (state, mode), 0),
            }
        }
    }

    /// A guest's address as an operand of ours. Emits what has to come first: a far address into
    /// `r10`, or the prefix for 32-bit addresses.
    pub fn address_form(
        &mut self,
        base: Register,
        index: Register,
        scale: u32,
        offset: u64,
    ) -> Mem {
        let scaled = general_number(index).map(|index| (index, scale.trailing_zeros() as u8));
        let form = Mem::new(general_number(base), scaled, offset as i32);
        if base.is_gpr32() || index.is_gpr32() {
            self.out().push(ADDRESS_32);
        } else if i64::from(form.displacement) as u64 != offset {
            self.out().set(R10, offset);
            return Mem::based(R10, 0);
        }
        form
    }

    /// The page that our probes fault on.
    pub fn guard(&self) -> Host {
        (self.target.layout.low + low::GUARD) as Host
    }
}
