//! The calls that start and end threads, processes and programs.

use linux_raw_sys::general as k;
use pinball_engine::memory::WRITE;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::IntoBytes;

use super::{descriptors, ptrace};
use crate::host::files::{self, CWD};
use crate::host::hidden;
use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::process::clone::{Child, Request};
use crate::process::exec::{self, Target};
use crate::process::{exit as ending, fork, spawn};
use crate::remote::tracee;
use crate::state::Task;
use crate::syscalls::finish::log_exited;
use crate::syscalls::reply::{Failure, Reply, deny};
use crate::syscalls::row::Call;

/// The arguments of `fork`, `vfork`, `clone` or `clone3`.
pub fn read_clone_request(guest: &mut Guest, call: &Call) -> Result<Request, Failure> {
    let [flags, size, _, _, tls, _] = call.arguments;
    let with = |flags: u32| Request { flags: (flags | k::SIGCHLD).into(), ..Request::default() };
    let [stack, parent_tid, child_tid] = [1, 2, 3].map(|at| call.address(at));
    match call.row.number {
        Sysno::fork => Ok(with(0)),
        Sysno::vfork => Ok(with(k::CLONE_VM | k::CLONE_VFORK)),
        Sysno::clone => Ok(Request {
            flags: flags & 0xffff_ffff,
            stack,
            parent_tid,
            child_tid,
            tls,
            pidfd: parent_tid,
            link: None,
        }),
        _ if size < k::CLONE_ARGS_SIZE_VER0.into() => Err(Errno::EINVAL.into()),
        _ if size > PAGE => Err(Errno::E2BIG.into()),
        _ => read_clone_args(guest, call.address(0), size as usize),
    }
}

fn read_clone_args(guest: &mut Guest, address: GuestAddr, size: usize) -> Result<Request, Failure> {
    const KNOWN_FLAGS: u64 = 0xffff_ffff | k::CLONE_CLEAR_SIGHAND | k::CLONE_INTO_CGROUP;
    let mut words = [0u64; PAGE as usize / 8];
    guest.read(address, &mut words.as_mut_bytes()[..size])?;
    let [
        flags,
        pidfd,
        child_tid,
        parent_tid,
        signal,
        stack,
        stack_size,
        tls,
        ids,
        id_count,
        _,
        ref newer @ ..,
    ] = words;
    let has = |some: u32| flags & u64::from(some) != 0;
    // A newer program's fields may be ignored only if they are not in use.
    if newer.iter().any(|&word| word != 0) {
        return Err(Errno::E2BIG.into());
    } else if signal > 64
        || (stack == 0) != (stack_size == 0)
        || (ids == 0) != (id_count == 0)
        || flags & !KNOWN_FLAGS != 0
        || has(k::CLONE_DETACHED | k::CSIGNAL & !k::CLONE_NEWTIME)
        || has(k::CLONE_SIGHAND) && flags & k::CLONE_CLEAR_SIGHAND != 0
        || has(k::CLONE_THREAD | k::CLONE_PARENT) && signal != 0
    {
        return Err(Errno::EINVAL.into());
    } else if id_count != 0 || flags & k::CLONE_INTO_CGROUP != 0 || has(k::CLONE_NEWTIME) {
        let what = "clone3 with set_tid, a cgroup or a time namespace";
        return deny(what, Errno::ENOSYS, "only what clone can do is recorded");
    }
    let [stack, parent_tid, child_tid, pidfd] =
        [stack.wrapping_add(stack_size), parent_tid, child_tid, pidfd].map(GuestAddr);
    Ok(Request { flags: flags | signal, stack, parent_tid, child_tid, tls, pidfd, link: None })
}

pub fn clone(task: &mut Task, call: &Call) -> Reply {
    let mut request = read_clone_request(task.guest(), call)?;
    let (is_thread, shares_memory) = (request.has(k::CLONE_THREAD), request.has(k::CLONE_VM));
    let runs_beside = shares_memory && !is_thread && !request.has(k::CLONE_VFORK);
    if is_thread && !shares_memory {
        return Err(Errno::EINVAL.into());
    } else if runs_beside && task.space.guest.map.is_adopted {
        return deny("clone with CLONE_VM alone", Errno::EINVAL, "that child could not detach");
    } else if is_thread && task.space.process.borrows_memory {
        let what = "a thread of a process that uses its parent's memory";
        return deny(what, Errno::EINVAL, "it must execute a program first");
    }
    if request.has(k::CLONE_PIDFD) && !task.guest().can_use(&request.pidfd.span(4), WRITE) {
        return Err(Errno::EFAULT.into());
    } else if !shares_memory && !hidden::has_room() {
        let why = "the child needs one to start its log; raise the hard limit of ulimit -n";
        return deny("a fork with no descriptor left", Errno::EAGAIN, why);
    }
    request.link = ptrace::link_for_child(task, &request)?;
    let made = make_child(task, &request, |task| match (is_thread, shares_memory) {
        (true, _) => spawn::spawn_thread(task, request).map(Some),
        // A tracer must hear from the parent before the child can go on, so that waits later.
        (false, true) if runs_beside || request.link.is_some() => {
            spawn::spawn_sharer(task, request).map(Some)
        }
        (false, true) => spawn::vfork(task, request).map(Some),
        (false, false) => fork::fork(task, &request),
    });
    if !matches!(made, Ok(Outcome::Replaced)) {
        let child = made.as_ref().ok().and_then(|outcome| outcome.value());
        ptrace::note_child(task, &request, child.map(|id| id as u32));
    }
    made
}

/// Calls `make` with signals blocked, as a new task must start. `None` is its result in a child.
pub fn make_child(
    task: &mut Task,
    request: &Request,
    make: impl FnOnce(&mut Task) -> Result<Option<Child>, Errno>,
) -> Reply {
    if !task.hold_off_signals() {
        return Ok(Outcome::NotStarted);
    }
    let made = make(task);
    task.thread.mailbox.set_mask(task.thread.mask);
    let Some(child) = made? else { return Ok(Outcome::Replaced) };
    request.tell_parent(task.guest(), child);
    Ok(Outcome::of(child.id.into()))
}

/// The arguments of `execve` or `execveat`.
pub fn read_exec_request(guest: &mut Guest, call: &Call) -> Result<exec::Request, Errno> {
    let [a, b, c, d, e, _] = call.arguments;
    let is_plain = call.row.number == Sysno::execve;
    exec::Request::read(guest, if is_plain { [CWD as u64, a, b, c, 0] } else { [a, b, c, d, e] })
}

pub fn execve(task: &mut Task, call: &Call) -> Reply {
    let request = read_exec_request(task.guest(), call)?;
    // The kernel is about to do the same, and until then our changes would reach another process.
    if task.thread.descriptors().is_shared_outside
        || task.space.process.borrows_memory && task.thread.shares_descriptors()
    {
        files::unshare_descriptors()?;
        descriptors::note_unshared(task.thread);
    }
    let hidden = task.thread.descriptors().hidden;
    let target = match request.check(&hidden)? {
        Target::Recordable(..) if task.space.is_orphaned => Target::Native("in no stream"),
        target => target,
    };
    if !task.thread.mailbox.close() {
        return Ok(Outcome::NotStarted);
    }
    match target {
        Target::Recordable(program, arguments) => {
            let made = (call.number, call.used_arguments());
            let errno = exec::execute_recorded(task, request, (program, arguments), made);
            task.thread.mailbox.set_mask(task.thread.mask);
            Err(errno.into())
        }
        Target::Native(why) => {
            exec::note_native(task, &request, why);
            log_exited(task.guest(), call);
            exec::execute_natively(task, request)
        }
    }
}

/// `exit` and `exit_group`.
pub fn exit(task: &mut Task, call: &Call) -> Reply {
    let (status, only_thread) = (call.arguments[0] as u8, call.row.number != Sysno::exit_group);
    tracee::announce_exit(task, u32::from(status) << 8, tracee::Position::Entering);
    end_at_call(task, call, only_thread.then_some(status), |task| {
        ending::exit_process(task, status)
    })
}

/// Ends the thread with `thread_status`, if there is one and other threads go on. Otherwise
/// `end_process` ends them all. Returns only if a signal must be delivered first.
pub(super) fn end_at_call(
    task: &mut Task,
    call: &Call,
    thread_status: Option<u8>,
    end_process: impl FnOnce(&mut Task) -> Reply,
) -> Reply {
    if !task.thread.mailbox.close() {
        return Ok(Outcome::NotStarted);
    }
    let Some(status) = thread_status.filter(|_| task.space.process.live_threads != 1) else {
        log_exited(task.guest(), call);
        return end_process(task);
    };
    ending::release_futexes(&mut task.space.guest, task.thread);
    log_exited(task.guest(), call);
    ending::exit_thread(task, status)
}

pub fn set_tid_address(task: &mut Task, call: &Call) -> Reply {
    task.thread.clear_tid = call.address(0);
    Ok(Outcome::of(task.thread.tid.into()))
}
