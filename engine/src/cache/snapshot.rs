//! The file by which one process hands its translations to the next that runs the same program.
//!
//! A snapshot is the cache's tables as they are, and a list of the guest pages that they cover, in
//! one *group* for each mapped file. Only translations of one group are linked to each other. A later
//! process maps the tables privately, and *confirms* a group when it is about to run one of its
//! pages: by the mapping's tag if the snapshot is from the same run, and else by each page's hash.
//! It can then pass on the tags of the pages that it has hashed, for the processes that follow.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Range;

use linux_raw_sys::general::MAP_PRIVATE;
use pinball_guest::{GuestAddr, PAGE};
use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::metadata::CodePage;
use crate::cpuid::{self, Level};
use crate::layout::{Layout, pages_of};
use crate::memory::{Denied, Memory};
use crate::sys::{self, Errno};
use crate::table::RawTable;

pub(super) const TABLES: usize = 8;
/// The first tables hold code.
const EXECUTABLE_TABLES: usize = 2;

/// The start of the file. The [`SavedPage`]s follow it, and then each table starts on a page.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    table_bytes: [u64; TABLES],
    pages: u64,
}

const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SavedPage {
    pub page: GuestAddr,
    /// The same for all pages of a group.
    pub group: u64,
    /// That of the mapping; [`NO_TAG`] if this run has not seen it.
    pub tag: u64,
    pub hash: u64,
    pub last_fragment: u32,
    pub straddles: u32,
}

pub(super) const NO_TAG: u64 = 0;

impl SavedPage {
    pub fn code(&self) -> CodePage {
        CodePage {
            last_fragment: self.last_fragment,
            straddles: self.straddles != 0,
            hash: Some(self.hash),
        }
    }
}

/// The hash of all guest code that the translations of a page can depend on.
pub(super) fn hash_page(memory: &Memory, page: GuestAddr, code: CodePage) -> Result<u64, Denied> {
    const LONGEST: usize = PAGE as usize + 15;
    let bytes = &mut [0; LONGEST][..if code.straddles { LONGEST } else { PAGE as usize }];
    memory.read(page, bytes).map(|()| XxHash3_64::oneshot(bytes))
}

/// Says that in this run a page with this hash has this tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PageTag {
    pub(super) page: GuestAddr,
    pub(super) hash: u64,
    pub(super) tag: u64,
}

/// Gives pages their tags from a list in the order of addresses.
pub(super) fn apply_tags(pages: &mut [SavedPage], tags: &[PageTag]) {
    for saved in pages {
        let found = tags.binary_search_by_key(&saved.page, |it| it.page).map(|at| tags[at]);
        saved.tag = found.ok().filter(|it| it.hash == saved.hash).map_or(saved.tag, |it| it.tag);
    }
}

/// Where a snapshot was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Provenance {
    /// In this recording or replay, in which a tag always stands for the same bytes.
    ThisRun,
    /// Anywhere.
    EarlierRun,
}

/// An adopted group that this process has not yet been seen to have.
pub(super) struct Unconfirmed {
    pub range: Range<GuestAddr>,
    pub pages: Vec<SavedPage>,
    /// How many of them, from the first, are known not to be hidden.
    pub revealed: usize,
}

/// A code cache that is ready to be written to a file.
pub struct Snapshot<'a> {
    /// The header and the list of pages.
    index: Vec<u8>,
    tables: [Range<u64>; TABLES],
    /// The bytes of its code that can still run.
    pub live_bytes: u64,
    /// It has enough more than the snapshot that was adopted to replace it.
    pub is_better: bool,
    cache: PhantomData<&'a ()>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(
        tables: [&'a mut dyn RawTable; TABLES],
        pages: Vec<SavedPage>,
        live_bytes: u64,
        is_better: bool,
    ) -> Self {
        let tables = tables.map(|table| table.used());
        let table_bytes = tables.each_ref().map(|table| table.end - table.start);
        let header = Header { table_bytes, pages: pages.len() as u64 };
        Self {
            index: [header.as_bytes(), pages.as_bytes()].concat(),
            tables,
            live_bytes,
            is_better,
            cache: PhantomData,
        }
    }

    /// The name for the snapshots of a program on this CPU. Any program can adopt any snapshot, so
    /// the file's name is enough, and a program that has been built again keeps those of its libraries.
    pub fn key(path: &[u8], layout: Layout, level: Level) -> u64 {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        let facts = [layout.low, level as u64, cpuid::host_has_bmi2().into()];
        XxHash3_64::oneshot(&[name, cpuid::vendor().as_bytes(), facts.as_bytes()].concat())
    }

    /// Whether `code_bytes` of translations are enough more than the `known` ones to be saved.
    pub fn is_worthwhile(code_bytes: u64, known: u64) -> bool {
        code_bytes > known + known / 16
    }

    fn parts(&self) -> impl Iterator<Item = Range<u64>> {
        core::iter::once(addresses_of(&self.index)).chain(self.tables.clone())
    }

    /// The room that it takes in a file.
    pub fn size(&self) -> u64 {
        self.parts().map(|part| (part.end - part.start).next_multiple_of(PAGE)).sum()
    }

    /// Writes it to a file, at a multiple of the page size.
    pub fn write(&self, fd: i32, mut offset: u64) -> sys::Result<()> {
        for part in self.parts() {
            write_exactly(fd, &part, offset)?;
            offset += (part.end - part.start).next_multiple_of(PAGE);
        }
        Ok(())
    }

    /// Writes tags into the snapshot in a file, which then counts as one of [`Provenance::ThisRun`].
    /// Processes that do so at once can lose each other's tags, which costs only time.
    pub fn retag(fd: i32, offset: u64, was: Provenance, tags: &[PageTag]) -> sys::Result<()> {
        let (_, mut pages) = read_index(fd, offset, was)?;
        apply_tags(&mut pages, tags);
        write_exactly(fd, &addresses_of(pages.as_bytes()), offset + HEADER_BYTES)
    }
}

/// Maps a snapshot's tables over `tables`, and returns its groups.
///
/// # Safety
/// This same image, with the same layout, must have written the snapshot.
pub(super) unsafe fn map(
    tables: [&mut dyn RawTable; TABLES],
    fd: i32,
    offset: u64,
    provenance: Provenance,
) -> sys::Result<Vec<Unconfirmed>> {
    let (header, saved) = read_index(fd, offset, provenance)?;
    let mut offset = (offset + HEADER_BYTES + saved.as_bytes().len() as u64).next_multiple_of(PAGE);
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
    for saved in saved {
        let Range { start, end } = saved.code().range(saved.page);
        let group = groups.entry(saved.group).or_insert(Unconfirmed {
            range: start..end,
            pages: Vec::new(),
            revealed: 0,
        });
        group.range = group.range.start.min(start)..group.range.end.max(end);
        group.pages.push(saved);
    }
    Ok(groups.into_values().collect())
}

fn read_index(
    fd: i32,
    offset: u64,
    provenance: Provenance,
) -> sys::Result<(Header, Vec<SavedPage>)> {
    let mut header = Header::new_zeroed();
    read_exactly(fd, header.as_mut_bytes(), offset)?;
    let mut pages = alloc::vec![SavedPage::new_zeroed(); header.pages as usize];
    read_exactly(fd, pages.as_mut_bytes(), offset + HEADER_BYTES)?;
    if provenance == Provenance::EarlierRun {
        pages.iter_mut().for_each(|page| page.tag = NO_TAG);
    }
    Ok((header, pages))
}

fn read_exactly(fd: i32, buffer: &mut [u8], offset: u64) -> sys::Result<()> {
    if sys::read_at(fd, buffer, offset)? == buffer.len() { Ok(()) } else { Err(Errno::EINVAL) }
}

fn write_exactly(fd: i32, source: &Range<u64>, offset: u64) -> sys::Result<()> {
    let length = source.end - source.start;
    let written = sys::write_at(fd, source.start, length, offset)?;
    if written == length { Ok(()) } else { Err(Errno::ENOSPC) }
}

fn addresses_of(bytes: &[u8]) -> Range<u64> {
    bytes.as_ptr_range().start as u64..bytes.as_ptr_range().end as u64
}
