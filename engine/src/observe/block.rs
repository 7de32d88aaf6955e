//! What the observer knows about a translated block, and about an instruction that runs alone.

use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::Instruction;
use pinball_guest::{Count, GuestAddr};

use crate::access::{self, Access};
use crate::emit::Host;

/// Where a block lies among the others.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub host: Host,
    /// The address of the branch that it leads to, which is the same however it was translated.
    pub name: GuestAddr,
    pub opens_fragment: bool,
    /// The instructions of its group that come before it.
    pub before: u8,
    /// All instructions of its group.
    pub group_length: u8,
}

/// One translation of instructions that run together.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub pc: GuestAddr,
    pub position: Position,
    pub counter: u32,
    /// From this many bytes into its translation on, its counter has been raised.
    pub counted_at: u16,
    /// From this many bytes on, the trace ends in `record_words` that hold only if it completes.
    pub recorded_at: u16,
    pub record_words: u8,
    /// If it is modelled: where the observer's list of each word's instruction has its first.
    pub first_word: u32,
    /// Its instructions, and their bytes.
    pub length: u8,
    pub bytes: u16,
}

impl Block {
    pub fn code(&self) -> Range<GuestAddr> {
        self.pc.span(self.bytes.into())
    }
}

/// An instruction that is single-stepped, with the state just before it.
pub(crate) struct Stepped {
    pub instruction: Instruction,
    pub code: [u8; 16],
    pub accesses: Vec<Access>,
    pub count: Count,
    pub rsp: u64,
    pub rax: u64,
}

impl Stepped {
    /// Corrects a `rep` instruction's accesses, now that `rcx` shows how far it went.
    pub fn settle_repeats(&mut self, remaining: u64) {
        if access::is_repeated(&self.instruction) {
            for access in &mut self.accesses {
                access.repeats = access.repeats.wrapping_sub(remaining);
            }
        }
    }
}
