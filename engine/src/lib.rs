//! Runs a guest inside this process, under an x86-64 to x86-64 translator that counts exactly.
//! Internal to `pinball`.
//!
//! The crate uses no libc and no thread-local storage, since FS belongs to the guest.
#![no_std]

extern crate alloc;

pub mod access;
mod cache;
mod classify;
pub mod cpu;
mod emit;
pub mod fault;
mod hurry;
pub mod layout;
mod listing;
mod machine;
mod marks;
pub mod memory;
pub mod observe;
pub mod registers;
mod snapshot;
mod step;
mod switch;
pub mod sys;
mod table;
mod translate;
pub mod vector;

pub use self::hurry::hurry;
pub use classify::Remark;
pub use iced_x86::{Instruction, Mnemonic};
pub use listing::Listing;
pub use machine::{Limit, Machine, Stop};
pub use marks::Marks;
pub use snapshot::Snapshot;
