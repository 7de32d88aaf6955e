//! The ids of this process, thread and user.

use linux_raw_sys::general as k;
use linux_raw_sys::prctl::PR_GET_NO_NEW_PRIVS;
use pinball_engine::sys::{self, Result, Sysno};

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Id {
    Process = k::__NR_getpid,
    Parent = k::__NR_getppid,
    Thread = k::__NR_gettid,
    ProcessGroup = k::__NR_getpgrp,
    User = k::__NR_getuid,
    EffectiveUser = k::__NR_geteuid,
    Group = k::__NR_getgid,
    EffectiveGroup = k::__NR_getegid,
}

impl Id {
    pub fn get(self) -> u32 {
        // SAFETY: these calls take no argument, and cannot fail.
        unsafe { sys::raw(self as u64, [0; 6]) as u32 }
    }
}

/// Whether this is the first process of its namespace, which never sees a signal that it has no handler for.
pub fn is_init() -> bool {
    Id::Process.get() == 1
}

/// Sets the effective and the saved ids, as the set-uid and set-gid bits of a program do.
pub fn set_effective(user: u32, group: u32) -> Result<()> {
    let unchanged = u64::from(u32::MAX);
    // SAFETY: no memory is involved.
    unsafe {
        sys::call(Sysno::setresgid, [unchanged, group.into(), group.into()])?;
        sys::call(Sysno::setresuid, [unchanged, user.into(), user.into()]).map(drop)
    }
}

/// Whether this thread has one of the first 32 capabilities in effect.
pub fn has_capability(capability: u32) -> bool {
    let (mut header, mut sets) = ([k::_LINUX_CAPABILITY_VERSION_3, 0], [0u32; 6]);
    // SAFETY: the kernel writes inside both arrays.
    let _ = unsafe { sys::call(Sysno::capget, [sys::output(&mut header), sys::output(&mut sets)]) };
    sets[0] >> capability & 1 != 0
}

/// Whether `execve` has been told to grant nothing.
pub fn has_no_new_privileges() -> bool {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::prctl, [PR_GET_NO_NEW_PRIVS.into()]) == Ok(1) }
}

/// The CPU that this thread runs on, and its NUMA node.
pub fn cpu_and_node() -> [u32; 2] {
    let mut both = [0u32; 2];
    // SAFETY: the kernel writes one number to each.
    let _ = unsafe { sys::call(Sysno::getcpu, both.each_mut().map(sys::output)) };
    both
}

pub fn process_group_of(pid: u32) -> Option<u32> {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::getpgid, [pid.into()]) }.ok().map(|group| group as u32)
}

/// Whether this thread's personality has `ADDR_NO_RANDOMIZE`.
pub fn wants_fixed_addresses() -> bool {
    const NO_RANDOMIZE: u64 = 0x4_0000;
    // SAFETY: with this argument, the call only reports.
    unsafe { sys::call(Sysno::personality, [u32::MAX.into()]) }
        .is_ok_and(|it| it & NO_RANDOMIZE != 0)
}

pub fn set_no_new_privileges() {
    let option = linux_raw_sys::prctl::PR_SET_NO_NEW_PRIVS;
    // SAFETY: no memory is involved.
    let _ = unsafe { sys::call(Sysno::prctl, [option.into(), 1]) };
}

/// Has the kernel bind this thread, and so our own calls too, by a seccomp filter.
pub fn add_real_filter(words: &[u64]) -> Result<()> {
    let program = [words.len() as u64, sys::input(words)];
    let mode = linux_raw_sys::ptrace::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads.
    unsafe { sys::call(Sysno::seccomp, [mode.into(), 0, sys::input(&program)]) }.map(drop)
}
