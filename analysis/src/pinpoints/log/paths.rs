//! The files that a run depended on, as its log names them.
//!
//! A path that is relative is so to the directory of the run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use pinball_format::event::{Kind, Outcome, Syscall};
use pinball_format::{Pinball, Problem};

use crate::descriptors::{Descriptors, STDIN, as_path, for_each_event, source_of};
use crate::pinpoints::directory::own_names;

/// How much a run learnt of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// Whether it exists, its size and its time.
    LookedUp,
    /// Its contents.
    Read,
}

#[derive(Default)]
struct Found {
    used: BTreeMap<PathBuf, Use>,
    /// What the run made, emptied or removed: its results, which the user may do with as they like.
    made: BTreeSet<PathBuf>,
}

/// Every path that the run used and did not make itself, except the pipeline's own in `results`.
pub fn used_by(log: &Pinball, results: &Path) -> Result<BTreeMap<PathBuf, Use>, Problem> {
    let mut found = Found::default();
    for_each_event(log, |_, process, kind| match *kind {
        Kind::Exec { path, .. } => found.add(process.resolve(libc::AT_FDCWD, path), Use::Read),
        Kind::Syscall(ref call) => found.follow(call, process),
        _ => {}
    })?;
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

    fn follow(&mut self, call: &Syscall, process: &Descriptors) {
        use syscalls::x86_64::Sysno::{self, *};
        let Outcome::Returned { result, .. } = call.outcome else { return };
        let here = || process.resolve(libc::AT_FDCWD, call.path);
        let at = || process.resolve(call.arguments[0] as i32, call.path);
        if let Some((path, flags)) = process.opened_by(call) {
            let is_output = flags & libc::O_ACCMODE == libc::O_WRONLY
                || flags & (libc::O_TRUNC | libc::O_EXCL) != 0;
            return match result {
                ..0 => self.add(path, Use::LookedUp),
                _ if is_output => self.made.extend(path),
                _ => self.add(path, Use::Read),
            };
        }
        let Some(name) = Sysno::new(call.number as usize) else { return };
        match name {
            stat | lstat | access | readlink | execve => self.add(here(), Use::LookedUp),
            newfstatat | statx | faccessat | faccessat2 | readlinkat => {
                self.add(at(), Use::LookedUp)
            }
            chdir if result < 0 => self.add(here(), Use::LookedUp),
            _ if result < 0 => {}
            unlink | rename | mkdir | rmdir => self.made.extend(here()),
            unlinkat | renameat | renameat2 | mkdirat => self.made.extend(at()),
            // Every other file was noted when it was opened.
            _ => {
                let read_from = source_of(call).and_then(|it| process.path_of(it));
                self.add(read_from.filter(|it| it == STDIN), Use::Read);
            }
        }
    }
}
