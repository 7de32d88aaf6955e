//! What both freestanding images need. Internal to `pinball`.
#![no_std]

extern crate alloc;

pub mod convert;
#[cfg(feature = "image")]
pub mod entry;
#[cfg(feature = "image")]
mod heap;
#[cfg(feature = "image")]
mod intrinsics;
pub mod socket;
pub mod start;
