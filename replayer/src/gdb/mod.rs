//! A server of gdb's remote protocol, over a replay that can go backwards.

mod checkpoints;
mod directory;
mod files;
mod history;
mod launch;
mod link;
mod outline;
mod port;
mod registers;
mod target;

use std::io::{Read, Write};
use std::sync::Arc;

use gdbstub::stub::GdbStub;

use self::files::Files;
use self::history::History;
use self::link::Link;
pub use self::port::Port;
use self::target::Debuggee;
use crate::{Error, Point, Recording, Session};

/// What the checkpoints may take, unless the user says otherwise.
pub const CHECKPOINT_MEMORY: u64 = 1 << 30;
const PACKET_BYTES: usize = 64 << 10;

/// One program of one process, ready for a debugger.
pub struct Server(Debuggee);

impl Server {
    /// Stands at `start`, or else at the start of the last program that the process executes.
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        start: Option<&Point>,
        checkpoint_memory: u64,
    ) -> Result<Self, Error> {
        let locate = |point| Session::open(recording, process)?.run_to_point(point, &mut ());
        let start = start.map(locate).transpose()?.map(|halt| halt.count);
        let mut history = History::open(recording, process, start, checkpoint_memory)?;
        let files = Files::new(history.session())?;
        Debuggee::new(history, files).map(Self)
    }

    /// Answers one debugger until it leaves.
    pub fn serve(
        &mut self,
        input: impl Read + Send + 'static,
        output: impl Write + 'static,
    ) -> Result<(), Error> {
        let stub = GdbStub::builder(Link::new(input, output)).packet_buffer_size(PACKET_BYTES);
        let stub = stub.build().map_err(Error::debugger)?;
        match stub.run_blocking::<Debuggee>(&mut self.0) {
            Ok(_) => Ok(()),
            Err(error) if error.is_connection_error() => Ok(()),
            Err(error) => {
                let text = error.to_string();
                Err(error.into_target_error().unwrap_or_else(|| Error::debugger(text)))
            }
        }
    }
}
