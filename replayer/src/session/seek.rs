//! Jumps ahead by the checkpoints that the pinball stores.
//!
//! A jump changes nothing that can be seen of the session but that the output and the traps on the
//! way are passed over. Its settings stay.

use std::sync::Arc;

use pinball_format::event::ObjectId;
use pinball_guest::Count;
use pinball_protocol::{Goal, Halt, Reason, Reply, Request};

use super::serve::OtherEvents;
use super::{Session, out_of_turn};
use crate::stream::Stored;
use crate::waiting::Silent;
use crate::{Client, Error};

impl Session {
    /// As [`Self::run_to`] with nobody listening, but from the nearest checkpoint.
    pub fn seek(&mut self, count: Count, client: &mut dyn Client) -> Result<Halt, Error> {
        self.jump_towards(count)?;
        let mut listener = Silent::new(client, self, Some(count));
        self.run_to(count, &mut listener)
    }

    /// Goes to the last checkpoint from which `count` can be reached, if that saves time. Returns the
    /// first such count if it did. At the checkpoint's own count, the session is not at its first moment.
    pub(crate) fn jump_towards(&mut self, count: Count) -> Result<Option<Count>, Error> {
        self.jump(self.process, |it| it.first_count() <= count)
    }

    /// The same for the birth of a process in the present stream.
    pub(super) fn jump_towards_birth(&mut self, child: u32) -> Result<(), Error> {
        self.jump(self.stream, |it| it.stretch.start.last_child < child).map(drop)
    }

    fn jump(
        &mut self,
        stream: u32,
        is_early_enough: impl Fn(&Stored) -> bool,
    ) -> Result<Option<Count>, Error> {
        if !self.has_stream(stream) || self.is_over() {
            return Ok(None);
        }
        let index = self.recording.index(stream)?;
        let own = self.last.as_ref().filter(|halt| halt.task.process == stream);
        // While a `vfork` child runs in our stream, our own count is not at hand.
        let now = own
            .map(|halt| halt.count)
            .or((self.last.is_none() || self.stream != stream).then_some(Count::ZERO));
        let found = index.stored().find(is_early_enough);
        let Some(stored) = found.filter(|it| now.is_some_and(|now| it.is_worth_it_from(now)))
        else {
            return Ok(None);
        };
        self.tell(&Request::Clear, None)?;
        let mut restoration = stored.file.restore(stored.checkpoint);
        self.apply_all(&mut || restoration.next_events())?;
        self.events = self.recording.pinball().events(stream)?;
        self.events.seek(stored.stretch);
        let Reply::Halted(halt) = self.ask(&Request::Resume(stored.stretch.start.events))? else {
            return out_of_turn();
        };
        (self.stream, self.last, self.program) = (stream, Some(halt), Vec::new());
        Ok(Some(stored.first_count()))
    }

    /// Makes the state that a root was forked from.
    pub(super) fn replay_prologue(&mut self) -> Result<(), Error> {
        let (recording, id) = (Arc::clone(&self.recording), ObjectId::of_prologue(self.stream));
        let pages = recording.pinball().pages()?;
        let mut pieces = pages.pieces(id).map(|(offset, _)| pages.read_piece(id, offset));
        self.apply_all(&mut || pieces.next().unwrap_or(Ok(Vec::new())))?;
        self.tell(&Request::ChangeStream, None)
    }

    /// Replays events that are not the stream's, to their end.
    fn apply_all(&mut self, events: OtherEvents) -> Result<(), Error> {
        loop {
            self.sandbox.sender.send(&Request::Run(Goal::default()), None)?;
            let halt = self.serve(&mut (), Some(&mut *events))?;
            match &halt.reason {
                Reason::OutOfEvents => return Ok(()),
                Reason::Diverged(difference) => {
                    return Err(self.divergence(&halt, difference.clone()));
                }
                _ => {}
            }
        }
    }
}
