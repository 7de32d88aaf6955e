//! What `rcpps` and `rsqrtps` answer on one CPU, so that another can give the same answers.
//!
//! Intel and AMD both look the result up by at most 12 bits of the mantissa, and for a root by the
//! parity of the exponent too. Only the tables differ.

use alloc::vec::Vec;
use core::arch::asm;

const INDEX_BITS: u32 = 12;
/// The entries for one power of two.
const ROW: usize = 1 << INDEX_BITS;
/// The bits of a mantissa that an estimate neither reads nor sets.
const DROPPED: u32 = 23 - INDEX_BITS;

const SIGN: u32 = 1 << 31;
const ONE: u32 = 127 << 23;
const HALF: u32 = 126 << 23;
const INFINITY: u32 = 255 << 23;
const QUIET: u32 = 1 << 22;

/// What is estimated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Reciprocal,
    ReciprocalRoot,
}

impl Function {
    fn on_host(self, mut bits: u32) -> u32 {
        // SAFETY: these use one register, raise no exception and leave MXCSR alone.
        unsafe {
            match self {
                Self::Reciprocal => {
                    asm!("rcpss {0}, {0}", inout(xmm_reg) bits, options(pure, nomem, nostack))
                }
                Self::ReciprocalRoot => {
                    asm!("rsqrtss {0}, {0}", inout(xmm_reg) bits, options(pure, nomem, nostack))
                }
            }
        }
        bits
    }
}

/// The reciprocals of 1 to 2, and then the reciprocal roots of 1 to 4. An entry is the bits of the
/// result less those of a half, without the dropped ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Estimates(Vec<u16>);

impl Estimates {
    /// The tables of this CPU.
    pub fn of_host() -> Self {
        let entry = |function: Function, index: usize| {
            let middle = ONE + ((index as u32) << DROPPED | 1 << (DROPPED - 1));
            (function.on_host(middle).wrapping_sub(HALF) >> DROPPED) as u16
        };
        let roots = (0..2 * ROW).map(|index| entry(Function::ReciprocalRoot, index));
        Self((0..ROW).map(|index| entry(Function::Reciprocal, index)).chain(roots).collect())
    }

    /// Whether this CPU answers from tables at all. An emulator may divide instead.
    pub fn fit_host() -> bool {
        [Function::Reciprocal, Function::ReciprocalRoot].into_iter().all(|function| {
            (0..8).map(|step| ONE + ((step * 509) << DROPPED)).all(|first| {
                let result = function.on_host(first);
                result.trailing_zeros() >= DROPPED
                    && result == function.on_host(first | ((1 << DROPPED) - 1))
            })
        })
    }

    /// The entries, little-endian.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|entry| entry.to_le_bytes()).collect()
    }

    /// Undoes [`Self::to_bytes`]; `None` for any other length.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let entries = bytes.as_chunks().0.iter().map(|&entry| u16::from_le_bytes(entry));
        (bytes.len() == 6 * ROW).then(|| Self(entries.collect()))
    }

    /// The result for the bits of one `float`.
    pub(crate) fn apply(&self, function: Function, bits: u32) -> u32 {
        let (sign, magnitude) = (bits & SIGN, bits & !SIGN);
        let (exponent, index) = ((magnitude >> 23) as i32 - 127, (bits >> DROPPED) as usize % ROW);
        let (row, scale) = match function {
            _ if magnitude > INFINITY => return bits | QUIET,
            // A denormal counts as zero.
            _ if exponent == -127 => return sign | INFINITY,
            Function::ReciprocalRoot if sign != 0 => return SIGN | INFINITY | QUIET,
            _ if magnitude == INFINITY => return sign,
            Function::Reciprocal => (0, exponent),
            Function::ReciprocalRoot => (1 + (exponent & 1) as usize, exponent >> 1),
        };
        let unscaled = HALF + (u32::from(self.0[row * ROW + index]) << DROPPED);
        let result = i64::from(unscaled) - (i64::from(scale) << 23);
        if result < 1 << 23 { sign } else { sign | result as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_answer_as_the_host_does() {
        assert!(Estimates::fit_host());
        let tables = Estimates::from_bytes(&Estimates::of_host().to_bytes()).unwrap();
        // Every sign and exponent, with the mantissas at both ends and many between.
        let edges = (0..512u32).flat_map(|top| [0, 1, (1 << 23) - 1].map(|it| top << 23 | it));
        for bits in edges.chain((0..=u32::MAX).step_by(4093)) {
            for function in [Function::Reciprocal, Function::ReciprocalRoot] {
                let expected = function.on_host(bits);
                assert_eq!(tables.apply(function, bits), expected, "{function:?} of {bits:#x}");
            }
        }
    }
}
