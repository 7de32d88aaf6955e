//! Which file each descriptor of a recorded process is.
//!
//! A log has each system call's path as the program spelled it, so each process's directory and
//! descriptors are followed. A path that stays relative is so to the directory of the run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{AT_FDCWD, F_DUPFD, F_DUPFD_CLOEXEC, O_RDONLY, O_TRUNC, O_WRONLY};
use pinball_format::event::{Kind, Outcome, Syscall};
use pinball_format::{Pinball, Problem, Tracker};
use rustc_hash::FxHashMap;
use syscalls::x86_64::Sysno;

pub const STDIN: &str = "/dev/stdin";
/// A shell gives `<(command)` a descriptor above this one. Those below are mostly the program's.
const LAST_ORDINARY_DESCRIPTOR: i32 = 9;

#[derive(Clone, Default)]
pub struct Descriptors {
    directory: PathBuf,
    /// What each descriptor is, if it is no longer the inherited one: `None` unless it is a path.
    descriptors: FxHashMap<i32, Option<PathBuf>>,
}

/// Shows every event, with the count after it and its process's descriptors before it.
pub fn for_each_event(
    log: &Pinball,
    mut visit: impl FnMut(&Tracker, &Descriptors, &Kind),
) -> Result<(), Problem> {
    let mut processes = FxHashMap::<u32, Descriptors>::default();
    // A parent's stream comes before those of its children.
    for &stream in log.streams() {
        let (mut events, mut tracker) = (log.events(stream)?, Tracker::default());
        while let Some(event) = events.next_event()? {
            tracker.follow(&event);
            let current = tracker.task().process;
            let process = processes.entry(current).or_default();
            visit(&tracker, process, &event.kind);
            let child = match event.kind {
                Kind::Fork { process } => process,
                Kind::Birth { task, .. } if task.process != current => task.process,
                Kind::Syscall(ref call) => {
                    process.follow(call);
                    continue;
                }
                _ => continue,
            };
            let inherited = process.clone();
            processes.insert(child, inherited);
        }
    }
    Ok(())
}

pub fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// The descriptor that a call reads or maps.
pub fn source_of(call: &Syscall) -> Option<i32> {
    use Sysno::*;
    let argument = match Sysno::new(call.number as usize)? {
        read | readv | pread64 | preadv | preadv2 | recvfrom | recvmsg | splice
        | copy_file_range => 0,
        sendfile => 1,
        mmap if call.arguments[3] as i32 & libc::MAP_ANONYMOUS == 0 => 4,
        _ => return None,
    };
    Some(call.arguments[argument] as i32)
}

impl Descriptors {
    pub fn path_of(&self, descriptor: i32) -> Option<PathBuf> {
        match (self.descriptors.get(&descriptor), descriptor) {
            (Some(known), _) => known.clone(),
            (None, libc::AT_FDCWD) => Some(self.directory.clone()),
            (None, 0) => Some(STDIN.into()),
            (None, ..=LAST_ORDINARY_DESCRIPTOR) => None,
            (None, _) => Some(format!("/dev/fd/{descriptor}").into()),
        }
    }

    /// `path` as a call with the directory descriptor `at` means it.
    pub fn resolve(&self, at: i32, path: &[u8]) -> Option<PathBuf> {
        let path = Some(as_path(path)).filter(|path| !path.as_os_str().is_empty())?;
        let number = path.strip_prefix("/dev/fd").ok().and_then(|it| it.to_str()?.parse().ok());
        match number.or((path == STDIN).then_some(0)) {
            Some(descriptor) => self.path_of(descriptor),
            None if path.is_absolute() => Some(path.into()),
            None => Some(self.path_of(at)?.join(path)),
        }
    }

    /// The path and the flags, if this is a call that opens one.
    pub fn opened_by(&self, call: &Syscall) -> Option<(Option<PathBuf>, i32)> {
        let [first, second, third, ..] = call.arguments.map(|it| it as i32);
        let (at, flags) = match Sysno::new(call.number as usize)? {
            Sysno::open => (AT_FDCWD, second),
            Sysno::openat => (first, third),
            // Its flags are in memory. Programs use it to read below a directory.
            Sysno::openat2 => (first, O_RDONLY),
            Sysno::creat => (AT_FDCWD, O_WRONLY | O_TRUNC),
            _ => return None,
        };
        Some((self.resolve(at, call.path), flags))
    }

    fn follow(&mut self, call: &Syscall) {
        use Sysno::*;
        let Outcome::Returned { result: result @ 0.., .. } = call.outcome else { return };
        let [first, second, ..] = call.arguments.map(|it| it as i32);
        let (descriptor, path) = match Sysno::new(call.number as usize) {
            _ if let Some((path, _)) = self.opened_by(call) => (result as i32, path),
            Some(chdir) => {
                return self.directory = self.resolve(AT_FDCWD, call.path).unwrap_or_default();
            }
            Some(fchdir) => return self.directory = self.path_of(first).unwrap_or_default(),
            Some(close) => (first, None),
            Some(socket | accept | accept4) => (result as i32, None),
            Some(dup | dup2 | dup3) => (result as i32, self.path_of(first)),
            Some(fcntl) if [F_DUPFD, F_DUPFD_CLOEXEC].contains(&second) => {
                (result as i32, self.path_of(first))
            }
            _ => return,
        };
        self.descriptors.insert(descriptor, path);
    }
}
