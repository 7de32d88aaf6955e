//! Traces of a replay, for people and for simulators.
//!
//! Each format is a [`Tool`](pinball_replayer::tool::Tool) that appends to a [`Buffer`], so memory
//! stays level however long the trace is.

mod buffer;
pub mod champsim;
mod filter;
mod text;

use std::io::Write;

use pinball_replayer::{Error, Session};

use self::buffer::Buffer;
pub use self::buffer::Written;
pub use self::filter::Filter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Champsim,
    Memory,
    Instructions,
}

/// Traces from where `session` stands to the count `until`, or to the end. `progress` is given
/// the process's count now and then.
pub fn write(
    session: &mut Session,
    until: Option<u64>,
    format: Format,
    filter: &Filter,
    out: &mut dyn Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Written, Error> {
    let buffer = Buffer::new(out, progress);
    match format {
        Format::Champsim => champsim::write(session, until, filter, buffer),
        Format::Memory => text::write(session, until, text::Kind::Accesses, filter, buffer),
        Format::Instructions => text::write(session, until, text::Kind::Code, filter, buffer),
    }
}
