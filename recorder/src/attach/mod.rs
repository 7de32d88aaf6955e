//! Gets the recorder's image into a process that is already running. It gets out by itself.

mod injection;
mod injector;
mod mappings;
mod obstacle;
mod process;
mod stubs;
mod tracee;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, pipe2, setsid};
use pinball_format::wire;
use pinball_link::Message;

use self::injector::Injector;
use self::process::Process;
use crate::launch::Launch;
use crate::shared::ControlPage;
use crate::signals::Signals;
use crate::{Error, Notice, Options};

/// How long the image may take to unmap itself after it has closed its socket.
const PATIENCE: Duration = Duration::from_secs(2);

/// Our hold on a process that we did not start.
pub struct Attachment {
    process: Process,
    injector: Pid,
    /// The image leaves when this is closed.
    detach_pipe: Option<OwnedFd>,
    duration: Option<Duration>,
    deadline: Option<Instant>,
}

impl Attachment {
    pub fn start(
        pid: Pid,
        duration: Option<Duration>,
        options: &Options,
    ) -> Result<(Launch, Self), Error> {
        let (process, (socket, theirs)) = (Process(pid), crate::launch::connect()?);
        let (control, (hangs_up, detach_pipe)) = (ControlPage::create()?, pipe2(OFlag::O_CLOEXEC)?);
        let control_file = control.file().try_clone()?;
        let injector =
            Injector { process, options, descriptors: [theirs, control_file.into(), hangs_up] };
        // SAFETY: our caller has no other thread, and the child never returns.
        let injector = unsafe {
            let ForkResult::Parent { child } = fork()? else {
                drop((socket, detach_pipe));
                let _ = (setsid(), SigSet::all().thread_block());
                libc::_exit(catch_unwind(AssertUnwindSafe(|| injector.run())).is_err().into())
            };
            child
        };
        let launch = Launch {
            pid,
            program: pid.to_string(),
            path: PathBuf::new(),
            symbol: String::new(),
            socket,
            control: control.into(),
        };
        Ok((
            launch,
            Self { process, injector, detach_pipe: Some(detach_pipe), duration, deadline: None },
        ))
    }

    pub fn command(&self) -> Vec<String> {
        self.process.command()
    }

    /// Waits until the process is known to be recordable, and lets that start if `prepare` succeeds.
    pub fn begin<T>(
        &mut self,
        launch: &Launch,
        signals: &mut Signals,
        notify: &dyn Fn(Notice),
        prepare: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let socket = launch.socket.as_raw_fd();
        let begun = self.await_injector(launch, signals, notify).and_then(|()| {
            let prepared = prepare()?;
            Ok(send(socket, &[1], MsgFlags::MSG_NOSIGNAL).map(|_| prepared)?)
        });
        self.deadline = None;
        // The injector then undoes its work.
        begun.inspect_err(|_| _ = shutdown(socket, Shutdown::Both))
    }

    fn await_injector(
        &mut self,
        launch: &Launch,
        signals: &mut Signals,
        notify: &dyn Fn(Notice),
    ) -> Result<(), Error> {
        let mut bytes = [0; 1024];
        loop {
            let mut watched = [launch.socket.as_fd(), signals.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut watched, self.patience(Duration::from_secs(1)));
            signals.pass_on(&launch.control, &[], &[]);
            self.end_if_due(signals.wants_end);
            let Ok(length) = recv(launch.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT)
            else {
                continue;
            };
            let why = match wire::decode(&bytes[..length]) {
                Ok((Message::Recordable, _)) if length != 0 => return Ok(()),
                Ok((Message::Stopped, _)) => {
                    notify(Notice::Stopped);
                    self.start_clock();
                    continue;
                }
                Ok((Message::Failed(why), _)) => why,
                _ => "the process that does it was killed; try again",
            };
            return Err(Error::Unattachable { pid: launch.pid.as_raw(), why: why.into() });
        }
    }

    pub fn start_clock(&mut self) {
        self.deadline = self.duration.and_then(|duration| Instant::now().checked_add(duration));
    }

    /// How many milliseconds may pass before [`Self::end_if_due`] must be called.
    pub fn patience(&self, most: Duration) -> u16 {
        let deadline = self.deadline.filter(|_| self.detach_pipe.is_some());
        let left = deadline.map_or(most, |at| at.saturating_duration_since(Instant::now()));
        left.min(most).as_micros().div_ceil(1000) as u16
    }

    pub fn end_if_due(&mut self, is_wanted: bool) {
        if is_wanted || self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.detach_pipe = None;
        }
    }

    /// The image has been asked to leave, and cannot until someone continues the process.
    pub fn is_held_up(&self) -> bool {
        self.detach_pipe.is_none() && self.process.is_stopped()
    }

    pub fn await_detach(&self) {
        let start = Instant::now();
        while self.process.is_recorded() && !self.process.is_stopped() && start.elapsed() < PATIENCE
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.detach_pipe = None;
        // It may be waiting to hand files to a process that has been stopped meanwhile.
        let flags = self.process.is_stopped().then_some(nix::sys::wait::WaitPidFlag::WNOHANG);
        let _ = waitpid(self.injector, flags);
    }
}
