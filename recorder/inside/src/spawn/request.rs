//! What `fork`, `vfork`, `clone` and `clone3` ask for.

use linux_raw_sys::general as k;
use pinball_engine::layout::PAGE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::registers::{RAX, RSP, Registers};

use crate::calls::Call;
use crate::kernel;
use crate::task::Task;

/// The kernel would write the guest's memory for these at a moment of its own.
const EMULATED: u64 =
    (k::CLONE_SETTLS | k::CLONE_PARENT_SETTID | k::CLONE_CHILD_SETTID | k::CLONE_CHILD_CLEARTID)
        as u64;

/// The arguments of any of the four calls.
#[derive(Default)]
pub struct Request {
    /// With the signal for the parent in the low byte.
    pub flags: u64,
    stack: u64,
    pub parent_tid: u64,
    pub child_tid: u64,
    tls: u64,
    pub pidfd: u64,
}

impl Request {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    pub fn read(task: &mut Task, call: &Call) -> sys::Result<Self> {
        let [flags, stack, parent_tid, child_tid, tls, _] = call.arguments;
        let with = |flags: u32| Self { flags: (flags | k::SIGCHLD).into(), ..Self::default() };
        Ok(match call.row.number {
            Sysno::fork => with(0),
            Sysno::vfork => with(k::CLONE_VM | k::CLONE_VFORK),
            Sysno::clone => Self {
                flags: flags & 0xffff_ffff,
                stack,
                parent_tid,
                child_tid,
                tls,
                pidfd: parent_tid,
            },
            _ if stack < k::CLONE_ARGS_SIZE_VER0.into() => return Err(Errno::EINVAL),
            _ if stack > PAGE => return Err(Errno::E2BIG),
            _ => {
                // A newer program's fields may be ignored only if they are not in use.
                let mut newer = alloc::vec![0; (stack as usize).saturating_sub(88)];
                task.recorder.read(flags.wrapping_add(88), &mut newer)?;
                if newer.iter().any(|&byte| byte != 0) {
                    return Err(Errno::E2BIG);
                }
                let fields: [u64; 11] = kernel::filled(|bytes| {
                    task.recorder.read(flags, &mut bytes[..stack.min(88) as usize])
                })?;
                let [
                    flags,
                    pidfd,
                    child_tid,
                    parent_tid,
                    signal,
                    stack,
                    size,
                    tls,
                    _,
                    chosen_ids,
                    _,
                ] = fields;
                if signal > 64 || (stack == 0) != (size == 0) {
                    return Err(Errno::EINVAL);
                } else if chosen_ids != 0
                    || flags & (k::CLONE_INTO_CGROUP | u64::from(k::CSIGNAL)) != 0
                {
                    return task.deny(
                        "clone3 with set_tid, a cgroup or a time namespace",
                        Errno::ENOSYS,
                        "only what clone can do is recorded",
                    );
                }
                Self {
                    flags: flags | signal,
                    stack: stack.wrapping_add(size),
                    parent_tid,
                    child_tid,
                    tls,
                    pidfd,
                }
            }
        })
    }

    pub fn real_flags(&self) -> u64 {
        self.flags & 0xffff_ffff & !EMULATED
    }

    pub fn child_registers(&self, mut registers: Registers) -> Registers {
        registers.pass_syscall(registers.rflags);
        registers.general[RAX] = 0;
        if self.stack != 0 {
            registers.general[RSP] = self.stack;
        }
        if self.has(k::CLONE_SETTLS) {
            registers.fs_base = self.tls;
        }
        registers
    }
}
