//! Profiles of a replay, and the files that other programs read them from.
//!
//! Every figure but time is exact: each instruction is counted under one call stack. `view` runs a
//! replay and follows the stacks; `hotspots`, `memory` and `threads` each make a [`Report`] of it.

mod call_tree;
pub mod formats;
mod frames;
mod function;
mod graph;
mod hotspots;
mod memory;
mod places;
mod recent;
mod report;
mod samples;
mod show;
mod stacks;
mod threads;
mod view;

pub use self::call_tree::{CallTree, Node};
pub use self::function::{Calls, Function, Line};
pub use self::graph::{Graph, Measure};
pub use self::hotspots::{Hotspots, hotspots};
pub use self::memory::{Memory, memory};
pub use self::report::{Axis, Counter, Report, Slice, Table, Timeline, Track};
pub use self::threads::{Threads, threads};
pub use self::view::Scope;
