//! Installs the guest's seccomp filters, and does to its calls what they say.

use linux_raw_sys::general::{CAP_SYS_ADMIN, SIGKILL, SIGSYS, SYS_SECCOMP};
use linux_raw_sys::ptrace as k;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::registers::RAX;
use pinball_guest::{GuestAddr, Registers};
use zerocopy::IntoBytes;

use super::lifecycle::end_at_call;
use crate::host::ids;
use crate::host::outcome::Outcome;
use crate::host::signals::bare_info;
use crate::process::exit;
use crate::signals;
use crate::state::Task;
use crate::state::bpf::{Input, Program};
use crate::syscalls::finish::{SYSCALL_LENGTH, finish};
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

/// The filters cross an `execve` in one variable of the environment, which holds no more.
const MOST_INSTRUCTIONS: usize = 6000;
const LARGEST_ERRNO: u32 = 4095;

pub fn seccomp(task: &mut Task, call: &Call) -> Reply {
    check_not_attached(task)?;
    let (flags, program) = (call.arguments[1] as u32, call.address(2));
    match call.arguments[0] as u32 {
        k::SECCOMP_SET_MODE_STRICT if flags == 0 && program == GuestAddr::NULL => set_strict(task),
        k::SECCOMP_SET_MODE_FILTER => add_filter(task, flags, program),
        k::SECCOMP_GET_ACTION_AVAIL => perform(task, call),
        _ => Err(Errno::EINVAL.into()),
    }
}

/// `PR_SET_SECCOMP`.
pub fn set_mode(task: &mut Task, call: &Call) -> Reply {
    check_not_attached(task)?;
    match u32::try_from(call.arguments[1]) {
        Ok(k::SECCOMP_MODE_STRICT) => set_strict(task),
        Ok(k::SECCOMP_MODE_FILTER) => add_filter(task, 0, call.address(2)),
        _ => Err(Errno::EINVAL.into()),
    }
}

/// `PR_GET_SECCOMP`.
pub fn get_mode(task: &mut Task, call: &Call) -> Reply {
    match task.thread.filters.is_empty() {
        true => perform(task, call),
        false => Ok(Outcome::of(k::SECCOMP_MODE_FILTER.into())),
    }
}

/// An attached process needs real filters, so it detaches for them.
fn check_not_attached(task: &Task) -> Reply {
    match task.space.guest.map.is_adopted {
        true => deny("seccomp", Errno::EINVAL, "a filter would not outlast the recording"),
        false => Ok(Outcome::ZERO),
    }
}

fn set_strict(task: &mut Task) -> Reply {
    if !task.thread.filters.is_empty() {
        return Err(Errno::EINVAL.into());
    }
    task.thread.is_strict = true;
    Ok(Outcome::ZERO)
}

fn add_filter(task: &mut Task, flags: u32, address: GuestAddr) -> Reply {
    const KNOWN: u32 = k::SECCOMP_FILTER_FLAG_TSYNC
        | k::SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        | k::SECCOMP_FILTER_FLAG_LOG
        | k::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    if flags & !KNOWN != 0 {
        // Libraries probe for listeners with a null program, and expect just this error.
        return match flags & k::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0 && address != GuestAddr::NULL
        {
            true => deny("a seccomp listener", Errno::EINVAL, "the kernel does not see the filter"),
            false => Err(Errno::EINVAL.into()),
        };
    }
    let [length, start]: [u64; 2] = task.guest().get(address)?;
    let length = usize::from(length as u16);
    if length == 0 || length > k::BPF_MAXINSNS as usize {
        return Err(Errno::EINVAL.into());
    } else if !ids::has_no_new_privileges() && !ids::has_capability(CAP_SYS_ADMIN) {
        return Err(Errno::EACCES.into());
    } else if start == 0 {
        return Err(Errno::EINVAL.into());
    }
    let mut words = alloc::vec![0u64; length];
    task.guest().read(GuestAddr(start), words.as_mut_bytes())?;
    let filters = task.thread.filters.clone().with(Program::new(words).ok_or(Errno::EINVAL)?);
    if filters.lengths().sum::<usize>() > MOST_INSTRUCTIONS {
        return deny("a seccomp filter", Errno::ENOMEM, "a thread may have 6,000 instructions");
    }
    let shared = &mut task.space.process.filters;
    if flags & k::SECCOMP_FILTER_FLAG_TSYNC == 0 {
        shared.note_private(task.thread.tid, &filters);
    } else if let Some(tid) = shared.diverging_from(&filters) {
        let wants_errno = flags & k::SECCOMP_FILTER_FLAG_TSYNC_ESRCH != 0;
        return if wants_errno { Err(Errno::ESRCH.into()) } else { Ok(Outcome::of(tid.into())) };
    } else {
        shared.for_all = filters.clone();
        shared.spreads_no_new_privileges = ids::has_no_new_privileges();
    }
    task.thread.filters = filters;
    Ok(Outcome::ZERO)
}

#[inline]
pub fn binds(task: &Task) -> bool {
    let thread = &task.thread;
    thread.is_strict || !thread.filters.is_empty() || !task.space.process.filters.for_all.is_empty()
}

/// What happens in place of a call. `None` if it is allowed.
#[cold]
pub fn intercept(task: &mut Task, call: &Call) -> Option<Reply> {
    use Sysno::{
        clock_getres, clock_gettime, getcpu, gettimeofday, read, rt_sigreturn, time, write,
    };
    let (thread, process) = (&mut *task.thread, &task.space.process);
    if process.filters.is_ahead_of(&thread.filters) {
        thread.filters = process.filters.for_all.clone();
        if process.filters.spreads_no_new_privileges {
            ids::set_no_new_privileges();
        }
    }
    match call.row.number {
        // Natively the vDSO answers these, so filters need not allow them. A guest has no vDSO.
        clock_gettime | clock_getres | gettimeofday | time | getcpu => return None,
        read | write | Sysno::exit | rt_sigreturn if thread.is_strict => return None,
        _ if thread.is_strict => return Some(kill(task, call, SIGKILL, true)),
        _ => {}
    }
    let next = task.guest().registers().rip + SYSCALL_LENGTH;
    let input = input_for(task.guest().registers());
    let verdict = task.thread.filters.judge(&zerocopy::transmute!(input))?;
    let data = verdict & k::SECCOMP_RET_DATA;
    Some(match verdict & k::SECCOMP_RET_ACTION_FULL {
        k::SECCOMP_RET_ALLOW | k::SECCOMP_RET_LOG => return None,
        k::SECCOMP_RET_ERRNO => Ok(Outcome::Returned(-i64::from(data.min(LARGEST_ERRNO)))),
        k::SECCOMP_RET_TRACE if task.thread.tracee.is_some_and(|it| it.has_shown_call) => {
            return None;
        }
        // There is neither a tracer nor a listener.
        k::SECCOMP_RET_TRACE | k::SECCOMP_RET_USER_NOTIF => Err(Errno::ENOSYS.into()),
        k::SECCOMP_RET_TRAP => {
            finish(task.guest(), call, Outcome::of(call.number));
            let mut info = bare_info(SIGSYS, SYS_SECCOMP as i32);
            (info.errno, info.fields[0], info.fields[1]) = (data as i32, next, input[0]);
            signals::force(task, &info, None);
            Ok(Outcome::Replaced)
        }
        action => kill(task, call, SIGSYS, action == k::SECCOMP_RET_KILL_THREAD),
    })
}

/// The `seccomp_data` of the call that a thread stands at.
fn input_for(registers: &Registers) -> [u64; 8] {
    let mut input =
        [registers.general[RAX] & 0xffff_ffff | u64::from(k::AUDIT_ARCH_X86_64) << 32; 8];
    input[1] = registers.rip + SYSCALL_LENGTH;
    input[2..].copy_from_slice(&registers.syscall_arguments());
    input
}

/// The data of the verdict, if the filters pass the call that the thread stands at to its tracer.
pub fn message_for_tracer(task: &mut Task) -> Option<u32> {
    let words: Input = zerocopy::transmute!(input_for(task.guest().registers()));
    let verdict = task.thread.filters.judge(&words)?;
    (verdict & k::SECCOMP_RET_ACTION_FULL == k::SECCOMP_RET_TRACE)
        .then_some(verdict & k::SECCOMP_RET_DATA)
}

fn kill(task: &mut Task, call: &Call, signal: u32, only_thread: bool) -> Reply {
    end_at_call(task, call, only_thread.then_some(0), |task| {
        exit::kill_process(task, &bare_info(signal, SYS_SECCOMP as i32))
    })
}
