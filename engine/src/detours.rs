//! Measures the time that goes to *detours*: instructions that translated code cannot run by itself.
//!
//! Much of a detour's cost, such as a fault, comes before the engine sees it. So the whole time
//! between two detours is counted, if the guest has run only a few instructions in it.

use iced_x86::Mnemonic;
use pinball_guest::{Count, GuestAddr};

/// Detours that are further apart than either of these are not what the time goes to.
const MOST_INSTRUCTIONS: u64 = 200;
const MOST_CYCLES: u64 = 1 << 19;

/// Why an instruction has left translated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detour {
    /// The engine or its caller does its work.
    Emulated(Mnemonic),
    /// The trap flag is set.
    Traced,
    /// It writes to a page that holds translated code.
    WritesCode,
    /// It uses shadowed memory that has changed, or in a way that must be stepped.
    SharedMemory,
}

/// The detours of one CPU.
#[derive(Default)]
pub struct Detours {
    /// The time stamp counter's ticks that have gone to them.
    pub cycles: u64,
    /// The detour that has taken most of those, if one has taken more than half; else a frequent one.
    pub worst: Option<(Detour, GuestAddr)>,
    /// By how much it leads the others, as in the majority vote of Boyer and Moore.
    lead: u64,
    last: (u64, Count),
}

impl Detours {
    /// Takes note of a detour at `pc`.
    pub fn note(&mut self, detour: Detour, pc: GuestAddr, count: Count) {
        let now = crate::sys::cycles();
        let (then, before) = core::mem::replace(&mut self.last, (now, count));
        let cycles = now.wrapping_sub(then);
        // A write to code has its page translated again, which outweighs many instructions.
        let most = MOST_INSTRUCTIONS.max(cycles / 16);
        if count.0.wrapping_sub(before.0) > most || cycles > MOST_CYCLES {
            return;
        }
        self.cycles += cycles;
        if self.worst == Some((detour, pc)) {
            self.lead += cycles;
        } else if let Some(rest) = self.lead.checked_sub(cycles) {
            self.lead = rest;
        } else {
            (self.worst, self.lead) = (Some((detour, pc)), cycles - self.lead);
        }
    }

    /// Keeps the time since the last detour from being counted: it has gone to something else.
    #[inline]
    pub fn interrupt(&mut self) {
        self.last.0 = 0;
    }
}
