//! The calls that need more than a row, by family.

pub mod aio;
pub mod clock;
pub mod control;
pub mod descriptors;
pub mod device;
pub mod futexes;
pub mod lifecycle;
pub mod limits;
pub mod locking;
pub mod memory;
pub mod message;
pub mod output;
pub mod paths;
pub mod proc_files;
pub mod ptrace;
pub mod remap;
pub mod remote;
mod requests;
pub mod rseq;
pub mod seccomp;
pub mod signals;
pub mod transfer;
pub mod uring;
pub mod waits;
