//! Whoever waits for a replay to get somewhere: it is shown progress, and can end the wait.

use std::ops::Range;

use pinball_guest::Count;

use crate::{Error, Listener, Session};

/// Whoever waits. It hears the output only of a move that a debugger makes forwards.
pub trait Client: Listener {
    /// Whether the wait should end early. Asked many times a second.
    fn is_interrupted(&mut self) -> bool {
        false
    }

    /// So many instructions have been replayed, of at most `total`.
    fn advance(&mut self, _done: u64, _total: u64) {}
}

/// Waits for as long as it takes.
impl Client for () {}

/// Passes on only the progress of a run. If the client interrupts, the run fails with
/// [`Error::Interrupted`], and its session is of no further use.
pub(crate) struct Silent<'a> {
    client: &'a mut dyn Client,
    process: u32,
    counts: Range<Count>,
}

impl<'a> Silent<'a> {
    /// For a run of `session` that ends at the count `until` or, without one, at the process's last.
    pub fn new(client: &'a mut dyn Client, session: &Session, until: Option<Count>) -> Self {
        let listed = session.recording().pinball().manifest().process(session.process());
        let until = until.unwrap_or(Count(listed.map_or(0, |it| it.instructions)));
        Self { client, process: session.process(), counts: session.count()..until }
    }
}

impl Listener for Silent<'_> {
    fn progress(&mut self, process: u32, count: Count) -> Result<(), Error> {
        if process == self.process {
            let [done, total] =
                [count, self.counts.end].map(|it| self.counts.start.budget_until(it));
            self.client.advance(done.unwrap_or(0), total.unwrap_or(0));
        }
        if self.client.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }
}
