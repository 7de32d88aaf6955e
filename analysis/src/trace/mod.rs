//! Traces for simulators, and the files that hold them.

mod bzip2_stream;
pub mod champsim;
mod pool;
mod sink;

pub use self::sink::{Compression, Sink};
