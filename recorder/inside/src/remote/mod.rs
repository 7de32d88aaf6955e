//! What recorded processes ask of each other.
//!
//! The kernel would show one process the engine in place of another's guest, and would change that
//! guest unlogged. So the asker puts a question in the [`exchange`] and rings the other's doorbell.
//! A thread of the other answers during its turn, and logs what it changes.
//!
//! Each module here uses only those declared before it.

pub mod exchange;

pub mod entries;

pub mod answer;

pub mod peer;

mod user_registers;

mod stopped;

pub mod tracee;
