//! The life of threads and processes: loading, `execve`, `clone` and exit.
//!
//! The kernel runs our image, so we do for the guest what it would have done for the program, and
//! must refuse what it would refuse.

mod binfmt;
pub mod busy;
pub mod clone;
mod core_file;
pub mod elf;
pub mod exec;
pub mod exit;
mod first_stack;
pub mod fork;
pub mod loader;
pub mod privileges;
pub mod procfs;
pub mod resolve;
pub mod spawn;
