//! The files in which other programs read a profile.

pub mod callgrind;
pub mod folded;
pub mod perfetto;
pub mod pprof;
