//! Where a run is to end, why it did, and what was noticed on the way.

use iced_x86::{Instruction, Mnemonic};
use pinball_guest::{Count, GuestAddr};

use crate::fault::Fault;
use crate::features::Features;
use crate::memory::Denied;

/// The count at which a run ends.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// Just there.
    Exactly(Count),
    /// There or a few thousand instructions later, which is cheaper.
    About(Count),
}

/// Why a run ended. The registers and the count are exact in every case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The limit is reached, or the run was preempted or has taken long: the count says which.
    Limit,
    /// The guest stands at a `syscall`. Do its work, and call [`retire`](crate::Machine::retire).
    Syscall,
    /// The same, for an instruction whose result cannot be repeated.
    Unrepeatable(Instruction),
    /// The next instruction faults.
    Fault(Fault),
    /// The last instruction completed and raises a signal: `int3`, or any under the trap flag.
    Trap(Fault),
    /// The next instruction needs this hidden address. It may be a `rep` that has begun.
    Hidden(GuestAddr),
    /// The guest stands at a breakpoint. Only [`step`](crate::Machine::step) passes it.
    Breakpoint,
    /// The [`Sampler`](crate::Sampler) wants the next instruction. Only `step` passes it.
    Sampled(Instruction),
    /// The last instruction used this watched address.
    Watch(GuestAddr),
    /// The guest has paused many times, so it is probably waiting for another thread.
    Spinning,
    /// The trace must be taken before the guest can go on.
    TraceFull,
    /// The trace needs [`learn_functions`](crate::observe::Observer::learn_functions) for this page.
    NeedsFunctions(GuestAddr),
}

impl Stop {
    /// The stop for an access that was denied. `error` is the page fault's error code.
    pub(crate) fn denied(denied: Denied, error: u64) -> Self {
        match denied {
            Denied::Hidden(address) => Self::Hidden(address),
            _ => Self::Fault(Fault::from_denied(denied, error)),
        }
    }

    pub(crate) fn fetching(denied: Denied) -> Self {
        Self::denied(denied, Fault::FETCHING)
    }
}

/// Something about the guest's code that its user should be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remark {
    /// The instruction was made to raise `SIGILL`.
    Refused(Mnemonic),
    /// An instruction has run that is the first to need these features.
    UsedFeatures(Features),
}
