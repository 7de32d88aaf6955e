//! The life of a traced thread: where it stops for its tracer, and how it stops being traced.
//!
//! The kernel knows nothing of it. A stopped thread sleeps without the turn, and takes it back for
//! each request.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{SI_USER, SIGCONT, SIGKILL, SIGSTOP, SIGTRAP};
use linux_raw_sys::ptrace as k;
use pinball_engine::Mnemonic;
use pinball_engine::fault::SignalInfo;
use pinball_link::Restart;

use super::answer::answer_doorbell;
use super::exchange::{Addressee, Exchange, Question};
use super::stopped::Stopped;
pub use super::stopped::UNSUPPORTED;
use super::user_registers::UserRegisters;
pub use super::user_registers::{Position, RESTARTS};
use crate::host::signals::{self, bare_info, bit};
use crate::host::{futex, procfs};
use crate::state::links::{Link, Links, Party, State, wish};
use crate::state::{Task, Tracee};

/// How often a stopped thread makes sure that its tracer is still there.
const PATIENCE_MS: u64 = 100;

/// Why a thread stops.
#[derive(Clone, Copy)]
pub enum Cause {
    Signal(SignalInfo),
    /// This signal has stopped its process.
    GroupStop(u32),
    /// It is on its way into a call, or out of it.
    Call,
    /// A `PTRACE_EVENT_`, with its message.
    Event(u32, u64),
}

/// How it goes on.
pub struct Resumed {
    /// The signal that it is to get.
    pub signal: Option<SignalInfo>,
    /// It stands before a call, which it is to make.
    pub is_in_call: bool,
}

fn sent_by(signal: u32, code: i32, pid: u32) -> SignalInfo {
    let mut info = bare_info(signal, code);
    info.fields[0] = pid.into();
    info
}

#[inline]
pub fn link_of(task: &Task) -> Option<&'static Link> {
    task.thread.tracee.as_ref().map(|tracee| tracee.link)
}

#[inline]
pub fn was_resumed_by(task: &Task, request: u32) -> bool {
    link_of(task).is_some_and(|link| link.resumed_by.load(Relaxed) == request)
}

/// Where a thread is that is not in the middle of a call.
pub fn position_of(task: &Task) -> Position {
    let returned = task.thread.tracee.and_then(|tracee| tracee.last_call).map(Position::Returned);
    task.thread.suspended.map_or(returned.unwrap_or(Position::BetweenCalls), |call| {
        match call.restart {
            Restart::IfAsked => Position::Interrupted(RESTARTS[0]),
            Restart::Never => Position::Interrupted(RESTARTS[2]),
        }
    })
}

fn describe(
    link: &'static Link,
    cause: Cause,
    position: Position,
    task: &mut Task,
) -> (Stopped, u32) {
    let is_entering = position == Position::Entering;
    let (status, message, operation) = match cause {
        Cause::Signal(info) => (info.signal, 0, k::PTRACE_SYSCALL_INFO_NONE),
        Cause::GroupStop(signal) if link.is_seized.load(Relaxed) => {
            (signal | k::PTRACE_EVENT_STOP << 8, 0, 0)
        }
        Cause::GroupStop(signal) => (signal, 0, k::PTRACE_SYSCALL_INFO_NONE),
        Cause::Call => {
            let mark = if link.has_option(k::PTRACE_O_TRACESYSGOOD) { 0x80 } else { 0 };
            let side = if is_entering {
                k::PTRACE_SYSCALL_INFO_ENTRY
            } else {
                k::PTRACE_SYSCALL_INFO_EXIT
            };
            (SIGTRAP | mark, side.into(), side)
        }
        Cause::Event(event @ k::PTRACE_EVENT_SECCOMP, data) => {
            (SIGTRAP | event << 8, data, k::PTRACE_SYSCALL_INFO_SECCOMP)
        }
        Cause::Event(event, message) => {
            (SIGTRAP | event << 8, message, k::PTRACE_SYSCALL_INFO_NONE)
        }
    };
    let info = match cause {
        Cause::Signal(info) => Some(info),
        Cause::GroupStop(signal) if signal == status => None,
        _ => Some(sent_by(status & 0x7f, status as i32, task.thread.tid)),
    };
    let registers = UserRegisters::show(*task.guest().registers(), position);
    (
        Stopped { link, position, registers, info, message, operation, resumed_with: None },
        status << 8 | 0x7f,
    )
}

/// Stops until the tracer resumes this thread. A thread that is not traced goes on at once.
#[cold]
pub fn stop(task: &mut Task, cause: Cause, position: Position) -> Resumed {
    let signal = if let Cause::Signal(info) = cause { Some(info) } else { None };
    let unchanged = Resumed { signal, is_in_call: position == Position::Entering };
    let Some((link, exchange)) = link_of(task).zip(Exchange::open(&task.space).ok()) else {
        return unchanged;
    };
    let (mut stopped, status) = describe(link, cause, position, task);
    let shown = stopped.registers;
    if let Some(tracee) = &mut task.thread.tracee {
        (tracee.has_entered_handler, tracee.has_shown_signal) = (false, signal.is_some());
    }
    link.take_wishes(wish::INTERRUPT);
    exchange.links.report(link, State::Stopped, status);
    let Some(given) = serve(task, exchange, &mut stopped) else {
        detach(task);
        return unchanged;
    };
    let tracer = link.tracer.get().pid;
    if was_resumed_by(task, k::PTRACE_DETACH) {
        detach(task);
    }
    task.thread.mailbox.set_mask(task.thread.mask);
    // A thread that is exiting has no use for other registers.
    let has_changed =
        stopped.registers != shown && !matches!(cause, Cause::Event(k::PTRACE_EVENT_EXIT, _));
    let is_in_call =
        if has_changed { take_registers(task, &stopped) } else { unchanged.is_in_call };
    let kept = stopped.info.filter(|info| signal.is_some() && info.signal == given);
    let signal = kept.or((given != 0).then(|| sent_by(given, SI_USER as i32, tracer)));
    match cause {
        Cause::Signal(_) => return Resumed { signal, is_in_call },
        Cause::Call => task.thread.held.extend(signal),
        Cause::GroupStop(_) | Cause::Event(..) => {}
    }
    Resumed { signal: None, is_in_call }
}

/// Carries out requests. Returns the signal that the tracer resumes with; `None` if it has gone.
fn serve(task: &mut Task, exchange: &Exchange, stopped: &mut Stopped) -> Option<u32> {
    let (link, mailbox) = (stopped.link, task.thread.mailbox);
    let me = Addressee::Tracee(exchange.links.index_of(link));
    loop {
        answer_doorbell(task);
        exchange.answer_one(me, |question, bytes| match question {
            Question::Trace { request, address, data } => {
                stopped.obey(task, request, [address, data], bytes)
            }
            _ => Err(UNSUPPORTED),
        });
        if stopped.resumed_with.is_some() || link.take_wishes(wish::DETACH) != 0 {
            return stopped.resumed_with;
        } else if link.state() == State::Listening {
            listen(task, &exchange.links, link);
        }
        // SAFETY: the sleep does not use the heap.
        let has_woken = unsafe { task.without_turn(|| mailbox.await_doorbell(PATIENCE_MS)) };
        if !has_woken && procfs::has_ended(link.tracer.get().tid) {
            kill_if_asked(link);
            return None;
        }
    }
}

/// After `PTRACE_LISTEN`, a thread stops anew when its process is continued.
fn listen(task: &Task, links: &Links, link: &Link) {
    if task.thread.mailbox.ordinary_signal() == Some(SIGCONT)
        || signals::pending() & bit(SIGCONT) != 0
    {
        let listening =
            links.of_process(task.thread.id.process).filter(|it| it.state() == State::Listening);
        listening.for_each(|each| each.wish(wish::CONTINUED));
    }
    if link.take_wishes(wish::INTERRUPT | wish::CONTINUED) != 0 {
        links.report(link, State::Stopped, (SIGTRAP | k::PTRACE_EVENT_STOP << 8) << 8 | 0x7f);
    }
}

/// Gives the guest the registers that the tracer has set. Returns whether it is to make its call.
fn take_registers(task: &mut Task, stopped: &Stopped) -> bool {
    let (registers, is_in_call) = stopped.registers.resume(stopped.position);
    let guest = task.guest();
    *guest.registers() = registers;
    guest.log_registers();
    let is_in_call =
        is_in_call && guest.machine.decode().is_ok_and(|it| it.mnemonic() == Mnemonic::Syscall);
    task.thread.suspended.take_if(|_| !is_in_call);
    is_in_call
}

/// Stops for an event, if the tracer has asked for it. Each has an option with its number.
pub fn report_event(
    task: &mut Task,
    event: u32,
    message: u64,
    position: Position,
) -> Option<Resumed> {
    let is_wanted = link_of(task)?.has_option(1 << event);
    is_wanted.then(|| stop(task, Cause::Event(event, message), position))
}

/// Does what the tracer has wished for since this thread last looked.
#[cold]
pub fn follow_wishes(task: &mut Task) {
    let Some(link) = link_of(task) else { return };
    let wishes = link.take_wishes(!0);
    if wishes & wish::STOP_SIGNAL != 0 {
        task.thread.held.push(sent_by(SIGSTOP, SI_USER as i32, link.tracer.get().pid));
    }
    if wishes & wish::DETACH != 0 {
        detach(task);
    } else if let signal @ 1.. = wishes & wish::GROUP_STOP {
        stop(task, Cause::GroupStop(signal), position_of(task));
    } else if wishes & wish::INTERRUPT != 0 {
        stop(task, Cause::Event(k::PTRACE_EVENT_STOP, 0), position_of(task));
    }
}

/// Stops the traced threads of this process, as a signal's default action does.
pub fn stop_group(task: &mut Task, signal: u32) {
    let Some((own, links)) = link_of(task).zip(Exchange::links(&task.space)) else { return };
    let others = links.of_process(task.thread.id.process).filter(|&it| !core::ptr::eq(it, own));
    others
        .filter(|it| it.wishes.load(Relaxed) & wish::GROUP_STOP == 0)
        .for_each(|it| it.wish(signal));
    stop(task, Cause::GroupStop(signal), position_of(task));
}

pub fn detach(task: &mut Task) {
    let Some(Tracee { link, .. }) = task.thread.tracee.take() else { return };
    link.set_state(State::Free);
    let links = Exchange::links(&task.space);
    let is_traced = links.is_some_and(|it| it.of_process(task.thread.id.process).next().is_some());
    task.space.process.set_traced(is_traced);
}

/// For a new thread or process, which has `link` if its parent's tracer follows it.
pub fn begin(task: &mut Task, link: Option<&'static Link>, is_thread: bool) {
    const LONGEST_WAIT_MS: usize = 5000;
    // The parent fills in the ids, since those of a new namespace would mean nothing to the tracer.
    let is_filled = |link: &&Link| {
        let waits =
            core::iter::repeat_with(|| link.state() == State::Claimed).take(LONGEST_WAIT_MS);
        waits.take_while(|&waits| waits).for_each(|_| futex::sleep(1));
        link.state() != State::Claimed
    };
    task.thread.tracee = link.filter(is_filled).map(Tracee::new);
    if let Some(link) = link_of(task) {
        link.tracee.set(Party { number: task.thread.id.process, ..link.tracee.get() });
    }
    if !is_thread {
        let is_traced = task.thread.tracee.is_some();
        task.space.process.set_traced(is_traced);
    }
}

/// Takes up the link that this thread had before its `execve`. Returns the id that it had then.
pub fn resume_after_exec(task: &mut Task) -> Option<u32> {
    let (links, number) = (Exchange::links(&task.space)?, task.thread.id.process);
    let own = links.of_process(number).find(|link| link.state() == State::Executing);
    for other in links.of_process(number).filter(|link| link.state() != State::Executing) {
        // The new program has taken the main thread's place, whose end is not reported.
        match other.tracee.get() {
            main if main.tid == main.pid => other.set_state(State::Free),
            _ => links.report(other, State::Exited, 0),
        }
    }
    let (link, before) = (own?, own?.tracee.get());
    link.tracee.set(Party { tid: before.pid, ..before });
    link.set_state(State::Running);
    task.thread.tracee = Some(Tracee::new(link));
    task.space.process.set_traced(true);
    Some(before.tid)
}

/// Lets the tracer look at a thread that is about to end with this status of `wait4`.
pub fn announce_exit(task: &mut Task, status: u32, position: Position) {
    let tracee = task.thread.tracee.as_mut();
    if tracee.is_some_and(|it| !core::mem::replace(&mut it.has_announced_exit, true)) {
        report_event(task, k::PTRACE_EVENT_EXIT, status.into(), position);
    }
}

/// Tells the tracer of the end of this thread alone, and lets go of the threads that it traces.
pub fn note_thread_exit(task: &mut Task, status: u32) {
    let Some(links) = Exchange::links(&task.space) else { return };
    let own = links.of_tracer(task.thread.id.process);
    own.filter(|link| link.tracer.get().tid == task.thread.tid).for_each(release);
    match link_of(task) {
        Some(link) if link.tracee.get().tid == link.tracee.get().pid => {
            link.set_state(State::Zombie)
        }
        Some(link) => links.report(link, State::Exited, status),
        None => {}
    }
}

/// The same for the whole process. With no status it lives on, outside the recording.
pub fn note_process_end(task: &mut Task, status: Option<u32>) {
    let Some(links) = Exchange::links(&task.space) else { return };
    links.of_tracer(task.thread.id.process).for_each(release);
    if status.is_none() {
        detach(task);
    }
    // A tracer expects the main thread to come last.
    for is_main in [false, true] {
        let own = links.of_process(task.thread.id.process);
        own.filter(|link| (link.tracee.get().tid == link.tracee.get().pid) == is_main)
            .for_each(|link| links.report(link, State::Exited, status.unwrap_or(0)));
    }
}

fn kill_if_asked(link: &Link) {
    if link.has_option(k::PTRACE_O_EXITKILL) {
        signals::send(link.tracee.get().pid, SIGKILL);
    }
}

/// For a tracer that goes away.
fn release(link: &Link) {
    if matches!(link.state(), State::Exited | State::Zombie)
        || procfs::has_ended(link.tracee.get().tid)
    {
        return link.set_state(State::Free);
    }
    kill_if_asked(link);
    link.wish(wish::DETACH);
}
