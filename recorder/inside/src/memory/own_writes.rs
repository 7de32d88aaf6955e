//! Updates the shadow of a file that the guest itself writes to with system calls, as LMDB and SQLite do.
//!
//! A replay has those bytes already, so the log only says where. Exactness does not depend on this:
//! whatever differs from the file is still found, and logged in full, when the guest reads it.

use core::ops::Range;
use core::slice::from_raw_parts;

use pinball_engine::Machine;
use pinball_engine::memory::READ;
use pinball_format::event::Kind;
use pinball_guest::{GuestAddr, GuestRange, overlap};
use pinball_link::FileSlot;

use super::alias::{Alias, read_into};
use super::buffers::Vector;
use super::guest::Guest;

/// So many bytes stand for a page. Fewer are no dearer to log in full.
const SAMPLE: usize = 32;

/// A shadowed mapping of a file.
pub struct ShadowedFile {
    range: Range<GuestAddr>,
    alias: Alias,
    /// Where the start of the file would be.
    origin: GuestAddr,
}

impl ShadowedFile {
    #[inline]
    pub fn find(guest: &Guest, file: FileSlot) -> Option<Self> {
        let (range, mapping) = guest.map.around(*guest.shadowed_files.get(&file)?)?;
        let is_its = mapping.is_shadowed() && FileSlot::of(mapping.file) == file;
        let alias = mapping.alias().filter(|_| is_its)?;
        Some(Self { range: range.clone(), alias, origin: mapping.address_of(0) })
    }

    /// The guest has just written a buffer to the file, at `offset`.
    pub fn follow_write(&self, guest: &mut Guest, buffer: Vector, offset: u64) {
        let start = self.origin.wrapping_add(offset);
        let mut rest = overlap(&start.span(buffer.length), &self.range);
        while !rest.is_empty() {
            let chunk = overlap(&rest, &rest.start.page());
            self.copy(guest, &chunk, buffer.start.wrapping_add(chunk.start - start));
            rest.start = chunk.end;
        }
    }

    /// The chunk lies in one page.
    fn copy(&self, guest: &mut Guest, chunk: &Range<GuestAddr>, from: GuestAddr) {
        let Guest { machine: Machine { memory, cpu, .. }, log, .. } = guest;
        let source = from.span(chunk.length());
        if chunk.length() < SAMPLE as u64 || memory.check(&source, READ).is_err() {
            return;
        }
        // SAFETY: the range is readable and private, and no guest code that could change it is running.
        let written = unsafe { from_raw_parts(from.0 as *const u8, chunk.length() as usize) };
        let (Some(own), mut real) = (memory.plain_shadow(&chunk.start.page()), [0; SAMPLE]) else {
            return;
        };
        // The guest has never read a page whose shadow is zeros, and may never do so. The file has
        // other bytes there if the write has gone elsewhere, as with `O_APPEND`.
        if !own.starts_with(&[0; SAMPLE])
            && read_into(self.alias.of(chunk.start), &mut real) == SAMPLE
            && written.starts_with(&real)
        {
            own[chunk.start.page_offset() as usize..][..written.len()].copy_from_slice(written);
            log.event(cpu, Kind::Copy { range: chunk.clone().into(), from: from.0 });
        }
    }
}
