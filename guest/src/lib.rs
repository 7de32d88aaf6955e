//! The types that every part of `pinball` uses to describe a guest: its addresses, its instruction
//! count and its registers. Internal to `pinball`.
//!
//! [`GuestAddr`] and [`Count`] are laid out and serialised exactly as the `u64` inside them, so
//! using one in place of a `u64` changes no format.
#![no_std]
#![deny(missing_docs)]

mod address;
mod count;
pub mod registers;

pub use self::address::{GuestAddr, GuestRange, PAGE, overlap};
pub use self::count::Count;
pub use self::registers::Registers;
