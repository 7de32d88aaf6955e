//! A file of which the guest has a snapshot, and the test of whether it has changed since.
//!
//! The test is the file's change time. That misses two things, which have flags here: a change
//! within the time stamp's resolution, and a store through someone's shared mapping of a page that
//! is dirty already.

use alloc::ffi::CString;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general as k;
use pinball_format::event::ObjectId;
use pinball_guest::GuestAddr;
use pinball_link::Identity;
use rangemap::RangeSet;
use zerocopy::IntoBytes;

use crate::host::clock::{self, SECOND};
use crate::host::files::{self, CWD};

/// Within this time after a change, another one can leave the time stamp as it is.
const STAMP_RESOLUTION: i128 = SECOND / 50;
/// Packages put their files here, and replace them by renaming.
const SYSTEM_FOLDERS: [&[u8]; 5] = [b"/usr/", b"/lib", b"/bin/", b"/sbin/", b"/etc/"];

/// A name for a file as it is now.
pub fn version_of(status: &k::stat) -> ObjectId {
    let k::stat { st_dev, st_ino, st_size, st_ctime, st_ctime_nsec, .. } = *status;
    ObjectId::of([st_dev, st_ino, st_size as u64, st_ctime, st_ctime_nsec].as_bytes())
}

pub fn has_just_changed(status: &k::stat) -> bool {
    let changed = i128::from(status.st_ctime) * SECOND + i128::from(status.st_ctime_nsec);
    (clock::nanoseconds(k::CLOCK_REALTIME) - changed).abs() <= STAMP_RESOLUTION
}

pub fn is_read_only(status: &k::stat) -> bool {
    status.st_mode & 0o222 == 0
}

/// What a file is mapped as.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The program that runs. The kernel would let nobody change it, so changes are not followed.
    Program,
    Library,
    Data,
    /// A character device, such as `/dev/zero`, whose private pages have no file to follow.
    Device,
}

pub struct MappedFile {
    pub identity: Identity,
    pub role: Role,
    /// It is root's, and lies in a system folder. Such a file is checked less often.
    pub is_installed: bool,
    /// It is not installed, and its mode lets someone write to it.
    pub is_meant_to_change: bool,
    /// It may have dirty pages, which can change without its time stamp doing so.
    pub may_be_dirty: bool,
    /// It is known to differ from what it was when it was mapped.
    pub has_changed: Cell<bool>,
    /// Somebody is writing to it, or we cannot tell: every check counts as a change.
    pub is_volatile: Cell<bool>,
    /// The kernel may be reading the guest's pages for another thread, so they must not be hidden.
    pub is_pinned: Cell<bool>,
    /// Where the guest has its pages. This can include addresses that have been unmapped since.
    pub revealed: RefCell<RangeSet<GuestAddr>>,
    /// The address at which the comparison of its pages goes on.
    pub next_compared: Cell<GuestAddr>,
    /// How many more checks are cheaper than hiding its pages and revealing them again.
    pub checks_left: Cell<u64>,
    /// It has been among the files that are checked each time.
    pub was_eager: Cell<bool>,
    /// It is among the files that take turns to be checked.
    pub is_paced: Cell<bool>,
    path: CString,
    version: Cell<ObjectId>,
    has_just_changed: Cell<bool>,
}

/// What the time stamp says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stamp {
    Same,
    /// The file has changed, or may have.
    Changed,
    /// Its path no longer leads to it.
    Unreachable,
}

impl MappedFile {
    pub fn new(path: &[u8], status: &k::stat, role: Role, may_be_dirty: bool) -> Self {
        let is_installed = status.st_uid == 0
            && status.st_mode & (k::S_IWGRP | k::S_IWOTH) == 0
            && SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
        let has_just_changed = has_just_changed(status);
        Self {
            identity: files::identity(status),
            role,
            is_installed,
            is_meant_to_change: !is_installed && !is_read_only(status),
            may_be_dirty: may_be_dirty || has_just_changed,
            has_changed: false.into(),
            is_volatile: (role == Role::Data && !files::is_regular(status)).into(),
            is_pinned: false.into(),
            revealed: RefCell::default(),
            next_compared: Cell::default(),
            checks_left: Cell::default(),
            was_eager: false.into(),
            is_paced: false.into(),
            path: files::c_string(path),
            version: version_of(status).into(),
            has_just_changed: has_just_changed.into(),
        }
    }

    /// A data file that no path leads to.
    pub fn unreachable(identity: Identity) -> Self {
        // SAFETY: the structure is all integers.
        let status: k::stat = unsafe { core::mem::zeroed() };
        Self { identity, ..Self::new(b"", &status, Role::Data, true) }
    }

    /// Compares the file's time stamp with the last one that we saw.
    pub fn check_stamp(&self) -> Stamp {
        let found = files::status_at(CWD, &self.path, 0).ok();
        let Some(status) = found.filter(|it| files::identity(it) == self.identity) else {
            return Stamp::Unreachable;
        };
        let was_unsure = self.has_just_changed.get();
        let version = version_of(&status);
        let differs = self.version.replace(version) != version;
        if differs {
            self.note_change();
        }
        if differs || was_unsure {
            self.has_just_changed.set(has_just_changed(&status));
            return Stamp::Changed;
        }
        Stamp::Same
    }

    /// A data file that has changed once is likely to go on changing, perhaps through a mapping.
    pub fn note_change(&self) {
        self.has_changed.set(true);
        self.is_volatile.set(self.role == Role::Data);
    }

    /// Whether its pages may be hidden, to be compared with the file when they are next used. Code
    /// would have to be translated again.
    pub fn can_be_hidden(&self) -> bool {
        self.role == Role::Data && !self.is_pinned.get()
    }
}
