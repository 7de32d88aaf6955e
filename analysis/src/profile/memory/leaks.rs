//! Tells what a program can still reach at its end from what it has lost.
//!
//! As in a conservative collector, any aligned word that points into an allocation counts as a
//! pointer. So a stale word can hide a leak. The search leaves out where those are most common: the
//! allocators' own memory, and the dead part of each stack.

use std::ops::Range;

use pinball_format::event::PAGE;
use pinball_replayer::{Error, Frame, GuestAddr, Mapping, Session, Symbols, backtrace};
use rangemap::{RangeMap, RangeSet};

use super::ledger::{Allocation, Ledger};
use crate::allocators;

const WRITE: u8 = 2;
/// The bytes below the stack pointer that a function may use.
const RED_ZONE: u64 = 128;
/// A larger mapping is taken for reserved addresses, and is not searched.
const LARGEST_MAPPING: u64 = 4 << 30;
const WINDOW: u64 = 256 << 10;
/// How deep `exit` is looked for.
const MOST_FRAMES: usize = 32;
/// Stands for the program's variables, where allocations have their indexes.
const ROOT: u32 = u32::MAX;

/// What the run has shown about memory that is no allocation.
#[derive(Default)]
pub struct Landmarks {
    /// What allocators have taken from the kernel.
    pub arenas: RangeSet<u64>,
    /// The zeroed variables of libraries.
    pub zeroed: Vec<Range<u64>>,
    /// What ended threads have left on their stacks.
    pub dead: RangeSet<u64>,
    /// What has been made read-only, and may have been written before.
    pub sealed: RangeSet<u64>,
}

/// Counts all that the ledger holds as reachable or as lost.
pub fn settle(
    ledger: &mut Ledger,
    mut landmarks: Landmarks,
    session: &mut Session,
    symbols: &Symbols,
) -> Result<(), Error> {
    let (held, mappings) = (ledger.held(), session.mappings()?);
    for stack in Vec::from_iter(landmarks.dead.iter().cloned()) {
        landmarks.dead.extend(thread_pointer(session, stack.end)?.map(|end| stack.start..end));
    }
    let mut registers = Vec::new();
    for frame in live_frames(session, symbols)? {
        registers.extend(frame.registers.into_iter().flatten());
        let pointer = frame.stack_pointer();
        let is_main = |it: &&Mapping| it.name == b"[stack]" && it.range.range().contains(&pointer);
        let main = || mappings.iter().find(is_main).map(|it| it.range.start);
        let start = ledger.mapping_at(pointer).or_else(main).unwrap_or(pointer);
        let end = pointer.saturating_sub(if frame.has_called { 0 } else { RED_ZONE });
        // The C library may have given the thread the stack of one that had ended.
        if let Some(earlier) = landmarks.dead.get(&pointer).cloned() {
            landmarks.dead.remove(earlier);
        }
        landmarks.dead.extend((start < end).then_some(start..end));
    }
    let targets = Targets::new(&held);
    let mut pointers =
        Vec::from_iter(registers.iter().filter_map(|&it| Some((ROOT, targets.find(it)?))));
    let mut reader = Reader { session, start: 0, bytes: Vec::new() };
    for (range, &source) in sources(&held, &mappings, &landmarks).iter() {
        reader.for_each_word(range, |word| {
            let is_meant = |&it: &u32| source != ROOT || !is_next_header(held[it as usize], word);
            pointers.extend(targets.find(word).filter(is_meant).map(|target| (source, target)));
        })?;
    }
    for (&(_, allocation), is_reachable) in held.iter().zip(reach(held.len(), pointers)) {
        ledger.settle(allocation, is_reachable);
    }
    Ok(())
}

/// A thread's own variables lie between its stack and glibc's record of it, whose first and third
/// words point to the record itself.
fn thread_pointer(session: &mut Session, stack_pointer: u64) -> Result<Option<u64>, Error> {
    let (start, mut bytes) = (stack_pointer.next_multiple_of(8), vec![0; WINDOW as usize]);
    let length = session.read_memory(GuestAddr(start), &mut bytes)?;
    let mut places = bytes[..length].as_chunks().0.windows(3).zip((start..).step_by(8));
    let is_record = |(words, at): &(&[[u8; 8]], u64)| [words[0], words[2]] == [at.to_le_bytes(); 2];
    Ok(places.find(is_record).map(|(_, at)| at))
}

/// The innermost frame of each thread, or else the one that has called `exit`. The frames of `exit`
/// lie over those that the program has just left, and keep many of their words.
fn live_frames(session: &mut Session, symbols: &Symbols) -> Result<Vec<Frame>, Error> {
    let (mut live, process) = (Vec::new(), session.process());
    for thread in session.threads()?.into_iter().filter(|it| it.task.process == process) {
        let frames = backtrace(session, symbols, &thread.registers, MOST_FRAMES)?;
        let is_exit = |it: &Frame| {
            symbols.locate(it.address()).is_some_and(|it| it.function.name() == "exit")
        };
        let caller = frames.iter().position(is_exit).and_then(|depth| frames.get(depth + 1));
        live.extend(caller.or(frames.first()));
    }
    Ok(live)
}

/// glibc's lists point to the header of a free chunk, which overlaps the block before it.
fn is_next_header((start, allocation): (u64, Allocation), word: u64) -> bool {
    let offset = word - start;
    !allocation.is_mapping
        && offset > 0
        && offset.is_multiple_of(16)
        && offset + 8 >= allocation.size
}

fn range_of(&(start, allocation): &(u64, Allocation)) -> Range<u64> {
    start..start.saturating_add(allocation.size.max(1))
}

/// The memory that can hold pointers, each range with the allocation that it belongs to.
fn sources(
    held: &[(u64, Allocation)],
    mappings: &[Mapping],
    landmarks: &Landmarks,
) -> RangeMap<u64, u32> {
    let mut sources = RangeMap::from_iter([(0..u64::MAX, ROOT)]);
    landmarks.arenas.iter().for_each(|arena| sources.remove(arena.clone()));
    let numbered = held.iter().zip(0..).filter(|(it, _)| it.0 < u64::MAX);
    let (mapped, blocks): (Vec<_>, Vec<_>) = numbered.partition(|(it, _)| it.1.is_mapping);
    sources.extend(mapped.into_iter().map(|(it, index)| (range_of(it), index)));
    let mut searched = RangeSet::new();
    for Mapping { range, protection, name, .. } in mappings {
        let name = String::from_utf8_lossy(name);
        if allocators::is_library(name.rsplit('/').next().unwrap_or_default()) {
            let own = landmarks.zeroed.iter().filter(|it| it.start == range.range().end);
            own.for_each(|zeroed| sources.remove(zeroed.clone()));
        } else if (protection & WRITE != 0 || landmarks.sealed.overlaps(&range.range()))
            && (1..=LARGEST_MAPPING).contains(&range.length)
        {
            searched.insert(range.range());
        }
    }
    let unused = searched.gaps(&(0..u64::MAX)).chain(landmarks.dead.iter().cloned());
    unused.for_each(|range| sources.remove(range));
    sources.extend(blocks.into_iter().map(|(it, index)| (range_of(it), index)));
    sources
}

/// Finds the allocation at an address. A block inside a mapping hides that part of it.
struct Targets(Vec<(Range<u64>, u32)>);

impl Targets {
    fn new(held: &[(u64, Allocation)]) -> Self {
        let ranges = held.iter().map(range_of).zip(0..).filter(|(range, _)| !range.is_empty());
        Self(RangeMap::from_iter(ranges).into_iter().collect())
    }

    #[inline]
    fn find(&self, word: u64) -> Option<u32> {
        self.0.first().filter(|(lowest, _)| lowest.start <= word)?;
        let (range, index) = &self.0[self.0.partition_point(|it| it.0.start <= word) - 1];
        range.contains(&word).then_some(*index)
    }
}

/// Reads rising addresses a window at a time, since each read is a round trip to the sandbox.
struct Reader<'a> {
    session: &'a mut Session,
    start: u64,
    bytes: Vec<u8>,
}

impl Reader<'_> {
    fn for_each_word(
        &mut self,
        range: &Range<u64>,
        mut each: impl FnMut(u64),
    ) -> Result<(), Error> {
        let end = range.end.min(GuestAddr::USER_END.0);
        let mut at = range.start.min(end).next_multiple_of(8);
        while at + 8 <= end {
            if at + 8 > self.start + self.bytes.len() as u64 {
                self.bytes.resize(WINDOW as usize, 0);
                let length = self.session.read_memory(GuestAddr(at), &mut self.bytes)?;
                self.bytes.truncate(length);
                self.start = at;
            }
            let window = &self.bytes[(at - self.start) as usize..];
            let words = window[..window.len().min((end - at) as usize)].as_chunks().0;
            words.iter().for_each(|&word| each(u64::from_le_bytes(word)));
            // A page that the pinball lacks was never used, and holds no pointer to the heap.
            at =
                if words.is_empty() { (at / PAGE + 1) * PAGE } else { at + 8 * words.len() as u64 };
        }
        Ok(())
    }
}

/// Which of so many allocations the pointers lead to from the root.
fn reach(allocations: usize, mut pointers: Vec<(u32, u32)>) -> Vec<bool> {
    pointers.sort_unstable();
    let (mut reached, mut pending) = (vec![false; allocations], vec![ROOT]);
    while let Some(source) = pending.pop() {
        let first = pointers.partition_point(|it| it.0 < source);
        for &(_, target) in pointers[first..].iter().take_while(|it| it.0 == source) {
            pending.extend(
                (!std::mem::replace(&mut reached[target as usize], true)).then_some(target),
            );
        }
    }
    reached
}
