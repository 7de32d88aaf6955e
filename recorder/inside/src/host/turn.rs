//! The turn: a mutex around all state of an address space, whose holder chooses the next holder.
//!
//! Only the thread whose turn it is touches that state or uses the heap; others may run on lanes. Each
//! method that gives the turn away borrows the guard mutably, so no reference to the state survives.

use alloc::boxed::Box;
use core::cell::UnsafeCell;
use core::convert::Infallible;
use core::ops::{Deref, DerefMut};

use super::mailbox::Mailbox;
use super::run_queue::RunQueue;

pub struct Turn<T> {
    queue: RunQueue,
    state: UnsafeCell<T>,
}

/// Proof that it is the calling thread's turn.
pub struct TurnGuard<T: 'static> {
    turn: &'static Turn<T>,
    me: &'static Mailbox,
}

impl<T> Turn<T> {
    /// Puts `state` under a new turn, which the calling thread has.
    pub fn start(state: T, me: &'static Mailbox) -> TurnGuard<T> {
        let turn = Box::leak(Box::new(Self { queue: RunQueue::default(), state: state.into() }));
        turn.queue.reset(me);
        TurnGuard { turn, me }
    }

    /// Waits for a new thread's first turn.
    ///
    /// # Safety
    /// `me` must be the calling thread's mailbox, for which no guard exists. The holder of the turn
    /// must [enqueue](TurnGuard::enqueue) it, now or later.
    pub unsafe fn join(&'static self, me: &'static Mailbox) -> TurnGuard<T> {
        self.queue.wait(me);
        TurnGuard { turn: self, me }
    }

    /// The same for a turn that may not exist yet. `find` is called only when it is this thread's.
    ///
    /// # Safety
    /// As for [`Self::join`].
    pub unsafe fn join_later(
        me: &'static Mailbox,
        find: impl FnOnce() -> &'static Self,
    ) -> TurnGuard<T> {
        RunQueue::wait_for_first_turn(me);
        TurnGuard { turn: find(), me }
    }
}

impl<T> TurnGuard<T> {
    /// For a new thread to [join](Turn::join).
    pub fn turn(&self) -> &'static Turn<T> {
        self.turn
    }

    /// How many threads wait for a turn.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.turn.queue.waiting()
    }

    /// Whether one of those has just come back from a system call.
    pub fn is_wanted_urgently(&self) -> bool {
        self.turn.queue.is_wanted_urgently()
    }

    /// Chooses whether a thread spins for a moment before it sleeps, which pays if turns are short.
    #[inline]
    pub fn spin_while_waiting(&self, spins: bool) {
        self.turn.queue.set_spinning(spins);
    }

    /// Puts a new thread in the queue.
    pub fn enqueue(&mut self, thread: &'static Mailbox) {
        self.turn.queue.request(self.me, thread);
    }

    /// Takes a thread that has been killed out of the queue.
    pub fn dequeue(&mut self, thread: &'static Mailbox) {
        self.turn.queue.forget(self.me, thread);
    }

    /// Lets the thread at `place` in the queue run, and waits for the next turn.
    pub fn yield_to(&mut self, place: u32) {
        let queue = &self.turn.queue;
        queue.request(self.me, self.me);
        queue.pass(self.me, place % (queue.waiting() - 1).max(1));
        queue.wait(self.me);
    }

    /// Does something that may block, while the thread at `place` in the queue runs.
    ///
    /// # Safety
    /// `work` must not use the heap, which has no lock.
    #[inline]
    pub unsafe fn unlocked<R>(&mut self, place: u32, work: impl FnOnce() -> R) -> R {
        self.turn.queue.pass(self.me, place);
        let result = work();
        self.turn.queue.take_urgently(self.me);
        result
    }

    /// Does something that seldom blocks. Other threads run only if it takes `patience` cycles.
    ///
    /// # Safety
    /// As for [`Self::unlocked`].
    #[inline]
    pub unsafe fn lent<R>(&mut self, patience: u64, work: impl FnOnce() -> R) -> R {
        self.turn.queue.lend(self.me, patience, work)
    }

    /// Whether, since the last call, a thread was killed while it had the turn.
    #[inline]
    pub fn take_orphaned(&mut self) -> bool {
        self.turn.queue.take_orphaned()
    }

    /// As [`Self::unlocked`], where `work` makes the task `child` and returns when that has gone.
    /// Also returns whether the child went during a turn of its own.
    ///
    /// # Safety
    /// As for [`Self::unlocked`]. After `work`, the child must not run in this address space.
    pub unsafe fn lend_to<R>(
        &mut self,
        child: &'static Mailbox,
        place: u32,
        work: impl FnOnce() -> R,
    ) -> (R, bool) {
        let queue = &self.turn.queue;
        queue.request(self.me, child);
        queue.pass(self.me, place);
        let result = work();
        let had_turn = queue.inherit(self.me, child);
        if !had_turn {
            queue.take_urgently(self.me);
        }
        (result, had_turn)
    }

    /// Gives the turn away for good.
    ///
    /// # Safety
    /// `end` must not use the heap.
    pub unsafe fn release(&mut self, place: u32, end: impl FnOnce() -> Infallible) -> ! {
        self.turn.queue.pass(self.me, place);
        match end() {}
    }

    /// Forgets all other threads.
    ///
    /// # Safety
    /// The caller must be the child of a `fork`, and have made no thread yet.
    pub unsafe fn reset_after_fork(&mut self) {
        self.turn.queue.reset(self.me);
    }
}

impl<T> Deref for TurnGuard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a guard that is not inside one of its own methods belongs to the turn's holder.
        unsafe { &*self.turn.state.get() }
    }
}

impl<T> DerefMut for TurnGuard<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and the guard is borrowed mutably.
        unsafe { &mut *self.turn.state.get() }
    }
}
