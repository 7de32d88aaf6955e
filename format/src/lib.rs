//! What a pinball is. Internal to `pinball`; `docs/format.md` describes the bytes.
#![cfg_attr(not(feature = "std"), no_std)]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

pub mod digest;
pub mod event;
pub mod text;
pub mod units;
pub mod wire;
