//! Copies of programs and libraries, in the control file.
//!
//! Anyone can overwrite a library while a guest has it mapped. So guests map a copy, and the
//! supervisor stores from that. A page is copied by whoever needs it first, under a lock that the
//! kernel releases if its holder is killed, and it never changes again.
//!
//! A copy is one byte of state for each page, and then the pages.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use linux_raw_sys::general::{F_SETLK, F_SETLKW, F_UNLCK, F_WRLCK};
use pinball_engine::sys::{self, Errno};
use pinball_guest::PAGE;
use serde::{Deserialize, Serialize};

use crate::control::{COPIES, Control};
use crate::files::lock_bytes;

/// No new copy is begun once those of a recording take this much memory.
const MOST_FILLED: u64 = 512 << 20;

const ABSENT: u8 = 0;
const PRESENT: u8 = 1;
/// The supervisor has stored the page straight from the file, so no copy of it can be trusted.
const EXCLUDED: u8 = 2;

/// The start of the control file, and a descriptor for it.
pub type ControlFile<'a> = (&'a Control, i32);

/// The copy of one version of a file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileCopy {
    start: u64,
    /// The size of the file.
    pub size: u64,
}

/// Writes all the bytes, to a part of the file that no guest has been shown.
fn write_at(fd: i32, source: u64, length: u64, position: u64) -> sys::Result<()> {
    let written = sys::write_at(fd, source, length, position)?;
    if written == length { Ok(()) } else { Err(Errno::EFAULT) }
}

impl FileCopy {
    /// The copy with this key. `None` if there is no room, or it would lie past `size_limit`.
    pub fn find_or_make(
        (control, fd): ControlFile,
        key: u64,
        size: u64,
        size_limit: u64,
    ) -> Option<Self> {
        let (slot, [handed_out, filled]) = (control.copies.slot(key)?, &control.copy_bytes);
        let length = Self { start: 0, size }.position_of(size.next_multiple_of(PAGE));
        let mut start = slot.load(Acquire);
        if start == 0 && filled.load(Relaxed) < MOST_FILLED {
            let new = COPIES.start + handed_out.fetch_add(length + PAGE, Relaxed);
            // The byte after the copy makes the file long enough to be mapped.
            (new + length < size_limit)
                .then(|| write_at(fd, sys::input(&0u8), 1, new + length).ok())??;
            start = slot.compare_exchange(0, new, AcqRel, Acquire).err().unwrap_or(new);
        }
        (start != 0 && start + length <= size_limit).then_some(Self { start, size })
    }

    /// Where the control file has an offset of the copied file.
    pub fn position_of(self, offset: u64) -> u64 {
        self.start + self.size.div_ceil(PAGE).next_multiple_of(PAGE) + offset
    }

    fn states(self, fd: i32, offsets: &Range<u64>) -> sys::Result<Vec<u8>> {
        let mut states = alloc::vec![ABSENT; (offsets.end - offsets.start).div_ceil(PAGE) as usize];
        sys::read_at(fd, &mut states, self.start + offsets.start / PAGE).map(|_| states)
    }

    /// Whether the pages at these offsets have been copied.
    pub fn has(self, fd: i32, offsets: &Range<u64>) -> bool {
        self.states(fd, offsets).is_ok_and(|states| states.iter().all(|&it| it == PRESENT))
    }

    /// Calls `work` under the lock, for each run of pages in one state. It returns their new state.
    fn for_each_run(
        self,
        fd: i32,
        offsets: &Range<u64>,
        mut work: impl FnMut(Range<u64>, u8) -> sys::Result<u8>,
    ) -> sys::Result<()> {
        let byte = self.start..self.start + 1;
        lock_bytes(fd, F_SETLKW, F_WRLCK, &byte)?;
        let done = self.states(fd, offsets).and_then(|mut states| {
            let mut start = offsets.start;
            for run in states.chunk_by_mut(|one, next| one == next) {
                let (end, old) = (offsets.end.min(start + run.len() as u64 * PAGE), run[0]);
                run.fill(work(start..end, old)?);
                if run[0] != old {
                    write_at(fd, sys::input(run), run.len() as u64, self.start + start / PAGE)?;
                }
                start = end;
            }
            Ok(())
        });
        lock_bytes(fd, F_SETLK, F_UNLCK, &byte).and(done)
    }

    fn copy_run(
        self,
        (control, fd): ControlFile,
        run: &Range<u64>,
        source: u64,
    ) -> sys::Result<u8> {
        control.copy_bytes[1].fetch_add(run.end - run.start, Relaxed);
        write_at(fd, source, run.end - run.start, self.position_of(run.start)).map(|()| PRESENT)
    }

    /// Makes sure that the copy has the pages at these offsets. The file's are mapped at `source`.
    pub fn fill(self, control: ControlFile, offsets: &Range<u64>, source: u64) -> sys::Result<()> {
        self.for_each_run(control.1, offsets, |run, state| match state {
            ABSENT => self.copy_run(control, &run, source + (run.start - offsets.start)),
            PRESENT => Ok(PRESENT),
            _ => Err(Errno::ENODATA),
        })
    }

    /// Turns bytes that the supervisor has read from the file into those that it must store: where
    /// the copy has a page, that one's. The other pages are added to the copy if `adds`, and are
    /// otherwise kept out of it for good. Returns whether the copy had any of them.
    pub fn reconcile(
        self,
        control: ControlFile,
        offset: u64,
        bytes: &mut [u8],
        adds: bool,
    ) -> sys::Result<bool> {
        let mut had_any = false;
        self.for_each_run(control.1, &(offset..offset + bytes.len() as u64), |run, state| {
            let part = &mut bytes[(run.start - offset) as usize..(run.end - offset) as usize];
            had_any |= state == PRESENT;
            match state {
                PRESENT => {
                    sys::read_at(control.1, part, self.position_of(run.start)).map(|_| PRESENT)
                }
                ABSENT if adds => {
                    Ok(self.copy_run(control, &run, sys::input(part)).unwrap_or(EXCLUDED))
                }
                _ => Ok(EXCLUDED),
            }
        })?;
        Ok(had_any)
    }
}
