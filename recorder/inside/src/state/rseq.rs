//! Restartable sequences. The kernel would write a thread's area at any moment, so it knows of none.
//! We know of every switch and signal, and do its part then.

use pinball_engine::sys;
use pinball_guest::GuestAddr;
use pinball_guest::registers::RIP;
use pinball_link::Rseq;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::host::ids;
use crate::memory::Guest;

/// The flag of the call that removes an area.
pub const UNREGISTER: u64 = 1;
/// The least size of an area, and its alignment.
pub const LEAST_SIZE: u32 = 32;
/// The part of an area that we keep up to date.
pub const FEATURE_SIZE: u32 = 28;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Area {
    cpu_at_start: u32,
    cpu: u32,
    section: [u32; 2],
    flags: u32,
    node: u32,
    /// A number that no other running thread has. In the log's order, only one runs at a time.
    concurrency_id: u32,
}

fn update(guest: &mut Guest, rseq: Rseq, [cpu_at_start, cpu, node]: [u32; 3]) -> sys::Result<()> {
    let old: Area = guest.get(GuestAddr(rseq.area))?;
    let new =
        Area { cpu_at_start, cpu, section: [0; 2], flags: old.flags, node, concurrency_id: 0 };
    if new == old { Ok(()) } else { guest.put(GuestAddr(rseq.area), &new) }
}

/// Aborts the sequence that the current thread is in, if any, and tells it which CPU it is on.
pub fn preempt(guest: &mut Guest, rseq: Rseq) -> sys::Result<()> {
    let rip = guest.registers().rip;
    let next = rseq.after_preemption(rip, |address| guest.peek_word(GuestAddr(address)));
    if next != rip {
        guest.set_register(RIP, next);
    }
    start(guest, rseq)
}

/// Aborts the sequence that the current thread is in, and returns whether there was one.
#[inline]
pub fn abort(guest: &mut Guest, rseq: Rseq) -> bool {
    let rip = guest.registers().rip;
    let is_inside =
        rseq.after_preemption(rip, |address| guest.peek_word(GuestAddr(address))) != rip;
    // The guest finds out for itself that its area has gone.
    is_inside && preempt(guest, rseq).is_ok()
}

/// Tells the current thread which CPU it is on.
pub fn start(guest: &mut Guest, rseq: Rseq) -> sys::Result<()> {
    let [cpu, node] = ids::cpu_and_node();
    update(guest, rseq, [cpu, cpu, node])
}

/// Does what [`preempt`] does, if the thread has moved to another CPU.
pub fn follow_migration(guest: &mut Guest, rseq: Rseq) {
    let told = guest.peek_word(GuestAddr(rseq.area)).map(|both| (both >> 32) as u32);
    if told != Some(ids::cpu_and_node()[0]) {
        // The guest finds out for itself that its area has gone.
        let _ = preempt(guest, rseq);
    }
}

/// Marks an area as no longer in use.
pub fn abandon(guest: &mut Guest, rseq: Rseq) -> sys::Result<()> {
    update(guest, rseq, [0, u32::MAX, 0])
}
