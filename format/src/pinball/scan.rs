//! Reading every stream to its end, or to its first fault.

use super::Pinball;
use crate::event::{Event, Kind};
use crate::limits::MAX_PROCESSES;
use crate::manifest::Note;
use crate::name::FileName;
use crate::problem::{Code, Problem};
use crate::read::PageStore;
use crate::summary::{Notes, StreamSummary, Summary};

pub struct Scan {
    pub summary: Summary,
    pub notes: Vec<Note>,
    /// What cut a stream's reading short.
    pub faults: Vec<Problem>,
    /// For each stream that has one, its first reference to pages that are not stored.
    pub dangling: Vec<Problem>,
}

struct Scanner<'a> {
    pinball: &'a Pinball,
    /// `None` if the store is damaged, which explains whatever it lacks.
    pages: Option<&'a PageStore>,
    notes: Notes,
    dangling: Vec<Problem>,
}

impl Scan {
    pub fn of(pinball: &Pinball) -> Self {
        let pages = pinball.pages().ok().filter(|pages| pages.damage().is_none());
        let mut scanner = Scanner { pinball, pages, notes: Notes::default(), dangling: Vec::new() };
        let (mut streams, mut faults, mut members) = (Vec::new(), Vec::new(), 0);
        for &stream in &pinball.streams {
            let mut summary = StreamSummary::new(stream);
            faults.extend(scanner.read(&mut summary).err());
            members += summary.members.len();
            // A child is a member of its parent's stream, and of its own.
            if members > 2 * MAX_PROCESSES {
                let what = format!("passes the limit of {MAX_PROCESSES} processes");
                faults.push(Problem::new(Code::OverLimit, FileName::Events(stream), what));
                break;
            }
            streams.push(summary);
        }
        let Scanner { notes, dangling, .. } = scanner;
        Self { summary: Summary::join(streams), notes: notes.to_list(), faults, dangling }
    }
}

impl Scanner<'_> {
    fn read(&mut self, summary: &mut StreamSummary) -> Result<(), Problem> {
        let (mut reader, mut pages) = (self.pinball.events(summary.owner)?, self.pages);
        loop {
            let start = summary.place();
            let Some(label) =
                reader.visit_frame(|event| self.follow(event, summary, &mut pages))?
            else {
                return Ok(());
            };
            let contents = std::mem::take(&mut summary.contents);
            if label.is_some() && label != start.zip(Some(contents)) {
                return Err(reader.mislabelled());
            }
        }
    }

    /// `pages` becomes `None` at the first event that refers to what they lack.
    #[inline(always)]
    fn follow(
        &mut self,
        event: &Event,
        summary: &mut StreamSummary,
        pages: &mut Option<&PageStore>,
    ) -> Result<(), Problem> {
        let (name, ordinal) = (FileName::Events(summary.owner), summary.events);
        summary.follow(event).map_err(|disorder| {
            let what = format!("has an event (number {ordinal}) that {disorder}");
            Problem::new(Code::BadEvents, name, what)
        })?;
        if let Kind::Note { topic, text } = event.kind {
            self.notes.add(topic, text);
        }
        if let Some(address) = pages.and_then(|pages| unstored(event, pages)) {
            let what = format!("lacks what event {ordinal} of {name} puts at {address:#x}");
            self.dangling.push(Problem::new(Code::PagesMismatch, FileName::Pages, what));
            *pages = None;
        }
        Ok(())
    }
}

/// The address for which an event needs pages that are not there.
#[inline]
fn unstored(event: &Event, pages: &PageStore) -> Option<u64> {
    match event.kind {
        Kind::Map { range, source: Some(source), .. } => {
            (!pages.contains(source.object)).then_some(range.start)
        }
        Kind::Load { range, source } => {
            (!pages.covers(source.object, source.offset, range.length)).then_some(range.start)
        }
        _ => None,
    }
}
