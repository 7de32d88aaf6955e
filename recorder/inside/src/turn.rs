//! The right to run guest code and to touch the recorder. One thread of an address space has it at
//! a time, and hands it to a thread that it names.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use pinball_engine::sys::{self, Sysno};

use crate::kernel;
use crate::mailbox::Mailbox;

pub static TURN: Turn = Turn {
    locked: AtomicBool::new(false),
    holder: AtomicPtr::new(null_mut()),
    first: AtomicPtr::new(null_mut()),
    last: AtomicPtr::new(null_mut()),
    waiting: AtomicU32::new(0),
    urgent: AtomicU32::new(0),
};

/// The holder and the queue. Both change only under the lock.
pub struct Turn {
    locked: AtomicBool,
    holder: AtomicPtr<Mailbox>,
    first: AtomicPtr<Mailbox>,
    last: AtomicPtr<Mailbox>,
    waiting: AtomicU32,
    /// Threads that have come back from a call and not yet had their turn.
    urgent: AtomicU32,
}

fn pointer(mailbox: &Mailbox) -> *mut Mailbox {
    core::ptr::from_ref(mailbox).cast_mut()
}

fn follow(link: &AtomicPtr<Mailbox>) -> Option<&'static Mailbox> {
    // SAFETY: a mailbox is never unmapped.
    unsafe { link.load(Relaxed).as_ref() }
}

impl Turn {
    fn with_lock<T>(&self, work: impl FnOnce() -> T) -> T {
        while self.locked.swap(true, Acquire) {
            let _ = kernel::plain(Sysno::sched_yield, []);
        }
        let result = work();
        self.locked.store(false, Release);
        result
    }

    /// For the only thread of a new address space.
    pub fn reset(&self, holder: &Mailbox) {
        self.locked.store(false, Relaxed);
        self.holder.store(pointer(holder), Relaxed);
        self.first.store(null_mut(), Relaxed);
        self.waiting.store(0, Relaxed);
        self.urgent.store(0, Relaxed);
    }

    #[inline]
    pub fn waiting(&self) -> u32 {
        self.waiting.load(Relaxed)
    }

    pub fn is_wanted_urgently(&self) -> bool {
        self.urgent.load(Relaxed) != 0
    }

    pub fn is_held_by(&self, mailbox: &Mailbox) -> bool {
        self.holder.load(Relaxed) == pointer(mailbox)
    }

    /// Takes the turn if it is free, or else joins the queue. Returns whether it was free.
    pub fn request(&self, mailbox: &Mailbox) -> bool {
        self.with_lock(|| {
            let is_free = follow(&self.holder).is_none();
            mailbox.granted.store(is_free.into(), Relaxed);
            if is_free {
                self.holder.store(pointer(mailbox), Relaxed);
                return true;
            }
            mailbox.next.store(null_mut(), Relaxed);
            let end =
                follow(&self.first).and(follow(&self.last)).map_or(&self.first, |last| &last.next);
            end.store(pointer(mailbox), Relaxed);
            self.last.store(pointer(mailbox), Relaxed);
            self.waiting.fetch_add(1, Relaxed);
            false
        })
    }

    /// Sleeps until a request has been granted.
    pub fn wait(&self, mailbox: &Mailbox) {
        while mailbox.granted.load(Acquire) == 0 {
            let _ = kernel::wait(&mailbox.granted, 0, None);
        }
    }

    /// Requests and waits, and asks the holder to hurry.
    pub fn take_urgently(&self, mailbox: &Mailbox) {
        if !self.request(mailbox) {
            self.urgent.fetch_add(1, Relaxed);
            self.wait(mailbox);
            self.urgent.fetch_sub(1, Relaxed);
        }
    }

    /// Takes a thread out of the queue: the one for which `is_it` first holds.
    fn remove(&self, mut is_it: impl FnMut(&Mailbox) -> bool) -> Option<&'static Mailbox> {
        let (mut before, mut found) = (None::<&Mailbox>, follow(&self.first)?);
        while !is_it(found) {
            (before, found) = (Some(found), follow(&found.next)?);
        }
        before.map_or(&self.first, |before| &before.next).store(found.next.load(Relaxed), Relaxed);
        if follow(&found.next).is_none() {
            self.last.store(before.map_or(null_mut(), pointer), Relaxed);
        }
        self.waiting.fetch_sub(1, Relaxed);
        Some(found)
    }

    /// Forgets a thread that died while it waited.
    pub fn withdraw(&self, mailbox: &Mailbox) {
        self.with_lock(|| self.remove(|each| core::ptr::eq(each, mailbox)));
    }

    /// Hands the turn to the thread at `place` in the queue, counted round, or frees it.
    pub fn pass(&self, place: u32) {
        let next = self.with_lock(|| {
            let mut places = (0..=place % self.waiting().max(1)).rev();
            let next = self.remove(|_| places.next() == Some(0));
            self.holder.store(next.map_or(null_mut(), pointer), Relaxed);
            next.inspect(|next| next.granted.store(1, Release))
        });
        next.inspect(|next| kernel::wake(sys::input(&next.granted)));
    }
}
