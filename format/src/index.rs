//! The labels of the frames in `N.events`, which let a reader begin in the middle of a stream.

use serde::{Deserialize, Serialize};

use crate::event::Kind;

/// Where a stream stands between two frames. Only its own process has tasks in it then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// How many events have come.
    pub events: u64,
    /// The current thread.
    pub thread: u32,
    /// The count of the process.
    pub count: u64,
    /// The number of the last child that was born in the stream, or 0.
    pub last_child: u32,
    /// The last event was a [`Kind::Checkpoint`].
    pub is_checkpoint: bool,
}

/// Which of the rarer events some frames have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// `Start`, or a switch.
    pub turns: bool,
    /// `Exec`.
    pub programs: bool,
    /// The birth of a process.
    pub births: bool,
    /// Bit N - 1 stands for signal N, and the highest for all others too.
    pub signals: u64,
}

impl Contents {
    /// For frames that do not say.
    pub const ANY: Self = Self { turns: true, programs: true, births: true, signals: u64::MAX };

    /// The bit of a signal in [`Self::signals`].
    pub fn bit_of(signal: u8) -> u64 {
        1 << signal.wrapping_sub(1).min(63)
    }

    pub(crate) fn add(&mut self, kind: &Kind) {
        match *kind {
            Kind::Start(_) | Kind::Switch(_) | Kind::UncheckedSwitch(_) => self.turns = true,
            Kind::Exec { .. } => self.programs = true,

            Kind::Signal { number, .. } => self.signals |= Self::bit_of(number),
            _ => {}
        }
    }
}

/// A frame's label: where it begins, and what it has. Padding reads as `None`, and so does format 1.
pub(crate) type Label = Option<(Place, Contents)>;
