//! One table of descriptors: what the guest's lead to, and the few of ours that it must not see.
//!
//! Threads share a table just when the kernel's threads do. Entries are a cache of `fstat`, except
//! that only we know which of two descriptors for the same file is stdout and which is stderr.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use linux_raw_sys::general as k;
use pinball_engine::sys;
use pinball_format::event::Standard;
use pinball_link::{Descriptors, FileSlot, Identity};

use crate::host::files::{self, Fcntl};
use crate::host::{hidden, procfs};

/// What a descriptor leads to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Unknown,
    /// The recording's stdout or stderr.
    Standard(Standard),
    /// A regular file, on which calls seldom wait for other threads.
    File(FileSlot),
    /// An entry of `/proc` for the process or thread with this id.
    Proc(ProcEntry, u32),
    Other,
}

/// The entries of a process's folder in which the kernel would show the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcEntry {
    Memory,
    Maps,
    DetailedMaps,
    AuxiliaryVector,
    CommandLine,
    Environment,
    Stat,
    Sizes,
    Status,
    Limits,
}

impl ProcEntry {
    pub fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"mem" => Self::Memory,
            b"maps" => Self::Maps,
            b"smaps" => Self::DetailedMaps,
            b"auxv" => Self::AuxiliaryVector,
            b"cmdline" => Self::CommandLine,
            b"environ" => Self::Environment,
            b"stat" => Self::Stat,
            b"statm" => Self::Sizes,
            b"status" => Self::Status,
            b"limits" => Self::Limits,
            _ => return None,
        })
    }
}

const FUSE_DEVICE: u64 = files::device_number(10, 229);

#[derive(Clone)]
pub struct DescriptorTable {
    pub hidden: Descriptors,
    /// A process with other memory uses the same table, so it can change without our seeing it.
    pub is_shared_outside: bool,
    /// It has had a descriptor for serving a FUSE file system.
    pub serves_fuse: bool,
    /// By descriptor: the text of an entry of `/proc`, as it was when its start was last read.
    pub texts: BTreeMap<i32, Vec<u8>>,
    /// By descriptor: the handle of an `io_uring`.
    pub rings: BTreeMap<i32, Rc<()>>,
    targets: Vec<Target>,
    /// See [`Settings::destinations`](pinball_link::Settings::destinations).
    destinations: [Option<Identity>; 2],
}

impl DescriptorTable {
    pub fn new(
        hidden: Descriptors,
        standard: &[(i32, Standard)],
        destinations: [Option<Identity>; 2],
    ) -> Self {
        let (texts, rings, targets) = Default::default();
        let mut table = Self {
            hidden,
            is_shared_outside: false,
            serves_fuse: false,
            texts,
            rings,
            targets,
            destinations,
        };
        standard.iter().for_each(|&(fd, stream)| table.set(fd, Target::Standard(stream)));
        table
    }

    /// The table of a task that has just been given a copy of this one.
    pub fn unshared(&self) -> Self {
        let mut copy = self.clone();
        for fd in (0..self.targets.len() as i32).take_while(|_| self.is_shared_outside) {
            let is_standard = matches!(copy.cached(fd), Target::Standard(_));
            if !is_standard || !matches!(copy.target(fd), Target::Standard(_)) {
                copy.set(fd, Target::Unknown);
            }
        }
        Self { is_shared_outside: false, ..copy }
    }

    pub fn all_hidden(&self) -> [i32; 5] {
        let Descriptors { socket, control, image, program, detach_pipe } = self.hidden;
        [socket, control, image, program, detach_pipe]
    }

    #[inline]
    pub fn is_hidden(&self, fd: i32) -> bool {
        fd >= 0 && self.all_hidden().contains(&fd)
    }

    /// What is known of a descriptor without asking the kernel.
    #[inline]
    pub fn cached(&self, fd: i32) -> Target {
        self.targets.get(fd as usize).copied().unwrap_or_default()
    }

    #[inline]
    pub fn target(&mut self, fd: i32) -> Target {
        match self.cached(fd) {
            known if known != Target::Unknown && !self.is_shared_outside => known,
            _ => self.identify(fd),
        }
    }

    fn identify(&mut self, fd: i32) -> Target {
        let Ok(status) = files::cached_status(fd) else { return Target::Unknown };
        let (identity, mode) = (files::identity(&status), status.st_mode);
        let is_open_for = |stream: Standard| match self.destinations[stream as usize] {
            Some(destination) => destination == identity,
            None => self.cached(fd) == Target::Standard(stream) && mode & k::S_IFMT == k::S_IFCHR,
        };
        let looks_like_proc = status.st_size == 0 && status.st_dev >> 8 & 0xfff == 0;
        let proc_entry = || {
            let entry = looks_like_proc.then(|| procfs::entry_of(fd))??;
            Some(Target::Proc(ProcEntry::named(&entry.name)?, entry.id))
        };
        let target = match self.cached(fd) {
            Target::Standard(stream) if is_open_for(stream) => Target::Standard(stream),
            _ if is_open_for(Standard::Out) => Target::Standard(Standard::Out),
            _ if is_open_for(Standard::Error) => Target::Standard(Standard::Error),
            _ if !files::is_regular(&status) => Target::Other,
            _ => proc_entry().unwrap_or(Target::File(FileSlot::of(identity))),
        };
        self.serves_fuse |= status.st_rdev == FUSE_DEVICE;
        self.set(fd, target);
        target
    }

    pub fn set(&mut self, fd: i32, target: Target) {
        if target != Target::Unknown && fd as usize >= self.targets.len() {
            self.targets.resize(fd as usize + 1, Target::Unknown);
        }
        self.targets.get_mut(fd as usize).into_iter().for_each(|slot| *slot = target);
    }

    pub fn note_duplicated(&mut self, from: i32, to: i32) {
        self.texts.remove(&to);
        match self.rings.get(&from).cloned() {
            Some(ring) => self.rings.insert(to, ring),
            None => self.rings.remove(&to),
        };
        self.set(to, self.cached(from));
    }

    pub fn note_closed(&mut self, closed: RangeInclusive<u32>) {
        self.rings.retain(|&fd, _| !closed.contains(&(fd as u32)));
        self.texts.retain(|&fd, _| !closed.contains(&(fd as u32)));
        let slots = self.targets.iter_mut().take(*closed.end() as usize + 1);
        slots.skip(*closed.start() as usize).for_each(|slot| *slot = Target::Unknown);
    }

    /// Those for stdout and stderr that an `execve` leaves open.
    pub fn standard_after_exec(&self) -> Vec<(i32, Standard)> {
        let standard = |(fd, target): (i32, &Target)| match *target {
            Target::Standard(it) if files::fcntl(fd, Fcntl::GetFd, 0) == Ok(0) => Some((fd, it)),
            _ => None,
        };
        (0..).zip(&self.targets).filter_map(standard).collect()
    }

    /// Frees a number that the guest wants, if it is one of ours. Returns whether it was.
    pub fn vacate(&mut self, fd: i32) -> sys::Result<bool> {
        let Descriptors { socket, control, image, program, detach_pipe } = &mut self.hidden;
        let all = [socket, control, image, program, detach_pipe];
        let Some(ours) = all.into_iter().find(|ours| **ours == fd) else { return Ok(false) };
        *ours = hidden::duplicate(fd)?.keep();
        hidden::make_current(&self.hidden);
        sys::close(fd);
        Ok(true)
    }
}
