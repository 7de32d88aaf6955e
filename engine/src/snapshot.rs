//! Hands translations from one process to the next that runs the same program.
//!
//! A snapshot is the cache's tables as they are, and a list of the guest pages that they cover, each
//! with the tag of its contents. A later process maps the tables privately. It trusts the pages of a
//! tag once it is about to run one of them and finds the same tag at the same addresses.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::MAP_PRIVATE;

use crate::Machine;
use crate::cache::CodePage;
use crate::layout::{PAGE, pages_of};
use crate::sys::{self, Errno};

/// Translated pages that this process has not yet been seen to have.
pub(crate) struct Unconfirmed {
    range: Range<u64>,
    tag: u64,
    pages: Vec<(u64, CodePage)>,
}

const TABLES: usize = 7;
/// The first tables hold code.
const EXECUTABLE_TABLES: usize = 2;

/// What is to be written, one part after the other, each starting on a page.
pub struct Snapshot {
    /// The bytes in each table, then the number of pages, then three words for each page.
    index: Vec<u64>,
    tables: [Range<u64>; TABLES],
}

impl Snapshot {
    /// Whether `code_bytes` of translations are enough more than the `known` ones to be saved.
    pub fn is_worthwhile(code_bytes: u64, known: u64) -> bool {
        code_bytes > known + known / 16
    }

    /// The ranges of memory to write.
    pub fn parts(&self) -> impl Iterator<Item = Range<u64>> {
        let index = self.index.as_ptr_range();
        core::iter::once(index.start as u64..index.end as u64).chain(self.tables.clone())
    }

    /// The room that they take.
    pub fn size(&self) -> u64 {
        self.parts().map(|part| (part.end - part.start).next_multiple_of(PAGE)).sum()
    }

    /// Writes them to a file, at a multiple of the page size.
    pub fn write(&self, fd: i32, mut offset: u64) -> sys::Result<()> {
        for part in self.parts() {
            let length = part.end - part.start;
            // SAFETY: the kernel only reads.
            if unsafe { sys::call(sys::Sysno::pwrite64, [fd as u64, part.start, length, offset]) }?
                != length
            {
                return Err(Errno::ENOSPC);
            }
            offset += length.next_multiple_of(PAGE);
        }
        Ok(())
    }
}

impl Machine {
    /// The bytes of code in the cache: a measure of what a snapshot would save.
    pub fn translated_bytes(&self) -> u64 {
        self.cache.code.len() as u64
    }

    /// Drops the translations that only this process can use, and describes the rest. The result
    /// is valid until the guest runs again.
    pub fn snapshot(&mut self) -> Snapshot {
        while let Some(range) = self.memory.changed.pop() {
            self.cache.invalidate(&range);
        }
        for entry in core::mem::take(&mut self.cache.foreign_links) {
            self.cache.unlink_incoming(entry);
        }
        let mut listed = Vec::new();
        for (page, code) in self.cache.pages.clone() {
            match self.memory.origin(page) {
                Some((range, &tag)) if range.end >= last_byte(page, code) => {
                    listed.push((page, code, tag))
                }
                _ => self.cache.invalidate_page(page),
            }
        }
        for group in &self.cache.unconfirmed {
            listed.extend(group.pages.iter().map(|&(page, code)| (page, code, group.tag)));
        }
        let tables = self.cache.tables().map(|table| table.used());
        let mut index: Vec<u64> = tables.iter().map(|table| table.end - table.start).collect();
        index.push(listed.len() as u64);
        for (page, code, tag) in listed {
            index.extend([
                page,
                u64::from(code.last_fragment) << 1 | u64::from(code.straddles),
                tag,
            ]);
        }
        Snapshot { index, tables }
    }

    /// Replaces an empty cache by a snapshot that this same image, with the same layout, wrote.
    pub fn adopt(&mut self, fd: i32, offset: u64) -> sys::Result<()> {
        let adopted = self.map_snapshot(fd, offset);
        if adopted.is_err() {
            self.flush();
        }
        adopted
    }

    fn map_snapshot(&mut self, fd: i32, mut offset: u64) -> sys::Result<()> {
        let head = read_words(fd, offset, TABLES + 1)?;
        let listed = read_words(fd, offset + 8 * head.len() as u64, 3 * head[TABLES] as usize)?;
        offset += (8 * (head.len() + listed.len()) as u64).next_multiple_of(PAGE);
        for (number, (table, &bytes)) in self.cache.tables().into_iter().zip(&head).enumerate() {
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
        for &[page, packed, tag] in listed.as_chunks().0 {
            let code = CodePage { last_fragment: (packed >> 1) as u32, straddles: packed & 1 != 0 };
            let group = groups.entry(tag).or_insert(Unconfirmed {
                range: page..page,
                tag,
                pages: Vec::new(),
            });
            group.range = group.range.start.min(page)..group.range.end.max(last_byte(page, code));
            group.pages.push((page, code));
        }
        self.cache.unconfirmed = groups.into_values().collect();
        Ok(())
    }

    /// Keeps or drops the adopted translations around `pc`.
    #[inline]
    pub(crate) fn confirm(&mut self, pc: u64) {
        while let Some(at) =
            self.cache.unconfirmed.iter().position(|group| group.range.contains(&pc))
        {
            let Unconfirmed { range, tag, pages } = self.cache.unconfirmed.swap_remove(at);
            match self.memory.origin(range.start) {
                Some((here, &found)) if found == tag && here.end >= range.end => {
                    self.cache.pages.extend(pages)
                }
                _ => pages.into_iter().for_each(|(_, page)| self.cache.close_page(page)),
            }
        }
    }
}

/// The end of what the fragments of a page may have read.
fn last_byte(page: u64, code: CodePage) -> u64 {
    page + PAGE + u64::from(code.straddles)
}

fn read_words(fd: i32, offset: u64, count: usize) -> sys::Result<Vec<u64>> {
    let mut bytes = alloc::vec![0; 8 * count];
    if sys::read_at(fd, &mut bytes, offset)? != bytes.len() {
        return Err(Errno::EINVAL);
    }
    Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
}
