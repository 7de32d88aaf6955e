//! Gives each of several runs the same input, on stdin and on any other inherited descriptor.
//!
//! A file is rewound. A pipe is replaced by a new one for each run, which first repeats what earlier
//! runs have read. No byte is taken from the real pipe that no run has read, so the pipe may be
//! endless, or shared with the script that started us. A terminal is left to its user.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::thread;

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, FdFlags};
use rustix::net::RecvFlags;
use rustix::pipe::SpliceFlags;

/// The capacity of a run's pipe. With room for one page only, it is writable only when it is empty.
const PAGE: usize = 4096;

/// The inherited descriptors that a run can use up.
#[derive(Default)]
pub struct Inputs {
    /// Each with its offset at the start.
    files: Vec<(File, u64)>,
    streams: Vec<Stream>,
}

/// An inherited pipe or socket.
struct Stream {
    /// The number at which the program finds it.
    inherited: ManuallyDrop<OwnedFd>,
    source: File,
    is_socket: bool,
    /// All that runs have read of it so far, in a file without a name.
    history: File,
}

impl Inputs {
    /// Finds the descriptors that a program would inherit from us for reading.
    pub fn inherited() -> io::Result<Self> {
        let numbers = fs::read_dir("/proc/self/fd")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<RawFd>().ok());
        // Collecting them closes the listing's own descriptor.
        let numbers = Vec::from_iter(numbers);
        let exists = |number: &RawFd| fs::read_link(format!("/proc/self/fd/{number}")).is_ok();
        let mut found = Vec::new();
        for number in Vec::from_iter(numbers.into_iter().filter(exists)) {
            // SAFETY: it is open, no other thread of ours closes descriptors yet, and the wrapper
            // never closes it.
            let inherited = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
            if !rustix::io::fcntl_getfd(&*inherited)?.contains(FdFlags::CLOEXEC) {
                let access = rustix::fs::fcntl_getfl(&*inherited)? & OFlags::ACCMODE;
                let file = File::from(inherited.try_clone()?);
                found.push((number, inherited, access, file.metadata()?, file));
            }
        }
        // What we can also write to is no input, but a channel such as make's jobserver.
        let writable = found
            .iter()
            .filter(|(number, _, access, ..)| *number != 0 && *access != OFlags::RDONLY);
        let channels = Vec::from_iter(writable.map(|(.., status, _)| (status.dev(), status.ino())));
        let mut inputs = Self::default();
        for (_, inherited, _, status, mut source) in found {
            let kind = status.file_type();
            if channels.contains(&(status.dev(), status.ino())) {
                continue;
            } else if kind.is_fifo() || kind.is_socket() {
                let (is_socket, history) = (kind.is_socket(), tempfile::tempfile()?);
                inputs.streams.push(Stream { inherited, source, is_socket, history });
            } else if let Ok(offset) = source.stream_position() {
                inputs.files.push((source, offset));
            }
        }
        Ok(inputs)
    }

    /// Calls `run` with every input as it was at the start.
    pub fn with_same_input<T>(&mut self, run: impl FnOnce() -> T) -> io::Result<T> {
        for (file, offset) in &mut self.files {
            file.seek(SeekFrom::Start(*offset))?;
        }
        let (run_has_ended, ends_run) = io::pipe()?;
        thread::scope(|scope| {
            let ends_run = ends_run;
            // The recorder takes signals by blocking them, so no other thread may accept any.
            let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
            let feeders = self.streams.iter_mut().map(|stream| {
                let (pipe, run_has_ended) = (stream.replace()?, &run_has_ended);
                thread::Builder::new().spawn_scoped(scope, move || stream.feed(pipe, run_has_ended))
            });
            let feeders: io::Result<Vec<_>> = feeders.collect();
            mask.thread_set_mask()?;
            let feeders = feeders?;
            let result = run();
            drop(ends_run);
            for feeder in feeders {
                feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(result)
        })
    }
}

impl Stream {
    /// Puts a new pipe at the inherited number, and returns its other end.
    fn replace(&mut self) -> io::Result<io::PipeWriter> {
        let (reader, writer) = io::pipe()?;
        rustix::pipe::fcntl_setpipe_size(&writer, PAGE)?;
        rustix::io::dup2(reader, &mut self.inherited)?;
        Ok(writer)
    }

    /// Serves one run, until the source or the run ends.
    fn feed(&mut self, mut pipe: io::PipeWriter, run_has_ended: &io::PipeReader) -> io::Result<()> {
        let (mut page, mut offset) = ([0; PAGE], 0);
        while let length @ 1.. = self.history.read_at(&mut page, offset)? {
            pipe.write_all(&page[..length])?;
            offset += length as u64;
            if !is_ready(&pipe, PollFlags::OUT, run_has_ended)? {
                return Ok(());
            }
        }
        while is_ready(&self.source, PollFlags::IN, run_has_ended)? {
            let lent = match self.peek_into(&mut pipe) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                other => other?,
            };
            let goes_on = is_ready(&pipe, PollFlags::OUT, run_has_ended)?;
            let was_read = &mut page[..lent - rustix::io::ioctl_fionread(&pipe)? as usize];
            self.source.read_exact(was_read)?;
            self.history.write_all(was_read)?;
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// Copies the source's next bytes to the empty `pipe`, and leaves them in the source too.
    fn peek_into(&self, pipe: &mut io::PipeWriter) -> io::Result<usize> {
        if !self.is_socket {
            return Ok(rustix::pipe::tee(&self.source, &*pipe, PAGE, SpliceFlags::NONBLOCK)?);
        }
        let (mut page, flags) = ([0; PAGE], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        let (length, _) = rustix::net::recv(&self.source, &mut page, flags)?;
        pipe.write_all(&page[..length]).map(|()| length)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Both descriptors are open, so it cannot fail.
        let _ = rustix::io::dup2(&self.source, &mut self.inherited);
    }
}

/// Waits for `events` on `file`. Returns `false` if the run ends first.
fn is_ready(
    file: impl AsFd,
    events: PollFlags,
    run_has_ended: &io::PipeReader,
) -> io::Result<bool> {
    let mut watched = [PollFd::new(&file, events), PollFd::new(run_has_ended, PollFlags::IN)];
    loop {
        match poll(&mut watched, None) {
            Err(Errno::INTR) => {}
            other => return Ok(other.map(|_| watched[1].revents().is_empty())?),
        }
    }
}
