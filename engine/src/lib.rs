//! Runs a guest inside this process, under an x86-64 to x86-64 translator that counts exactly.
//! Internal to `pinball`.
//!
//! The crate uses no libc and no thread-local storage, since FS belongs to the guest.
//!
//! Its modules form layers, and each imports only from those listed before it:
//!
//! | layer | modules |
//! |---|---|
//! | the host | `layout`, `sys`, `pagemap`, `table`, `emit` |
//! | the instruction set | `classify`, `vector`, `features`, `estimates`, `cpuid`, `access` |
//! | the guest's state | `lanes`, `memory`, `fault`, `stop`, `detours`, `context`, `shared_access`, `cpu` |
//! | translations | `cache`, `observe`, `sampler`, `translate` |
//! | running them | `handlers`, `dispatch`, `machine` |
#![no_std]

extern crate alloc;

pub mod access;
mod cache;
mod classify;
mod context;
mod cpu;
pub mod cpuid;
pub mod detours;
mod dispatch;
mod emit;
mod estimates;
pub mod fault;
mod features;
pub mod handlers;
mod lanes;
pub mod layout;
mod machine;
pub mod memory;
pub mod observe;
pub mod pagemap;
mod sampler;
mod shared_access;
mod stop;
mod symbol_breakpoints;
pub mod sys;
mod table;
mod translate;
pub mod vector;

pub use iced_x86::{Instruction, Mnemonic};

pub use self::cache::{CodeCache, Mode, PageTag, Provenance, Snapshot};
pub use self::cpu::{Cpu, LockGuard, SavedVectors, X87Top};
pub use self::dispatch::{Lane, LaneExit};
pub use self::estimates::Estimates;
pub use self::features::Features;
pub use self::lanes::Lanes;
pub use self::machine::Machine;
pub use self::sampler::Sampler;
pub use self::stop::{Limit, Remark, Stop};
pub use self::symbol_breakpoints::SymbolBreakpoints;
pub use self::translate::{Listing, Translator};
