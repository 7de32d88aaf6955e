//! Reading `N.checkpoints`. A checkpoint comes out as events that make its state from nothing.

use std::ops::Range;

use rangemap::RangeSet;

use super::framed::{FIRST_FRAME, FramedFile};
use crate::checkpoint::{Label, Part};
use crate::event::{Event, Kind, Span};
use crate::problem::{Code, Problem};
use crate::wire;

/// Pages are handed out in batches of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// A checkpoint that is whole.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The count of its process.
    pub count: u64,
    /// The size of the memory that it restores.
    pub bytes: u64,
    /// Its own frames, by their numbers.
    frames: Range<usize>,
}

/// The checkpoints of one stream, up to the first damage in their file.
pub struct Checkpoints {
    file: FramedFile,
    /// The position and the part of each frame.
    frames: Vec<(u64, Part)>,
    whole: Vec<Checkpoint>,
}

impl Checkpoints {
    pub(crate) fn index(file: FramedFile) -> Self {
        let (mut frames, mut whole) = (Vec::new(), Vec::<Checkpoint>::new());
        let (mut position, mut first, mut last_count) = (FIRST_FRAME, 0, None);
        while let Ok(Some(frame)) = file.next(position)
            && let Ok((Label { count, part }, _)) = wire::decode(&frame.label)
            && whole.last().is_none_or(|last| last.count < count)
        {
            if last_count.replace(count) != Some(count) {
                first = frames.len();
            }
            if let Part::End { bytes } = part {
                whole.push(Checkpoint { count, bytes, frames: first..frames.len() });
            }
            frames.push((position, part));
            position = frame.end();
        }
        Self { file, frames, whole }
    }

    /// In ascending order.
    pub fn list(&self) -> &[Checkpoint] {
        &self.whole
    }

    /// The events of one of [`Self::list`], from `Start` to `Ready`.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Restoration<'_> {
        let (own, searched) = (checkpoint.frames.clone(), 0..checkpoint.frames.end);
        let (missing, scratch, body) = Default::default();
        Restoration { checkpoints: self, own, searched, missing, is_done: false, scratch, body }
    }
}

/// The events that restore a checkpoint.
pub struct Restoration<'a> {
    checkpoints: &'a Checkpoints,
    /// The frames that are still to be read for its events and ranges, and then for its pages.
    own: Range<usize>,
    searched: Range<usize>,
    missing: RangeSet<u64>,
    is_done: bool,
    scratch: Vec<u8>,
    body: Vec<u8>,
}

impl Restoration<'_> {
    /// Some more encoded events; none at the end.
    pub fn next_events(&mut self) -> Result<Vec<u8>, Problem> {
        let (frames, mut events) = (&self.checkpoints.frames, Vec::new());
        while let Some(&(position, ref part)) = self.own.next().map(|at| &frames[at]) {
            match part {
                Part::Events => {
                    return self.read(position).map(|()| std::mem::take(&mut self.body));
                }
                Part::Written => self.add_missing(position)?,
                Part::Pages(_) | Part::End { .. } => {}
            }
        }
        while events.len() < BATCH_BYTES && !self.missing.is_empty() {
            match self.searched.next_back().map(|at| &frames[at]) {
                Some((position, Part::Pages(runs))) => {
                    self.take_pages(*position, runs, &mut events)?
                }
                Some(_) => {}
                None => {
                    return Err(self.malformed(FIRST_FRAME, "begins checkpoints which lack pages"));
                }
            }
        }
        if self.missing.is_empty() && !std::mem::replace(&mut self.is_done, true) {
            Event { kind: Kind::Ready, ..Event::BLANK }.encode(&mut events);
        }
        Ok(events)
    }

    fn read(&mut self, position: u64) -> Result<(), Problem> {
        let file = &self.checkpoints.file;
        file.body(&file.frame(position)?, &mut self.scratch, &mut self.body)
    }

    fn malformed(&self, position: u64, what: &str) -> Problem {
        self.checkpoints.file.problem(Code::Malformed, position, what)
    }

    fn add_missing(&mut self, position: u64) -> Result<(), Problem> {
        self.read(position)?;
        let (spans, _) = wire::decode::<Vec<Span>>(&self.body)
            .map_err(|_| self.malformed(position, "holds a garbled list of ranges"))?;
        self.missing.extend(spans.into_iter().map(Span::range).filter(|it| !it.is_empty()));
        match self.missing.len() > crate::limits::MAX_RANGES {
            true => Err(self.malformed(position, "passes the limit on address ranges")),
            false => Ok(()),
        }
    }

    /// Appends a write for each missing range that a frame has.
    fn take_pages(
        &mut self,
        position: u64,
        runs: &[Span],
        events: &mut Vec<u8>,
    ) -> Result<(), Problem> {
        if !runs.iter().any(|run| run.length != 0 && self.missing.overlaps(&run.range())) {
            return Ok(());
        }
        self.read(position)?;
        let mut rest = &self.body[..];
        for run in runs.iter().map(|run| run.range()).filter(|run| !run.is_empty()) {
            let Some(bytes) = rest.split_off(..(run.end - run.start) as usize) else {
                return Err(self.malformed(position, "has fewer pages than its label says"));
            };
            for part in self.missing.overlapping(&run) {
                let (address, end) = (part.start.max(run.start), part.end.min(run.end));
                let data = &bytes[(address - run.start) as usize..(end - run.start) as usize];
                Event { kind: Kind::Write { address, data }, ..Event::BLANK }.encode(events);
            }
            self.missing.remove(run);
        }
        Ok(())
    }
}
