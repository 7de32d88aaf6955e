//! What a thread, a process and an address space have, and which thread runs.
//!
//! An address space is usually one process. It holds more while children borrow it, as one does
//! after `vfork`.

pub mod bpf;
pub mod descriptors;
mod lane_credit;
pub mod lanes;
pub mod limits;
pub mod links;
mod process;
pub mod races;
pub mod rseq;
pub mod schedule;
pub mod seccomp;
pub mod slow_paths;
mod suspended;
mod task;
mod thread;
pub mod translations;

pub use self::process::Process;
pub use self::suspended::{Deadline, Suspended};
pub use self::task::{AddressSpace, Appearance, Sharer, Task};
pub use self::thread::{AlternateStack, Thread, Tracee};
