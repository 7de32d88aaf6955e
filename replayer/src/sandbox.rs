//! Starts, copies and ends sandbox processes.
//!
//! Each is our own child, in the process group of the one that was started. Dropping a [`Sandbox`]
//! kills it, and dropping the last of a group kills any copy that we were not told of.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SndBuf;
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, getpgid};
use pinball_protocol::{Reply, Request};

use crate::channel::{self, Receiver, Sender};
use crate::gate::{self, Gate};
use crate::{Error, Recording, filter};

/// These count what the engine only reserves, so the sandbox's soft limits are raised.
const MEMORY_LIMITS: [Resource; 2] = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA];
const AMPLE_ADDRESS_SPACE: u64 = 8 << 30;

/// A started sandbox and all its copies, even those that we were not told of.
struct Group {
    leader: Pid,
    gate: Mutex<Gate>,
}

impl Drop for Group {
    fn drop(&mut self) {
        // The leader has not been waited for, so the number is still this group's.
        let _ = killpg(self.leader, Signal::SIGKILL);
        while waitpid(Pid::from_raw(-self.leader.as_raw()), None).is_ok() {}
    }
}

pub struct Sandbox {
    pub sender: Sender,
    pub receiver: Receiver,
    pid: Pid,
    group: Arc<Group>,
}

impl Sandbox {
    pub fn start(recording: &Recording) -> Result<Self, Error> {
        let mut sandbox = Self::spawn(recording).map_err(Error::CannotStart)?;
        let gate =
            sandbox.group.gate.lock().unwrap_or_else(PoisonError::into_inner).missing_filter();
        let setup = Request::Setup {
            low: recording.layout.low,
            gate: &gate,
            filter: &filter::bytes(),
            estimates: &recording.foreign_estimates,
            logs_transcendentals: recording.pinball().header().cpu.logs_transcendentals,
        };
        // If it has ended already, its last message says why.
        let _ = sandbox.sender.send(&setup, None);
        let is_tight = |limit| getrlimit(limit).is_ok_and(|(_, hard)| hard < AMPLE_ADDRESS_SPACE);
        match sandbox.receiver.receive().map(drop) {
            Err(_) if MEMORY_LIMITS.into_iter().any(is_tight) => Err(Error::NoAddressSpace),
            answer => answer.map(|()| sandbox),
        }
    }

    fn spawn(recording: &Recording) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // A trace flows best if the sandbox can stay some batches ahead. The system may allow less.
        setsockopt(&theirs, SndBuf, &(1 << 20))?;
        let image = recording.image.as_raw_fd();
        let path = CString::new(format!("/proc/self/fd/{image}"))?;
        let mut command = Command::new("/");
        command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        let enter = move || {
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            for limit in MEMORY_LIMITS {
                getrlimit(limit).and_then(|(_, hard)| setrlimit(limit, hard, hard))?;
            }
            gate::install(libc::STDIN_FILENO)?;
            let arguments = [c"pinball-replayer".as_ptr(), std::ptr::null()];
            // SAFETY: the strings and both lists are terminated. Marking descriptors closes none yet.
            unsafe {
                // Should memory run out, a replay is the first thing to end.
                let score = libc::open(
                    c"/proc/self/oom_score_adj".as_ptr(),
                    libc::O_WRONLY | libc::O_CLOEXEC,
                );
                libc::write(score, c"1000".as_ptr().cast(), 4);
                if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0
                {
                    (3..1024).for_each(|fd| _ = libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC));
                }
                let (list, empty) = (arguments.as_ptr(), arguments[1..].as_ptr());
                libc::syscall(
                    libc::SYS_execveat,
                    image,
                    c"".as_ptr(),
                    list,
                    empty,
                    libc::AT_EMPTY_PATH,
                );
                // qemu-user lacks that call before version 8.
                if *libc::__errno_location() == libc::ENOSYS {
                    libc::execve(path.as_ptr(), list, empty);
                }
            }
            Err(io::Error::last_os_error())
        };
        // SAFETY: `enter` makes only system calls.
        let pid = Pid::from_raw(unsafe { command.pre_exec(enter) }.spawn()?.id() as i32);
        let group = Arc::new(Group { leader: pid, gate: Mutex::new(Gate::receive(&ours)) });
        let (sender, receiver) = channel::open(ours)?;
        Ok(Self { sender, receiver, pid, group })
    }

    /// A copy of the sandbox as it is now.
    pub fn fork(&mut self) -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair().map_err(Error::CannotStart)?;
        let gate = self.group.gate.lock().unwrap_or_else(PoisonError::into_inner);
        let request = || self.sender.send(&Request::Fork, Some(theirs.as_fd()));
        gate.permit_one(self.pid, self.receiver.as_fd(), request)?;
        drop((gate, theirs));
        self.receiver.receive()?;
        let (sender, mut receiver) = channel::open(ours).map_err(Error::CannotStart)?;
        let Reply::Forked(pid) = receiver.receive()? else {
            return Err(Error::sandbox("its copy gave no id"));
        };
        let pid = Pid::from_raw(pid);
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        if pid.as_raw() <= 0
            || waitid(Id::Pid(pid), peek).is_err()
            || getpgid(Some(pid)) != Ok(self.group.leader)
        {
            return Err(Error::sandbox("its copy gave another process's id"));
        }
        Ok(Self { sender, receiver, pid, group: Arc::clone(&self.group) })
    }

    /// Gives it one more thread. Returns false if no `clone` can be permitted here.
    pub fn add_worker(&mut self) -> Result<bool, Error> {
        let gate = self.group.gate.lock().unwrap_or_else(PoisonError::into_inner);
        let request = || self.sender.send(&Request::AddWorker, None);
        match gate.permit_one(self.pid, self.receiver.as_fd(), request) {
            Err(Error::NoForks(_)) => Ok(false),
            permitted => permitted.and_then(|()| self.receiver.receive().map(|_| true)),
        }
    }

    pub fn id(&self) -> u32 {
        self.pid.as_raw() as u32
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // It is our child and has not been waited for, so the id is still its own.
        let _ = kill(self.pid, Signal::SIGKILL);
        if self.pid != self.group.leader {
            let _ = waitpid(self.pid, None);
        }
    }
}
