//! Traces for simulators, and the files that hold them.

mod bzip2_stream;
pub mod champsim;
mod pool;
mod records;
mod simulator;
mod sink;
mod text;

pub(crate) use self::records::keep;
pub use self::records::{Filter, Format, Written, write};
pub use self::sink::{Compression, Sink};
pub(crate) use self::text::formatter;
