//! What the guest's descriptors lead to, and the few of ours that it must not see.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::Standard;
use pinball_link as link;

use crate::calls::{Call, Outcome, Reply};
use crate::kernel::{self, Fd};
use crate::limits::Lifted;
use crate::log::SOCKET;
use crate::task::Task;

/// What a descriptor leads to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Unknown,
    /// The recording's stdout or stderr.
    Standard(Standard),
    /// A regular file, on which calls do not wait for other threads.
    File,
    /// One whose mappings are ready for it to be written.
    WrittenFile,
    /// `/proc/PID/mem`, of this process or of another.
    Memory {
        is_own: bool,
    },
    Other,
}

#[derive(Clone)]
pub struct Descriptors {
    pub hidden: link::Descriptors,
    targets: Vec<Target>,
}

/// A copy of a descriptor that survives `execve`, at a number that the guest is unlikely to want.
pub fn duplicate_high(fd: i32) -> sys::Result<Fd> {
    let _lifted = Lifted::new();
    let [high, any] = link::places::hidden_descriptors(kernel::limit(k::RLIMIT_NOFILE)[0]);
    let copy = |least: u64| kernel::plain(Sysno::fcntl, [fd as u64, k::F_DUPFD.into(), least]);
    copy(high).or_else(|_| copy(any)).map(|copy| Fd(copy as i32))
}

impl Descriptors {
    pub fn new(hidden: link::Descriptors, standard: &[(i32, Standard)]) -> Self {
        let mut descriptors = Self { hidden, targets: Vec::new() };
        standard.iter().for_each(|&(fd, stream)| descriptors.set(fd, Target::Standard(stream)));
        descriptors
    }

    pub fn all_hidden(&self) -> [i32; 5] {
        let link::Descriptors { socket, control, image, program, lifeline } = self.hidden;
        [socket, control, image, program, lifeline]
    }

    #[inline]
    pub fn is_hidden(&self, fd: i32) -> bool {
        self.all_hidden().contains(&fd)
    }

    #[inline]
    fn get(&self, fd: i32) -> Target {
        self.targets.get(fd as usize).copied().unwrap_or_default()
    }

    pub fn set(&mut self, fd: i32, target: Target) {
        if target != Target::Unknown && fd as usize >= self.targets.len() {
            self.targets.resize(fd as usize + 1, Target::Unknown);
        }
        self.targets.get_mut(fd as usize).into_iter().for_each(|slot| *slot = target);
    }

    /// After a new mapping of a file, each descriptor must be looked at again before a write.
    pub fn forget_writes(&mut self) {
        self.targets
            .iter_mut()
            .filter(|it| **it == Target::WrittenFile)
            .for_each(|it| *it = Target::File);
    }

    /// Those for stdout and stderr that an `execve` leaves open.
    pub fn lasting_standard(&self) -> Vec<(i32, Standard)> {
        let lasts =
            |fd: usize| kernel::plain(Sysno::fcntl, [fd as u64, k::F_GETFD.into()]) == Ok(0);
        let standard = |(fd, target): (usize, &Target)| match *target {
            Target::Standard(stream) if lasts(fd) => Some((fd as i32, stream)),
            _ => None,
        };
        self.targets.iter().enumerate().filter_map(standard).collect()
    }

    /// Frees a number that the guest wants, if it is one of ours.
    fn make_way(&mut self, fd: i32) -> sys::Result<()> {
        let link::Descriptors { socket, control, image, program, lifeline } = &mut self.hidden;
        let found =
            [socket, control, image, program, lifeline].into_iter().find(|ours| **ours == fd);
        if let Some(ours) = found {
            *ours = duplicate_high(fd)?.keep();
            SOCKET.store(self.hidden.socket, Relaxed);
            sys::close(fd);
        }
        Ok(())
    }
}

impl Task {
    #[inline]
    pub fn target_of(&mut self, fd: i32) -> Target {
        match self.process.descriptors.get(fd) {
            Target::Unknown => self.identify(fd),
            known => known,
        }
    }

    fn identify(&mut self, fd: i32) -> Target {
        let Ok(status) = kernel::status(fd) else { return Target::Unknown };
        let identity = Some(kernel::identity(&status));
        let target = match self.recorder.settings.destinations {
            [out, _] if out == identity => Target::Standard(Standard::Out),
            [_, error] if error == identity => Target::Standard(Standard::Error),
            _ if !kernel::is_regular(&status) => Target::Other,
            _ if status.st_size == 0 && status.st_mode & 0o777 == 0o600 => {
                match crate::procfs::entry_of(fd) {
                    Some((is_own, name)) if name == b"mem" => Target::Memory { is_own },
                    _ => Target::File,
                }
            }
            _ => Target::File,
        };
        self.process.descriptors.set(fd, target);
        target
    }

    /// Must come before the guest changes a file that it may have mapped.
    #[inline]
    pub fn prepare_to_write(&mut self, fd: i32) {
        if self.target_of(fd) == Target::File {
            if self.recorder.space.has_copies()
                && let Ok(status) = kernel::status(fd)
            {
                self.recorder.enliven(kernel::identity(&status));
            }
            self.process.descriptors.set(fd, Target::WrittenFile);
        }
    }
}

pub fn close(task: &mut Task, call: &Call) -> Reply {
    task.perform(call).inspect(|outcome| {
        if matches!(outcome, Outcome::Returned(_)) {
            task.process.descriptors.set(call.arguments[0] as i32, Target::Unknown);
        }
    })
}

pub fn close_range(task: &mut Task, call: &Call) -> Reply {
    const ONLY_ON_EXEC: u64 = 4;
    let [first, last, flags] = [0, 1, 2].map(|at| u64::from(call.arguments[at] as u32));
    if first > last {
        return Err(Errno::EINVAL);
    }
    let descriptors = &mut task.process.descriptors;
    let mut ends = descriptors.all_hidden().map(|fd| fd as u64).to_vec();
    ends.retain(|fd| (first..=last).contains(fd));
    ends.sort_unstable();
    let mut next = first;
    for end in ends.into_iter().chain([last + 1]) {
        if next < end {
            kernel::plain(Sysno::close_range, [next, end - 1, flags])?;
        }
        next = end + 1;
    }
    if flags & ONLY_ON_EXEC == 0 {
        descriptors
            .targets
            .iter_mut()
            .take(last as usize + 1)
            .skip(first as usize)
            .for_each(|it| *it = Target::Unknown);
    }
    Ok(Outcome::ZERO)
}

/// `dup`, `dup2`, `dup3`, and `fcntl` when it does the same.
pub fn duplicate(task: &mut Task, call: &Call) -> Reply {
    let [from, to, ..] = call.arguments.map(|fd| fd as i32);
    if matches!(call.row.number, Sysno::dup2 | Sysno::dup3) {
        task.process.descriptors.make_way(to)?;
    }
    task.perform(call).inspect(|outcome| {
        if let Outcome::Returned(copy @ 0..) = *outcome {
            let descriptors = &mut task.process.descriptors;
            descriptors.set(copy as i32, descriptors.get(from));
        }
    })
}
