//! Follows the recorded processes, and empties their rings into the writer's queue.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, send};
use nix::unistd::Pid;
use pinball_format::event::{Ending, Event, Kind, ObjectId};
use pinball_format::{Exit, wire};
use pinball_link::ring::{BLOB, EVENT, take_record};
use pinball_link::{Message, Refusal};

use crate::attach::Attachment;
use crate::launch::Launch;
use crate::shared::RingView;
use crate::signals::Signals;
use crate::writing::{Job, MappedFile};
use crate::{Error, Notice, group, locate};

/// How often all that has been logged is brought to the disk.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_MESSAGE: usize = 8 << 10;

/// An address space that logs.
struct Stream {
    pid: Pid,
    ring: RingView,
    /// The start of a record whose end has not been written yet.
    unfinished: Vec<u8>,
}

pub struct Supervisor<'a> {
    launch: &'a Launch,
    signals: Signals,
    jobs: Sender<Job>,
    notify: &'a dyn Fn(Notice),
    streams: BTreeMap<u32, Stream>,
    exit: Option<Exit>,
    refusal: Option<Refusal>,
    /// A running process has just logged its first state.
    has_started: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        launch: &'a Launch,
        signals: Signals,
        jobs: Sender<Job>,
        notify: &'a dyn Fn(Notice),
    ) -> Self {
        Self {
            launch,
            signals,
            jobs,
            notify,
            streams: BTreeMap::new(),
            exit: None,
            refusal: None,
            has_started: false,
        }
    }

    /// Returns how the first process ended, if it is our child, and whether we were asked to end.
    pub fn run(
        mut self,
        attachment: Option<&mut Attachment>,
    ) -> Result<(Option<Exit>, bool), Error> {
        match attachment {
            Some(attachment) => self.follow_attached(attachment)?,
            None => self.follow_children()?,
        }
        let open: Vec<_> = self.streams.keys().copied().collect();
        open.into_iter().for_each(|process| self.close(process));
        match self.refusal {
            None => Ok((self.exit, self.signals.wants_end)),
            Some(refusal) => Err(Error::Refused { program: self.launch.program.clone(), refusal }),
        }
    }

    /// Waits for a signal or, if asked, a message.
    fn wait(&self, for_message: bool, milliseconds: u16) -> Result<(), Errno> {
        let mut watched = [self.signals.as_fd(), self.launch.socket.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut watched[..1 + usize::from(for_message)], milliseconds) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    fn follow_attached(&mut self, attachment: &mut Attachment) -> Result<(), Error> {
        let mut flushed = Instant::now();
        while self.receive_all()? {
            if std::mem::take(&mut self.has_started) {
                attachment.start_clock();
                (self.notify)(Notice::Attached);
            }
            self.signals.pass_on(&self.launch.control, &[], &[]);
            attachment
                .end_if_due(self.signals.wants_end || self.launch.control.abandoned.load(Relaxed));
            if flushed.elapsed() >= FLUSH_INTERVAL {
                flushed = Instant::now();
                self.sweep();
                if attachment.is_held_up() && self.receive_all()? {
                    self.end_while_stopped();
                    return Ok(());
                }
            }
            self.wait(true, attachment.patience(FLUSH_INTERVAL))?;
        }
        attachment.await_detach();
        Ok(())
    }

    /// Ends the stream of a stopped process at its last event.
    fn end_while_stopped(&mut self) {
        self.launch.control.abandoned.store(true, Relaxed);
        self.drain(0);
        if self.streams.contains_key(&0) {
            let (kind, mut bytes) = (Kind::End(Ending::Unrecorded), Vec::new());
            wire::encode(&Event { ran: 0, at_call: false, digest: None, kind }, &mut bytes);
            self.send(Job::Events(0, bytes));
        }
        (self.notify)(Notice::LeftStopped);
    }

    fn follow_children(&mut self) -> Result<(), Error> {
        let (mut flushed, mut has_told, mut is_open) = (Instant::now(), false, true);
        while is_open || self.exit.is_none() {
            // With the socket closed only the first process's end is left, which may send us no signal.
            self.wait(is_open, if is_open { FLUSH_INTERVAL.as_millis() as u16 } else { 1 })?;
            is_open = is_open && self.receive_all()?;
            self.watch_first_process()?;
            let live: Vec<_> = self.streams.values().map(|stream| stream.pid).collect();
            let first = [self.launch.pid];
            let targets = if self.exit.is_none() { &first[..] } else { &live };
            self.signals.pass_on(&self.launch.control, targets, &live);
            if flushed.elapsed() >= FLUSH_INTERVAL {
                flushed = Instant::now();
                self.sweep();
                if self.exit.is_some()
                    && !live.is_empty()
                    && !std::mem::replace(&mut has_told, true)
                {
                    (self.notify)(Notice::WaitingFor(
                        &live.iter().map(|pid| pid.as_raw()).collect::<Vec<_>>(),
                    ));
                }
            }
        }
        Ok(())
    }

    fn send(&self, job: Job) {
        // If the writer has panicked, joining it says so.
        let _ = self.jobs.send(job);
    }

    /// Notes its end, and stops with it, so that a shell gets its terminal back.
    fn watch_first_process(&mut self) -> Result<(), Error> {
        if self.exit.is_some() {
            return Ok(());
        }
        let (mut status, flags) = (0, libc::WNOHANG | libc::WUNTRACED);
        // SAFETY: the kernel writes one integer. nix's own call cannot report a real-time signal.
        let changed = unsafe { libc::waitpid(self.launch.pid.as_raw(), &raw mut status, flags) };
        if Errno::result(changed)? == 0 {
            return Ok(());
        }
        if libc::WIFEXITED(status) {
            self.exit = Some(Exit::Code(libc::WEXITSTATUS(status) as u8));
        } else if libc::WIFSIGNALED(status) {
            self.exit = Some(Exit::Signal(libc::WTERMSIG(status) as u8));
        } else if self.signals.stands_in
            && (libc::WSTOPSIG(status) != libc::SIGSTOP || self.signals.wants_stop)
        {
            raise(Signal::SIGSTOP)?;
        }
        Ok(())
    }

    /// Empties every ring, and closes those of processes that were killed.
    fn sweep(&mut self) {
        for (process, pid) in
            self.streams.iter().map(|(&process, stream)| (process, stream.pid)).collect::<Vec<_>>()
        {
            // What it sent before it died must come first, so its end waits for an empty socket.
            let is_gone = kill(pid, None) == Err(Errno::ESRCH) && self.receive_all().is_ok();
            if is_gone { self.close(process) } else { self.drain(process) }
        }
        self.send(Job::Flush);
    }

    /// Returns whether any recorded process is left.
    fn receive_all(&mut self) -> Result<bool, Error> {
        let (mut bytes, mut space) = ([0; LONGEST_MESSAGE], nix::cmsg_space!(i32, UnixCredentials));
        // A process that keeps us busy must not hold up the flushes.
        for _ in 0..256 {
            let (mut parts, flags) = (
                [IoSliceMut::new(&mut bytes)],
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC,
            );
            let received = match recvmsg::<()>(
                self.launch.socket.as_raw_fd(),
                &mut parts,
                Some(&mut space),
                flags,
            ) {
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                other => other?,
            };
            let (length, mut file, mut pid) = (received.bytes, None, self.launch.pid);
            for attached in received.cmsgs().into_iter().flatten() {
                match attached {
                    ControlMessageOwned::ScmRights(fds) => {
                        // SAFETY: the descriptor has just been made for us.
                        file = fds.first().map(|&fd| unsafe { File::from_raw_fd(fd) })
                    }
                    ControlMessageOwned::ScmCredentials(sender) => {
                        pid = Pid::from_raw(sender.pid())
                    }
                    _ => {}
                }
            }
            match wire::decode(&bytes[..length]) {
                _ if length == 0 => return Ok(false),
                Ok((message, _)) => self.handle(message, file, pid),
                Err(error) => {
                    self.give_up(format!("process id {pid} sent a garbled message: {error}"))
                }
            }
        }
        Ok(true)
    }

    fn handle(&mut self, message: Message, file: Option<File>, pid: Pid) {
        match (message, file) {
            (Message::Hello(process), Some(file)) => {
                self.drain(process);
                match RingView::open(&file) {
                    Ok(ring) => {
                        _ = self
                            .streams
                            .insert(process, Stream { pid, ring, unfinished: Vec::new() })
                    }
                    Err(error) => self
                        .give_up(format!("the log of process {process} cannot be read: {error}")),
                }
            }
            (Message::File { id, path, whole, copy }, Some(file)) => {
                self.send(Job::File(MappedFile { id, file, path: path.into(), whole, copy }))
            }
            (Message::KillGroup(process), _) => {
                group::kill_other_members(pid);
                self.streams.get(&process).inspect(|stream| stream.ring.answer());
            }
            (Message::Hello(_) | Message::File { .. }, None) => {
                self.give_up(locate::Failure::NoDescriptors.to_string())
            }
            (Message::Locate(path), file) => self.locate(file, &String::from_utf8_lossy(path)),
            (Message::Filling(process), _) => {
                // Older processes first: a replay of this one may need their events.
                let older: Vec<_> =
                    self.streams.range(..=process).map(|(&older, _)| older).collect();
                older.into_iter().for_each(|process| self.drain(process));
            }
            (Message::Recordable, _) => self.has_started = true,
            (Message::Stopped, _) => {}
            (Message::Done(process), _) => self.close(process),
            (Message::Refused(refusal), _) if pid == self.launch.pid => {
                self.refusal = Some(refusal)
            }
            (Message::Refused(refusal), _) => {
                self.give_up(format!("process id {pid} could not load its program: {refusal:?}"))
            }
            (Message::Failed(why), _) => {
                self.send(Job::Lost(format!("the engine failed in process id {pid}: {why}")))
            }
        }
    }

    fn locate(&mut self, file: Option<File>, path: &str) {
        let file = file.ok_or(locate::Failure::NoDescriptors);
        let answer = file.and_then(|file| locate::answer(&self.launch.symbol, &file, path));
        let (socket, flags) = (self.launch.socket.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
        // The process waits for an answer, if only an empty one. It may have been killed since.
        let _ = send(socket, answer.as_deref().unwrap_or_default(), flags);
        if let Err(why) = answer {
            self.give_up(why.to_string());
        }
    }

    fn give_up(&mut self, why: String) {
        self.launch.control.abandoned.store(true, Relaxed);
        self.send(Job::Lost(why));
    }

    fn close(&mut self, process: u32) {
        self.drain(process);
        if self.streams.remove(&process).is_some() {
            self.send(Job::Close(process));
        }
    }

    fn drain(&mut self, process: u32) {
        let Some(Stream { ring, unfinished, .. }) = self.streams.get_mut(&process) else { return };
        ring.read(unfinished);
        let (mut rest, mut events, mut jobs) =
            (&unfinished[..], Vec::with_capacity(unfinished.len()), Vec::new());
        while let Some((kind, contents)) = take_record(&mut rest) {
            if kind == EVENT {
                events.extend_from_slice(contents);
            } else if let Some((id, rest)) = contents.split_first_chunk() {
                let id = ObjectId(u128::from_le_bytes(*id));
                jobs.push(if kind == BLOB {
                    Job::Blob(id, rest.into())
                } else {
                    Job::Need(id, rest.try_into().map_or(0, u64::from_le_bytes))
                });
            }
        }
        unfinished.drain(..unfinished.len() - rest.len());
        // Pages go first, so that no event on the disk lacks its own.
        jobs.extend((!events.is_empty()).then_some(Job::Events(process, events)));
        jobs.into_iter().for_each(|job| self.send(job));
    }
}
