//! What every format's tool has in common, and the replay that drives it.

use pinball_replayer::tool::{self, Tool};
use pinball_replayer::{Count, Error, Session};

/// How far a trace goes from where the replay stands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    /// The count at which its warm-up ends, if it has one.
    pub warmup_end: Option<u64>,
    /// `None` for the end of the process.
    pub end: Option<u64>,
}

/// What a trace came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// What its reader counts: instructions, records or lines.
    pub records: u64,
    /// How many of them are the warm-up.
    pub warmup: u64,
    /// The instructions of other threads than the one that was traced.
    pub left_out: u64,
}

#[allow(unused_variables)]
pub trait Tracer: Tool {
    /// The replay has stopped, and a thread that is alive will go on at `address`. This decides a
    /// branch that was the thread's last instruction so far.
    fn stands_at(&mut self, thread: u32, address: u64) {}

    /// The warm-up begins. A format that has no place for one keeps it out of the file.
    fn begin_warmup(&mut self) {}

    /// The warm-up is over. Returns the records so far.
    fn end_warmup(&mut self) -> u64;

    /// Writes the rest. `warmup` is for the caller to fill in.
    fn finish(self) -> Result<Written, Error>;
}

pub fn run(
    session: &mut Session,
    extent: Extent,
    mut tracer: impl Tracer,
) -> Result<Written, Error> {
    let mut warmup = 0;
    if extent.warmup_end.is_some() {
        tracer.begin_warmup();
        advance(session, extent.warmup_end, &mut tracer)?;
        warmup = tracer.end_warmup();
    }
    if !tracer.is_done() {
        advance(session, extent.end, &mut tracer)?;
    }
    Ok(Written { warmup, ..tracer.finish()? })
}

fn advance(
    session: &mut Session,
    until: Option<u64>,
    tracer: &mut impl Tracer,
) -> Result<(), Error> {
    if tool::run(session, tracer, until.map(Count))?.is_some() {
        let process = session.process();
        for thread in session.threads()?.into_iter().filter(|it| it.task.process == process) {
            tracer.stands_at(thread.task.thread, thread.registers.pc().0);
        }
    }
    Ok(())
}
