//! Robust mutexes.
//!
//! The kernel would mark a dead thread's mutexes at a moment of its own, so it never gets the guest's
//! list, and we walk that ourselves. For a process that is killed, the kernel has a list of ours with
//! the mutexes that other processes can see. Its nodes lie at a fixed distance from their aliases.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use pinball_engine::layout::pages_of;
use pinball_engine::sys::{self, Sysno};
use pinball_guest::{GuestAddr, PAGE};
use pinball_link::places::ALIASES;

use super::guest::Guest;
use crate::host::futex;
use crate::host::mailbox::Mailbox;

pub const HEAD_SIZE: u64 = 24;
const NODE_DISTANCE: u64 = ALIASES.end - ALIASES.start;
/// The lowest bit of a link marks a mutex with priority inheritance.
const INHERITS: u64 = 1;

/// One thread's list.
#[derive(Clone, Copy)]
pub struct RobustList {
    /// What the guest gave to `set_robust_list`.
    pub head: GuestAddr,
    /// It holds the head of our list.
    pub mailbox: &'static Mailbox,
}

impl RobustList {
    /// The word that is set while the thread takes or releases a mutex.
    #[inline]
    pub fn pending_word(self) -> Option<GuestAddr> {
        (self.head != GuestAddr::NULL).then(|| self.head.wrapping_add(16))
    }

    /// The futex word of each mutex on the guest's list, and of one that is about to be. Each keeps
    /// the bit [`INHERITS`].
    fn words(self, guest: &Guest) -> (Vec<u64>, Option<u64>) {
        let [Some(first), Some(offset), Some(pending)] =
            [0, 8, 16].map(|at| guest.peek_word(self.head.wrapping_add(at)))
        else {
            return (Vec::new(), None);
        };
        let word_of = |link: u64| Some(link.wrapping_add(offset)).filter(|word| word & 2 == 0);
        let listed: Vec<u64> = core::iter::successors(Some(first), |link| {
            guest.peek_word(GuestAddr(link & !INHERITS))
        })
        .take_while(|link| link & !INHERITS != self.head.0)
        .take(ROBUST_LIST_LIMIT as usize)
        .filter_map(word_of)
        .collect();
        let pending = word_of(pending).filter(|word| pending != 0 && !listed.contains(word));
        (listed, pending)
    }

    /// Tells the kernel of this thread's shared mutexes. One too many does no harm, since the kernel
    /// checks the owner. The node of a pending one is left alone: it may be on another thread's list.
    pub fn publish(self, guest: &mut Guest) {
        if self.head == GuestAddr::NULL {
            return;
        }
        self.register();
        let (head, (listed, pending)) = (&self.mailbox.robust, self.words(guest));
        let mut next = sys::input(head);
        for word in listed {
            if let Some(link) = link_to(guest, word)
                && map_node(guest, link & !INHERITS).is_ok()
            {
                // SAFETY: the node is in a page that `map_node` has mapped for the purpose.
                unsafe { ((link & !INHERITS) as *mut u64).write_unaligned(next) };
                next = link;
            }
        }
        head[0].store(next, Release);
        head[2].store(pending.and_then(|word| link_to(guest, word)).unwrap_or(0), Release);
    }

    /// Gives the kernel our list, once. Only its own thread can; after that, any can publish.
    #[inline]
    pub fn register(self) {
        let head = &self.mailbox.robust;
        if self.head != GuestAddr::NULL && head[0].load(Relaxed) == 0 {
            head[0].store(sys::input(head), Release);
            head[1].store(NODE_DISTANCE.wrapping_neg(), Release);
            // SAFETY: the list leads the kernel only to aliases, which stand for the guest's memory.
            let _ = unsafe { sys::call(Sysno::set_robust_list, [sys::input(head), HEAD_SIZE]) };
        }
    }

    /// Must come before this or another thread can fork: we do not see a thread take a mutex in
    /// memory that is not yet shared.
    #[inline]
    pub fn publish_unshared(self, guest: &mut Guest) {
        if guest.map.may_have_unshared() {
            self.publish(guest);
        }
    }

    /// Marks the private mutexes that thread `tid` holds as it exits. The kernel does the shared ones.
    pub fn abandon(self, guest: &mut Guest, tid: u32) {
        self.publish(guest);
        let (listed, pending) = self.words(guest);
        for word in listed.into_iter().chain(pending).map(|link| GuestAddr(link & !INHERITS)) {
            let is_private = guest.map.get(word).is_some_and(|it| !it.is_shadowed());
            if is_private && let Ok(value) = guest.get::<u32>(word) {
                if value & FUTEX_TID_MASK == tid {
                    let _ = guest.put(word, &(value & FUTEX_WAITERS | FUTEX_OWNER_DIED));
                }
                futex::wake_one(word.0);
            }
        }
    }
}

/// Must come before memory becomes shared, since a thread on a lane may have taken a mutex in it.
pub(super) fn publish_for_lanes(guest: &mut Guest) {
    guest.machine.memory.lanes.stop_all();
    for (head, mailbox) in guest.robust_lists_on_lanes.into_iter().flatten() {
        RobustList { head, mailbox }.publish(guest);
    }
}

/// The link to our node for a mutex, if the mutex is shared and there is room for its node.
fn link_to(guest: &Guest, word: u64) -> Option<u64> {
    let mapping = guest.map.get(GuestAddr(word & !INHERITS)).filter(|it| it.view().is_none())?;
    let real = mapping.alias()?.of(GuestAddr(word));
    guest.pool.first_room.contains(&real).then_some(real + NODE_DISTANCE)
}

fn map_node(guest: &mut Guest, node: u64) -> sys::Result<()> {
    for page in pages_of(&(node..node + 8)).step_by(PAGE as usize) {
        if !guest.robust_nodes.contains(&page) {
            // SAFETY: the room after the aliases is kept for nodes.
            unsafe { sys::map_over(&(page..page + PAGE), sys::READ_WRITE, sys::FRESH, None) }?;
            guest.robust_nodes.insert(page..page + PAGE);
        }
    }
    Ok(())
}
