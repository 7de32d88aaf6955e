//! One instruction of a planned fragment, and the limits on a fragment's size.

use iced_x86::Instruction;
use pinball_guest::GuestAddr;

use super::usage::Usage;
use crate::classify::{Addresses, Class};
use crate::features::Features;

/// The most instructions that are decoded for one fragment. Unrolling can double them.
pub(super) const MAX_FRAGMENT: usize = 200;
/// An exit that is taken less often than this, in 255ths, becomes a side exit: the blocks around it
/// share one counter, and its own stub corrects the counts.
const RARE: u8 = 64;

#[derive(Clone, Copy)]
pub(super) struct Item {
    pub instruction: Instruction,
    pub class: Class,
    /// The general registers that it names, as bits.
    pub named: u16,
    /// It is sure not to fault.
    pub is_harmless: bool,
    /// See [`kills_flags`](crate::classify::kills_flags).
    pub kills_flags: bool,
    /// It is counted, and has no translation.
    pub is_left_out: bool,
    /// It may change `r10`.
    pub writes_r10: bool,
    /// Where in it a displacement from `rip` lies; 0 if it has none.
    pub displacement_at: u8,
    pub features: Features,
    /// How it uses shadowed memory, if it has been seen to.
    pub shared: Option<Usage>,
    /// A branch of this fragment leads here, or a call returns.
    pub is_label: bool,
    /// It is a branch to a label that comes before it.
    pub goes_back: bool,
    /// It is a branch or a jump, and its target comes next.
    pub is_followed: bool,
    /// How often it leaves the fragment, in 255ths, if that is known.
    pub exit_odds: Option<u8>,
}

impl Item {
    /// Where a direct branch or a jump leaves for.
    pub fn exit(&self) -> Option<GuestAddr> {
        match (self.class, self.is_followed) {
            (Class::Branch, true) => Some(self.instruction.next_pc()),
            (Class::Jump | Class::Branch | Class::ShortBranch, false) => {
                Some(self.instruction.target())
            }
            _ => None,
        }
    }

    pub fn rarely_exits(&self) -> bool {
        self.exit_odds.is_some_and(|odds| odds < RARE)
    }

    /// Inverts a branch: its exit and its fall-through change places.
    pub fn invert(&mut self) {
        self.is_followed = !self.is_followed;
        self.exit_odds = self.exit_odds.map(|odds| u8::MAX - odds);
    }
}
