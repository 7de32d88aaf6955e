//! Holds every `fork` in a sandbox until the caller permits it, so that a hostile pinball cannot
//! fill the machine with processes. No resource limit does that: none binds root, or counts one tree.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The listener of a seccomp filter.
pub struct Gate(OwnedFd);

/// A control message with one descriptor.
#[repr(C)]
struct Rights(libc::cmsghdr, RawFd);

/// Puts the calling process behind a gate, and sends the gate down `channel`. It makes only system
/// calls. Before Linux 5.7, and in a container that has a listener of its own, it does nothing.
pub fn install(channel: RawFd) {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_clone as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_USER_NOTIF),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // The second flag does nothing here, but a kernel that knows it can let a held call go on.
    let flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    // SAFETY: the kernel only reads, from values that outlive the calls. Zeros are a valid header.
    unsafe {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        let listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &raw const program);
        if listener < 0 {
            return;
        }
        let cmsg_len = CMSG_LEN(size_of::<RawFd>() as u32) as usize;
        let header = cmsghdr { cmsg_len, cmsg_level: SOL_SOCKET, cmsg_type: SCM_RIGHTS };
        let (mut rights, mut byte) = (Rights(header, listener as RawFd), 0u8);
        let mut data = iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let mut message: msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), cmsg_len);
        sendmsg(channel, &raw const message, MSG_NOSIGNAL);
    }
}

impl Gate {
    /// The gate that [`install`] has sent, if it has. Nothing else may have been sent yet.
    pub fn receive(socket: &UnixStream) -> Option<Self> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
        let (mut data, socket) = ([IoSliceMut::new(&mut byte)], socket.as_raw_fd());
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(socket, &mut data, Some(&mut space), flags).ok()?;
        let ControlMessageOwned::ScmRights(fds) = message.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the descriptor has just been made for us.
        Some(Self(unsafe { OwnedFd::from_raw_fd(*fds.first()?) }))
    }

    /// Lets one `fork` through, unless there is something to read from `channel` first.
    pub fn permit_one(&self, channel: BorrowedFd) {
        loop {
            let mut ends = [channel, self.0.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let is_over = match poll(&mut ends, PollTimeout::NONE) {
                Ok(_) => ends[0].any() != Some(false) || self.pass().is_ok(),
                Err(errno) => errno != Errno::EINTR,
            };
            if is_over {
                return;
            }
        }
    }

    /// Fails if a signal has taken the held call away; it then comes again.
    fn pass(&self) -> nix::Result<()> {
        let gate = self.0.as_raw_fd();
        // SAFETY: each request takes just the structure that it is given, the first one zeroed.
        unsafe {
            let mut held: libc::seccomp_notif = std::mem::zeroed();
            Errno::result(libc::ioctl(gate, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut held))?;
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: held.id, val: 0, error: 0, flags };
            Errno::result(libc::ioctl(gate, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_as_many_forks_happen_as_are_permitted() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo 1); (echo 2); (echo 3); :"]).stdin(OwnedFd::from(theirs));
        let enter = || {
            install(0);
            Ok(())
        };
        // SAFETY: `install` makes only system calls.
        let shell = unsafe { shell.pre_exec(enter) };
        let child = shell.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let gate = Gate::receive(&ours).expect("this kernel cannot hold a call");
        gate.permit_one(ours.as_fd());
        gate.permit_one(ours.as_fd());
        drop(gate);
        assert_eq!(child.wait_with_output().unwrap().stdout, b"1\n2\n");
    }
}
