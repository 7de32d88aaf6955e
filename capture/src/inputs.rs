//! Gives each of several runs the same input, on stdin and on any other inherited descriptor.
//!
//! A file is opened again, or rewound. A pipe is replaced by a new one for each run, which first
//! repeats what other runs have read. No byte is taken from the real pipe that no run has read, so the
//! pipe may be endless, or shared with the script that started us. A terminal is left to its user.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, FdFlags};
use rustix::net::RecvFlags;
use rustix::pipe::SpliceFlags;

/// The capacity of a run's pipe. With room for one page only, it is writable only when it is empty.
const PAGE: usize = 4096;

/// How often a run that waits for input looks whether another run has read some.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The inherited descriptors that a run can use up.
#[derive(Default)]
pub struct Inputs {
    /// Each with its number, and its offset at the start.
    files: Vec<(RawFd, File, u64)>,
    streams: Vec<Stream>,
}

/// An inherited pipe or socket.
struct Stream {
    /// The number at which the program finds it.
    number: RawFd,
    source: File,
    is_socket: bool,
    /// All that runs have read of it so far, in a file without a name. Only the holder of the lock
    /// looks at the source.
    history: Mutex<File>,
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
            // SAFETY: it is open, and no other thread of ours closes descriptors yet.
            let inherited = unsafe { BorrowedFd::borrow_raw(number) };
            if !rustix::io::fcntl_getfd(inherited)?.contains(FdFlags::CLOEXEC) {
                let access = rustix::fs::fcntl_getfl(inherited)? & OFlags::ACCMODE;
                let file = File::from(inherited.try_clone_to_owned()?);
                found.push((number, access, file.metadata()?, file));
            }
        }
        // What we can also write to is no input, but a channel such as make's jobserver.
        let writable =
            found.iter().filter(|(number, access, ..)| *number != 0 && *access != OFlags::RDONLY);
        let channels = Vec::from_iter(writable.map(|(.., status, _)| (status.dev(), status.ino())));
        let mut inputs = Self::default();
        for (number, _, status, mut source) in found {
            let kind = status.file_type();
            if channels.contains(&(status.dev(), status.ino())) {
                continue;
            } else if kind.is_fifo() || kind.is_socket() {
                let (is_socket, history) = (kind.is_socket(), tempfile::tempfile()?.into());
                inputs.streams.push(Stream { number, source, is_socket, history });
            } else if let Ok(offset) = source.stream_position() {
                inputs.files.push((number, source, offset));
            }
        }
        Ok(inputs)
    }

    /// Calls `run` with descriptors that show every input as it was at the start, each with the number
    /// that it stands for. `is_alone` if no other run goes on meanwhile.
    pub fn with_same_input<T>(
        &self,
        is_alone: bool,
        run: impl FnOnce(&[(RawFd, OwnedFd)]) -> T,
    ) -> io::Result<T> {
        let mut given = Vec::new();
        for (number, file, offset) in &self.files {
            // A copy of a descriptor shares its offset. Opening the file again takes the right to.
            let mut own = match is_alone {
                true => file.try_clone()?,
                false => File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?,
            };
            own.seek(SeekFrom::Start(*offset))?;
            given.push((*number, own.into()));
        }
        let (run_has_ended, ends_run) = io::pipe()?;
        thread::scope(|scope| {
            let (ends_run, run_has_ended, mut feeders) = (ends_run, &run_has_ended, Vec::new());
            for stream in &self.streams {
                let (reader, writer) = io::pipe()?;
                rustix::pipe::fcntl_setpipe_size(&writer, PAGE)?;
                given.push((stream.number, reader.into()));
                let feed = move || stream.feed(writer, run_has_ended);
                feeders.push(thread::Builder::new().spawn_scoped(scope, feed)?);
            }
            let result = run(&given);
            drop(ends_run);
            for feeder in feeders {
                feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(result)
        })
    }
}

impl Stream {
    fn history(&self) -> MutexGuard<'_, File> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Serves one run, until the source or the run ends.
    fn feed(&self, mut pipe: io::PipeWriter, run_has_ended: &io::PipeReader) -> io::Result<()> {
        let mut offset = 0;
        loop {
            match self.lend(offset, &mut pipe) {
                Ok(0) => return Ok(()),
                Ok(lent) => {
                    let goes_on = wait(&pipe, PollFlags::OUT, run_has_ended, None)?;
                    offset += lent as u64 - rustix::io::ioctl_fionread(&pipe)?;
                    self.take_up_to(offset)?;
                    if !goes_on {
                        return Ok(());
                    }
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if wait(&self.source, PollFlags::IN, run_has_ended, Some(&PATIENCE))? => {}
                Err(_) => return Ok(()),
            }
        }
    }

    /// Puts the bytes from `offset` on into the empty `pipe`, and returns how many.
    fn lend(&self, offset: u64, pipe: &mut io::PipeWriter) -> io::Result<usize> {
        let (history, mut page) = (self.history(), [0; PAGE]);
        match history.read_at(&mut page, offset)? {
            0 => self.peek_into(pipe),
            length => pipe.write_all(&page[..length]).map(|()| length),
        }
    }

    /// Moves what a run has read up to `offset` from the source to the history, unless it is there.
    fn take_up_to(&self, offset: u64) -> io::Result<()> {
        let mut history = self.history();
        let missing = offset.saturating_sub(history.stream_position()?);
        let mut bytes = vec![0; missing as usize];
        (&self.source).read_exact(&mut bytes)?;
        history.write_all(&bytes)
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

/// Waits for `events` on `file`, or for the `timeout`. Returns `false` if the run has ended.
fn wait(
    file: impl AsFd,
    events: PollFlags,
    run_has_ended: &io::PipeReader,
    timeout: Option<&Timespec>,
) -> io::Result<bool> {
    let mut watched = [PollFd::new(&file, events), PollFd::new(run_has_ended, PollFlags::IN)];
    loop {
        match poll(&mut watched, timeout) {
            Err(Errno::INTR) => {}
            other => return Ok(other.map(|_| watched[1].revents().is_empty())?),
        }
    }
}
