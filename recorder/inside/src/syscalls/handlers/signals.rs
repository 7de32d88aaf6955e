//! The calls that send, block, wait for and return from signals.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, Fault, UserContext};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Kind};
use pinball_guest::GuestAddr;

use crate::host::ids::Id;
use crate::host::outcome::Outcome;
use crate::host::signals::{UNBLOCKABLE, bit};
use crate::host::{doorbell, signals as real};
use crate::memory::Guest;
use crate::remote::exchange::Exchange;
use crate::signals::{self, frame};
use crate::state::Task;
use crate::state::links::wish;
use crate::syscalls::finish::{finish, log_call};
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::{Reply, zero_or_error};
use crate::syscalls::row::Call;

/// The size of a set of signals.
const SET_SIZE: u64 = 8;
/// The flags of an action that the kernel keeps. Programs find out what it supports by that.
const KNOWN_FLAGS: u32 = k::SA_NOCLDSTOP
    | k::SA_NOCLDWAIT
    | k::SA_SIGINFO
    | k::SA_ONSTACK
    | k::SA_RESTART
    | k::SA_NODEFER
    | k::SA_RESETHAND
    | k::SA_EXPOSE_TAGBITS
    | k::SA_RESTORER;

/// `kill` and `rt_sigqueueinfo`.
pub fn send(task: &mut Task, call: &Call) -> Reply {
    let (target, signal) = (call.fd(0), call.arguments[1] as u32);
    let group = || match target {
        0 => Some(Id::ProcessGroup.get()),
        ..=-2 => Some(target.unsigned_abs()),
        _ => None,
    };
    if signal == k::SIGKILL
        && call.row.number == Sysno::kill
        && group().is_some_and(|it| kill_group(task.guest(), it))
    {
        return Ok(Outcome::ZERO);
    }
    if stops_tracee(task, target as u32, signal) {
        return Ok(Outcome::ZERO);
    }
    let outcome = perform(task, call)?;
    let is_own = || target as u32 == Id::Process.get() || group() == Some(Id::ProcessGroup.get());
    // A process that sends itself a fatal signal ends there, although the thread that the kernel
    // picks for the signal may have to wait for a turn.
    if outcome == Outcome::ZERO
        && signal != 0
        && task.space.process.live_threads > 1
        && task.thread.mask & bit(signal) == 0
        && task.space.process.is_fatal(signal)
        && is_own()
    {
        finish(task.guest(), call, outcome);
        signals::deliver(task, &real::bare_info(signal, 0), None);
    }
    Ok(outcome)
}

/// `tkill`, `tgkill` and `rt_tgsigqueueinfo`.
pub fn send_to_thread(task: &mut Task, call: &Call) -> Reply {
    let at = usize::from(call.row.number != Sysno::tkill);
    let [tid, signal] = [at, at + 1].map(|at| call.arguments[at] as u32);
    if stops_tracee(task, tid, signal) { Ok(Outcome::ZERO) } else { perform(task, call) }
}

/// A tracer is to see a `SIGSTOP` before it has its effect, and no handler of ours can catch one.
/// Returns whether this was such a signal, which has now been passed on in another way. A `SIGCONT`
/// must then take it back.
fn stops_tracee(task: &Task, tid: u32, signal: u32) -> bool {
    if let Some(links) =
        Exchange::links(&task.space).filter(|_| signal == k::SIGCONT && real::may_signal(tid))
    {
        for link in links.all().filter(|link| real::is_thread_of(link.tracee.get().pid, tid)) {
            link.take_wishes(wish::GROUP_STOP | wish::STOP_SIGNAL);
            // The caller is running anyway, and its own doorbell would keep this call from starting.
            if link.tracee.get().tid != task.thread.tid {
                link.wish(wish::CONTINUED);
            }
        }
    }
    let link =
        (signal == k::SIGSTOP).then(|| Exchange::links(&task.space)?.of_thread(tid)).flatten();
    link.filter(|_| real::may_signal(tid)).inspect(|link| link.wish(wish::STOP_SIGNAL)).is_some()
}

/// If the supervisor is in a process group, has it kill all the others there, so that it lives to
/// finish the pinball. Returns whether that has been done.
fn kill_group(guest: &mut Guest, group: u32) -> bool {
    let [supervisor, its_group] =
        guest.log.control.supervisor.each_ref().map(|id| id.load(Relaxed));
    // In a new namespace, a group from outside it has the number 0.
    (group == its_group && real::may_signal(supervisor) || group == 0) && {
        guest.log_event(Kind::Progress);
        guest.log.channel.request(pinball_link::Message::KillGroup)
    }
}

pub fn sigaction(task: &mut Task, call: &Call) -> Reply {
    let (signal, new) = (call.arguments[0] as u32, call.address(1));
    let is_setting = new != GuestAddr::NULL;
    if call.arguments[3] != SET_SIZE
        || !(1..=64).contains(&signal)
        || is_setting && bit(signal) & UNBLOCKABLE != 0
    {
        return Err(Errno::EINVAL.into());
    }
    let previous = task.space.process.action(signal);
    if is_setting {
        let given: Action = task.guest().get(new)?;
        let action = Action {
            mask: given.mask & !UNBLOCKABLE,
            flags: given.flags & u64::from(KNOWN_FLAGS),
            ..given
        };
        signals::set_action(task, signal, action);
    }
    zero_or_error(task.guest().put_unless_null(call.address(2), &previous))
}

pub fn sigprocmask(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    let ([how, new, _, size, ..], previous) = (call.arguments, thread.mask);
    if size != SET_SIZE {
        return Err(Errno::EINVAL.into());
    } else if new != 0 {
        let given: u64 = space.guest.get(GuestAddr(new))?;
        let mask = match how as u32 {
            k::SIG_BLOCK => previous | given,
            k::SIG_UNBLOCK => previous & !given,
            k::SIG_SETMASK => given,
            _ => return Err(Errno::EINVAL.into()),
        };
        if !thread.mailbox.set_mask(mask) {
            return Ok(Outcome::NotStarted);
        }
        thread.mask = mask & !UNBLOCKABLE;
    }
    zero_or_error(space.guest.put_unless_null(call.address(2), &previous))
}

pub fn sigpending(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    let pending = thread.held.iter().fold(real::pending(), |all, info| all | bit(info.signal));
    let bytes = (pending & thread.mask).to_le_bytes();
    let wanted = bytes.get(..call.arguments[1] as usize).ok_or(Errno::EINVAL)?;
    zero_or_error(space.guest.write(call.address(0), wanted))
}

/// A signal that we hold for the guest is not the kernel's to hand out.
pub fn sigtimedwait(task: &mut Task, call: &Call) -> Reply {
    if call.arguments[3] != SET_SIZE {
        return Err(Errno::EINVAL.into());
    }
    let wanted: u64 = task.guest().get(call.address(0))?;
    if let Some(at) = task.thread.held.iter().position(|held| bit(held.signal) & wanted != 0) {
        let held = task.thread.held.remove(at);
        task.guest().put_unless_null(call.address(1), &held)?;
        return Ok(Outcome::of(held.signal.into()));
    }
    let (spared, mut arguments) = (doorbell::leave_out_of(wanted), call.arguments);
    arguments[0] = spared.as_ref().map_or(arguments[0], sys::input);
    let outcome = perform_with(task, call.row, arguments)?;
    outcome.value().inspect(|&signal| real::note_arrival(signal as u32));
    Ok(outcome)
}

pub fn sigreturn(task: &mut Task, call: &Call) -> Reply {
    let (thread, space) = (&mut *task.thread, &mut *task.space);
    let sp = space.guest.registers().sp();
    let context = space.guest.get::<UserContext>(sp);
    // This is the last moment at which the call can still count as not started.
    if context.is_ok_and(|it| !thread.mailbox.set_mask(it.mask)) {
        return Ok(Outcome::NotStarted);
    }
    match context
        .and_then(|it| frame::leave_handler(&mut space.guest, thread, space.host_xsave, &it))
    {
        Ok(()) => log_call(&mut space.guest, call, event::Outcome::Replaced),
        Err(_) => {
            finish(&mut space.guest, call, Outcome::ZERO);
            signals::deliver_fault(task, Fault::GENERAL);
        }
    }
    Ok(Outcome::Replaced)
}

pub fn sigaltstack(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    let sp = space.guest.registers().sp();
    let previous = thread.alternate_stack.to_words(sp);
    if call.address(0) != GuestAddr::NULL {
        thread.alternate_stack.set(space.guest.get(call.address(0))?, sp)?;
    }
    zero_or_error(space.guest.put_unless_null(call.address(1), &previous))
}
