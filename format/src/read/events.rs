//! Reading one stream. Every event before the first damage is handed out before the error is.

use super::framed::{FIRST_FRAME, FramedFile};
use crate::event::{Event, Task};
use crate::index::{Contents, Label, Place};
use crate::problem::{Code, Problem};
use crate::tracker::Tracker;
use crate::wire::{self, Malformed};

/// Frames that can be read without those before them.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// Where the stream stands before them.
    pub start: Place,
    /// What they have.
    pub contents: Contents,
    position: u64,
}

impl Stretch {
    /// A tracker for the events from here on.
    pub fn tracker(&self, stream: u32) -> Tracker {
        Tracker::at(Task { process: stream, thread: self.start.thread }, self.start.count)
    }
}

fn label_of(bytes: &[u8]) -> Label {
    wire::decode(bytes).ok().and_then(|(label, _)| label)
}

/// Reads a stream from its start, a frame or an event at a time.
pub struct EventReader {
    file: FramedFile,
    /// The positions of the frame in `raw`, and of the one after it.
    current: u64,
    next: u64,
    label: Label,
    scratch: Vec<u8>,
    raw: Vec<u8>,
    /// How much of `raw` has been handed out.
    used: usize,
}

impl EventReader {
    pub(crate) fn new(file: FramedFile) -> Self {
        let (current, next) = (FIRST_FRAME, FIRST_FRAME);
        Self { file, current, next, label: None, scratch: Vec::new(), raw: Vec::new(), used: 0 }
    }

    /// Goes on from the frame that [`Self::next_frame`] of another reader of the same stream would give.
    pub fn skip_to(&mut self, other: &Self) {
        self.go_to(if other.used < other.raw.len() { other.current } else { other.next });
    }

    /// Goes on from one of [`Self::stretches`].
    pub fn seek(&mut self, stretch: &Stretch) {
        self.go_to(stretch.position);
    }

    fn go_to(&mut self, position: u64) {
        (self.current, self.next, self.used) = (position, position, self.raw.len());
    }

    /// The whole stream in stretches, of which there is at least one. It unpacks nothing. Any damage
    /// lies in the last, and is left for reading to find.
    pub fn stretches(&self) -> Vec<Stretch> {
        let (start, contents, mut position) = (Place::default(), Contents::ANY, FIRST_FRAME);
        let (mut all, mut last) = (Vec::new(), Stretch { start, contents, position });
        while let Ok(Some(frame)) = self.file.next(position) {
            let follows =
                |it: &Place| it.events > last.start.events && it.count >= last.start.count;
            match label_of(&frame.label) {
                Some((_, contents)) if position == FIRST_FRAME => last.contents = contents,
                Some((start, contents)) if follows(&start) => {
                    all.push(std::mem::replace(&mut last, Stretch { start, contents, position }));
                }
                _ => last.contents = Contents::ANY,
            }
            position = frame.end();
        }
        all.push(last);
        all
    }

    /// Unpacks the next frame ahead of its use. Any error comes again then.
    pub fn read_ahead(&mut self) {
        let _ = self.fill();
    }

    /// Whether there are more events.
    #[inline]
    fn fill(&mut self) -> Result<bool, Problem> {
        while self.used == self.raw.len() {
            let Some(frame) = self.file.next(self.next)? else { return Ok(false) };
            let unpacked = self.file.body(&frame, &mut self.scratch, &mut self.raw);
            self.used = 0;
            unpacked.inspect_err(|_| self.raw.clear())?;
            (self.current, self.next, self.label) =
                (frame.position, frame.end(), label_of(&frame.label));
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

    /// Shows the events of the next frame, faster than one by one. Returns its label; `None` at the end.
    #[inline]
    pub(crate) fn visit_frame(
        &mut self,
        mut visit: impl FnMut(&Event) -> Result<(), Problem>,
    ) -> Result<Option<Label>, Problem> {
        if !self.fill()? {
            return Ok(None);
        }
        let mut event = Event::BLANK;
        while let Some(rest @ [_, ..]) = self.raw.get(self.used..) {
            self.used += event.decode(rest).map_err(|error| self.garbled(&error))?;
            visit(&event)?;
        }
        Ok(Some(self.label))
    }

    /// Shows all the events that are left, faster than one by one.
    #[inline]
    pub fn try_for_each(
        &mut self,
        mut visit: impl FnMut(&Event) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        while self.visit_frame(&mut visit)?.is_some() {}
        Ok(())
    }

    pub(crate) fn mislabelled(&self) -> Problem {
        self.file.problem(Code::Malformed, self.current, "has a label that does not fit its events")
    }

    fn garbled(&self, error: &Malformed) -> Problem {
        self.file.problem(Code::Malformed, self.current, format!("holds a garbled event ({error})"))
    }
}
