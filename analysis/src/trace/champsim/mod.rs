//! ChampSim's traces: 64 bytes for each instruction of one thread.
//!
//! ChampSim learns all that it knows of an instruction from the registers that its record names.
//! So every true dependence must show in them, and a branch must have the one pattern of its kind.

mod encoder;
mod registers;

pub use self::encoder::{Encoder, Template};
