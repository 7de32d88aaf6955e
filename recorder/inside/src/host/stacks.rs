//! The stacks of our threads.
//!
//! Each thread has an aligned block: a stack for our code, above it one for the signal handler, and
//! a page for its [`Mailbox`]. A block that has been handed out is never unmapped.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::PAGE;
use pinball_link::places::{BLOCK, SIGNAL_STACK};

use super::mailbox::Mailbox;

/// The mailbox of the block that holds an address. Thread-local storage is the guest's, so this is
/// how a signal handler finds its thread.
///
/// # Safety
/// The address must lie in a block that is mapped, and stays so.
pub unsafe fn mailbox_around(address: u64) -> &'static Mailbox {
    // SAFETY: the caller's promise, and zeros are an empty mailbox.
    unsafe { &*(((address | (BLOCK - 1)) + 1 - PAGE) as *const Mailbox) }
}

/// The top of the stack for our code, in the block of a mailbox.
pub fn stack_top(mailbox: &Mailbox) -> u64 {
    sys::input(mailbox) - SIGNAL_STACK
}

/// Has the calling thread's signals handled on the block of a mailbox.
///
/// # Safety
/// The mailbox must top a block that no other thread runs on.
pub unsafe fn use_for_signals(mailbox: &'static Mailbox) {
    let stack = [stack_top(mailbox), 0, SIGNAL_STACK];
    // SAFETY: the caller's promise.
    let _ = unsafe { sys::call(Sysno::sigaltstack, [sys::input(&stack)]) };
}

/// Has the kernel say in a mailbox when the calling thread has left this address space.
pub fn clear_at_exit(mailbox: &'static Mailbox) {
    // SAFETY: the word is never freed, and may be cleared at any time.
    let _ = unsafe { sys::call(Sysno::set_tid_address, [sys::input(&mailbox.occupied)]) };
}

/// Hands out the blocks.
pub struct Stacks {
    first: u64,
    unused: Range<u64>,
    /// The mailboxes of threads that have exited.
    free: Vec<&'static Mailbox>,
}

impl Stacks {
    /// # Safety
    /// `room` must stay ours, and start at a multiple of the size of a block. Its first `count`
    /// blocks must be mapped, for threads that exist, and the rest be free.
    pub unsafe fn new(room: Range<u64>, count: usize) -> Self {
        let unused = room.start + count as u64 * BLOCK..room.end;
        let stacks = Self { first: room.start, unused, free: Vec::new() };
        stacks.all().for_each(|mailbox| mailbox.occupied.store(1, Relaxed));
        stacks
    }

    fn all(&self) -> impl Iterator<Item = &'static Mailbox> + use<> {
        let blocks = (self.first..self.unused.start).step_by(BLOCK as usize);
        // SAFETY: these blocks have been handed out.
        blocks.map(|block| unsafe { mailbox_around(block) })
    }

    /// The mailboxes of the threads that still use their blocks.
    pub fn occupied(&self) -> impl Iterator<Item = &'static Mailbox> + use<> {
        self.all().filter(|mailbox| mailbox.occupied.load(Acquire) != 0)
    }

    pub fn allocate(&mut self) -> sys::Result<&'static Mailbox> {
        let mailbox = match self.free.pop() {
            Some(mailbox) => mailbox,
            None if self.unused.is_empty() => return Err(Errno::EAGAIN),
            None => {
                let block = self.unused.start..self.unused.start + BLOCK;
                // SAFETY: the promise made to `new`.
                let mailbox = unsafe {
                    sys::map_over(&block, sys::READ_WRITE, sys::FRESH, None)?;
                    mailbox_around(block.start)
                };
                self.unused.start = block.end;
                mailbox
            }
        };
        while mailbox.take_signal().is_some() || mailbox.take_detach_request() {}
        mailbox.take_doorbell();
        mailbox.granted.store(0, Relaxed);
        mailbox.tid.store(0, Relaxed);
        mailbox.is_blocked.store(false, Relaxed);
        mailbox.robust.iter().for_each(|word| word.store(0, Relaxed));
        mailbox.occupied.store(1, Relaxed);
        Ok(mailbox)
    }

    /// Takes back the block of a thread that has exited.
    pub fn free(&mut self, mailbox: &'static Mailbox) {
        self.free.push(mailbox);
    }
}
