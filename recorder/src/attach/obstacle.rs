//! Why a running process cannot be recorded.

use std::io;

use nix::errno::Errno;

/// Each message continues "cannot attach to process N: ".
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("there is no such process, or it has just ended; check the id with `ps`")]
    Gone,
    #[error("that is a thread of process {0}; give the id of the process")]
    Thread(u32),
    #[error("it is this command itself, or a thread of the kernel; give the id of a program")]
    NoProgram,
    #[error("its main thread has ended; {FROM_START}")]
    NoMainThread,
    #[error("process {0} is tracing it; detach that debugger or tracer first")]
    Traced(u32),
    #[error("pinball is recording it already; end that recording first")]
    Recorded,
    #[error("it runs as user {0} and group {1}; run pinball as those, or with sudo")]
    OtherUser(u32, u32),
    #[error("it is not dumpable, after a change of user or by its own wish; run pinball with sudo")]
    NotDumpable,
    #[error(
        "kernel.yama.ptrace_scope is {0}; run pinball with sudo, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`"
    )]
    Yama(u32),
    #[error("kernel.yama.ptrace_scope is 3, which forbids it until a reboot; {FROM_START}")]
    YamaForGood,
    #[error(
        "ptrace is not permitted; run pinball with sudo, or give the container --cap-add SYS_PTRACE"
    )]
    Forbidden,
    #[error("it is a 32-bit program; build it for x86-64")]
    Is32Bit,
    #[error(
        "it has a seccomp filter of its own, which may forbid the recorder's calls; run it without that filter"
    )]
    Filtered,
    #[error("it uses {0}, which cannot be recorded; turn that off, or {FROM_START}")]
    Uses(String),
    #[error(
        "its mappings leave the engine no 254 MB under 2 GB, or no 512 GB above; link it with -pie"
    )]
    NoRoom,
    #[error(
        "it may not reserve the engine's 6 GB of address space; raise its limits with `prlimit --pid PID --as --data`, or set vm.overcommit_memory to 0"
    )]
    NoAddressSpace,
    #[error(
        "it has used mlockall with MCL_FUTURE, which would lock the engine's 6 GB; turn that off, or {FROM_START}"
    )]
    LocksMemory,
    #[error("it has too few descriptors left; raise its limit with `prlimit --pid PID --nofile`")]
    NoDescriptors,
    #[error("it is a vfork child that has not executed its program yet; try again")]
    VforkChild,
    #[error("thread {0} does not stop: it waits for a disk or a vfork child; try again later")]
    Unstoppable(i32),
    #[error("it is stopped, and was not continued in time; continue it with `kill -CONT`")]
    Stopped,
    #[error("this machine lacks {0}; {FROM_START}")]
    Lacks(&'static str),
    #[error("{0} failed in it: {1}; a security policy may forbid that, so {FROM_START}")]
    Call(&'static str, Errno),
    #[error("{0}; try again, or {FROM_START}")]
    System(io::Error),
}

const FROM_START: &str = "start the program with `pinball record -- PROGRAM`";

impl From<io::Error> for Obstacle {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ESRCH | libc::ENOENT) => Self::Gone,
            Some(libc::EPERM | libc::EACCES) => Self::Forbidden,
            _ => Self::System(error),
        }
    }
}

impl From<Errno> for Obstacle {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}
