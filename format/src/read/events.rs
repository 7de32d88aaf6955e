//! Reading one stream. Every event before the first damage is handed out before the error is.

use super::framed::{FIRST_FRAME, FramedFile};
use crate::event::Event;
use crate::problem::{Code, Problem};
use crate::wire::Malformed;

/// Reads a stream from its start, a frame or an event at a time.
pub struct EventReader {
    file: FramedFile,
    /// The positions of the frame in `raw`, and of the one after it.
    current: u64,
    next: u64,
    scratch: Vec<u8>,
    raw: Vec<u8>,
    /// How much of `raw` has been handed out.
    used: usize,
}

impl EventReader {
    pub(super) fn new(file: FramedFile) -> Self {
        let (current, next) = (FIRST_FRAME, FIRST_FRAME);
        Self { file, current, next, scratch: Vec::new(), raw: Vec::new(), used: 0 }
    }

    /// Goes on from the frame at which another reader of the same stream would.
    pub fn skip_to(&mut self, other: &Self) {
        (self.current, self.next, self.used) = (other.current, other.next, self.raw.len());
    }

    /// Whether there are more events.
    #[inline]
    fn fill(&mut self) -> Result<bool, Problem> {
        while self.used == self.raw.len() {
            let Some(frame) = self.file.next(self.next)? else { return Ok(false) };
            let unpacked = self.file.body(&frame, &mut self.scratch, &mut self.raw);
            self.used = 0;
            unpacked.inspect_err(|_| self.raw.clear())?;
            (self.current, self.next) = (frame.position, frame.end());
        }
        Ok(true)
    }

    /// The next frame's encoded events. Every good frame comes before any error does, and a file
    /// that is shorter or longer than the manifest says ends in an error.
    pub fn next_frame(&mut self) -> Result<Option<&[u8]>, Problem> {
        if !self.fill()? {
            return Ok(None);
        }
        let start = std::mem::replace(&mut self.used, self.raw.len());
        Ok(Some(&self.raw[start..]))
    }

    /// The next event.
    #[inline]
    pub fn next_event(&mut self) -> Result<Option<Event<'_>>, Problem> {
        if !self.fill()? {
            return Ok(None);
        }
        let mut event = Event::BLANK;
        self.used += event.decode(&self.raw[self.used..]).map_err(|error| self.garbled(&error))?;
        Ok(Some(event))
    }

    /// Shows all the events that are left, faster than one by one.
    #[inline]
    pub fn try_for_each(
        &mut self,
        mut visit: impl FnMut(&Event) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        while self.fill()? {
            let mut event = Event::BLANK;
            while let Some(rest @ [_, ..]) = self.raw.get(self.used..) {
                self.used += event.decode(rest).map_err(|error| self.garbled(&error))?;
                visit(&event)?;
            }
        }
        Ok(())
    }

    fn garbled(&self, error: &Malformed) -> Problem {
        self.file.problem(Code::Malformed, self.current, format!("holds a garbled event ({error})"))
    }
}
