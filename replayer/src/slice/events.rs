//! Copies the source's events between two halts into a region.
//!
//! The instructions of an event that is left out are added to the next, so the counts stay the
//! source's. Digests are kept for as long as they still hold.

use pinball_format::digest::Chain;
use pinball_format::event::{Ending, Event, Kind};

use super::store::Kept;
use super::{Output, SliceError};
use crate::{Halt, Reason, Recording};

/// `bounds` are the first and last halts, each with the stream that it is in. The streams differ
/// where a `vfork` child executes a program in between.
pub fn copy(
    recording: &Recording,
    bounds: [(u32, &Halt); 2],
    kept: &mut Kept,
    out: &mut Output,
) -> Result<(), SliceError> {
    let [(first_stream, first), (last_stream, last)] = bounds;
    let mut copier = Copier { kept, out, ran_before: first.ran, ran_unlogged: 0, is_chained: true };
    if first_stream == last_stream {
        copier.copy(recording, first_stream, first.events..last.events)?;
    } else {
        copier.copy(recording, first_stream, first.events..u64::MAX)?;
        copier.copy(recording, last_stream, 0..last.events)?;
    }
    if matches!(last.reason, Reason::Ended(process, _) if process == copier.out.process) {
        return Ok(());
    }
    copier.end(last)
}

struct Copier<'a, 'k, 'o> {
    kept: &'a mut Kept<'k>,
    out: &'a mut Output<'o>,
    /// The instructions of the next event that ran before the region.
    ran_before: u64,
    /// The instructions of events that were left out, which the next event takes over.
    ran_unlogged: u64,
    /// No checked event has been left out, so the source's digests hold.
    is_chained: bool,
}

impl Copier<'_, '_, '_> {
    fn copy(
        &mut self,
        recording: &Recording,
        stream: u32,
        ordinals: std::ops::Range<u64>,
    ) -> Result<(), SliceError> {
        let stretch = *recording.index(stream)?.stretch_of(ordinals.start);
        let (mut reader, mut tracker) =
            (recording.pinball().events(stream)?, stretch.tracker(stream));
        reader.seek(&stretch);
        let process = self.out.process;
        // What others do in a `vfork` child's memory matters only if the child runs there again.
        let mut is_disturbed = false;
        for ordinal in stretch.start.events..ordinals.end {
            let Some(event) = reader.next_event()? else { break };
            let is_own = tracker.task().process == process;
            tracker.follow(&event);
            if ordinal < ordinals.start {
                continue;
            }
            if stream != process && !is_own {
                match event.kind {
                    Kind::Death(task) if task.process == process => return Ok(()),
                    Kind::Switch(_) if event.ran == 0 => {}
                    _ => is_disturbed = true,
                }
                continue;
            } else if is_disturbed {
                break;
            }
            let event = Event { ran: self.take_ran(event.ran), ..event };
            if stream == process {
                self.take(event)?;
            } else if !self.take_from_parent(event)? {
                break;
            }
        }
        if is_disturbed {
            return Err(SliceError::Range(format!(
                "other threads run in the memory of process {process} until it executes its \
                 program; start the region and its warm-up after that"
            )));
        }
        Ok(())
    }

    fn take_ran(&mut self, ran: u64) -> u64 {
        ran.saturating_sub(std::mem::take(&mut self.ran_before))
            + std::mem::take(&mut self.ran_unlogged)
    }

    fn take(&mut self, mut event: Event) -> Result<(), SliceError> {
        match event.kind {
            Kind::Fork { .. } | Kind::Unborn { .. } | Kind::Ready => {
                self.ran_unlogged = event.ran;
                return Ok(());
            }
            Kind::Start(start) => {
                (event.kind, event.digest, self.is_chained) =
                    (Kind::Chain(start.chain), None, true);
            }
            Kind::Map { range, source: Some(source), .. } => {
                self.kept.add_mapping(source, range.length);
            }
            Kind::Load { range, source } => {
                self.kept
                    .add(source.object, source.offset..source.offset.saturating_add(range.length));
            }
            _ => {}
        }
        Ok(self.out.append(&Event { digest: event.digest.filter(|_| self.is_chained), ..event })?)
    }

    /// Takes a `vfork` child's event from the stream that it shares with its parent. False once the
    /// child has left it.
    fn take_from_parent(&mut self, event: Event) -> Result<bool, SliceError> {
        match event.kind {
            Kind::Death(task) if task.process == self.out.process => {
                self.ran_unlogged = event.ran;
                return Ok(false);
            }
            Kind::Switch(_) => (self.ran_unlogged, self.is_chained) = (event.ran, false),
            Kind::End(_) => return self.take(event).map(|()| false),
            _ => self.take(event)?,
        }
        Ok(true)
    }

    fn end(&mut self, last: &Halt) -> Result<(), SliceError> {
        let mut chain = Chain(last.chain);
        let words = &last.registers.0;
        chain.add_registers(&std::array::from_fn(|index| words[index]), last.registers.pc().0);
        let (ran, digest) = (self.take_ran(last.ran), self.is_chained.then_some(chain.0));
        let kind = Kind::End(Ending::Unrecorded);
        Ok(self.out.append(&Event { ran, at_call: false, digest, kind })?)
    }
}
