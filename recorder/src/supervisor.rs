//! Follows the recorded processes, and empties their rings into the writer's queue.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, send};
use nix::unistd::Pid;
use pinball_format::event::ObjectId;
use pinball_format::{Cutoff, Exit, wire};
use pinball_link::ring::{BLOB, EVENT, Records};
use pinball_link::{Message, Refusal};

use crate::attach::Attachment;
use crate::caching::{Caching, Keeper};
use crate::launch::Launch;
use crate::shared::RingView;
use crate::signals::Signals;
use crate::slow_path::SlowPath;
use crate::source::MappedFile;
use crate::writing::Job;
use crate::{Error, Notice, Options, group, locate, pipes, tree};

/// How often all that has been logged is brought to the disk.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_MESSAGE: usize = 8 << 10;
/// How long we wait for processes that we have killed. Those of another user outlive that.
const TIME_TO_DIE: Duration = Duration::from_secs(2);

/// What is recorded.
pub enum Subject<'a> {
    /// A program that we have started. It is killed when the flag is set.
    Children(&'a Options, &'a AtomicBool),
    Attached(&'a mut Attachment),
}

/// How a recording has ended.
pub struct Outcome {
    /// How the first process ended, if it is our child.
    pub exit: Option<Exit>,
    pub cutoff: Option<Cutoff>,
    /// We were asked to end.
    pub was_interrupted: bool,
    /// `None` if a process is left, or can have spoilt the translations in the control file.
    pub keeper: Option<Keeper>,
}

/// An address space that logs.
struct Stream {
    pid: Pid,
    ring: RingView,
    records: Records,
}

pub struct Supervisor<'a> {
    launch: &'a Launch,
    signals: Signals,
    jobs: Sender<Job>,
    caching: &'a Caching,
    keeper: Option<Keeper>,
    notify: &'a dyn Fn(Notice),
    streams: BTreeMap<u32, Stream>,
    exit: Option<Exit>,
    cutoff: Option<Cutoff>,
    /// When `--timeout` ends the run.
    deadline: Option<Instant>,
    refusal: Option<Refusal>,
    /// A running process has just logged its first state.
    has_started: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        launch: &'a Launch,
        signals: Signals,
        jobs: Sender<Job>,
        caching: &'a Caching,
        notify: &'a dyn Fn(Notice),
    ) -> Self {
        Self {
            launch,
            signals,
            jobs,
            caching,
            keeper: None,
            notify,
            streams: BTreeMap::new(),
            exit: None,
            cutoff: None,
            deadline: None,
            refusal: None,
            has_started: false,
        }
    }

    pub fn run(mut self, subject: Subject) -> Result<Outcome, Error> {
        match subject {
            Subject::Attached(attachment) => self.follow_attached(attachment)?,
            Subject::Children(options, is_cancelled) => {
                self.follow_children(options, is_cancelled)?
            }
        }
        let open: Vec<_> = self.streams.keys().copied().collect();
        open.into_iter().for_each(|process| self.close(process));
        self.start_keeper();
        let (exit, cutoff, was_interrupted) = (self.exit, self.cutoff, self.signals.wants_end);
        match self.refusal {
            None => Ok(Outcome { exit, cutoff, was_interrupted, keeper: self.keeper }),
            Some(refusal) => Err(Error::Refused { program: self.launch.program.clone(), refusal }),
        }
    }

    fn start_keeper(&mut self) {
        if self.keeper.is_none() {
            self.keeper = self.caching.start_keeper(&self.launch.control);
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
                    self.leave_running()?;
                    (self.notify)(Notice::LeftStopped);
                    return Ok(());
                }
            }
            self.wait(true, attachment.patience(FLUSH_INTERVAL))?;
        }
        attachment.await_detach();
        Ok(())
    }

    /// Ends every stream at its last event. The processes go on, and log nothing more.
    fn leave_running(&mut self) -> Result<(), Error> {
        self.launch.control.abandoned.store(true, Relaxed);
        self.receive_all()?;
        for (process, pid) in self.processes() {
            let ending = if tree::has_ended(pid) { Job::Close } else { Job::Cut };
            self.end_stream(process, ending(process));
        }
        Ok(())
    }

    fn follow_children(
        &mut self,
        options: &Options,
        is_cancelled: &AtomicBool,
    ) -> Result<(), Error> {
        let (mut flushed, mut has_told, mut is_open) = (Instant::now(), false, true);
        let mut stderr = options.releases_pipes.then(pipes::release).flatten();
        let mut killed_at = None::<Instant>;
        self.deadline = options.timeout.and_then(|timeout| flushed.checked_add(timeout));
        while is_open || self.exit.is_none() {
            // With the socket closed only the first process's end is left, which may send us no signal.
            self.wait(is_open, if is_open && killed_at.is_none() { self.patience() } else { 1 })?;
            is_open = is_open && self.receive_all()?;
            self.watch_first_process()?;
            let live = Vec::from_iter(self.processes().into_iter().map(|(_, pid)| pid));
            let first = [self.launch.pid];
            let targets = if self.exit.is_none() { &first[..] } else { &live };
            self.signals.pass_on(&self.launch.control, targets, &live);
            if self.exit.is_some() && is_open {
                match killed_at {
                    Some(at) if at.elapsed() > TIME_TO_DIE => return self.leave_running(),
                    None if options.ends_with_first => return self.end_with_first(),
                    _ => {}
                }
            }
            let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
            if (is_late || is_cancelled.load(Relaxed)) && (is_open || self.exit.is_none()) {
                self.kill_all(options.timeout.filter(|_| is_late));
                killed_at.get_or_insert_with(Instant::now);
            } else if flushed.elapsed() >= FLUSH_INTERVAL {
                flushed = Instant::now();
                self.sweep();
                stderr = stderr.and_then(|stderr| stderr.release_if_unused(&live));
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

    /// How many milliseconds may pass before the next flush or the deadline.
    fn patience(&self) -> u16 {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        left.map_or(FLUSH_INTERVAL, |left| left.min(FLUSH_INTERVAL)).as_micros().div_ceil(1000)
            as u16
    }

    /// The number and the id of each process that has a stream, parents first.
    fn processes(&self) -> Vec<(u32, Pid)> {
        self.streams.iter().map(|(&process, stream)| (process, stream.pid)).collect()
    }

    fn end_with_first(&mut self) -> Result<(), Error> {
        // The socket can close a moment after the first process has ended, with no other one left.
        if self.receive_all()? {
            self.cutoff = Some(Cutoff::FirstProcessEnded);
            self.leave_running()?;
        }
        Ok(())
    }

    /// Kills every recorded process and its descendants. `timeout` is the cause, if it is given.
    fn kill_all(&mut self, timeout: Option<Duration>) {
        let mut alive = self.processes();
        alive.retain(|&(_, pid)| !tree::has_ended(pid));
        // The first process has no stream any more if it runs a program natively.
        if self.exit.is_none()
            && !self.streams.contains_key(&0)
            && !tree::has_ended(self.launch.pid)
        {
            alive.insert(0, (0, self.launch.pid));
        }
        let (alive, roots): (Vec<_>, Vec<_>) = alive.into_iter().unzip();
        tree::kill_stopped(&tree::stop(&roots));
        if let Some(timeout) = timeout.filter(|_| !alive.is_empty()) {
            self.cutoff.get_or_insert(Cutoff::Timeout { seconds: timeout.as_secs_f64(), alive });
        }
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
            // The time in which a user has the job stopped does not count towards the timeout.
            let stopped = Instant::now();
            raise(Signal::SIGSTOP)?;
            self.deadline = self.deadline.and_then(|it| it.checked_add(stopped.elapsed()));
        }
        Ok(())
    }

    /// Empties every ring, and closes those of processes that were killed.
    fn sweep(&mut self) {
        for (process, pid) in self.processes() {
            // What it sent before it died must come first, so its end waits for an empty socket.
            let is_gone = kill(pid, None) == Err(Errno::ESRCH) && self.receive_all().is_ok();
            if is_gone {
                self.close(process)
            } else {
                self.drain(process)
            }
            self.arrival(process)
                .into_iter()
                .for_each(|bytes| self.send(Job::Arrival(process, bytes)));
        }
        self.send(Job::Swept);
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
                // Its birth must come before its own events.
                self.drain_up_to(process);
                match RingView::open(&file) {
                    Ok(ring) => {
                        _ = self
                            .streams
                            .insert(process, Stream { pid, ring, records: Records::default() })
                    }
                    Err(error) => self
                        .give_up(format!("the log of process {process} cannot be read: {error}")),
                }
            }
            (Message::File { id, path, whole, copy }, Some(file)) => {
                self.send(Job::File(MappedFile { id, file, path: path.into(), whole, copy }))
            }
            (Message::Checkpoint(process), Some(file)) => {
                // The event that it belongs to must come first.
                self.drain(process);
                self.send(Job::Checkpoint(process, file));
            }
            // We have run out of descriptors, and can do without checkpoints.
            (Message::Checkpoint(_), None) => {
                self.launch.control.refuses_checkpoints.store(true, Relaxed)
            }
            (Message::KillGroup(process), _) => {
                group::kill_other_members(pid);
                self.streams.get(&process).inspect(|stream| stream.ring.answer());
            }
            (Message::CloseFiles(process), _) => {
                let (sender, done) = crossbeam::channel::bounded(0);
                self.send(Job::Barrier(sender));
                // It fails when the writer drops the job.
                let _ = done.recv();
                self.streams.get(&process).inspect(|stream| stream.ring.answer());
            }
            (Message::LoadTranslations(process, key), _) => {
                self.caching.load_translations(&self.launch.control, key);
                self.streams.get(&process).inspect(|stream| stream.ring.answer());
            }
            (Message::Confined, _) => self.caching.note_confined(),
            (Message::LastSave, _) => self.start_keeper(),
            (Message::Slow { cause, address, place }, _) => {
                let place = place.map(|(path, offset)| (path.into(), offset));
                self.send(Job::Slow(SlowPath { cause: cause.into(), address, place }))
            }
            (Message::Hello(_) | Message::File { .. }, None) => {
                self.give_up(locate::Failure::NoDescriptors.to_string())
            }
            (Message::Locate(path), file) => self.locate(file, &String::from_utf8_lossy(path)),
            (Message::Filling(process), _) => self.drain_up_to(process),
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
        self.end_stream(process, Job::Close(process));
    }

    /// A process that is in a system call gets its arrival there as the last event.
    fn end_stream(&mut self, process: u32, ending: Job) {
        self.drain(process);
        self.arrival(process).into_iter().for_each(|bytes| self.send(Job::Events(process, bytes)));
        if self.streams.remove(&process).is_some() {
            self.send(ending);
        }
    }

    /// The encoded event for the call that a process is in, if its ring is empty.
    fn arrival(&self, process: u32) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.streams.get(&process)?.ring.arrival()?.encode(&mut bytes);
        Some(bytes)
    }

    /// Older processes first: a replay of this one may need their events.
    fn drain_up_to(&mut self, process: u32) {
        let older: Vec<_> = self.streams.range(..=process).map(|(&older, _)| older).collect();
        older.into_iter().for_each(|process| self.drain(process));
    }

    fn drain(&mut self, process: u32) {
        let Some(Stream { ring, records, .. }) = self.streams.get_mut(&process) else { return };
        let (mut events, mut jobs) = (Vec::with_capacity(ring.used()), Vec::new());
        let mut take = |kind, contents: &[u8]| {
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
        };
        ring.read(|run| records.feed(run, &mut take));
        // Pages go first, so that no event on the disk lacks its own.
        jobs.extend((!events.is_empty()).then_some(Job::Events(process, events)));
        jobs.into_iter().for_each(|job| self.send(job));
    }
}
