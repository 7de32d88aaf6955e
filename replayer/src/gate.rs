//! Holds every `fork` in a sandbox until the caller permits it, so that a hostile pinball cannot
//! fill the machine with processes. No resource limit does that: none binds root, or counts one tree.
//!
//! The gate is a seccomp filter on `clone`, and it fails shut. It hands the call to a listener if
//! it can have one. It cannot before Linux 5.7, or in a container that has a listener of its own;
//! then the sandbox installs one that hands the call to a tracer, and the call fails whenever the
//! caller is not tracing.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::ptrace;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::Error;

/// The caller's side of the gate.
pub enum Gate {
    Listener(OwnedFd),
    Tracer,
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights(libc::cmsghdr, RawFd);

/// Puts the calling process behind a gate if it can have a listener, and sends that down `channel`. It
/// makes only system calls, so it can run between `fork` and `execve`.
pub fn install(channel: RawFd) -> io::Result<()> {
    use libc::*;
    // The second flag does nothing here, but a kernel that knows it can let a held call go on.
    let flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    let Ok(listener) = filter(SYS_clone, SECCOMP_RET_USER_NOTIF, flags) else { return Ok(()) };
    // SAFETY: the kernel only reads, from values that outlive the call. Zeros are a valid header.
    unsafe {
        let cmsg_len = CMSG_LEN(size_of::<RawFd>() as u32) as usize;
        let header = cmsghdr { cmsg_len, cmsg_level: SOL_SOCKET, cmsg_type: SCM_RIGHTS };
        let (mut rights, mut byte) = (Rights(header, listener), 0u8);
        let mut data = iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let mut message: msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), cmsg_len);
        Errno::result(sendmsg(channel, &raw const message, MSG_NOSIGNAL))?;
    }
    Ok(())
}

/// A filter that takes `action` on one call.
fn steps(call: i64, action: u32) -> [libc::sock_filter; 4] {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32),
        step(BPF_RET | BPF_K, 0, action),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ]
}

/// Installs such a filter. Returns what `seccomp` does.
fn filter(call: i64, action: u32, flags: libc::c_ulong) -> io::Result<RawFd> {
    use libc::*;
    let mut steps = steps(call, action);
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel only reads, from values that outlive the calls.
    let result = unsafe {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    };
    Ok(Errno::result(result)? as RawFd)
}

impl Gate {
    /// The gate that [`install`] has set up. Nothing else may have been sent on `socket` yet.
    pub fn receive(socket: &UnixStream) -> Self {
        receive_descriptor(socket).map_or(Self::Tracer, Self::Listener)
    }

    /// The filter that the sandbox has yet to install, as BPF instructions; none with a listener.
    pub fn missing_filter(&self) -> Vec<u8> {
        let encode = |libc::sock_filter { code, jt, jf, k }| {
            [&code.to_ne_bytes()[..], &[jt, jf], &k.to_ne_bytes()].concat()
        };
        match self {
            Self::Listener(_) => Vec::new(),
            Self::Tracer => steps(libc::SYS_clone, libc::SECCOMP_RET_TRACE).map(encode).concat(),
        }
    }

    /// Calls `request`, which makes the process `pid` fork, and lets that one `fork` through. It
    /// gives up if the process ends or, with a listener, answers on `channel` first.
    pub fn permit_one(
        &self,
        pid: Pid,
        channel: BorrowedFd,
        request: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self {
            Self::Listener(listener) => request().map(|()| pass_held(listener.as_fd(), channel)),
            Self::Tracer => {
                ptrace::seize(pid, ptrace::Options::PTRACE_O_TRACESECCOMP)
                    .map_err(Error::NoForks)?;
                request().map(|()| pass_traced(pid))
            }
        }
    }
}

fn receive_descriptor(socket: &UnixStream) -> Option<OwnedFd> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let (mut data, socket) = ([IoSliceMut::new(&mut byte)], socket.as_raw_fd());
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket, &mut data, Some(&mut space), flags).ok()?;
    let ControlMessageOwned::ScmRights(fds) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the descriptor has just been made for us.
    Some(unsafe { OwnedFd::from_raw_fd(*fds.first()?) })
}

fn pass_held(listener: BorrowedFd, channel: BorrowedFd) {
    loop {
        let mut ends = [channel, listener].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let is_over = match poll(&mut ends, PollTimeout::NONE) {
            Ok(_) => ends[0].any() != Some(false) || continue_call(listener).is_ok(),
            Err(errno) => errno != Errno::EINTR,
        };
        if is_over {
            return;
        }
    }
}

/// Fails if a signal has taken the held call away; it then comes again.
fn continue_call(listener: BorrowedFd) -> nix::Result<()> {
    let listener = listener.as_raw_fd();
    // SAFETY: each request takes just the structure that it is given, the first one zeroed.
    unsafe {
        let mut held: libc::seccomp_notif = std::mem::zeroed();
        Errno::result(libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut held))?;
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let answer = libc::seccomp_notif_resp { id: held.id, val: 0, error: 0, flags };
        Errno::result(libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer))?;
    }
    Ok(())
}

/// Waits until the traced process stops at the filter. Detaching there lets just that call go on.
fn pass_traced(pid: Pid) {
    // A process that has ended is left for its owner to wait for.
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
    loop {
        let resumed = match waitid(Id::Pid(pid), flags) {
            Ok(WaitStatus::PtraceEvent(_, _, libc::PTRACE_EVENT_SECCOMP)) => {
                let _ = ptrace::detach(pid, None);
                return;
            }
            // Event 0 is a signal on its way to the process.
            Ok(WaitStatus::PtraceEvent(_, signal, event)) => {
                ptrace::cont(pid, (event == 0).then_some(signal))
            }
            Err(Errno::EINTR) => Ok(()),
            _ => return,
        };
        if resumed.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    /// Permits two of a shell's three forks. Returns whether the gate had a listener.
    fn permit_two_of_three() -> bool {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut shell = Command::new("sh");
        let script = "read _; (echo 1); echo; read _; (echo 2); (echo 3); :";
        shell.args(["-c", script]).stdin(OwnedFd::from(theirs));
        // A sandbox installs the tracer's filter by itself. A listener's takes precedence over it.
        let install_both = || install(0).and(filter(libc::SYS_clone, libc::SECCOMP_RET_TRACE, 0));
        // SAFETY: both make only system calls.
        let shell = unsafe { shell.pre_exec(move || install_both().map(drop)) };
        let mut child = shell.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (gate, pid) = (Gate::receive(&ours), Pid::from_raw(child.id() as i32));
        let (mut printed, mut lines) =
            (BufReader::new(child.stdout.take().unwrap()), String::new());
        let request = || (&ours).write_all(b"\n").map_err(Error::Output);
        gate.permit_one(pid, ours.as_fd(), request).unwrap();
        (0..2).for_each(|_| _ = printed.read_line(&mut lines).unwrap());
        gate.permit_one(pid, ours.as_fd(), request).unwrap();
        let has_listener = matches!(gate, Gate::Listener(_));
        drop(gate);
        printed.read_to_string(&mut lines).unwrap();
        child.wait().unwrap();
        assert_eq!(lines, "1\n\n2\n");
        has_listener
    }

    #[test]
    fn only_as_many_forks_happen_as_are_permitted() {
        permit_two_of_three();
    }

    #[test]
    fn the_gate_holds_where_a_container_has_the_only_listener() {
        // A filter binds only the thread that installs it, and that thread's children.
        let in_container = std::thread::spawn(|| {
            let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            let _listener = filter(libc::SYS_acct, libc::SECCOMP_RET_USER_NOTIF, flags);
            permit_two_of_three()
        });
        assert!(!in_container.join().unwrap());
    }
}
