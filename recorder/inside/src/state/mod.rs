//! What a thread, a process and an address space have, and which thread runs.
//!
//! An address space is usually one process. It holds a second while a `vfork` child borrows it.

pub mod bpf;
pub mod descriptors;
pub mod limits;
mod process;
pub mod schedule;
pub mod seccomp;
mod task;
mod thread;
pub mod translations;

pub use self::process::Process;
pub use self::task::{AddressSpace, Appearance, Task};
pub use self::thread::{AlternateStack, Thread};
