//! The seccomp filter of the sandbox. It allows only calls on the sandbox's own memory, timer and open
//! descriptors, and a `clone` that copies it or starts a worker; any other call kills it.

use std::collections::BTreeMap;

use pinball_protocol::WORKER_FLAGS;
use seccompiler::SeccompCmpArgLen::Qword;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

const ALLOWED: [i64; 17] = [
    libc::SYS_arch_prctl,
    libc::SYS_close,
    libc::SYS_dup2,
    libc::SYS_exit_group,
    libc::SYS_getpid,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_poll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_recvmsg,
    libc::SYS_rt_sigreturn,
    libc::SYS_setitimer,
    libc::SYS_sigaltstack,
    libc::SYS_write,
];

fn program() -> Result<BpfProgram, BackendError> {
    let only = |argument, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            Qword,
            SeccompCmpOp::Eq,
            value as u64,
        )?])
    };
    let mut rules: BTreeMap<_, _> = ALLOWED.into_iter().map(|call| (call, Vec::new())).collect();
    let (copy, worker) = (libc::CLONE_PARENT | libc::SIGCHLD, WORKER_FLAGS as i32);
    rules.insert(libc::SYS_clone, vec![only(0, copy)?, only(0, worker)?]);
    let private = |operation| only(1, operation | libc::FUTEX_PRIVATE_FLAG);
    rules.insert(libc::SYS_futex, vec![private(libc::FUTEX_WAIT)?, private(libc::FUTEX_WAKE)?]);
    rules.insert(
        libc::SYS_madvise,
        vec![only(2, libc::MADV_DONTNEED)?, only(2, libc::MADV_POPULATE_WRITE)?],
    );
    SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, TargetArch::x86_64)?
        .try_into()
}

/// The filter's instructions, as the kernel reads them.
pub fn bytes() -> Vec<u8> {
    let program = program().expect("the rules are fixed, and valid");
    let encode = |it: &seccompiler::sock_filter| {
        [&it.code.to_le_bytes()[..], &[it.jt, it.jf], &it.k.to_le_bytes()].concat()
    };
    program.iter().flat_map(encode).collect()
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    /// How a process ends that makes this call, with harmless arguments, under the filter.
    fn fate_of(call: i64) -> WaitStatus {
        let program = program().unwrap();
        // SAFETY: the child makes only raw system calls, with null pointers and signal 0.
        unsafe {
            match fork().unwrap() {
                ForkResult::Parent { child } => waitpid(child, None).unwrap(),
                ForkResult::Child => {
                    libc::prctl(libc::PR_SET_DUMPABLE, 0);
                    let confined = seccompiler::apply_filter(&program).is_ok();
                    libc::syscall(call, 0, 0, 0, 0);
                    libc::_exit(i32::from(!confined))
                }
            }
        }
    }

    #[test]
    fn code_in_the_sandbox_cannot_reach_files_sockets_programs_or_processes() {
        use libc::*;
        assert!(matches!(fate_of(SYS_getpid), WaitStatus::Exited(_, 0)));
        for call in [
            SYS_openat,
            SYS_creat,
            SYS_mkdir,
            SYS_socket,
            SYS_connect,
            SYS_execve,
            SYS_execveat,
            SYS_kill,
            SYS_tgkill,
            SYS_clone,
            SYS_futex,
            SYS_setsid,
        ] {
            assert!(
                matches!(fate_of(call), WaitStatus::Signaled(_, Signal::SIGSYS, _)),
                "call {call}"
            );
        }
    }
}
