//! The recorder's image: it runs a guest on the real kernel, and logs what a replay cannot repeat.
//! Internal to `pinball`.
//!
//! The modules are layers. Each imports only from those above it in this table.
//!
//! | layer | owns |
//! |---|---|
//! | `host` | Our own system calls, real signal handling, thread stacks, and the turn that guards all state |
//! | `log` | The ring that carries events to the supervisor, and the order of output |
//! | `memory` | The guest's mappings, mapped files and shared memory, and all access to guest bytes |
//! | `async_io` | `io_uring` and kernel AIO: operations that go on after their call has returned |
//! | `range` | The whole state in mid-run: checkpoints, and the start of a range |
//! | `state` | What a thread, a process and an address space have, and who runs next |
//! | `remote` | What recorded processes ask of each other: memory, entries of `/proc`, and `ptrace` |
//! | `process` | Loading, `execve`, `clone` and exit |
//! | `signals` | Signal frames, and delivery to the guest |
//! | `syscalls` | The table of system calls, their buffers, and those that need more than a row |
//! | `attach` | Taking over a running process, and detaching from it |
//! | `run` | Start-up, and the loop that joins the layers |
#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod async_io;
mod attach;
mod host;
mod log;
mod memory;
mod process;
mod range;
mod remote;
mod run;
mod signals;
mod state;
mod syscalls;

pub use self::log::report_failure;
pub use self::run::{start_attached, start_program};
