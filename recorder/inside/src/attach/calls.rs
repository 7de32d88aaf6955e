//! The system calls of an attached process, where they differ from those of one that we started.

use alloc::format;
use alloc::string::String;

use linux_raw_sys::general as k;
use pinball_engine::fault::SYNCHRONOUS;
use pinball_engine::sys::{Errno, Sysno};
use pinball_format::event::{Kind, RAN_NATIVELY, Topic};
use pinball_link::transfer::Continuation;

use super::process::{Attached, detach_before};
use super::{detach, memory, waits};
use crate::host::outcome::Outcome;
use crate::host::signals::{self, IGNORE};
use crate::host::{files, handler};
use crate::memory::{Guest, change};
use crate::process::fork;
use crate::state::{Deadline, Suspended, Task};
use crate::syscalls;
use crate::syscalls::handlers::{control, lifecycle};
use crate::syscalls::reply::{Failure, Reply};
use crate::syscalls::restart::restart_of;
use crate::syscalls::row::Call;

/// Makes a call in such a way that the guest does not notice if we are asked to detach during it.
#[cold]
pub fn run(task: &mut Task, attached: &Attached, suspended: &mut Option<Suspended>) -> Outcome {
    let call = syscalls::begin(task);
    let deadline = Deadline::of(&mut task.space.guest, call.row.number, &call.arguments, None);
    let mut outcome = match dispatch(task, attached, &call) {
        Err(Failure::Denied(denial)) if detach_before(task, &denial.what) => Outcome::NotStarted,
        reply => syscalls::outcome_of(task, reply),
    };
    let mailbox = task.thread.mailbox;
    let is_cut_by_us = outcome != Outcome::NotStarted && mailbox.must_detach() && {
        signals::block_all();
        !mailbox.has_signal()
    };
    if outcome != Outcome::NotStarted {
        let restart = restart_of(&call, outcome).filter(|_| is_cut_by_us);
        *suspended = restart.map(|restart| Suspended { restart, deadline, done: 0 });
        if restart.is_some() {
            (task.thread.temporary_mask, outcome) = (None, Outcome::NotStarted);
        }
    }
    syscalls::end(task, &call, outcome);
    if is_cut_by_us && outcome.value().is_some() {
        continue_transfer(task.guest(), attached, &call);
    }
    // A handler that was running when we came can return into the middle of the vDSO.
    let pc = task.guest().registers().pc();
    if outcome == Outcome::Replaced
        && attached.stubs.vdso.contains(&pc)
        && attached.stub_for(pc).is_none()
    {
        detach_before(task, "a signal handler's return into the vDSO");
    }
    outcome
}

/// Sends a thread whose write has been cut short to the stub that does the rest.
fn continue_transfer(guest: &mut Guest, attached: &Attached, call: &Call) {
    let (registers, stub) = (*guest.registers(), attached.stubs.transfer);
    let rest = Continuation::of(
        call.number,
        &registers,
        stub,
        |at| guest.peek_word(at),
        files::is_stream_socket,
    );
    if let Some(rest) = rest.filter(|rest| guest.write(rest.registers.sp(), &rest.stack).is_ok()) {
        *guest.registers() = rest.registers;
        guest.log_registers();
    }
}

fn dispatch(task: &mut Task, attached: &Attached, call: &Call) -> Reply {
    let code = call.arguments[0] as u32;
    let is_declined = match call.row.number {
        Sysno::restart_syscall if call.row.denial.is_some() => {
            return waits::restart_syscall(task, call);
        }
        Sysno::brk => return Ok(Outcome::of(memory::move_break(task.guest(), call.address(0)).0)),
        Sysno::fork | Sysno::vfork | Sysno::clone | Sysno::clone3 => {
            return clone(task, attached, call);
        }
        Sysno::execve | Sysno::execveat => return execve(task, call),
        // A C library tries it for each new thread, and does as well without.
        Sysno::madvise if call.arguments[2] as u32 == k::MADV_GUARD_INSTALL => {
            return Err(Errno::EINVAL.into());
        }
        Sysno::mlockall => detach_before(task, "mlockall"),
        // The process may have seen features that a guest is not shown.
        Sysno::arch_prctl if !control::is_known_arch_code(code) => {
            detach_before(task, &format!("arch_prctl {code:#x}"))
        }
        _ => false,
    };
    if is_declined { Ok(Outcome::NotStarted) } else { syscalls::dispatch(task, call) }
}

fn note_native_child(guest: &mut Guest) {
    guest.note(Topic::Native, format!("a child of the process {RAN_NATIVELY}"));
}

/// Children are not followed, so one with memory of its own detaches at once.
fn clone(task: &mut Task, attached: &Attached, call: &Call) -> Reply {
    let request = lifecycle::read_clone_request(task.guest(), call)?;
    let is_process = !request.has(k::CLONE_THREAD);
    if is_process
        && request.has(k::CLONE_FILES)
        && detach_before(task, "a child with the same descriptors")
    {
        return Ok(Outcome::NotStarted);
    } else if !is_process || request.has(k::CLONE_VM) {
        return lifecycle::clone(task, call);
    }
    lifecycle::make_child(task, &request, |task| {
        note_native_child(task.guest());
        if let Some(child) = fork::fork_unlogged(task, &request)? {
            return Ok(Some(child));
        }
        let guest = task.guest();
        *guest.registers() = request.child_registers(*guest.registers());
        change::apply_fork_advice(guest);
        request.set_up_child(task);
        detach::detach_only_thread(task, attached)
    })
}

/// A `vfork` child executes its program natively, and must still be able to fail and go on.
fn execve(task: &mut Task, call: &Call) -> Reply {
    let request = lifecycle::read_exec_request(task.guest(), call)?;
    let hidden = task.thread.descriptors().hidden;
    if let Err(errno @ (Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES)) = request.check(&hidden) {
        return Err(errno.into());
    } else if detach_before(
        task,
        &format!("the execve of {}", String::from_utf8_lossy(&request.path)),
    ) {
        return Ok(Outcome::NotStarted);
    }
    note_native_child(task.guest());
    task.guest().log_event(Kind::Progress);
    task.space.process.limits.make_real();
    task.thread
        .descriptors()
        .all_hidden()
        .into_iter()
        .for_each(|fd| files::set_close_on_exec(fd, true));
    // We catch these even if the guest ignores them, and the new program must inherit that it does.
    let actions = SYNCHRONOUS.map(|signal| (signal, task.space.process.action(signal)));
    let ignored = || actions.iter().filter(|(_, action)| action.handler == IGNORE);
    let (arguments, mailbox, mask) =
        (request.lend(task.thread), task.thread.mailbox, task.thread.mask);
    // SAFETY: the kernel only reads what has been lent, and none of this uses the heap.
    let outcome = unsafe {
        task.without_turn(|| {
            ignored().for_each(|&(signal, _)| signals::set_ignored(signal, true));
            let is_set = mailbox.set_exact_mask(mask);
            let outcome = if is_set {
                mailbox.call(Sysno::execveat, &arguments)
            } else {
                Outcome::NotStarted
            };
            ignored().for_each(|(signal, action)| handler::install(*signal, action, false));
            outcome
        })
    };
    mailbox.set_mask(mask);
    Ok(outcome)
}
