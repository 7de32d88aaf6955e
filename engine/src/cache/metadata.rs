//! What the code cache records about its code: fragments, the entries into them, the exits out of
//! them, and the sites at which they can fault.
//!
//! The records hold indexes and no pointers, and any bytes are valid, so that another process can
//! map a snapshot of the tables as it is.

use core::ops::Range;

use pinball_guest::{GuestAddr, PAGE};
use zerocopy::{FromBytes, IntoBytes};

use crate::emit::{Host, R11, RCX, RDI, RSI, Reg};

/// The end of a list.
pub(super) const NONE: u32 = u32::MAX;

/// The register allocation at a point in translated code: which register holds the instruction
/// counter, and whether `r10` is our scratch register. The guest's values of the borrowed registers
/// are in the context's `home`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub(crate) struct Allocation(pub u8);

impl Allocation {
    pub const USUAL: Self = Self(R11);
    pub const GUEST_HAS_R10: u8 = 16;

    pub fn counter(self) -> Reg {
        self.0 & 15
    }

    pub fn has_scratch(self) -> bool {
        self.0 & Self::GUEST_HAS_R10 == 0
    }
}

/// What is special about a fault at a site: something to undo, or that one of our probes caused it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fixup {
    None,
    /// This register's value is in the context's `spill`.
    Spilled(Reg),
    /// A `ret` has popped its address, and the guest's `rcx` is in `r10`.
    Returning,
    /// The fault is ours: the budget is spent.
    BudgetProbe,
    /// The fault is ours: the next instruction may touch a watchpoint.
    WatchProbe,
}

impl Fixup {
    pub const ALL: [Self; 7] = [
        Self::None,
        Self::Spilled(RCX),
        Self::Spilled(RSI),
        Self::Spilled(RDI),
        Self::Returning,
        Self::BudgetProbe,
        Self::WatchProbe,
    ];
}

impl Site {
    pub fn unpack(&self) -> (Allocation, Fixup) {
        (Allocation(self.state_and_fixup & 31), Fixup::ALL[usize::from(self.state_and_fixup >> 5)])
    }
}

/// What a linked translation is made for. Code of one mode never leads to that of another.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Mode {
    /// The machine's own CPU.
    Plain = 0,
    /// Any lane. It tests the lane's rights before it uses memory.
    CheckedLane = 64,
    /// Any lane, for stretches that are known not to conflict.
    UncheckedLane = 128,
}

/// How control arrives at a guest address. Values under 32 are plain jumps in that [`Allocation`].
/// In the cache, the two highest bits are the [`Mode`].
#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub(crate) struct EntryKind(pub u8);

impl EntryKind {
    pub const USUAL: Self = Self(Allocation::USUAL.0);
    pub const CALL: Self = Self(32);
    pub const INDIRECT_JUMP: Self = Self(33);
    pub const INDIRECT_CALL: Self = Self(34);
    /// Where a call returns. Never looked up, only listed so that it can be closed.
    pub const LANDING: Self = Self(35);
    /// One block, which runs only if the budget is more than its length. It is linked only to its like.
    pub const BLOCK: Self = Self(36);
    /// One instruction, linked to nothing and not observed.
    pub const SINGLE: Self = Self(37);
    /// The same, made to use shadowed memory.
    pub const SINGLE_SHARED: Self = Self(38);

    pub fn in_mode(self, mode: Mode) -> Self {
        Self(self.0 | mode as u8)
    }

    /// The kind without its mode, and the mode.
    pub fn split(self) -> (Self, Mode) {
        let modes = [Mode::Plain, Mode::CheckedLane, Mode::UncheckedLane, Mode::Plain];
        (Self(self.0 & 63), modes[usize::from(self.0 >> 6)])
    }

    pub fn is_single(self) -> bool {
        self == Self::SINGLE || self == Self::SINGLE_SHARED
    }

    pub fn state(self) -> Option<Allocation> {
        (self.0 < 32).then_some(Allocation(self.0))
    }
}

/// A place at which control can enter a fragment.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Entry {
    pub pc: GuestAddr,
    pub host: Host,
    pub next_in_bucket: u32,
    pub first_incoming: u32,
    pub kind: EntryKind,
    /// From `host` to the branch that checks the target, where there is one, and to the end of the
    /// `jmp` that a wrong target takes.
    pub check: u8,
    pub check_end: u8,
    /// The instructions in a [`EntryKind::BLOCK`].
    pub length: u8,
}

impl Entry {
    pub fn new(pc: GuestAddr, kind: EntryKind, host: Host) -> Self {
        Self {
            pc,
            host,
            next_in_bucket: NONE,
            first_incoming: NONE,
            kind,
            check: 0,
            check_end: 0,
            length: 0,
        }
    }
}

/// Why translated code comes back to the engine.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub(crate) struct ExitReason(u8);

impl ExitReason {
    /// An unconditional jump that is not linked yet.
    pub const JUMP: Self = Self(0);
    /// A conditional one.
    pub const BRANCH: Self = Self(1);
    pub const CALL: Self = Self(2);
    /// A jump that must never be linked.
    pub const UNLINKED: Self = Self(3);
    /// The budget is spent. The flags are wrong until the next instruction has run.
    pub const BUDGET: Self = Self(4);
    pub const SYSCALL: Self = Self(5);
    /// The next instruction needs the engine.
    pub const SPECIAL: Self = Self(6);
    /// A rare exit from the middle of a group, taken for the first time.
    pub const SIDE: Self = Self(7);
    /// The next instruction needs a feature that had not been used when it was translated.
    pub const FIRST_USE: Self = Self(8);
    /// The lane lacks a right. The flags are wrong where they are dead.
    pub const MISS: Self = Self(9);
    /// A jump or a branch from one [`EntryKind::BLOCK`] to the next, that is not linked yet.
    pub const TO_BLOCK: Self = Self(10);

    /// The kind of entry that such an exit is linked to, if any.
    #[inline]
    pub fn entry_kind(self, state: Allocation) -> Option<EntryKind> {
        match self {
            Self::JUMP | Self::BRANCH => Some(EntryKind(state.0)),
            Self::CALL => Some(EntryKind::CALL),
            Self::TO_BLOCK => Some(EntryKind::BLOCK),
            _ => None,
        }
    }
}

/// What a test of rights was for.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Miss {
    /// How far the tested address lies below the operand.
    pub below: u16,
    /// Which of the next instruction's memory operands that is.
    pub operand: u8,
    pub bits: u8,
}

impl Miss {
    pub const WRITES: u8 = 1;
    /// The guest's `rcx` is in `r10`.
    pub const HAS_SWAPPED: u8 = 2;
}

/// A branch out of a fragment. It leads to the engine until it is linked to an entry.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Exit {
    /// Where the guest goes on.
    pub pc: GuestAddr,
    /// The end of the branch that leads here.
    pub branch: Host,
    /// The next exit that is linked to the same entry. For one that is never linked, its [`Miss`].
    pub(super) next_incoming: u32,
    pub fragment: u32,
    pub reason: ExitReason,
    pub state: Allocation,
    /// Instructions completed, minus those in the counter.
    pub pending: i8,
}

impl Exit {
    pub fn miss(&self) -> Miss {
        zerocopy::transmute!(self.next_incoming)
    }

    pub fn set_miss(&mut self, miss: Miss) {
        self.next_incoming = zerocopy::transmute!(miss);
    }
}

/// The translation of one path through a page of guest code.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Fragment {
    pub pc: GuestAddr,
    pub host: Host,
    pub(super) first_entry: u32,
    pub(super) next_in_page: u32,
    /// Not 0 if its segments are the observer's blocks, whenever the observer is active.
    pub is_observed: u32,
}

/// How to recover the guest's state after a fault, from a host address up to the next site.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Site {
    pub host: Host,
    /// From the start of the fragment's page to the guest instruction.
    pub offset: u16,
    /// As in [`Exit`].
    pub pending: i8,
    /// The [`Allocation`], and above it the [`Fixup`].
    pub state_and_fixup: u8,
}

/// The fragments that start in one guest page.
#[derive(Clone, Copy)]
pub(crate) struct CodePage {
    pub last_fragment: u32,
    /// One of them reads from the next page too.
    pub straddles: bool,
    /// The hash of the guest's code, if a snapshot has given it. That code may still be hidden.
    pub hash: Option<u64>,
}

impl CodePage {
    /// The guest code that the fragments of `page` depend on.
    pub fn range(self, page: GuestAddr) -> Range<GuestAddr> {
        page.span(PAGE + u64::from(self.straddles))
    }
}
