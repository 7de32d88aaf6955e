//! Start-up, and the loop that each thread runs. Only this layer uses all the others.

mod faults;
mod instructions;
mod main_loop;
mod setup;
mod start;
mod stretch;
mod traced;

pub use self::start::{start_attached, start_program};
