//! What one guest thread has of its own. The kernel would keep most of it; we must, since the
//! kernel's thread runs our code.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{RefCell, RefMut};
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::SignalInfo;
use pinball_engine::sys::{self, Errno};
use pinball_format::event;
use pinball_guest::{GuestAddr, Registers};
use pinball_link::Rseq;

use super::descriptors::DescriptorTable;
use super::links::Link;
use super::seccomp::Filters;
use super::suspended::Suspended;
use crate::host::mailbox::Mailbox;
use crate::memory::alias::Reservation;
use crate::memory::robust::RobustList;

pub struct Thread {
    pub id: event::Task,
    pub tid: u32,
    pub mailbox: &'static Mailbox,
    /// Its general and `xmm` registers while another thread is current.
    pub saved: (Registers, [u8; 256]),
    /// The guest's signal mask.
    pub mask: u64,
    /// The mask that a call which a signal has just interrupted had put in its place.
    pub temporary_mask: Option<u64>,
    /// Signals that are pending for the guest, and that the kernel cannot keep, since they are never
    /// blocked for real.
    pub held: Vec<SignalInfo>,
    pub alternate_stack: AlternateStack,
    /// The address given to `set_tid_address`.
    pub clear_tid: GuestAddr,
    /// The address given to `set_robust_list`.
    pub robust_head: GuestAddr,
    /// Its personality has `READ_IMPLIES_EXEC`.
    pub reads_imply_exec: bool,
    pub filters: Filters,
    /// It is in seccomp's strict mode.
    pub is_strict: bool,
    /// Its restartable sequences. The kernel knows of none, and we abort them ourselves.
    pub rseq: Option<Rseq>,
    /// The call that it stands before, after it has been taken out of it.
    pub suspended: Option<Suspended>,
    pub tracee: Option<Tracee>,
    /// It has called `sched_yield`, and is to give way to a thread that waits for a lane.
    pub has_yielded: bool,
    /// Our memory that the call in progress reads. It is kept here since a `vfork` child never
    /// returns from its `execve`, and its parent frees this.
    pub lent: Vec<Vec<u8>>,
    /// The same, for copies that must end at a page which cannot be read.
    pub lent_pages: Vec<Reservation>,
    table: Rc<RefCell<DescriptorTable>>,
}

impl Thread {
    pub fn new(id: event::Task, mailbox: &'static Mailbox, table: DescriptorTable) -> Self {
        Self::with_table(id, mailbox, Rc::new(table.into()))
    }

    fn with_table(
        id: event::Task,
        mailbox: &'static Mailbox,
        table: Rc<RefCell<DescriptorTable>>,
    ) -> Self {
        Self {
            id,
            tid: 0,
            mailbox,
            saved: (Registers::default(), [0; 256]),
            mask: 0,
            temporary_mask: None,
            held: Vec::new(),
            alternate_stack: AlternateStack::default(),
            clear_tid: GuestAddr::NULL,
            robust_head: GuestAddr::NULL,
            reads_imply_exec: false,
            filters: Filters::default(),
            is_strict: false,
            rseq: None,
            suspended: None,
            tracee: None,
            has_yielded: false,
            lent: Vec::new(),
            lent_pages: Vec::new(),
            table,
        }
    }

    /// A new thread with this one's mask and filters, that shares its descriptors.
    pub fn sibling(&self, id: event::Task, mailbox: &'static Mailbox) -> Self {
        Self {
            mask: self.mask,
            reads_imply_exec: self.reads_imply_exec,
            filters: self.filters.clone(),
            ..Self::with_table(id, mailbox, Rc::clone(&self.table))
        }
    }

    /// Lets the signal handler find its saved registers. It must not move afterwards.
    pub fn publish_saved(&mut self) {
        self.mailbox.saved.store(&raw mut self.saved, Relaxed);
    }

    /// Its number in the pinball, and the kernel's id.
    #[inline]
    pub fn ids(&self) -> (event::Task, u32) {
        (self.id, self.tid)
    }

    #[inline]
    pub fn descriptors(&self) -> RefMut<'_, DescriptorTable> {
        self.table.borrow_mut()
    }

    /// Whether another task in this address space has the same table, or had it.
    pub fn shares_descriptors(&self) -> bool {
        Rc::strong_count(&self.table) > 1
    }

    /// Takes note that the kernel has given this thread a copy of its table of descriptors.
    pub fn note_unshared_descriptors(&mut self) {
        let copy = self.descriptors().unshared();
        self.table = Rc::new(copy.into());
    }

    #[inline]
    pub fn robust_list(&self) -> RobustList {
        RobustList { head: self.robust_head, mailbox: self.mailbox }
    }
}

/// What a thread has while another recorded one traces it.
#[derive(Clone, Copy)]
pub struct Tracee {
    pub link: &'static Link,
    /// The event to report for the child that it has just made, and the child's id.
    pub birth: Option<(u32, u32)>,
    /// The number of the call that it has just come back from.
    pub last_call: Option<u64>,
    /// Since its last stop, it has entered a signal's handler.
    pub has_entered_handler: bool,
    /// Its last stop was for a signal.
    pub has_shown_signal: bool,
    pub has_announced_exit: bool,
    /// The tracer has seen the call that a seccomp filter has passed to it.
    pub has_shown_call: bool,
}

impl Tracee {
    pub fn new(link: &'static Link) -> Self {
        Self {
            link,
            birth: None,
            last_call: None,
            has_entered_handler: false,
            has_shown_signal: false,
            has_announced_exit: false,
            has_shown_call: false,
        }
    }
}

/// The stack given to `sigaltstack`. With a size of 0 there is none.
#[derive(Clone, Copy, Default)]
pub struct AlternateStack {
    pub start: GuestAddr,
    pub size: u64,
    /// `SS_AUTODISARM`: it is removed while a handler runs.
    pub disarms: bool,
}

impl AlternateStack {
    const LEAST_SIZE: u64 = 2048;

    /// From a `stack_t`.
    pub fn from_words([start, flags, size]: [u64; 3]) -> sys::Result<Self> {
        let (start, disarms) = (GuestAddr(start), flags as u32 & k::SS_AUTODISARM != 0);
        match flags as u32 & !k::SS_AUTODISARM {
            k::SS_DISABLE => Ok(Self::default()),
            0 | k::SS_ONSTACK if size < Self::LEAST_SIZE => Err(Errno::ENOMEM),
            0 | k::SS_ONSTACK => Ok(Self { start, size, disarms }),
            _ => Err(Errno::EINVAL),
        }
    }

    /// The `stack_t` that a thread with this stack pointer is told.
    pub fn to_words(self, sp: GuestAddr) -> [u64; 3] {
        let state = if self.size == 0 { k::SS_DISABLE } else { u32::from(self.is_in_use(sp)) };
        [self.start.0, (state | if self.disarms { k::SS_AUTODISARM } else { 0 }).into(), self.size]
    }

    pub fn is_in_use(self, sp: GuestAddr) -> bool {
        !self.disarms && sp > self.start && sp - self.start <= self.size
    }

    pub fn top(self) -> GuestAddr {
        self.start.wrapping_add(self.size)
    }

    /// Does what `sigaltstack` does.
    pub fn set(&mut self, words: [u64; 3], sp: GuestAddr) -> sys::Result<()> {
        *self = if self.is_in_use(sp) { Err(Errno::EPERM) } else { Self::from_words(words) }?;
        Ok(())
    }
}
