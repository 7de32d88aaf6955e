//! Which pages of private memory a process has written.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::PAGE;

/// Bits of an entry: in memory or in swap; a file's page, or a guard with no contents.
const IN_USE: u64 = 3 << 62;
const NOT_WRITTEN: u64 = 1 << 61 | 1 << 58;
const AT_ONCE: u64 = 1 << 14;

/// The runs of such pages in `range`. `read` fills a buffer from an offset of `/proc/PID/pagemap`.
pub fn written_pages<E>(
    range: &Range<u64>,
    mut read: impl FnMut(&mut [u8], u64) -> Result<(), E>,
) -> Result<Vec<Range<u64>>, E> {
    let (mut written, end) = (Vec::<Range<u64>>::new(), range.end / PAGE);
    let mut entries = alloc::vec![[0; 8]; AT_ONCE.min(end - range.start / PAGE) as usize];
    for first in (range.start / PAGE..end).step_by(AT_ONCE as usize) {
        let entries = &mut entries[..AT_ONCE.min(end - first) as usize];
        read(entries.as_flattened_mut(), 8 * first)?;
        for (page, entry) in (first..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
            match written.last_mut() {
                _ if entry & IN_USE == 0 || entry & NOT_WRITTEN != 0 => {}
                Some(run) if run.end == page * PAGE => run.end += PAGE,
                _ => written.push(page * PAGE..(page + 1) * PAGE),
            }
        }
    }
    Ok(written)
}
