//! The guest's signal actions and masks, and the delivery of signals to it.

use core::arch::asm;

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, Fault, SignalInfo};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Ending, Kind};

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::mailbox::{ALWAYS_OPEN, bit, on_signal};
use crate::task::Task;
use crate::visit::recall;

pub const DEFAULT: u64 = 0;
pub const IGNORE: u64 = 1;
pub const UNBLOCKABLE: u64 = bit(k::SIGKILL) | bit(k::SIGSTOP);
const IGNORED_BY_DEFAULT: u64 =
    bit(k::SIGCHLD) | bit(k::SIGCONT) | bit(k::SIGURG) | bit(k::SIGWINCH);
const STOPPING: u64 = bit(k::SIGTSTP) | bit(k::SIGTTIN) | bit(k::SIGTTOU);
/// The flags that the kernel itself must act on.
const PASSED_ON: u64 = (k::SA_RESTART | k::SA_NOCLDSTOP | k::SA_NOCLDWAIT) as u64;

/// The signals that can have an action.
pub fn catchable() -> impl Iterator<Item = u32> {
    (1..=64).filter(|&signal| bit(signal) & UNBLOCKABLE == 0)
}

/// A signal that would kill the guest is caught too, so that the end is logged at its exact count.
pub fn is_caught(signal: u32, guest: &Action) -> bool {
    let is_harmless = guest.handler == IGNORE
        || guest.handler == DEFAULT && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING) != 0;
    !is_harmless || bit(signal) & ALWAYS_OPEN != 0
}

/// Sets the real action that serves a guest's.
pub fn install(signal: u32, guest: &Action) {
    let real = match is_caught(signal, guest) {
        true => Action::ours(on_signal),
        false => *guest,
    };
    // It tells us whether the call that it interrupts is one that could be restarted.
    let is_recall = signal == recall::SIGNAL && recall::is_expected();
    let flags =
        real.flags | guest.flags & PASSED_ON | if is_recall { k::SA_RESTART.into() } else { 0 };
    // SAFETY: our handler can run anywhere, on the signal stack that every thread of ours has.
    let _ = unsafe { Action { flags, ..real }.install(signal) };
}

pub fn real_action(signal: u32) -> Action {
    let mut real = Action::default();
    // SAFETY: the kernel writes one action.
    let _ =
        unsafe { sys::call(Sysno::rt_sigaction, [signal.into(), 0, sys::output(&mut real), 8]) };
    real
}

pub fn set_real_mask(mask: u64) {
    let _ = kernel::plain(Sysno::rt_sigprocmask, [k::SIG_SETMASK.into(), sys::input(&mask), 0, 8]);
}

/// Leaves open only the signals that our copies can raise, whatever the mailbox holds.
pub fn block_all() {
    set_real_mask(!(bit(k::SIGSEGV) | bit(k::SIGBUS)));
}

/// Has the kernel keep a signal for a thread of this process.
pub fn queue(tid: u32, info: &SignalInfo) {
    let arguments = [kernel::process_id().into(), tid.into(), info.signal.into(), sys::input(info)];
    let _ = kernel::plain(Sysno::rt_tgsigqueueinfo, arguments);
}

impl Task {
    pub fn deliver_signals(&mut self) {
        loop {
            let mask = self.temporary_mask.unwrap_or(self.mask);
            let unblocked = self.held.iter().position(|info| bit(info.signal) & mask == 0);
            let Some(info) =
                unblocked.map(|at| self.held.remove(at)).or_else(|| self.mailbox.take_signal())
            else {
                return;
            };
            let count = self.recorder.machine.cpu.count.0;
            self.recorder.schedule.note_signal(count);
            let handler = self.process.actions[info.signal as usize].handler;
            let is_for_kernel = bit(info.signal) & mask != 0
                || handler == DEFAULT && bit(info.signal) & STOPPING != 0;
            if is_for_kernel {
                self.put_back(info);
            } else if handler > IGNORE || self.is_fatal(info.signal) {
                self.deliver(&info, None);
            }
            self.temporary_mask = None;
            self.mailbox.set_mask(self.mask);
        }
    }

    /// Whether the signal, if someone sends it, ends the process. The first of a namespace is immune.
    fn is_fatal(&self, signal: u32) -> bool {
        self.process.actions[signal as usize].handler == DEFAULT
            && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING | UNBLOCKABLE) == 0
            && kernel::process_id() != 1
    }

    /// The mask or the action has changed since the signal was caught.
    fn put_back(&mut self, info: SignalInfo) {
        if bit(info.signal) & ALWAYS_OPEN == 0 {
            queue(self.tid, &info);
        } else if self.held.iter().all(|held| held.signal != info.signal) {
            self.held.push(info);
        }
    }

    /// `is_unfinished` if the instruction at `rip` raised it, and not the one before.
    pub fn deliver_fault(&mut self, fault: Fault, is_unfinished: bool) {
        if is_unfinished {
            self.recorder.log_unfinished();
        }
        let action = &mut self.process.actions[fault.signal as usize];
        if self.mask & bit(fault.signal) != 0 || action.handler == IGNORE {
            action.handler = DEFAULT;
        }
        let mut fields = [0; 14];
        fields[0] = fault.address.0;
        self.deliver(
            &SignalInfo { signal: fault.signal, errno: 0, code: fault.code, padding: 0, fields },
            Some(fault),
        );
        self.mailbox.set_mask(self.mask);
    }

    fn deliver(&mut self, info: &SignalInfo, fault: Option<Fault>) {
        let (signal, action) = (info.signal, self.process.actions[info.signal as usize]);
        self.suspended = None;
        self.abort_sequence();
        self.recorder.log(Kind::Signal {
            number: signal as u8,
            code: info.code,
            fault: fault.map(|it| it.address.0),
        });
        if action.handler == DEFAULT {
            self.die(signal);
        }
        if action.flags & u64::from(k::SA_RESETHAND) != 0 {
            self.set_action(signal, Action { handler: DEFAULT, ..action });
        }
        if self.enter_handler(&action, info, fault.unwrap_or_default()).is_err() {
            if signal == k::SIGSEGV {
                self.die(signal);
            }
            return self.deliver_fault(Fault::GENERAL, false);
        }
        let itself = if action.flags & u64::from(k::SA_NODEFER) == 0 { bit(signal) } else { 0 };
        self.mask =
            (self.temporary_mask.take().unwrap_or(self.mask) | action.mask | itself) & !UNBLOCKABLE;
    }

    /// Ends the process as the signal's default action does.
    pub fn die(&mut self, signal: u32) -> ! {
        self.end_process(Ending::Signal(signal as u8));
        self.leave_memory();
        // SAFETY: the default action runs no code of ours.
        let _ = unsafe { Action::default().install(signal) };
        set_real_mask(!bit(signal));
        let _ = kernel::plain(Sysno::tkill, [kernel::thread_id().into(), signal.into()]);
        // The first process of a namespace is immune, except to a real fault.
        // SAFETY: with the default action, each of these ends the process.
        unsafe {
            match signal {
                k::SIGSEGV => asm!("hlt"),
                k::SIGILL => asm!("ud2"),
                k::SIGTRAP => asm!("int3"),
                k::SIGFPE => asm!("div {}", in(reg) 0u64, out("rax") _, out("rdx") _),
                _ => {}
            }
        }
        sys::exit(128 + signal as u8)
    }

    pub fn set_action(&mut self, signal: u32, action: Action) {
        self.process.actions[signal as usize] = action;
        install(signal, &action);
        if action.handler == IGNORE {
            self.held.retain(|info| info.signal != signal);
        }
    }
}

/// `kill` and `rt_sigqueueinfo`. A process that sends itself a fatal signal
/// ends there, although the thread that the kernel picks for it may have to wait for a turn.
pub fn send(task: &mut Task, call: &Call) -> Reply {
    let outcome = task.perform(call)?;
    let (target, signal) = (call.arguments[0] as i32, call.arguments[1] as u32);
    let is_own = || match target {
        1.. => target as u32 == kernel::process_id(),
        0 => true,
        -1 => false,
        _ => kernel::plain(Sysno::getpgrp, []) == Ok(target.unsigned_abs().into()),
    };
    if outcome == Outcome::ZERO
        && signal != 0
        && task.process.live_threads > 1
        && task.mask & bit(signal) == 0
        && task.is_fatal(signal)
        && is_own()
    {
        task.finish(call, outcome);
        task.deliver(&SignalInfo { signal, errno: 0, code: 0, padding: 0, fields: [0; 14] }, None);
    }
    Ok(outcome)
}

pub fn sigaction(task: &mut Task, call: &Call) -> Reply {
    let [signal, new, old, size, ..] = call.arguments;
    let signal = signal as u32;
    if size != 8 || !(1..=64).contains(&signal) || new != 0 && bit(signal) & UNBLOCKABLE != 0 {
        return Err(Errno::EINVAL);
    }
    let previous = task.process.actions[signal as usize];
    if new != 0 {
        let action: Action = task.recorder.get(new)?;
        task.set_action(signal, Action { mask: action.mask & !UNBLOCKABLE, ..action });
    }
    task.recorder.put_unless_null(old, &previous)
}

pub fn sigprocmask(task: &mut Task, call: &Call) -> Reply {
    let [how, new, old, size, ..] = call.arguments;
    let previous = task.mask;
    if size != 8 {
        return Err(Errno::EINVAL);
    } else if new != 0 {
        let given: u64 = task.recorder.get(new)?;
        let mask = !UNBLOCKABLE
            & match how as u32 {
                k::SIG_BLOCK => previous | given,
                k::SIG_UNBLOCK => previous & !given,
                k::SIG_SETMASK => given,
                _ => return Err(Errno::EINVAL),
            };
        if !task.mailbox.set_mask(mask) {
            return Ok(Outcome::NotStarted);
        }
        task.mask = mask;
    }
    task.recorder.put_unless_null(old, &previous)
}

pub fn sigpending(task: &mut Task, call: &Call) -> Reply {
    let [set, size, ..] = call.arguments;
    let mut pending = 0u64;
    // SAFETY: the kernel writes at most one word, or refuses the size.
    unsafe { sys::call(Sysno::rt_sigpending, [sys::output(&mut pending), size]) }?;
    pending = task.held.iter().fold(pending, |all, info| all | bit(info.signal)) & task.mask;
    task.recorder.write(set, &pending.to_le_bytes()[..size as usize]).map(|()| Outcome::ZERO)
}

/// A signal that we hold for the guest is not the kernel's to hand out.
pub fn sigtimedwait(task: &mut Task, call: &Call) -> Reply {
    let [set, info, ..] = call.arguments;
    let wanted: u64 = task.recorder.get(set)?;
    if let Some(at) = task.held.iter().position(|held| bit(held.signal) & wanted != 0) {
        let held = task.held.remove(at);
        return task
            .recorder
            .put_unless_null(info, &held)
            .map(|_| Outcome::Returned(held.signal.into()));
    }
    let (spared, mut arguments) = (task.without_recall(Some(wanted)), call.arguments);
    arguments[0] = spared.as_ref().map_or(set, sys::input);
    task.perform_with(call.row, arguments).inspect(|outcome| {
        if let Outcome::Returned(signal) = *outcome {
            crate::mailbox::stamp(signal as u32);
        }
    })
}
