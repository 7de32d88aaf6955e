//! Traces of a replay, for people and for simulators.
//!
//! Each format is a [`Tracer`]: a tool that appends records to a [`Buffer`], so memory stays level
//! however long the trace is. Each binary format follows the source of its simulator's reader.

mod buffer;
pub mod champsim;
mod dram;
mod drmemtrace;
mod filter;
mod one_thread;
mod sift;
mod text;
mod tracer;

use std::io::Write;
use std::path::Path;

use pinball_files::{OutputError, OutputFile};
use pinball_replayer::{Error, Session};
use serde::{Deserialize, Serialize};

use self::buffer::Buffer;
pub use self::dram::{Dram, DramSyntax};
pub use self::filter::Filter;
use self::one_thread::OneThread;
pub use self::one_thread::{Access, Encode};
use self::tracer::run;
pub use self::tracer::{Extent, Written};
pub use crate::cache::{LARGEST_BYTES as LARGEST_CACHE, SMALLEST_BYTES as SMALLEST_CACHE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Champsim,
    Drmemtrace,
    /// With `zlib`, in Sniper's own compression.
    Sift {
        zlib: bool,
    },
    Dram(Dram),
    Memory,
    Instructions,
}

impl Format {
    /// Whether a file of this format holds only one thread.
    pub fn is_of_one_thread(self) -> bool {
        matches!(self, Self::Champsim | Self::Sift { .. })
    }
}

/// Why a trace was not written.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Replay(Error),
    #[error(transparent)]
    Output(#[from] OutputError),
}

/// Traces from where `session` stands into `path`, which is a directory with a file for each thread
/// if the format has such a form and the name is not a file's. `progress` is given the process's
/// count now and then.
pub fn write(
    session: &mut Session,
    extent: Extent,
    format: Format,
    filter: &Filter,
    path: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<Written, TraceError> {
    let traced = match format {
        Format::Drmemtrace if drmemtrace::names_directory(path) => {
            let mut files = drmemtrace::Directory::create(path)?;
            let traced =
                run(session, extent, drmemtrace::Threads::new(filter, &mut files, progress));
            traced.map(|written| files.commit().map(|()| written))
        }
        _ => {
            let mut out = OutputFile::create(path)?;
            let traced = write_to(session, extent, format, filter, &mut out, progress);
            traced.map(|written| out.commit().map(|()| written))
        }
    };
    match traced {
        Ok(committed) => Ok(committed?),
        Err(Error::Output(cause)) => Err(OutputError::unwritable(path, cause).into()),
        Err(error) => Err(TraceError::Replay(error)),
    }
}

fn write_to(
    session: &mut Session,
    extent: Extent,
    format: Format,
    filter: &Filter,
    out: &mut dyn Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Written, Error> {
    match format {
        Format::Champsim => {
            let encoder = champsim::Encoder::default();
            run(session, extent, OneThread::new(encoder, filter, Buffer::new(out, progress)))
        }
        Format::Sift { zlib } => {
            let mut body = sift::Body::begin(out, zlib).map_err(Error::Output)?;
            let (encoder, buffer) = (sift::Encoder::default(), Buffer::new(&mut body, progress));
            let written = run(session, extent, OneThread::new(encoder, filter, buffer))?;
            body.finish().map(|()| written).map_err(Error::Output)
        }
        Format::Drmemtrace => {
            let mut file = drmemtrace::Interleaved::new(out);
            run(session, extent, drmemtrace::Threads::new(filter, &mut file, progress))
        }
        Format::Dram(dram) => {
            run(session, extent, dram::Misses::new(dram, filter, Buffer::new(out, progress)))
        }
        Format::Memory | Format::Instructions => {
            let lines =
                text::Lines::new(format == Format::Memory, filter, Buffer::new(out, progress));
            run(session, extent, lines)
        }
    }
}
