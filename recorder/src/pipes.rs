//! Lets go of the pipes and sockets that the program has inherited from us, so that their other ends
//! learn when the program closes them.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use nix::unistd::Pid;
use pinball_link::Identity;

fn pipe_at(link: impl AsRef<Path>) -> Option<Identity> {
    let status = fs::metadata(link).ok()?;
    let kind = status.file_type();
    (kind.is_fifo() || kind.is_socket()).then(|| (status.dev(), status.ino()))
}

/// Without `/dev/null` the other ends learn it when the recording ends.
fn replace_by_null(numbers: impl IntoIterator<Item = RawFd>) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        // SAFETY: each number stays open, and nothing of ours owns an inherited descriptor.
        numbers.into_iter().for_each(|fd| _ = unsafe { libc::dup2(null.as_raw_fd(), fd) });
    }
}

/// Our stderr, if it is a pipe. We need it for messages, so it is kept while the program has it too.
pub struct SharedStderr {
    pipe: Identity,
    /// Nobody had it at the last look.
    was_unused: bool,
}

/// Lets go of stdin, stdout, and every inherited pipe or socket but stderr.
pub fn release() -> Option<SharedStderr> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let pipes = entries.filter(|entry| pipe_at(entry.path()).is_some());
    let numbers = pipes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: the call only asks. All descriptors of our own are closed on `execve`.
    let is_inherited = |&fd: &RawFd| fd > 2 && unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
    replace_by_null(Vec::from_iter(numbers.filter(is_inherited).chain([0, 1])));
    pipe_at("/proc/self/fd/2").map(|pipe| SharedStderr { pipe, was_unused: false })
}

impl SharedStderr {
    /// Lets go of it if none of `processes` has had it at two calls in a row. A process that is just
    /// ending has no descriptors either, and then we may still have something to say.
    pub fn release_if_unused(self, processes: &[Pid]) -> Option<Self> {
        let has_it = |pid: &Pid| match fs::read_dir(format!("/proc/{pid}/fd")) {
            Ok(entries) => entries.flatten().any(|entry| pipe_at(entry.path()) == Some(self.pipe)),
            Err(error) => error.kind() != std::io::ErrorKind::NotFound,
        };
        let is_unused = !processes.is_empty() && !processes.iter().any(has_it);
        if is_unused && self.was_unused {
            replace_by_null([2]);
            return None;
        }
        Some(Self { was_unused: is_unused, ..self })
    }
}
