//! A region's first memory: every mapping, and the pages that differ from what was mapped.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use pinball_format::event::{Kind, ObjectId, PAGE, Source, Span};
use pinball_format::limits::MAX_PIECE_BYTES;
use pinball_guest::registers::{RIP, RSP};
use rangemap::RangeSet;

use super::store::Kept;
use super::{Output, SliceError};
use crate::{Error, Mapping, Session};

/// Enough of a stack for the innermost frames of a backtrace.
const STACK_TOP: u64 = PAGE;
const LONGEST_INSTRUCTION: u64 = 15;
/// In `/proc/PID/pagemap`: the page is in memory, or in swap.
const IN_USE: u64 = 3 << 62;

/// Writes the mappings, with the `touched` pages or else with all.
pub fn write(
    session: &mut Session,
    touched: Option<&Vec<Span>>,
    kept: &mut Kept,
    out: &mut Output,
) -> Result<(), SliceError> {
    let mappings = session.mappings()?;
    let wanted = match touched {
        Some(touched) => with_surroundings(session, touched)?,
        None => pages_in_use(session.sandbox_id(), &mappings),
    };
    let id = &session.recording().pinball().manifest().id;
    let object = ObjectId::of(format!("{id} region").as_bytes());
    let mut changed = Changed { object, stored: 0, pending: Vec::new(), loads: Vec::new() };
    for mapping @ &Mapping { range, protection, source, ref name } in &mappings {
        out.emit(Kind::Map { range, protection, source, name })?;
        source.into_iter().for_each(|source| kept.add_mapping(source, range.length));
        let range = range.range();
        for part in wanted.overlapping(&range) {
            let end = part.end.min(range.end);
            for start in (part.start.max(range.start)..end).step_by(MAX_PIECE_BYTES) {
                let chunk = start..end.min(start + MAX_PIECE_BYTES as u64);
                changed.compare(session, (mapping, chunk), kept, out)?;
            }
        }
    }
    changed.finish(out)
}

/// An event completes a system call without a fetch, but traces and debuggers show its bytes.
/// They also show a function's caller, whether or not the region returns to it.
fn with_surroundings(session: &mut Session, touched: &[Span]) -> Result<RangeSet<u64>, Error> {
    let next = session.threads()?.into_iter().flat_map(|thread| {
        [(RIP, LONGEST_INSTRUCTION), (RSP, STACK_TOP)].map(|(register, length)| {
            let start = thread.registers.0[register];
            start / PAGE * PAGE..start.saturating_add(length + PAGE - 1) / PAGE * PAGE
        })
    });
    Ok(touched.iter().map(|span| span.range()).chain(next).filter(|it| !it.is_empty()).collect())
}

/// The pages that may differ from what was mapped. Guests reserve terabytes that they never use.
fn pages_in_use(sandbox: u32, mappings: &[Mapping]) -> RangeSet<u64> {
    const STEP: u64 = 1 << 16;
    let pagemap = File::open(format!("/proc/{sandbox}/pagemap")).ok();
    let (mut used, mut entries) = (RangeSet::new(), vec![[0; 8]; STEP as usize]);
    for range in mappings.iter().map(|mapping| mapping.range.range()) {
        for first in (range.start / PAGE..range.end / PAGE).step_by(STEP as usize) {
            let entries = &mut entries[..STEP.min(range.end / PAGE - first) as usize];
            let read = |file: &File| file.read_exact_at(entries.as_flattened_mut(), first * 8).ok();
            let is_known = pagemap.as_ref().and_then(read).is_some();
            for (page, &entry) in (first..).zip(&*entries) {
                if !is_known || u64::from_ne_bytes(entry) & IN_USE != 0 {
                    used.insert(page * PAGE..(page + 1) * PAGE);
                }
            }
        }
    }
    used
}

/// Packs the pages that the guest has changed into one object, where they compress together.
struct Changed {
    object: ObjectId,
    stored: u64,
    pending: Vec<u8>,
    /// Runs of pages, each with its offset in the object.
    loads: Vec<(Span, u64)>,
}

impl Changed {
    fn compare(
        &mut self,
        session: &mut Session,
        (mapping, chunk): (&Mapping, Range<u64>),
        kept: &mut Kept,
        out: &mut Output,
    ) -> Result<(), SliceError> {
        let length = (chunk.end - chunk.start) as usize;
        let (mut now, mut mapped) = (vec![0; length], vec![0; length]);
        session.read_memory(chunk.start, &mut now)?;
        let offset_of = |source: Source, address| source.offset + (address - mapping.range.start);
        if let Some(source) = mapping.source {
            session.recording().read(source.object, offset_of(source, chunk.start), &mut mapped)?;
        }
        let both = now.chunks(PAGE as usize).zip(mapped.chunks(PAGE as usize));
        for (address, (now, mapped)) in chunk.step_by(PAGE as usize).zip(both) {
            if now != mapped {
                self.push(address, now, out)?;
            } else if let Some(source) = mapping.source {
                let offset = offset_of(source, address);
                kept.add(source.object, offset..offset + PAGE);
            }
        }
        Ok(())
    }

    fn push(&mut self, address: u64, page: &[u8], out: &mut Output) -> Result<(), SliceError> {
        let offset = self.stored + self.pending.len() as u64;
        match self.loads.last_mut() {
            Some((run, _)) if run.range().end == address => run.length += PAGE,
            _ => self.loads.push((Span { start: address, length: PAGE }, offset)),
        }
        self.pending.extend_from_slice(page);
        if self.pending.len() >= MAX_PIECE_BYTES { self.flush(out) } else { Ok(()) }
    }

    fn flush(&mut self, out: &mut Output) -> Result<(), SliceError> {
        out.writer.store_piece(self.object, self.stored, &self.pending)?;
        self.stored += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }

    fn finish(mut self, out: &mut Output) -> Result<(), SliceError> {
        self.flush(out)?;
        for (range, offset) in self.loads {
            out.emit(Kind::Load { range, source: Source { object: self.object, offset } })?;
        }
        Ok(())
    }
}
