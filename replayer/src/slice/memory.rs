//! A region's first memory: every mapping, the pages that differ from what was mapped, and a list of
//! the memory that is left out, so that a debugger does not take it for zeros.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use pinball_engine::pagemap;
use pinball_format::event::{Kind, ObjectId, PAGE, Source, Span};
use pinball_format::limits::MAX_PIECE_BYTES;
use pinball_format::wire;
use pinball_guest::registers::{RIP, RSP};
use pinball_guest::{GuestAddr, GuestRange};
use pinball_protocol::Content;
use rangemap::RangeSet;

use super::store::Kept;
use super::{Output, SliceError};
use crate::recording::left_out_object;
use crate::{Error, Mapping, Session};

/// Enough of a stack for the innermost frames of a backtrace.
const STACK_TOP: u64 = PAGE;
const LONGEST_INSTRUCTION: u64 = 15;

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
        None => written_pages(session.sandbox_id(), &mappings),
    };
    write_left_out(session, &mappings, touched.map(|_| &wanted), out)?;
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

/// Adds the pages at each thread's `rip` and `rsp`, which the region may never touch. A trace or a
/// debugger still shows the instruction there, and the function's caller.
fn with_surroundings(session: &mut Session, touched: &[Span]) -> Result<RangeSet<u64>, Error> {
    let next = session.threads()?.into_iter().flat_map(|thread| {
        [(RIP, LONGEST_INSTRUCTION), (RSP, STACK_TOP)].map(|(register, length)| {
            let start = thread.registers.0[register];
            start / PAGE * PAGE..start.saturating_add(length + PAGE - 1) / PAGE * PAGE
        })
    });
    Ok(touched.iter().map(|span| span.range()).chain(next).filter(|it| !it.is_empty()).collect())
}

/// Lists what the source lacks already, and all beyond the `kept` pages that may have been written.
fn write_left_out(
    session: &mut Session,
    mappings: &[Mapping],
    kept: Option<&RangeSet<u64>>,
    out: &mut Output,
) -> Result<(), SliceError> {
    let mut left_out = RangeSet::new();
    if let Some(kept) = kept {
        // Anonymous memory is not searched for written pages: guests reserve terabytes of it.
        left_out =
            written_pages(session.sandbox_id(), mappings.iter().filter(|it| it.source.is_some()));
        let anonymous = mappings.iter().filter(|it| it.source.is_none()).map(|it| it.range.range());
        left_out.extend(anonymous.filter(|range| !range.is_empty()));
        kept.iter().for_each(|pages| left_out.remove(pages.clone()));
    }
    let lacking = session.unwritten()?.into_iter().filter(|it| it.1 == Content::LeftOut);
    left_out.extend(lacking.map(|it| it.0.raw()).filter(|range| !range.is_empty()));
    if !left_out.is_empty() {
        let mut encoded = Vec::new();
        wire::encode(&Vec::from_iter(left_out), &mut encoded);
        for (offset, piece) in (0..).step_by(MAX_PIECE_BYTES).zip(encoded.chunks(MAX_PIECE_BYTES)) {
            out.writer.store_piece(left_out_object(), offset, piece)?;
        }
    }
    Ok(())
}

/// The pages that may differ from what was mapped.
fn written_pages<'a>(
    sandbox: u32,
    mappings: impl IntoIterator<Item = &'a Mapping>,
) -> RangeSet<u64> {
    let list = File::open(format!("/proc/{sandbox}/pagemap")).ok();
    let read = |entries: &mut [u8], at| {
        list.as_ref().and_then(|it| it.read_exact_at(entries, at).ok()).ok_or(())
    };
    // Where the list cannot be read, any page may differ.
    let written = |range| pagemap::written_pages(&range, read).unwrap_or_else(|()| [range].into());
    mappings.into_iter().map(|mapping| mapping.range.range()).flat_map(written).collect()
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
        session.read_mapped(GuestAddr(chunk.start), &mut now)?;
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
