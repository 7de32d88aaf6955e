//! Sets of signals, and the real signal state of this thread and process.

use core::arch::asm;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, SYNCHRONOUS, SignalInfo};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Control;

use super::clock::cycles;
use super::ids::Id;

/// `SIG_DFL` and `SIG_IGN`. Any higher value is the address of a handler.
pub const DEFAULT: u64 = 0;
pub const IGNORE: u64 = 1;

pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

pub const UNBLOCKABLE: u64 = bit(k::SIGKILL) | bit(k::SIGSTOP);
pub const IGNORED_BY_DEFAULT: u64 =
    bit(k::SIGCHLD) | bit(k::SIGCONT) | bit(k::SIGURG) | bit(k::SIGWINCH);
pub const STOPPING: u64 = bit(k::SIGTSTP) | bit(k::SIGTTIN) | bit(k::SIGTTOU);
/// Their default action writes a core file.
pub const DUMPING: u64 = ALWAYS_OPEN
    | bit(k::SIGQUIT)
    | bit(k::SIGABRT)
    | bit(k::SIGXCPU)
    | bit(k::SIGXFSZ)
    | bit(k::SIGSYS);
/// Instructions raise these, so they stay unblocked for real whatever the guest's mask says.
pub const ALWAYS_OPEN: u64 = {
    let [a, b, c, d, e] = SYNCHRONOUS;
    bit(a) | bit(b) | bit(c) | bit(d) | bit(e)
};

/// The signals that can have an action.
pub fn catchable() -> impl Iterator<Item = u32> {
    (1..=64).filter(|&signal| bit(signal) & UNBLOCKABLE == 0)
}

/// The information of a signal that has no sender and no address.
pub fn bare_info(signal: u32, code: i32) -> SignalInfo {
    SignalInfo { signal, errno: 0, code, padding: 0, fields: [0; 14] }
}

pub fn real_action(signal: u32) -> Action {
    let mut real = Action::default();
    let arguments = [signal.into(), 0, sys::output(&mut real), 8];
    // SAFETY: the kernel writes one action.
    let _ = unsafe { sys::call(Sysno::rt_sigaction, arguments) };
    real
}

/// Makes the real action `SIG_IGN` or `SIG_DFL`.
pub fn set_ignored(signal: u32, is_ignored: bool) {
    // SAFETY: neither action runs any code.
    let _ = unsafe { Action { handler: is_ignored.into(), ..Action::default() }.install(signal) };
}

/// Returns the mask before.
pub fn set_real_mask(mask: u64) -> u64 {
    let mut old = 0;
    let arguments = [k::SIG_SETMASK.into(), sys::input(&mask), sys::output(&mut old), 8];
    // SAFETY: the kernel writes one word.
    let _ = unsafe { sys::call(Sysno::rt_sigprocmask, arguments) };
    old
}

/// Blocks every signal but those that our copies of guest memory can raise.
pub fn block_all() {
    set_real_mask(!(bit(k::SIGSEGV) | bit(k::SIGBUS)));
}

/// The blocked signals that wait for this thread.
pub fn pending() -> u64 {
    let mut pending = 0u64;
    // SAFETY: the kernel writes one word.
    let _ = unsafe { sys::call(Sysno::rt_sigpending, [sys::output(&mut pending), 8]) };
    pending
}

/// Has the kernel keep a signal for a thread of this process.
pub fn queue(tid: u32, info: &SignalInfo) {
    let arguments = [Id::Process.get().into(), tid.into(), info.signal.into(), sys::input(info)];
    // SAFETY: the kernel only reads.
    let _ = unsafe { sys::call(Sysno::rt_tgsigqueueinfo, arguments) };
}

/// Runs `call` while the kernel keeps `signals` pending, so that a `signalfd` finds them. Those that
/// are still there afterwards reach our handler again.
#[cold]
pub fn while_pending<T>(signals: &[SignalInfo], call: impl FnOnce() -> T) -> T {
    let set = signals.iter().fold(0, |all, info| all | bit(info.signal));
    // SAFETY: the kernel only reads.
    let change = |how: u32| unsafe {
        let _ = sys::call(Sysno::rt_sigprocmask, [how.into(), sys::input(&set), 0, 8]);
    };
    change(k::SIG_BLOCK);
    signals.iter().for_each(|info| queue(Id::Thread.get(), info));
    let result = call();
    change(k::SIG_UNBLOCK);
    result
}

/// Whether a process is visible from here, and we have the right to send it a signal.
pub fn may_signal(pid: u32) -> bool {
    // SAFETY: signal 0 has no effect.
    unsafe { sys::call(Sysno::kill, [pid.into()]) }.is_ok()
}

/// Sends a signal to a process, if it can.
pub fn send(pid: u32, signal: u32) {
    // SAFETY: no memory is involved.
    let _ = unsafe { sys::call(Sysno::kill, [pid.into(), signal.into()]) };
}

/// The value of a `SIGCONT` that the guest is not to see.
const UNSEEN: u64 = u64::from_le_bytes(*b"pb-cont\x01");

/// Continues a stopped process with a signal for which [`is_unseen`] holds.
pub fn continue_unseen(pid: u32) {
    let mut info = bare_info(k::SIGCONT, k::SI_QUEUE);
    info.fields[1] = UNSEEN;
    // SAFETY: the kernel only reads.
    let _ = unsafe {
        sys::call(Sysno::rt_sigqueueinfo, [pid.into(), k::SIGCONT.into(), sys::input(&info)])
    };
}

pub fn is_unseen(info: &SignalInfo) -> bool {
    info.signal == k::SIGCONT && info.code == k::SI_QUEUE && info.fields[1] == UNSEEN
}

/// Whether `tid` is a thread of the process `pid`.
pub fn is_thread_of(pid: u32, tid: u32) -> bool {
    // SAFETY: signal 0 has no effect.
    let asked = unsafe { sys::call(Sysno::tgkill, [pid.into(), tid.into()]) };
    matches!(asked, Ok(_) | Err(Errno::EPERM))
}

/// Ends the process as the signal's default action does.
pub fn die_by(signal: u32) -> ! {
    set_ignored(signal, false);
    set_real_mask(!bit(signal));
    // SAFETY: with the default action, each of these ends the process.
    unsafe {
        let _ = sys::call(Sysno::tkill, [Id::Thread.get().into(), signal.into()]);
        // The first process of a namespace is immune to all but a real fault.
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

/// Null in every process but the first.
static ARRIVALS: AtomicPtr<Control> = AtomicPtr::new(core::ptr::null_mut());

/// Chooses where [`note_arrival`] writes, if anywhere.
pub fn note_arrivals_in(control: Option<&'static Control>) {
    ARRIVALS.store(control.map_or(core::ptr::null(), core::ptr::from_ref).cast_mut(), Relaxed);
}

/// Tells the supervisor that a signal has reached the first process, so it need not pass it on.
pub fn note_arrival(signal: u32) {
    // SAFETY: the pointer is null, or came from a static reference.
    let control = unsafe { ARRIVALS.load(Relaxed).as_ref() };
    if let Some(slot) = control.and_then(|it| it.signalled_at.get(signal as usize)) {
        slot.store(cycles(), Relaxed);
    }
}
