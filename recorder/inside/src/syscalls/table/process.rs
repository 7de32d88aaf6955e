//! Processes, threads, signals and time.

use linux_raw_sys::general as k;
use linux_raw_sys::system::{new_utsname, sysinfo as SystemInfo};
use pinball_engine::sys::Sysno::*;

use crate::syscalls::handlers::{
    clock, control, descriptors, futexes, lifecycle, limits, memory, ptrace as tracing,
    rseq as sequences, seccomp as filters, signals, waits,
};
use crate::syscalls::row::{INT, Len, Row, TIME, WORD, returned, row, size};

const INTERVAL: Len = Len::Fixed(32);
const USAGE: Len = size::<k::rusage>();
const LIMIT: Len = size::<k::rlimit64>();
const SIGNAL_INFO: Len = size::<k::siginfo_t>();
const CLOCK_ADJUSTMENT: Len = Len::Fixed(208);

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row(fork, 0).by(lifecycle::clone), row(vfork, 0).by(lifecycle::clone),
    row(clone, 5).by(lifecycle::clone), row(clone3, 2).by(lifecycle::clone),
    row(execve, 3).path(0).by(lifecycle::execve), row(execveat, 5).path(1).by(lifecycle::execve),
    row(exit, 1).by(lifecycle::exit), row(exit_group, 1).by(lifecycle::exit),
    row(wait4, 4).may_block().writes(1, INT).writes(3, USAGE).by(waits::wait),
    row(waitid, 5).may_block().always_writes(2, SIGNAL_INFO).writes(4, USAGE).by(waits::wait),
    row(ptrace, 4).by(tracing::ptrace), row(rseq, 4).by(sequences::rseq),
    row(set_tid_address, 1).by(lifecycle::set_tid_address),
    row(set_robust_list, 2).by(futexes::set_robust_list),
    row(get_robust_list, 3).by(futexes::get_robust_list),
    row(futex, 6).by(futexes::futex),
    row(futex_wake, 4).futex(0), row(futex_wait, 6).futex(0).may_block(),
    row(futex_requeue, 4).by(futexes::requeue),
    row(futex_waitv, 5).may_block().by(futexes::wait_for_any),
    row(sched_yield, 0).by(futexes::sched_yield),
    row(arch_prctl, 2).by(control::arch_prctl),
    row(seccomp, 3).by(filters::seccomp),
    row(prctl, 5).by(control::prctl),
    row(unshare, 1).by(descriptors::unshare), row(setns, 2), row(personality, 1).by(memory::personality), row(kcmp, 5),
    row(pidfd_open, 2), row(pidfd_getfd, 3), row(pidfd_send_signal, 4), row(process_mrelease, 2),
    row(landlock_create_ruleset, 3), row(landlock_add_rule, 4), row(landlock_restrict_self, 2),
    row(lsm_list_modules, 3).writes_sized(0), row(lsm_get_self_attr, 4).writes_sized(1),
    row(lsm_set_self_attr, 4).reads(1, 2),

    row(getpid, 0), row(getppid, 0), row(gettid, 0), row(getpgrp, 0), row(getpgid, 1), row(setpgid, 2),
    row(getsid, 1), row(setsid, 0), row(getuid, 0), row(geteuid, 0), row(getgid, 0), row(getegid, 0),
    row(setuid, 1), row(setgid, 1), row(setreuid, 2), row(setregid, 2), row(setresuid, 3), row(setresgid, 3),
    row(setfsuid, 1), row(setfsgid, 1), row(setgroups, 2),
    row(getresuid, 3).writes(0, INT).writes(1, INT).writes(2, INT),
    row(getresgid, 3).writes(0, INT).writes(1, INT).writes(2, INT),
    row(getgroups, 2).writes(1, Len::Returned(0, 4, 0)),
    // It writes the version that it prefers when it is given another.
    row(capget, 2).always_writes(0, WORD).writes(1, Len::Fixed(24)), row(capset, 2).always_writes(0, WORD),
    row(getrlimit, 2).writes(1, LIMIT).by(limits::limit),
    row(setrlimit, 2).by(limits::limit),
    row(prlimit64, 4).writes(3, LIMIT).by(limits::limit),
    row(getrusage, 2).writes(1, USAGE),
    row(times, 1).writes(0, Len::Fixed(32)),
    row(uname, 1).writes(0, size::<new_utsname>()),
    row(sysinfo, 1).writes(0, size::<SystemInfo>()),
    row(sethostname, 2), row(setdomainname, 2), row(vhangup, 0), row(reboot, 4),
    row(syslog, 3).may_block().writes(1, returned(2)),
    row(getrandom, 3).writes(0, returned(1)),
    row(getcpu, 3).writes(0, INT).writes(1, INT),
    row(getpriority, 2), row(setpriority, 3), row(ioprio_get, 2), row(ioprio_set, 3),
    row(sched_setparam, 2), row(sched_getparam, 2).writes(1, INT),
    row(sched_setscheduler, 3), row(sched_getscheduler, 1),
    row(sched_get_priority_max, 1), row(sched_get_priority_min, 1),
    row(sched_rr_get_interval, 2).writes(1, TIME),
    row(sched_setaffinity, 3).by(sequences::set_affinity), row(sched_getaffinity, 3).writes(2, returned(1)),
    row(sched_setattr, 3).always_writes(1, INT), row(sched_getattr, 4).writes(1, Len::Counted(2, 1, 0)),
    row(add_key, 5).reads(2, 3), row(request_key, 4).may_block(), row(keyctl, 5).by(control::keyctl),

    row(rt_sigaction, 4).by(signals::sigaction),
    row(rt_sigprocmask, 4).by(signals::sigprocmask),
    row(rt_sigpending, 2).by(signals::sigpending),
    row(rt_sigtimedwait, 4).may_block().writes(1, SIGNAL_INFO).by(signals::sigtimedwait),
    row(rt_sigsuspend, 2).masks(0),
    row(rt_sigreturn, 0).by(signals::sigreturn),
    row(sigaltstack, 2).by(signals::sigaltstack),
    row(pause, 0).may_block(),
    row(kill, 2).by(signals::send), row(rt_sigqueueinfo, 3).by(signals::send),
    row(tkill, 2).by(signals::send_to_thread), row(tgkill, 3).by(signals::send_to_thread),
    row(rt_tgsigqueueinfo, 4).by(signals::send_to_thread),

    row(clock_gettime, 2).writes(1, TIME).by(clock::read),
    row(gettimeofday, 2).writes(0, TIME).writes(1, WORD).by(clock::read),
    row(time, 1).writes(0, WORD),
    row(clock_getres, 2).writes(1, TIME),
    row(clock_settime, 2), row(settimeofday, 2),
    row(adjtimex, 1).writes(0, CLOCK_ADJUSTMENT), row(clock_adjtime, 2).writes(1, CLOCK_ADJUSTMENT),
    // They write only when they fail: the time left, after a signal.
    row(nanosleep, 2).may_block().always_writes(1, TIME),
    row(clock_nanosleep, 4).may_block().always_writes(3, TIME),
    row(alarm, 1), row(getitimer, 2).writes(1, INTERVAL), row(setitimer, 3).writes(2, INTERVAL),
    row(timer_create, 3).writes(2, INT), row(timer_delete, 1), row(timer_getoverrun, 1),
    row(timer_settime, 4).writes(3, INTERVAL), row(timer_gettime, 2).writes(1, INTERVAL),
    row(timerfd_create, 2), row(timerfd_settime, 4).fd().writes(3, INTERVAL), row(timerfd_gettime, 2).fd().writes(1, INTERVAL),
];
