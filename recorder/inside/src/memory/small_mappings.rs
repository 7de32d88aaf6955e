//! Saves work for a program that makes many small mappings of data files, and uses each at once.

use alloc::rc::Rc;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_format::event::ObjectId;
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::mapped_file::version_of;

const MOST_BYTES: u64 = 2 * PAGE;
/// After this many have been used in a row, the next are filled without waiting for their faults.
const LEAST_USED: u32 = 16;
/// One in this many still waits, to show whether that goes on.
const MADE_PER_TRIAL: u32 = 32;

#[derive(Default)]
pub struct SmallMappings {
    /// The last mapping that was left hidden, until it is used.
    unused: Option<Range<GuestAddr>>,
    used_in_a_row: u32,
    made: u32,
    /// The descriptor, the version and the path of the last data file that was mapped.
    last_file: Option<(i32, ObjectId, Rc<[u8]>)>,
}

impl SmallMappings {
    /// Whether a new mapping is likely to be used, all of it.
    pub fn predicts_use(&mut self, range: &Range<GuestAddr>) -> bool {
        if range.length() > MOST_BYTES {
            return false;
        } else if self.unused.take().is_some() {
            self.used_in_a_row = 0;
        }
        self.made = (self.made + 1) % MADE_PER_TRIAL;
        let is_likely = self.used_in_a_row >= LEAST_USED && self.made != 0;
        self.unused = (!is_likely).then(|| range.clone());
        is_likely
    }

    /// Takes note of pages that the guest has needed.
    pub fn note_use(&mut self, pages: &Range<GuestAddr>) {
        if self.unused.take_if(|it| pages.contains(&(it.end - 1))).is_some() {
            self.used_in_a_row = self.used_in_a_row.saturating_add(1);
        }
    }

    /// The path of a file, if it is still the last data file that was mapped.
    pub fn known_path(&self, fd: i32, status: &k::stat) -> Option<Rc<[u8]>> {
        let (known, version, path) = self.last_file.as_ref()?;
        (*known == fd && status.st_nlink == 1 && *version == version_of(status))
            .then(|| Rc::clone(path))
    }

    pub fn note_file(&mut self, fd: i32, status: &k::stat, path: Rc<[u8]>) {
        self.last_file = Some((fd, version_of(status), path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_are_filled_ahead_only_while_all_are_used() {
        let (mut small, page) = (SmallMappings::default(), GuestAddr(1 << 30).page());
        let mut predicted = |count, is_used: bool| {
            let make = |_: &u32| {
                small.predicts_use(&page)
                    || is_used && {
                        small.note_use(&page);
                        false
                    }
            };
            (0..count).filter(make).count()
        };
        assert_eq!(predicted(320, false), 0);
        assert_eq!(predicted(320, true), 320 - 16 - 10);
        assert_eq!(predicted(320, false), 31);
    }
}
