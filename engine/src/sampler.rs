//! Chooses the instructions before which a run stops with [`Stop::Sampled`](crate::Stop::Sampled):
//! those that may use memory that threads share, until the caller has seen enough of each.

use alloc::collections::{BTreeMap, BTreeSet};

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use pinball_guest::{GuestAddr, PAGE};

use crate::classify::{Addresses, Class, classify};

/// A page is translated again when so many runs have left it for an instruction that is no longer
/// wanted. By then the rest of the same loop has mostly been dropped too.
const NEEDLESS_EXITS: u32 = 32;

/// Which instructions are sampled.
pub struct Sampler {
    seed: u64,
    /// One page of code in two to this power is sampled.
    sparseness: u32,
    dropped: BTreeSet<GuestAddr>,
    needless_exits: BTreeMap<GuestAddr, u32>,
}

impl Sampler {
    /// Samples all pages. The seed decides which are left when it is thinned.
    pub fn new(seed: u64) -> Self {
        Self { seed, sparseness: 0, dropped: BTreeSet::new(), needless_exits: BTreeMap::new() }
    }

    /// Stops sampling the instruction at `pc`.
    pub fn drop_instruction(&mut self, pc: GuestAddr) {
        self.dropped.insert(pc);
    }

    /// Stops sampling half of the pages.
    pub fn thin(&mut self) {
        self.sparseness += 1;
    }

    pub(crate) fn wants(&self, instruction: &Instruction) -> bool {
        let page = instruction.ip() / PAGE;
        let rank = (page ^ self.seed).wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros();
        may_share(instruction)
            && rank >= self.sparseness
            && !self.dropped.contains(&instruction.pc())
    }

    /// Takes note that translated code has left for an instruction that is not wanted. Returns
    /// whether its page should be translated again.
    pub(crate) fn is_page_outdated(&mut self, instruction: &Instruction) -> bool {
        let exits = self.needless_exits.entry(instruction.pc().page_start()).or_default();
        *exits = (*exits + u32::from(may_share(instruction))) % NEEDLESS_EXITS;
        may_share(instruction) && *exits == 0
    }
}

/// Whether it uses memory other than its stack frame and its thread-local variables.
fn may_share(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && instruction.memory_base() != Register::RSP
        && instruction.segment_prefix() != Register::FS
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
        && matches!(classify(instruction), Class::Plain | Class::IndirectCall | Class::IndirectJump)
}
