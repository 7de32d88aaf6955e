//! Makes a process that is about to dump core look like the program: its mappings, and the
//! registers of its threads.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::SignalInfo;
use pinball_engine::memory::copy_or_fault;
use pinball_engine::sys;
use pinball_guest::{GuestAddr, GuestRange};

use crate::host::ids::{Id, is_init};
use crate::host::mailbox::Mailbox;
use crate::host::signals::{DUMPING, bit, is_thread_of};
use crate::host::{core_dump, limits, procfs};
use crate::memory::{Backing, Guest};
use crate::state::Task;

/// `jmp .`
const STAY: [u8; 2] = [0xeb, 0xfe];

/// Ends the process, if the signal makes a core file and this is the only process in its memory.
/// The log must have ended.
pub fn dump_if_wanted(task: &mut Task, info: &SignalInfo) {
    let is_alone = !task.space.process.borrows_memory && task.space.others.is_empty();
    // The first process of a namespace dies only by a real fault.
    if bit(info.signal) & DUMPING == 0
        || !is_alone
        || is_init()
        || limits::get(k::RLIMIT_CORE)[0] == 0 && !procfs::pipes_core_files()
    {
        return;
    }
    task.end_turn();
    let (own, space) = (task.thread.mailbox, &mut *task.space);
    restore_mappings(&space.guest);
    for area in space.layout.areas() {
        // SAFETY: this changes no contents. It fails for the holes, and holds for the rest.
        let _ = unsafe { sys::advise(&area, k::MADV_DONTDUMP) };
    }
    let is_other = |it: &&Mailbox| {
        !core::ptr::eq(*it, own) && is_thread_of(Id::Process.get(), it.tid.load(Relaxed))
    };
    let others = space.stacks.occupied().filter(is_other);
    let others: Vec<_> = others.filter(|other| make_stay(&space.guest, other).is_some()).collect();
    // SAFETY: we keep the turn, so all threads have saved their registers. The others now stay put.
    unsafe { core_dump::dump(info, &others) };
}

/// Moves the real mappings to the guest's addresses, wherever the guest has no pages of its own.
fn restore_mappings(guest: &Guest) {
    for (range, mapping) in guest.map.overlapping(&GuestAddr::USER) {
        let (alias, has_own_pages) = match &mapping.backing {
            Backing::Snapshot(alias, view) => (alias, view.was_writable.get()),
            Backing::Shadowed(alias) => (alias, false),
            _ => continue,
        };
        for (part, area) in guest.machine.memory.areas(range) {
            if area.hidden || !has_own_pages {
                // SAFETY: neither is used again. After a failure the core file lacks that part.
                let _ = unsafe { sys::move_pages(alias.of_range(&part), part.start.0) };
            }
        }
    }
}

/// Puts a jump to itself where another thread stands, unless that would change a file.
fn make_stay(guest: &Guest, thread: &Mailbox) -> Option<()> {
    // SAFETY: it is null or points into the state of a live thread, and it is our turn.
    let (registers, _) = unsafe { thread.saved.load(Relaxed).as_ref() }?;
    let place = registers.pc().checked_span(STAY.len() as u64)?;
    let is_private = |at: GuestAddr| guest.map.get(at).is_some_and(|it| !it.is_shared);
    (is_private(place.start) && is_private(place.end - 1)).then_some(())?;
    // SAFETY: these are the guest's private pages, and it does not run again.
    unsafe {
        sys::protect(&place.pages().raw(), sys::READ_WRITE | k::PROT_EXEC).ok()?;
        copy_or_fault(place.start.0, sys::input(&STAY), STAY.len()).ok()
    }
}
