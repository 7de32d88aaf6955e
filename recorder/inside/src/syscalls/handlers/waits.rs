//! `wait4` and `waitid`. A tracer also waits for the threads that it traces, which only we know of.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use linux_raw_sys::general as k;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::GuestAddr;

use crate::host::ids::{self, Id};
use crate::host::outcome::Outcome;
use crate::host::procfs;
use crate::remote::exchange::Exchange;
use crate::state::Task;
use crate::state::links::{Link, Links, State};
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::{Failure, Reply};
use crate::syscalls::row::Call;

/// How often a waiting tracer asks the kernel about its children, and looks for killed tracees.
const POLL_MS: u64 = 10;
/// Where a `siginfo_t` has the process's id.
const PID_AT: u64 = 16;

/// Whom a call waits for.
#[derive(Clone, Copy)]
enum Wanted {
    Any,
    Thread(u32),
    Group(u32),
}

struct Wait<'a> {
    call: &'a Call,
    wanted: Wanted,
    /// The argument with the options.
    options_at: usize,
}

impl<'a> Wait<'a> {
    /// `None` if it cannot be meant for a tracee.
    fn of(call: &'a Call) -> Option<Self> {
        let group = |id: u32| Wanted::Group(if id == 0 { Id::ProcessGroup.get() } else { id });
        let wanted = match (call.row.number, call.fd(0), call.arguments[1] as u32) {
            (Sysno::wait4, -1, _) | (Sysno::waitid, 0, _) => Wanted::Any,
            (Sysno::wait4, tid @ 1.., _) => Wanted::Thread(tid as u32),
            (Sysno::wait4, negated, _) => group(negated.unsigned_abs()),
            (_, 1, tid) => Wanted::Thread(tid),
            (_, 2, id) => group(id),
            _ => return None,
        };
        Some(Self { call, wanted, options_at: if call.row.number == Sysno::wait4 { 2 } else { 3 } })
    }

    fn is_wait4(&self) -> bool {
        self.call.row.number == Sysno::wait4
    }

    fn has(&self, option: u32) -> bool {
        self.call.arguments[self.options_at] as u32 & option != 0
    }

    fn is_for(&self, link: &Link) -> bool {
        match self.wanted {
            Wanted::Any => true,
            Wanted::Thread(tid) => link.tracee.get().tid == tid,
            Wanted::Group(id) => ids::process_group_of(link.tracee.get().pid) == Some(id),
        }
    }

    /// Tells the guest of a link's stop or exit.
    fn report(&self, task: &mut Task, link: &Link) -> Reply {
        let (tracee, status, is_exit) =
            (link.tracee.get(), link.status.load(Relaxed), link.state() == State::Exited);
        let real =
            if is_exit && tracee.tid == tracee.pid { self.reap(task, tracee.pid)? } else { None };
        if let Some(interrupted) = real.filter(|outcome| outcome.value().is_none()) {
            return Ok(interrupted);
        } else if !self.has(k::WNOWAIT) {
            link.change_state(State::Stopped, State::Seen);
            link.change_state(State::Exited, State::Free);
        }
        if let Some(outcome) = real {
            return Ok(outcome);
        }
        let guest = task.guest();
        guest.put_unless_null(
            self.call.address(self.options_at + 1),
            &[0u8; size_of::<k::rusage>()],
        )?;
        if self.is_wait4() {
            guest.put_unless_null(self.call.address(1), &status)?;
            return Ok(Outcome::of(tracee.tid.into()));
        }
        let (code, value) = match status & 0x7f {
            0x7f => (k::CLD_TRAPPED, status >> 8),
            0 => (k::CLD_EXITED, status >> 8),
            signal => (k::CLD_KILLED, signal),
        };
        guest.put_unless_null(
            self.call.address(2),
            &[k::SIGCHLD, 0, code, 0, tracee.tid, Id::User.get(), value],
        )?;
        Ok(Outcome::ZERO)
    }

    /// Waits for a process that is ending. `None` if it is no child of ours.
    fn reap(&self, task: &mut Task, pid: u32) -> Result<Option<Outcome>, Failure> {
        let mut arguments = self.call.arguments;
        let target: &[u64] =
            if self.is_wait4() { &[pid.into()] } else { &[k::P_PID.into(), pid.into()] };
        arguments[..target.len()].copy_from_slice(target);
        arguments[self.options_at] =
            (arguments[self.options_at] as u32 & !k::WNOHANG | k::__WALL).into();
        Ok(Some(perform_with(task, self.call.row, arguments)?).filter(|it| !it.is(Errno::ECHILD)))
    }

    /// Asks the kernel without waiting. Also returns the child that it has reported.
    fn poll(&self, task: &mut Task) -> Result<(Outcome, Option<u32>), Failure> {
        let mut arguments = self.call.arguments;
        arguments[self.options_at] |= u64::from(k::WNOHANG);
        let outcome = perform_with(task, &self.call.row.never_blocks(), arguments)?;
        Ok((outcome, note_reported(task, self.call, outcome)))
    }
}

/// Returns the child that the kernel has reported, and frees its link if that has reaped it.
fn note_reported(task: &mut Task, call: &Call, outcome: Outcome) -> Option<u32> {
    let links = Exchange::links(&task.space)?;
    let child = match outcome.value()? {
        pid if call.row.number == Sysno::wait4 => Some(pid as u32),
        _ => task.guest().get(GuestAddr(call.arguments[2].wrapping_add(PID_AT))).ok(),
    };
    let pid = child.filter(|&pid| pid != 0)?;
    let is_reaped =
        |link: &&Link| link.tracee.get().tid == pid && procfs::status_of(pid, "").is_err();
    let own = links.of_tracer(task.thread.id.process);
    own.filter(is_reaped).for_each(|link| link.set_state(State::Free));
    Some(pid)
}

/// For a wait with no tracee. A child can still ask to be traced meanwhile, and then be killed.
fn wait_in_kernel(task: &mut Task, call: &Call) -> Reply {
    perform(task, call).inspect(|&outcome| _ = note_reported(task, call, outcome))
}

/// A thread that is killed cannot report that itself.
fn note_killed(links: &Links, link: &Link) {
    let tracee = link.tracee.get();
    // During an `execve`, and after the main thread's exit, threads go while the process stays.
    let may_stay = link.state() == State::Zombie
        || links.of_process(tracee.number).any(|each| each.state() == State::Executing);
    let is_dead = if may_stay {
        procfs::status_of(tracee.pid, "").is_err()
    } else {
        procfs::has_ended(tracee.tid)
    };
    if is_dead && !matches!(link.state(), State::Exited | State::Free) {
        links.report(link, State::Exited, k::SIGKILL);
    }
}

pub fn wait(task: &mut Task, call: &Call) -> Reply {
    let (Some(links), Some(wait)) = (Exchange::links(&task.space), Wait::of(call)) else {
        return wait_in_kernel(task, call);
    };
    let wanted = links.of_tracer(task.thread.id.process).filter(|link| wait.is_for(link));
    let wants_exits = wait.is_wait4() || wait.has(k::WEXITED);
    let mut looks_for_killed = wait.has(k::WNOHANG);
    loop {
        let changes = links.changes.load(Acquire);
        if wanted.clone().next().is_none() {
            return wait_in_kernel(task, call);
        }
        let is_main = |link: &&Link| link.tracee.get().tid == link.tracee.get().pid;
        let ready = || {
            let has_news = |link: &&Link| {
                link.state() == State::Stopped || link.state() == State::Exited && wants_exits
            };
            wanted
                .clone()
                .filter(has_news)
                .min_by_key(|link| is_main(link) && link.state() == State::Exited)
        };
        if ready().is_none() && looks_for_killed {
            wanted.clone().for_each(|link| note_killed(links, link));
        }
        if let Some(link) = ready() {
            return wait.report(task, link);
        }
        match wait.poll(task)? {
            (outcome, Some(_)) => return Ok(outcome),
            (outcome, None) if outcome != Outcome::ZERO && !outcome.is(Errno::ECHILD) => {
                return Ok(outcome);
            }
            _ if wait.has(k::WNOHANG) => return Ok(Outcome::ZERO),
            _ => {}
        }
        let mailbox = task.thread.mailbox;
        // SAFETY: the sleep does not use the heap.
        let slept = unsafe {
            task.without_turn(|| mailbox.wait_unless_mail(&links.changes, changes, POLL_MS))
        };
        // The kernel's own wait finds a stop before it looks at the `SIGCHLD` that came with it.
        if mailbox.has_mail() && ready().is_none() {
            return Ok(interrupted(task));
        }
        looks_for_killed = slept.is(Errno::ETIMEDOUT);
    }
}

/// What the kernel's wait would return for the mail that has come.
fn interrupted(task: &Task) -> Outcome {
    let action =
        task.thread.mailbox.ordinary_signal().map(|signal| task.space.process.action(signal));
    let fails = action.is_some_and(|it| it.flags & u64::from(k::SA_RESTART) == 0);
    if fails && !task.space.process.is_traced() {
        Outcome::error(Errno::EINTR)
    } else {
        Outcome::Restarted
    }
}
