//! The instruction count, by which a pinball names every moment of a run.

use core::fmt;
use core::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

/// Instructions that one process has completed, over all its threads.
///
/// It is a position in a run. The distance between two positions is a plain `u64`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
#[repr(transparent)]
pub struct Count(pub u64);

impl Count {
    /// Before the first instruction.
    pub const ZERO: Self = Self(0);
    /// A count that no run reaches.
    pub const MAX: Self = Self(u64::MAX);

    /// The instructions to run in order to stand at `stop`; `None` if it is already behind.
    #[inline]
    pub const fn budget_until(self, stop: Self) -> Option<u64> {
        stop.0.checked_sub(self.0)
    }

    /// The count after so many more instructions, or [`Self::MAX`].
    #[inline]
    pub const fn saturating_add(self, instructions: u64) -> Self {
        Self(self.0.saturating_add(instructions))
    }

    /// The count so many instructions earlier, or 0.
    #[inline]
    pub const fn saturating_sub(self, instructions: u64) -> Self {
        Self(self.0.saturating_sub(instructions))
    }
}

impl Add<u64> for Count {
    type Output = Self;

    #[inline]
    fn add(self, instructions: u64) -> Self {
        Self(self.0 + instructions)
    }
}

impl AddAssign<u64> for Count {
    #[inline]
    fn add_assign(&mut self, instructions: u64) {
        self.0 += instructions;
    }
}

impl Sub<u64> for Count {
    type Output = Self;

    #[inline]
    fn sub(self, instructions: u64) -> Self {
        Self(self.0 - instructions)
    }
}

/// The instructions in between.
impl Sub for Count {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Count {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
