//! Which mapped files are to be checked for changes, and when.
//!
//! A guest can learn that a file has changed only through a system call, a signal or shared memory.
//! A data file whose pages are in use is checked after each of those. Libraries, installed files
//! and read-only files are too many for that, so they are checked as often as a small share of the time allows, and at
//! once when a recorded process has written to a library.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Acquire;

use linux_raw_sys::general as k;
use pinball_format::event::ObjectId;
use pinball_link::{Control, Identity};

use super::mapped_file::{MappedFile, Role, version_of};
use crate::host::clock::cycles;
use crate::host::files;

/// Revealing a run of pages again costs about as much as this many checks, and so many for each page.
const CHECKS_PER_RUN: u64 = 10;
const CHECKS_PER_PAGE: u64 = 2;
/// After this many files in a row that were not needed again once hidden, a new one is hidden at once.
const LEAST_USED_ONCE: u32 = 32;
/// Time that has not been used for checks is saved up to this many cycles, about 30 ms.
const MOST_SAVED: u64 = 1 << 26;
const MOST_AT_ONCE: usize = 64;
/// One for the user's files, and one for the installed ones.
pub const PACED_LISTS: usize = 2;

/// Files that take turns to be checked.
struct Paced {
    files: VecDeque<Weak<MappedFile>>,
    /// The checks take one part in this many of the time.
    ratio: u64,
    /// The time stamp counter before which no check is due.
    due: u64,
}

impl Paced {
    /// Moves the next files to the back, and returns them.
    fn take(&mut self) -> Vec<Rc<MappedFile>> {
        let taken: Vec<_> = self.files.drain(..MOST_AT_ONCE.min(self.files.len())).collect();
        let alive: Vec<_> = taken.iter().filter_map(Weak::upgrade).collect();
        self.files.extend(alive.iter().map(Rc::downgrade));
        alive
    }
}

pub struct WatchList {
    all: BTreeMap<(Identity, ObjectId, Role), Weak<MappedFile>>,
    /// The size at which `all` is next rid of files that are no longer mapped.
    prune_at: usize,
    eager: Vec<Weak<MappedFile>>,
    /// How many files have joined that list since one came back to it.
    used_once: u32,
    paced: [Paced; PACED_LISTS],
    /// The value of [`Control::library_writes`] at the last check.
    library_writes: u64,
}

/// Files whose check is due.
pub struct Due {
    pub files: Vec<Rc<MappedFile>>,
    list: usize,
    since: u64,
}

impl WatchList {
    pub fn new(control: &Control) -> Self {
        let paced = |ratio, due| Paced { files: VecDeque::new(), ratio, due };
        Self {
            all: BTreeMap::new(),
            prune_at: 0,
            eager: Vec::new(),
            used_once: 0,
            paced: [paced(32, 0), paced(128, cycles())],
            library_writes: control.library_writes.load(Acquire),
        }
    }

    /// The entry for a file as it is now. `make` is called if there is none.
    pub fn find_or_add(
        &mut self,
        status: &k::stat,
        role: Role,
        make: impl FnOnce() -> MappedFile,
    ) -> Rc<MappedFile> {
        let key = (files::identity(status), version_of(status), role);
        if let Some(known) = self.all.get(&key).and_then(Weak::upgrade) {
            return known;
        } else if self.all.len() >= self.prune_at {
            self.all.retain(|_, file| file.strong_count() != 0);
            self.prune_at = 2 * self.all.len() + 16;
        }
        let file = Rc::new(make());
        self.all.insert(key, Rc::downgrade(&file));
        if role == Role::Library || role == Role::Data && !file.is_meant_to_change {
            self.pace(&file);
        }
        file
    }

    /// Whether the guest may have a snapshot of a file.
    pub fn has(&self, file: Identity) -> bool {
        let later = self.all.range((file, ObjectId(0), Role::Program)..);
        later.take_while(|(key, _)| key.0 == file).any(|(_, it)| it.strong_count() != 0)
    }

    /// Has a file take turns with the others that are checked when there is time.
    pub fn pace(&mut self, file: &Rc<MappedFile>) {
        if !file.is_paced.replace(true) {
            self.paced[usize::from(file.is_installed)].files.push_back(Rc::downgrade(file));
        }
    }

    /// Notes that the guest has been given more pages of a file.
    pub fn note_revealed(&mut self, file: &Rc<MappedFile>, pages: u64) {
        if file.role == Role::Data && (file.is_meant_to_change || file.is_volatile.get()) {
            let (left, mut checks) =
                (file.checks_left.get(), CHECKS_PER_RUN + pages * CHECKS_PER_PAGE);
            if left == 0 {
                self.eager.push(Rc::downgrade(file));
                let is_back = file.was_eager.replace(true);
                self.used_once = if is_back { 0 } else { self.used_once.saturating_add(1) };
                if self.used_once > LEAST_USED_ONCE && file.can_be_hidden() {
                    checks = 1;
                }
            }
            file.checks_left.set(left + checks);
        }
    }

    #[inline]
    pub fn has_eager(&self) -> bool {
        !self.eager.is_empty()
    }

    /// The files that are checked each time. One whose `checks_left` is then 0 has left the list.
    pub fn take_eager(&mut self) -> Vec<Rc<MappedFile>> {
        let files: Vec<_> = self.eager.iter().filter_map(Weak::upgrade).collect();
        files.iter().for_each(|file| file.checks_left.update(|left| left - 1));
        self.eager.retain(|file| file.upgrade().is_some_and(|it| it.checks_left.get() != 0));
        files
    }

    #[inline]
    pub fn is_due(&self, control: &Control, now: u64) -> bool {
        self.paced.iter().any(|list| now >= list.due && !list.files.is_empty())
            || control.library_writes.load(Acquire) != self.library_writes
    }

    /// The libraries that a recorded process may have written to since the last call.
    pub fn take_written(&mut self, control: &Control) -> Vec<Rc<MappedFile>> {
        let writes = control.library_writes.load(Acquire);
        if core::mem::replace(&mut self.library_writes, writes) == writes {
            return Vec::new();
        }
        let all = self.paced.iter().flat_map(|list| &list.files).filter_map(Weak::upgrade);
        all.filter(|file| control.file_flags(file.identity).was_written()).collect()
    }

    /// The next files of one of the [`PACED_LISTS`], if their check is due. [`Self::charge`] must follow.
    pub fn take_due(&mut self, list: usize) -> Option<Due> {
        let (paced, since) = (&mut self.paced[list], cycles());
        (since >= paced.due).then(|| Due { files: paced.take(), list, since })
    }

    /// Puts the next check of a list off by a multiple of the time that this one took.
    pub fn charge(&mut self, due: &Due) {
        let list = &mut self.paced[due.list];
        // A check that was preempted must not stop all others for long.
        let took = cycles().wrapping_sub(due.since).min(MOST_SAVED / list.ratio);
        list.due = list.due.max(due.since.saturating_sub(MOST_SAVED)) + took * list.ratio;
    }
}
