//! The file by which one process hands its translations to the next that runs the same program.
//!
//! A snapshot is the cache's tables as they are, and a list of the guest pages that they cover, each
//! with the tag of its contents. A later process maps the tables privately. It trusts the pages of a
//! tag once it is about to run one of them and finds the same tag at the same addresses.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Range;

use linux_raw_sys::general::MAP_PRIVATE;
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::metadata::CodePage;
use crate::layout::pages_of;
use crate::sys::{self, Errno};
use crate::table::RawTable;

const TABLES: usize = 7;
/// The first tables hold code.
const EXECUTABLE_TABLES: usize = 2;

/// The start of the file. The [`SavedPage`]s follow it, and then each table starts on a page.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    table_bytes: [u64; TABLES],
    pages: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SavedPage {
    page: GuestAddr,
    last_fragment: u32,
    straddles: u32,
    tag: u64,
}

impl SavedPage {
    pub fn new(page: GuestAddr, code: CodePage, tag: u64) -> Self {
        Self { page, last_fragment: code.last_fragment, straddles: code.straddles.into(), tag }
    }
}

/// Adopted pages of one tag, which this process has not yet been seen to have.
pub(super) struct Unconfirmed {
    pub range: Range<GuestAddr>,
    pub tag: u64,
    pub pages: Vec<(GuestAddr, CodePage)>,
}

impl Unconfirmed {
    pub fn saved_pages(&self) -> impl Iterator<Item = SavedPage> {
        self.pages.iter().map(|&(page, code)| SavedPage::new(page, code, self.tag))
    }
}

/// A code cache that is ready to be written to a file.
pub struct Snapshot<'a> {
    /// The header and the list of pages.
    index: Vec<u8>,
    tables: [Range<u64>; TABLES],
    cache: PhantomData<&'a ()>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(tables: [&'a mut dyn RawTable; TABLES], pages: Vec<SavedPage>) -> Self {
        let tables = tables.map(|table| table.used());
        let table_bytes = tables.each_ref().map(|table| table.end - table.start);
        let header = Header { table_bytes, pages: pages.len() as u64 };
        Self { index: [header.as_bytes(), pages.as_bytes()].concat(), tables, cache: PhantomData }
    }

    /// Whether `code_bytes` of translations are enough more than the `known` ones to be saved.
    pub fn is_worthwhile(code_bytes: u64, known: u64) -> bool {
        code_bytes > known + known / 16
    }

    fn parts(&self) -> impl Iterator<Item = Range<u64>> {
        let index = self.index.as_ptr_range();
        core::iter::once(index.start as u64..index.end as u64).chain(self.tables.clone())
    }

    /// The room that it takes in a file.
    pub fn size(&self) -> u64 {
        self.parts().map(|part| (part.end - part.start).next_multiple_of(PAGE)).sum()
    }

    /// Writes it to a file, at a multiple of the page size.
    pub fn write(&self, fd: i32, mut offset: u64) -> sys::Result<()> {
        for part in self.parts() {
            let length = part.end - part.start;
            let arguments = [fd as u64, part.start, length, offset];
            // SAFETY: the kernel only reads.
            if unsafe { sys::call(sys::Sysno::pwrite64, arguments) }? != length {
                return Err(Errno::ENOSPC);
            }
            offset += length.next_multiple_of(PAGE);
        }
        Ok(())
    }
}

/// Maps a snapshot's tables over `tables`, and returns its pages by tag.
///
/// # Safety
/// This same image, with the same layout, must have written the snapshot.
pub(super) unsafe fn map(
    tables: [&mut dyn RawTable; TABLES],
    fd: i32,
    mut offset: u64,
) -> sys::Result<Vec<Unconfirmed>> {
    let mut header = Header::new_zeroed();
    read_exactly(fd, header.as_mut_bytes(), &mut offset)?;
    let mut saved = alloc::vec![SavedPage::new_zeroed(); header.pages as usize];
    read_exactly(fd, saved.as_mut_bytes(), &mut offset)?;
    offset = offset.next_multiple_of(PAGE);
    for (number, (table, bytes)) in tables.into_iter().zip(header.table_bytes).enumerate() {
        if !table.set_used(bytes) {
            return Err(Errno::EINVAL);
        }
        let range = pages_of(&table.used());
        let protection = if number < EXECUTABLE_TABLES { 7 } else { sys::READ_WRITE };
        // SAFETY: the range is the table's own, and no translated code is running.
        unsafe { sys::map_over(&range, protection, MAP_PRIVATE, Some((fd, offset))) }?;
        offset += range.end - range.start;
    }
    let mut groups = BTreeMap::new();
    for SavedPage { page, last_fragment, straddles, tag } in saved {
        let code = CodePage { last_fragment, straddles: straddles != 0 };
        let empty = Unconfirmed { range: page..page, tag, pages: Vec::new() };
        let group = groups.entry(tag).or_insert(empty);
        group.range = group.range.start.min(page)..group.range.end.max(code.end(page));
        group.pages.push((page, code));
    }
    Ok(groups.into_values().collect())
}

fn read_exactly(fd: i32, buffer: &mut [u8], offset: &mut u64) -> sys::Result<()> {
    if sys::read_at(fd, buffer, *offset)? != buffer.len() {
        return Err(Errno::EINVAL);
    }
    *offset += buffer.len() as u64;
    Ok(())
}
