//! Profiles of a replay, and the files that other programs read them from.
//!
//! Every figure is exact: each instruction of the process is counted under one call stack.

mod call_tree;
pub mod callgrind;
mod function;
mod hotspots;
mod memory;
mod places;
mod recent;
mod show;
mod stacks;
mod threads;
mod view;

pub use self::call_tree::{CallTree, Node};
pub use self::function::{Calls, Function, Line};
pub use self::hotspots::{Hotspots, hotspots};
pub use self::memory::{Memory, memory};
pub use self::show::Table;
pub use self::threads::{Threads, threads};
