//! The files that a run depended on, as its log names them.
//!
//! A log has each system call's path as the program spelled it, so each process's directory and
//! descriptors are followed. A path that stays relative is so to the directory of the run.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use pinball_format::event::{Kind, Outcome, Syscall};
use pinball_format::{Pinball, Problem, Tracker};
use rustc_hash::FxHashMap;

use crate::pinpoints::directory::own_names;

const STDIN: &str = "/dev/stdin";
/// A shell gives `<(command)` a descriptor above this one. Those below are mostly the program's.
const LAST_ORDINARY_DESCRIPTOR: i32 = 9;

/// How much a run learnt of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// Whether it exists, its size and its time.
    LookedUp,
    /// Its contents.
    Read,
}

#[derive(Clone, Default)]
struct Process {
    directory: PathBuf,
    /// What each descriptor is, if it is no longer the inherited one: `None` unless it is a path.
    descriptors: FxHashMap<i32, Option<PathBuf>>,
}

#[derive(Default)]
struct Found {
    used: BTreeMap<PathBuf, Use>,
    /// What the run made, emptied or removed: its results, which the user may do with as they like.
    made: BTreeSet<PathBuf>,
}

/// Every path that the run used and did not make itself, except the pipeline's own in `results`.
pub fn used_by(log: &Pinball, results: &Path) -> Result<BTreeMap<PathBuf, Use>, Problem> {
    let (mut processes, mut found) = (FxHashMap::<u32, Process>::default(), Found::default());
    // A parent's stream comes before those of its children.
    for &stream in log.streams() {
        let (mut events, mut tracker) = (log.events(stream)?, Tracker::default());
        while let Some(event) = events.next_event()? {
            tracker.follow(&event);
            let current = tracker.task().process;
            let process = processes.entry(current).or_default();
            let child = match event.kind {
                Kind::Fork { process } => process,
                Kind::Birth { task, .. } if task.process != current => task.process,
                Kind::Exec { path, .. } => {
                    found.add(process.resolve(libc::AT_FDCWD, path), Use::Read);
                    continue;
                }
                Kind::Syscall(call) => {
                    process.follow(&call, &mut found);
                    continue;
                }
                _ => continue,
            };
            let inherited = process.clone();
            processes.insert(child, inherited);
        }
    }
    // Interpreters and the dynamic loader are mapped with no system call.
    let mapped = log.pages()?.objects().map(|(_, object)| as_path(&object.path).to_owned());
    mapped.filter(|path| path.is_absolute()).for_each(|path| found.add(Some(path), Use::Read));
    let (results, made) = (absolute(results), BTreeSet::from_iter(found.made.iter().map(absolute)));
    found.used.retain(|path, _| {
        let path = absolute(path);
        let below = path.strip_prefix(&results).ok().and_then(|rest| rest.iter().next()?.to_str());
        let is_ours = below.is_some_and(|name| own_names().any(|own| own == name));
        !made.contains(&path) && !is_ours && !is_the_kernels(&path)
    });
    Ok(found.used)
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// One spelling for a path, without asking the file system: the file may be gone.
pub fn absolute(path: impl AsRef<Path>) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in std::path::absolute(Path::new(".").join(path)).unwrap_or_default().components()
    {
        match component {
            Component::ParentDir => _ = plain.pop(),
            other => plain.push(other),
        }
    }
    plain
}

/// Such files change all the time, and say nothing about the program or its input.
fn is_the_kernels(path: &Path) -> bool {
    ["/proc", "/sys", "/dev", "/run"].iter().any(|dir| path.starts_with(dir))
        && ![STDIN, "/dev/fd", "/dev/shm", "/run/media"].iter().any(|dir| path.starts_with(dir))
}

impl Found {
    fn add(&mut self, path: Option<PathBuf>, how: Use) {
        if let Some(path) = path {
            let known = self.used.entry(path).or_insert(how);
            *known = how.max(*known);
        }
    }
}

impl Process {
    fn path_of(&self, descriptor: i32) -> Option<PathBuf> {
        match (self.descriptors.get(&descriptor), descriptor) {
            (Some(known), _) => known.clone(),
            (None, libc::AT_FDCWD) => Some(self.directory.clone()),
            (None, 0) => Some(STDIN.into()),
            (None, ..=LAST_ORDINARY_DESCRIPTOR) => None,
            (None, _) => Some(format!("/dev/fd/{descriptor}").into()),
        }
    }

    /// `path` as a call with the directory descriptor `at` means it.
    fn resolve(&self, at: i32, path: &[u8]) -> Option<PathBuf> {
        let path = Some(as_path(path)).filter(|path| !path.as_os_str().is_empty())?;
        let number = path.strip_prefix("/dev/fd").ok().and_then(|it| it.to_str()?.parse().ok());
        match number.or((path == STDIN).then_some(0)) {
            Some(descriptor) => self.path_of(descriptor),
            None if path.is_absolute() => Some(path.into()),
            None => Some(self.path_of(at)?.join(path)),
        }
    }

    fn follow(&mut self, call: &Syscall, found: &mut Found) {
        use libc::{AT_FDCWD, F_DUPFD, F_DUPFD_CLOEXEC, O_RDONLY, O_TRUNC, O_WRONLY};
        use syscalls::x86_64::Sysno::{self, *};
        let Outcome::Returned { result, .. } = call.outcome else { return };
        let [first, second, third, _, fifth, _] = call.arguments.map(|it| it as i32);
        let (here, at) = (|| self.resolve(AT_FDCWD, call.path), || self.resolve(first, call.path));
        let succeeded = result >= 0;
        let Some(name) = Sysno::new(call.number as usize) else { return };
        match name {
            open => self.opened(here(), second, result, found),
            openat => self.opened(at(), third, result, found),
            // Its flags are in memory. Programs use it to read below a directory.
            openat2 => self.opened(at(), O_RDONLY, result, found),
            creat => self.opened(here(), O_WRONLY | O_TRUNC, result, found),
            stat | lstat | access | readlink | execve => {
                found.add(here(), Use::LookedUp);
            }
            newfstatat | statx | faccessat | faccessat2 | readlinkat => {
                found.add(at(), Use::LookedUp);
            }
            chdir if !succeeded => found.add(here(), Use::LookedUp),
            _ if !succeeded => {}
            unlink | rename | mkdir | rmdir => found.made.extend(here()),
            unlinkat | renameat | renameat2 | mkdirat => found.made.extend(at()),
            chdir => self.directory = here().unwrap_or_default(),
            fchdir => self.directory = self.path_of(first).unwrap_or_default(),
            close => _ = self.descriptors.insert(first, None),
            dup | dup2 | dup3 => self.duplicate(first, result),
            fcntl if [F_DUPFD, F_DUPFD_CLOEXEC].contains(&second) => {
                self.duplicate(first, result);
            }
            read | readv | pread64 | recvfrom | splice | copy_file_range => {
                self.read_from(first, found);
            }
            sendfile => self.read_from(second, found),
            mmap => self.read_from(fifth, found),
            _ => {}
        }
    }

    fn opened(&mut self, path: Option<PathBuf>, flags: i32, result: i64, found: &mut Found) {
        let is_output = flags & libc::O_ACCMODE == libc::O_WRONLY
            || flags & (libc::O_TRUNC | libc::O_EXCL) != 0;
        if result < 0 {
            return found.add(path, Use::LookedUp);
        } else if is_output {
            found.made.extend(path.clone());
        } else {
            found.add(path.clone(), Use::Read);
        }
        self.descriptors.insert(result as i32, path);
    }

    fn duplicate(&mut self, descriptor: i32, copy: i64) {
        self.descriptors.insert(copy as i32, self.path_of(descriptor));
    }

    /// Every other file was noted when it was opened.
    fn read_from(&self, descriptor: i32, found: &mut Found) {
        let is_stdin = match self.descriptors.get(&descriptor) {
            Some(known) => known.as_deref() == Some(STDIN.as_ref()),
            None => descriptor == 0,
        };
        found.add(is_stdin.then(|| STDIN.into()), Use::Read);
    }
}
