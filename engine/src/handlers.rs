//! What the caller's signal handlers must ask of the engine: to take over a fault of translated
//! code, to end a run early, and to say where the guest is.
//!
//! A handler has no reference to the engine's parts, so these functions find the context and the
//! cache's tables by their fixed addresses. They touch them only while translated code is running.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pinball_guest::registers::flags;
use pinball_guest::{Count, GuestAddr, PAGE};

use crate::cache::{Fixup, Fragment, Site, View};
use crate::context::{Context, FAULTED};
use crate::emit::{Host, Reg};
use crate::fault::{Fault, SYNCHRONOUS, SignalInfo, UserContext};
use crate::lanes::Signals;
use crate::layout::{lane, low};
use crate::memory::copy_routine;
use crate::shared_access;

/// Where the low area starts, once there is an engine.
pub(crate) static LOW_AREA: AtomicU64 = AtomicU64::new(0);

/// Where the area of the first lane starts, once one is open.
pub(crate) static LANE_AREAS: AtomicU64 = AtomicU64::new(0);

/// The area of the lane that the calling thread is running.
fn current_lane() -> Option<u64> {
    let first = Some(LANE_AREAS.load(Relaxed)).filter(|&first| first != 0)?;
    let base: u64;
    // SAFETY: lanes open only on a host that has this instruction.
    unsafe { core::arch::asm!("rdgsbase {}", out(reg) base, options(nostack, nomem)) };
    let offset = base.wrapping_sub(first + lane::GS_BASE);
    (offset < lane::MOST * lane::SIZE && offset.is_multiple_of(lane::SIZE)).then(|| first + offset)
}

fn is_translated(area: u64, rip: u64) -> bool {
    (area + low::CODE.start..area + low::CODE.end).contains(&rip)
}

/// Deals with a signal if it is a fault of translated code or of one of our copies, and says so.
/// The handler of every [`SYNCHRONOUS`] signal must ask here first.
///
/// # Safety
/// The arguments must be those that the kernel gave to the running signal handler.
pub unsafe fn intercept_fault(info: &SignalInfo, interrupted: &mut UserContext) -> bool {
    if info.code <= 0 || !SYNCHRONOUS.contains(&info.signal) {
        return false;
    }
    if copy_routine().contains(&interrupted.rip) {
        interrupted.rip = copy_routine().end;
        return true;
    }
    if let Some(next) = shared_access::way_out(interrupted.rip) {
        interrupted.rip = next;
        return true;
    }
    let area = LOW_AREA.load(Relaxed);
    // A return through an empty slot of the shadow stack arrives at address 0.
    if area == 0 || !(is_translated(area, interrupted.rip) || interrupted.rip < PAGE) {
        return false;
    }
    let context = current_lane().map_or(area + low::CONTEXT, |area| area + lane::CONTEXT);
    // SAFETY: this thread runs translated code, and has lent it that context.
    let context = unsafe { &mut *(context as *mut Context) };
    let SignalInfo { signal, code, fields: [address, ..], .. } = *info;
    let UserContext { trap, error, rip, .. } = *interrupted;
    context.fault = Fault { signal, code, address: GuestAddr(address), trap, error };
    context.fault_host = rip;
    context.exit = FAULTED;
    interrupted.rip = context.shared.leave;
    true
}

/// Makes translated code, if that is what a signal has interrupted, stop at its next budget test
/// with [`Stop::Limit`](crate::Stop::Limit), by taking away the rest of its budget. Without this a
/// signal could wait for ever behind a loop of few and slow instructions, such as `rep stosb`.
///
/// It does nothing in the few instructions that move the counter to another register.
///
/// # Safety
/// `interrupted` must be what the kernel gave to the running signal handler.
pub unsafe fn preempt(interrupted: &mut UserContext) {
    if let Some(area) = current_lane() {
        // SAFETY: a lane that runs is mapped.
        return unsafe { Signals::of(area) }.ask_to_stop();
    }
    // SAFETY: the caller's promise.
    let Some((context, sites, fragments)) = (unsafe { lent_state(interrupted) }) else { return };
    let is_in_routine = shared_access::is_in_open(interrupted.rip);
    let host = if is_in_routine { context.shared.return_address } else { interrupted.rip };
    let Some(counter) = counter_at(host as Host, sites, fragments) else { return };
    let slots = UserContext::GENERAL_ORDER.iter().zip(&mut interrupted.general);
    for (_, value) in slots.filter(|&(&number, _)| number == usize::from(counter)) {
        if (*value as i64) < 0 {
            context.forfeited = core::mem::take(value).wrapping_neg();
        }
    }
}

/// About where the guest is, if a signal has interrupted translated code: the last instruction that
/// has a site, and the count there unless the counter is moving to another register.
///
/// # Safety
/// `interrupted` must be what the kernel gave to the running signal handler.
pub unsafe fn locate(interrupted: &UserContext) -> Option<(GuestAddr, Option<Count>)> {
    /// A register with such a value is the counter, and hardly the guest's own.
    const COUNTER_VALUES: core::ops::Range<i64> = -(1 << 31)..-256;
    // SAFETY: the caller's promise.
    let (context, sites, fragments) = unsafe { lent_state(interrupted) }?;
    let host = interrupted.rip as Host;
    let index = fragments.partition_point(|it| it.host <= host).checked_sub(1)?;
    let (fragment, end) = (fragments[index], fragments.get(index + 1).map(|next| next.host));
    let own = fragment.host..end.unwrap_or(Host::MAX);
    let (before, after) = sites.split_at(sites.partition_point(|site| site.host <= host));
    let Some(site) =
        before.last().into_iter().chain(after.first()).find(|it| own.contains(&it.host))
    else {
        return Some((fragment.pc, None));
    };
    let counter = usize::from(site.unpack().0.counter());
    let slot = UserContext::GENERAL_ORDER.iter().position(|&number| number == counter)?;
    let value = Some(interrupted.general[slot] as i64).filter(|it| COUNTER_VALUES.contains(it));
    let count = value.map(|it| context.origin.wrapping_add_signed(it + i64::from(site.pending)));
    Some((fragment.pc.page_start() + u64::from(site.offset), count.map(Count)))
}

/// Whether the signal came while the kernel was serving a page fault of translated code.
///
/// # Safety
/// `interrupted` must be what the kernel gave to the running signal handler, and [`locate`] must
/// have found it in translated code.
pub unsafe fn is_in_page_fault(interrupted: &UserContext) -> bool {
    // SAFETY: translated code is readable, and a jump of five bytes or an exit follows each instruction.
    let code = unsafe { (interrupted.rip as *const [u8; 3]).read() };
    // A `rep` instruction has the flag between its repetitions as well.
    let is_repeated =
        matches!(code, [0xf2 | 0xf3, 0xa4..=0xaf, _] | [0xf2 | 0xf3, 0x48, 0xa4..=0xaf]);
    interrupted.rflags & flags::RESUME != 0 && !is_repeated
}

/// The context and the cache's tables, if a signal has interrupted translated code.
///
/// # Safety
/// `interrupted` must be what the kernel gave to the running signal handler, which must not keep
/// the result.
unsafe fn lent_state<'a>(
    interrupted: &UserContext,
) -> Option<(&'a mut Context, &'a [Site], &'a [Fragment])> {
    let area = LOW_AREA.load(Relaxed);
    let rip = interrupted.rip;
    if area == 0 || !(is_translated(area, rip) || shared_access::is_in_open(rip)) {
        return None;
    }
    // SAFETY: this thread is running translated code, so it has lent that code the context, and
    // nothing is flushing the cache.
    unsafe {
        let View { sites, fragments } = View::published(area);
        Some((&mut *((area + low::CONTEXT) as *mut Context), sites, fragments))
    }
}

/// The register that holds the counter at any host instruction. A move is always followed by a
/// site, so it stays put between two sites of one fragment that agree.
fn counter_at(host: Host, sites: &[Site], fragments: &[Fragment]) -> Option<Reg> {
    let next = sites.partition_point(|site| site.host <= host);
    let before = sites.get(next.checked_sub(1)?)?;
    let (state, fixup) = before.unpack();
    let fragment_of = |site: &Site| fragments.partition_point(|each| each.host <= site.host);
    let agrees = |after: &Site| {
        after.unpack().0.counter() == state.counter() && fragment_of(after) == fragment_of(before)
    };
    let is_known = before.host == host || sites.get(next).is_some_and(agrees);
    (is_known && fixup != Fixup::Spilled(state.counter())).then_some(state.counter())
}
