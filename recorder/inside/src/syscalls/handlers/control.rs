//! Calls whose effects depend on a command or a length among their arguments.

use alloc::format;

use linux_raw_sys::{general as k, net, prctl as pr};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;
use pinball_guest::registers::{FS_BASE, GS_BASE};

use super::{descriptors, seccomp};
use crate::host::doorbell;
use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::state::{AddressSpace, Task};
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::{Reply, deny, zero_or_error};
use crate::syscalls::row::{Call, INT, Len, WORD, returned, size};

pub const UNKNOWN: &str = "what it writes is not known";

pub fn fcntl(task: &mut Task, call: &Call) -> Reply {
    const DUPLICATE_QUERY: u32 = 1027;
    const CREATED_QUERY: u32 = 1028;
    let (row, command) = (*call.row, call.arguments[1] as u32);
    let row = match command {
        k::F_DUPFD | k::F_DUPFD_CLOEXEC => return descriptors::duplicate(task, call),
        k::F_GETLK | k::F_OFD_GETLK => row.writes(2, size::<k::flock>()),
        k::F_SETLKW | k::F_OFD_SETLKW => row.may_block(),
        k::F_GETOWN_EX | k::F_GETOWNER_UIDS | k::F_GET_RW_HINT | k::F_GET_FILE_RW_HINT => {
            row.writes(2, WORD)
        }
        k::F_GETFD..=k::F_GETSIG
        | k::F_SETOWN_EX
        | k::F_OFD_SETLK
        | DUPLICATE_QUERY
        | CREATED_QUERY => row,
        k::F_SETLEASE..=k::F_NOTIFY | k::F_SETPIPE_SZ..=k::F_SET_FILE_RW_HINT => row,
        _ => return deny(&format!("fcntl command {command}"), Errno::EINVAL, UNKNOWN),
    };
    perform_with(task, &row, call.arguments)
}

pub fn prctl(task: &mut Task, call: &Call) -> Reply {
    let (row, option) = (*call.row, call.arguments[0] as u32);
    let row = match option {
        pr::PR_GET_PDEATHSIG | pr::PR_GET_CHILD_SUBREAPER | pr::PR_GET_TSC => row.writes(1, INT),
        pr::PR_GET_NAME => row.writes(1, Len::Fixed(16)),
        pr::PR_GET_TID_ADDRESS => {
            return zero_or_error(task.space.guest.put(call.address(1), &task.thread.clear_tid));
        }
        pr::PR_GET_AUXV => match &mut *task.space {
            AddressSpace { guest, appearance: Some(shown), .. } => {
                return auxiliary_vector(guest, &shown.auxiliary, call);
            }
            _ => row.writes(1, returned(2)),
        },
        pr::PR_SET_SECCOMP => return seccomp::set_mode(task, call),
        pr::PR_GET_SECCOMP => return seccomp::get_mode(task, call),
        pr::PR_SCHED_CORE => row.writes(4, WORD),
        pr::PR_SET_MM if call.arguments[1] == u64::from(pr::PR_SET_MM_MAP_SIZE) => {
            row.writes(2, INT)
        }
        pr::PR_SET_PDEATHSIG
        | pr::PR_FUTEX_HASH
        | pr::PR_GET_DUMPABLE
        | pr::PR_SET_DUMPABLE
        | pr::PR_GET_KEEPCAPS
        | pr::PR_SET_KEEPCAPS
        | pr::PR_GET_TIMING
        | pr::PR_SET_TIMING
        | pr::PR_SET_NAME
        | pr::PR_CAPBSET_READ
        | pr::PR_CAPBSET_DROP
        | pr::PR_GET_SECUREBITS
        | pr::PR_SET_SECUREBITS
        | pr::PR_SET_TIMERSLACK
        | pr::PR_GET_TIMERSLACK
        | pr::PR_TASK_PERF_EVENTS_DISABLE
        | pr::PR_TASK_PERF_EVENTS_ENABLE
        | pr::PR_MCE_KILL
        | pr::PR_MCE_KILL_GET
        | pr::PR_SET_PTRACER
        | pr::PR_SET_CHILD_SUBREAPER
        | pr::PR_SET_NO_NEW_PRIVS
        | pr::PR_GET_NO_NEW_PRIVS
        | pr::PR_SET_THP_DISABLE
        | pr::PR_GET_THP_DISABLE
        | pr::PR_CAP_AMBIENT
        | pr::PR_GET_SPECULATION_CTRL
        | pr::PR_SET_SPECULATION_CTRL
        | pr::PR_SET_IO_FLUSHER
        | pr::PR_GET_IO_FLUSHER
        | pr::PR_SET_VMA
        | pr::PR_SET_MEMORY_MERGE
        | pr::PR_GET_MEMORY_MERGE
        | pr::PR_GET_MDWE => row,
        _ => {
            return deny(
                &format!("prctl option {option}"),
                Errno::EINVAL,
                "it would bind the engine too, or is not known",
            );
        }
    };
    perform_with(task, &row, call.arguments)
}

/// The kernel's own copy describes the image.
fn auxiliary_vector(guest: &mut Guest, vector: &[u8], call: &Call) -> Reply {
    let [_, buffer, size, 0, 0, _] = call.arguments else { return Err(Errno::EINVAL.into()) };
    guest.write(GuestAddr(buffer), &vector[..vector.len().min(size as usize)])?;
    Ok(Outcome::of(vector.len() as u64))
}

const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;
const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;
const ARCH_GET_CPUID: u32 = 0x1011;
const ARCH_SET_CPUID: u32 = 0x1012;
const ARCH_GET_XCOMP_SUPP: u32 = 0x1021;
const ARCH_GET_XCOMP_PERM: u32 = 0x1022;

/// False for a code of `arch_prctl` that is about features which the guest is not shown.
pub fn is_known_arch_code(code: u32) -> bool {
    matches!(
        code,
        ARCH_SET_GS
            ..=ARCH_GET_GS
                | ARCH_GET_CPUID
                | ARCH_SET_CPUID
                | ARCH_GET_XCOMP_SUPP
                | ARCH_GET_XCOMP_PERM
    )
}

pub fn arch_prctl(task: &mut Task, call: &Call) -> Reply {
    let (guest, address) = (task.guest(), call.address(1));
    let (registers, components) = (*guest.registers(), guest.machine.cpu.components);
    let register = match call.arguments[0] as u32 {
        ARCH_SET_GS => GS_BASE,
        ARCH_SET_FS => FS_BASE,
        ARCH_GET_FS => return zero_or_error(guest.put(address, &registers.fs_base)),
        ARCH_GET_GS => return zero_or_error(guest.put(address, &registers.gs_base)),
        ARCH_GET_CPUID => return Ok(Outcome::Returned(1)),
        ARCH_SET_CPUID => return deny("ARCH_SET_CPUID", Errno::ENODEV, "the engine answers cpuid"),
        ARCH_GET_XCOMP_SUPP | ARCH_GET_XCOMP_PERM => {
            return zero_or_error(guest.put(address, &components));
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    if address >= GuestAddr::USER_END {
        return Err(Errno::EPERM.into());
    }
    guest.set_register(register, address.0);
    Ok(Outcome::ZERO)
}

/// `shmctl`, `msgctl` and `semctl`.
pub fn ipc(task: &mut Task, call: &Call) -> Reply {
    const GET_ALL: u32 = 13;
    let at = if call.row.number == Sysno::semctl { 3 } else { 2 };
    let bytes = match (call.row.number, call.arguments[at - 1] as u32 & 0xff) {
        (Sysno::shmctl, 2 | 13 | 15) => 112,
        (Sysno::shmctl, 3) => 72,
        (Sysno::shmctl, 14) => 48,
        (Sysno::msgctl, 2 | 11 | 13) => 120,
        (Sysno::msgctl, 3 | 12) => 32,
        (Sysno::semctl, 2 | 18 | 20) => 104,
        (Sysno::semctl, 3 | 19) => 40,
        (Sysno::semctl, GET_ALL) => {
            let mut status = [0u64; 13];
            // SAFETY: the kernel writes one `semid64_ds`, whose eleventh word is the count.
            unsafe {
                sys::call(Sysno::semctl, [call.arguments[0], 0, 2, sys::output(&mut status)])
            }?;
            2 * status[10] as u32
        }
        _ => return perform(task, call),
    };
    perform_with(task, &call.row.writes(at as u8, Len::Fixed(bytes)), call.arguments)
}

pub fn keyctl(task: &mut Task, call: &Call) -> Reply {
    // They return the size that they need, which may be more than they wrote.
    let answer = |at: u8| call.row.writes(at, Len::Counted(at + 1, 1, 0));
    let row = match call.arguments[0] as u32 {
        // DESCRIBE, READ and GET_SECURITY; DH_COMPUTE; CAPABILITIES.
        6 | 11 | 17 | 23 => answer(2),
        31 => answer(1),
        // UPDATE and INSTANTIATE.
        2 | 12 => call.row.reads(2, 3),
        // These write nothing: they find, link, revoke and set the attributes of keys.
        0 | 1 | 3..=5 | 7..=10 | 13..=16 | 18 | 19 | 21 | 22 | 29 | 30 => *call.row,
        command => return deny(&format!("keyctl command {command}"), Errno::EOPNOTSUPP, UNKNOWN),
    };
    perform_with(task, &row, call.arguments)
}

pub fn getsockopt(task: &mut Task, call: &Call) -> Reply {
    match (call.arguments[1] as u32, call.arguments[2] as u32) {
        (net::SOL_SOCKET, net::SO_GET_FILTER) | (6, net::TCP_ZEROCOPY_RECEIVE) => deny(
            "getsockopt of a filter or of a mapped receive",
            Errno::ENOPROTOOPT,
            "it writes more than its length says",
        ),
        _ => perform(task, call),
    }
}

/// The mask of `pselect6` lies behind a pointer to a pointer.
pub fn pselect(task: &mut Task, call: &Call) -> Reply {
    let guest = task.guest();
    let mask = guest.get(call.address(5)).and_then(|at| guest.get::<u64>(at)).ok();
    let (spared, mut arguments) = (mask.and_then(doorbell::leave_out_of), call.arguments);
    let pair = spared.as_ref().map(|mask| [sys::input(mask), 8]);
    arguments[5] = pair.as_ref().map_or(arguments[5], sys::input);
    let outcome = perform_with(task, call.row, arguments)?;
    if outcome.is(Errno::EINTR) && task.thread.mailbox.has_mail() {
        task.thread.temporary_mask = mask;
    }
    Ok(outcome)
}

pub fn get_mempolicy(task: &mut Task, call: &Call) -> Reply {
    let nodes = Len::Fixed((call.arguments[2] as u32).div_ceil(64) * 8);
    perform_with(task, &call.row.writes(0, INT).writes(1, nodes), call.arguments)
}

pub fn name_to_handle(task: &mut Task, call: &Call) -> Reply {
    let handle = Len::Fixed(8 + task.guest().get::<u32>(call.address(2))?.min(128));
    perform_with(task, &call.row.always_writes(2, handle).always_writes(3, WORD), call.arguments)
}

/// Its second form writes a name, and is not told how much room that has.
pub fn sysfs(task: &mut Task, call: &Call) -> Reply {
    const NAME_OF_INDEX: u32 = 2;
    if call.arguments[0] as u32 != NAME_OF_INDEX {
        return perform(task, call);
    }
    let mut name = [0u8; k::PATH_MAX as usize];
    // SAFETY: the name of a file system is far shorter.
    unsafe {
        sys::call(Sysno::sysfs, [call.arguments[0], call.arguments[1], sys::output(&mut name)])
    }?;
    let name = name.split_inclusive(|&byte| byte == 0).next().unwrap_or_default();
    zero_or_error(task.guest().write(call.address(2), name))
}
