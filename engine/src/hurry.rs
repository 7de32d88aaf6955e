//! Ends a run early, from a signal handler, by taking away the rest of its budget. Without this a
//! signal would wait for ever behind a loop of few and slow instructions, such as `rep stosb`.

use core::slice::from_raw_parts;
use core::sync::atomic::Ordering::Relaxed;

use crate::cache::{Fragment, Site};
use crate::emit::{Host, Reg};
use crate::fault::{LOW_AREA, UserContext};
use crate::layout::low;
use crate::switch::Context;
use crate::translate::Detour;

/// Makes translated code, if that is what a signal has interrupted, stop at its next budget test
/// with [`Stop::Limit`](crate::Stop::Limit). Where the counter is on the move, it does nothing.
pub fn hurry(interrupted: &mut UserContext) {
    let area = LOW_AREA.load(Relaxed);
    if area == 0 || !(area + low::CODE.start..area + low::CODE.end).contains(&interrupted.rip) {
        return;
    }
    // SAFETY: this thread is running translated code, so it has lent that code the context, with
    // the lengths of the two tables, and nothing is changing them.
    let (context, sites, fragments) = unsafe {
        let context = &mut *((area + low::CONTEXT) as *mut Context);
        let sites = from_raw_parts((area + low::SITES.start) as *const Site, context.sites);
        let fragments = (area + low::FRAGMENTS.start) as *const Fragment;
        let fragments = from_raw_parts(fragments, context.fragments);
        (context, sites, fragments)
    };
    let Some(counter) = counter_at(interrupted.rip as Host, sites, fragments) else { return };
    let slots = UserContext::GENERAL_ORDER.iter().zip(&mut interrupted.general);
    for (_, value) in slots.filter(|&(&number, _)| number == usize::from(counter)) {
        if (*value as i64) < 0 {
            context.forfeited = core::mem::take(value).wrapping_neg();
        }
    }
}

/// The register that holds the counter at any host instruction. A move is always followed by a
/// site, so it stays put between two sites of one fragment that agree.
fn counter_at(host: Host, sites: &[Site], fragments: &[Fragment]) -> Option<Reg> {
    let next = sites.partition_point(|site| site.host <= host);
    let before = sites.get(next.checked_sub(1)?)?;
    let (state, detour) = before.unpack();
    let fragment_of = |site: &Site| fragments.partition_point(|each| each.host <= site.host);
    let agrees = |after: &Site| {
        after.unpack().0.counter() == state.counter() && fragment_of(after) == fragment_of(before)
    };
    let is_known = before.host == host || sites.get(next).is_some_and(agrees);
    (is_known && detour != Detour::Spilled(state.counter())).then_some(state.counter())
}
