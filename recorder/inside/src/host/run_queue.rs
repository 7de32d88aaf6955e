//! The thread whose turn it is, and the queue of those that wait for one.
//!
//! Both change only under a spin lock. The lock holds the mailbox of the thread that took it, so
//! that it can be broken if that thread is killed. In every method, `me` is the calling thread.
//!
//! Waiting threads wake now and then. They pass the turn on for a holder that has been killed, or
//! that has lent it for a call which then takes long.

use core::ptr::{self, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use pinball_engine::sys::{self, Errno};

use super::clock::cycles;
use super::futex;
use super::mailbox::Mailbox;

type Thread = &'static Mailbox;

/// How long a thread sleeps for each that waits, so that all together look this often.
const PATIENCE_MS: u64 = 10;
const URGENT_PATIENCE_MS: u64 = 2;
/// How long a thread spins, if it does: about as long as it takes to wake one.
const SPIN_CYCLES: u64 = 1 << 16;
const LOCK_SPINS: u32 = 100;

/// The bits of a mailbox's `granted`.
const GRANTED: u32 = 1;
const SLEEPS: u32 = 2;

#[derive(Default)]
pub struct RunQueue {
    lock: AtomicPtr<Mailbox>,
    holder: AtomicPtr<Mailbox>,
    first: AtomicPtr<Mailbox>,
    last: AtomicPtr<Mailbox>,
    waiting: AtomicU32,
    /// The waiting threads that have just come back from a system call.
    urgent: AtomicU32,
    /// While the turn is lent, the time stamp from which others may take it. Otherwise 0.
    lent_until: AtomicU64,
    /// The turn has been taken from a thread that was killed.
    was_orphaned: AtomicBool,
    spins: AtomicBool,
}

fn pointer(thread: Thread) -> *mut Mailbox {
    ptr::from_ref(thread).cast_mut()
}

fn follow(link: &AtomicPtr<Mailbox>) -> Option<Thread> {
    // SAFETY: every link is null, or came from a static reference.
    unsafe { link.load(Relaxed).as_ref() }
}

fn is_granted(thread: Thread) -> bool {
    thread.granted.load(Acquire) & GRANTED != 0
}

fn sleep_unless_granted(me: Thread, milliseconds: Option<u64>) -> sys::Result {
    me.granted.fetch_or(SLEEPS, Relaxed);
    futex::wait(&me.granted, SLEEPS, milliseconds)
}

fn is_dead(thread: Thread) -> bool {
    thread.occupied.load(Acquire) == 0
}

impl RunQueue {
    fn locked<T>(&self, me: Thread, work: impl FnOnce() -> T) -> T {
        while self.lock.compare_exchange(null_mut(), pointer(me), Acquire, Relaxed).is_err() {
            let mut spins = (0..LOCK_SPINS).inspect(|_| core::hint::spin_loop());
            if spins.any(|_| self.lock.load(Relaxed).is_null()) {
                continue;
            }
            if let Some(dead) = follow(&self.lock).filter(|&it| is_dead(it)) {
                let _ = self.lock.compare_exchange(pointer(dead), null_mut(), Relaxed, Relaxed);
            }
            futex::yield_cpu();
        }
        let result = work();
        self.lock.store(null_mut(), Release);
        result
    }

    /// Gives the turn to the only thread of a new address space.
    pub fn reset(&self, me: Thread) {
        self.lock.store(null_mut(), Relaxed);
        self.holder.store(pointer(me), Relaxed);
        self.first.store(null_mut(), Relaxed);
        self.waiting.store(0, Relaxed);
        self.urgent.store(0, Relaxed);
    }

    #[inline]
    pub fn waiting(&self) -> u32 {
        self.waiting.load(Relaxed)
    }

    #[inline]
    pub fn set_spinning(&self, spins: bool) {
        self.spins.store(spins, Relaxed);
    }

    pub fn is_wanted_urgently(&self) -> bool {
        self.urgent.load(Relaxed) != 0
    }

    /// Gives a thread the turn if it is free, or else puts it in the queue. Returns which.
    pub fn request(&self, me: Thread, thread: Thread) -> bool {
        self.locked(me, || {
            let is_free = follow(&self.holder).is_none();
            // A new thread may be asleep already.
            thread.granted.fetch_and(SLEEPS * u32::from(!ptr::eq(thread, me)), Relaxed);
            thread.granted.fetch_or(is_free.into(), Relaxed);
            if is_free {
                self.holder.store(pointer(thread), Relaxed);
                return true;
            }
            thread.next.store(null_mut(), Relaxed);
            let end =
                follow(&self.first).and(follow(&self.last)).map_or(&self.first, |last| &last.next);
            end.store(pointer(thread), Relaxed);
            self.last.store(pointer(thread), Relaxed);
            self.waiting.fetch_add(1, Relaxed);
            false
        })
    }

    /// Sleeps until a request has been granted, for a thread that does not yet know its queue.
    pub fn wait_for_first_turn(me: Thread) {
        while !is_granted(me) {
            let _ = sleep_unless_granted(me, None);
        }
    }

    /// Sleeps until a request has been granted.
    pub fn wait(&self, me: Thread) {
        self.wait_with(me, PATIENCE_MS);
    }

    fn wait_with(&self, me: Thread, patience: u64) {
        let began = cycles();
        while self.spins.load(Relaxed)
            && !is_granted(me)
            && cycles().wrapping_sub(began) < SPIN_CYCLES
        {
            core::hint::spin_loop();
        }
        while !is_granted(me) {
            let milliseconds = patience * u64::from(self.waiting().max(1));
            if sleep_unless_granted(me, Some(milliseconds)) == Err(Errno::ETIMEDOUT) {
                self.rescue(me);
            }
        }
    }

    /// Passes the turn on if its holder cannot.
    #[cold]
    fn rescue(&self, me: Thread) {
        let until = self.lent_until.load(Relaxed);
        let take_loan =
            |until| self.lent_until.compare_exchange(until, 0, Acquire, Relaxed).is_ok();
        let Some(holder) = follow(&self.holder) else { return };
        if until != 0 {
            if until <= cycles() && take_loan(until) {
                self.pass(me, 0);
            }
        } else if is_dead(holder) {
            // Another waiter may have seen the same.
            let is_mine = self.locked(me, || {
                let taken =
                    self.holder.compare_exchange(pointer(holder), pointer(me), Relaxed, Relaxed);
                taken.inspect(|_| _ = self.remove(|each| ptr::eq(each, me))).is_ok()
            });
            self.was_orphaned.fetch_or(is_mine, Relaxed);
            me.granted.fetch_or(is_mine.into(), Relaxed);
        }
    }

    /// Whether the turn has been taken from a killed thread since the last call.
    #[inline]
    pub fn take_orphaned(&self) -> bool {
        self.was_orphaned.load(Relaxed) && self.was_orphaned.swap(false, Relaxed)
    }

    /// Runs `work` with the turn, which others may take after `patience` cycles.
    #[inline]
    pub fn lend<R>(&self, me: Thread, patience: u64, work: impl FnOnce() -> R) -> R {
        let until = cycles() + patience;
        self.lent_until.store(until, Release);
        let result = work();
        if self.lent_until.compare_exchange(until, 0, Relaxed, Relaxed).is_err() {
            self.take_urgently(me);
        }
        result
    }

    /// Requests the turn and waits for it, and asks the holder to cut its time slice short.
    pub fn take_urgently(&self, me: Thread) {
        if !self.request(me, me) {
            self.urgent.fetch_add(1, Relaxed);
            self.wait_with(me, URGENT_PATIENCE_MS);
            self.urgent.fetch_sub(1, Relaxed);
        }
    }

    /// Takes the first thread for which `is_it` holds out of the queue.
    fn remove(&self, mut is_it: impl FnMut(Thread) -> bool) -> Option<Thread> {
        let (mut before, mut found) = (None::<Thread>, follow(&self.first)?);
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

    /// Forgets a thread that was killed while it waited.
    pub fn forget(&self, me: Thread, gone: Thread) {
        self.locked(me, || self.remove(|each| ptr::eq(each, gone)));
    }

    /// Forgets a thread that has gone, perhaps by `SIGKILL`. If it had the turn, the caller now has
    /// it, and this returns true.
    pub fn inherit(&self, me: Thread, gone: Thread) -> bool {
        let _ = self.lock.compare_exchange(pointer(gone), null_mut(), Relaxed, Relaxed);
        self.locked(me, || {
            self.remove(|each| ptr::eq(each, gone));
            // It may have chosen the next holder, and not yet woken it.
            follow(&self.holder).inspect(|holder| futex::wake_one(sys::input(&holder.granted)));
            self.holder.compare_exchange(pointer(gone), pointer(me), Relaxed, Relaxed).is_ok()
        })
    }

    /// Hands the turn to the thread at `place` in the queue, modulo its length, or frees the turn.
    pub fn pass(&self, me: Thread, place: u32) {
        let sleeper = self.locked(me, || {
            let mut places = (0..=place % self.waiting().max(1)).rev();
            let next = self.remove(|_| places.next() == Some(0));
            self.holder.store(next.map_or(null_mut(), pointer), Relaxed);
            next.filter(|next| next.granted.swap(GRANTED, Release) & SLEEPS != 0)
        });
        sleeper.inspect(|next| futex::wake_one(sys::input(&next.granted)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn threads(count: usize) -> Vec<Thread> {
        let alive = |_| Mailbox::default();
        let all: Vec<Thread> = (0..count).map(alive).map(|it| &*Box::leak(Box::new(it))).collect();
        all.iter().for_each(|thread| thread.occupied.store(1, Relaxed));
        all
    }

    proptest! {
        #[test]
        fn the_turn_goes_to_the_thread_at_the_chosen_place(places in prop::collection::vec(0..20u32, 1..50)) {
            let (queue, mut waiting) = (RunQueue::default(), threads(6));
            let mut holder = waiting.remove(0);
            queue.reset(holder);
            waiting.iter().for_each(|thread| assert!(!queue.request(holder, thread)));
            for place in places {
                queue.request(holder, holder);
                waiting.push(holder);
                queue.pass(holder, place);
                holder = waiting.remove(place as usize % waiting.len());
                assert_eq!((holder.granted.load(Relaxed), queue.waiting()), (1, 5));
                assert!(waiting.iter().all(|thread| thread.granted.load(Relaxed) == 0));
            }
        }
    }

    #[test]
    fn a_thread_that_is_killed_with_the_lock_and_the_turn_blocks_nobody() {
        let (queue, all) = (RunQueue::default(), threads(3));
        queue.reset(all[0]);
        queue.request(all[1], all[1]);
        queue.lock.store(pointer(all[0]), Relaxed);
        assert!(queue.inherit(all[2], all[0]));
        queue.pass(all[2], 0);
        assert_eq!((all[1].granted.load(Relaxed), queue.waiting()), (1, 0));
    }

    #[test]
    fn a_waiting_thread_finds_out_by_itself_that_the_holder_was_killed() {
        let (queue, all) = (RunQueue::default(), threads(2));
        queue.reset(all[0]);
        queue.request(all[1], all[1]);
        queue.lock.store(pointer(all[0]), Relaxed);
        all[0].occupied.store(0, Relaxed);
        queue.wait(all[1]);
        assert!(queue.take_orphaned() && !queue.take_orphaned());
        assert_eq!((queue.holder.load(Relaxed), queue.waiting()), (pointer(all[1]), 0));
    }

    #[test]
    fn a_lent_turn_goes_to_another_thread_while_the_call_waits_for_that() {
        let (queue, all) = (RunQueue::default(), threads(2));
        queue.reset(all[0]);
        queue.request(all[1], all[1]);
        queue.lend(all[0], 1, || {
            queue.wait(all[1]);
            queue.pass(all[1], 0);
        });
        assert_eq!(queue.holder.load(Relaxed), pointer(all[0]));
    }
}
