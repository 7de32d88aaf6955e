//! A running thread together with the state of its address space, and the switch between threads.
//!
//! Whenever a [`Task`] can be used, it is that thread's turn, the CPU holds its registers, and
//! `space.process` is its process.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;

use pinball_engine::layout::Layout;
use pinball_format::event::{self, Kind};
use pinball_guest::registers::RIP;
use pinball_guest::{Count, GuestAddr};
use pinball_link::Settings;

use super::process::Process;
use super::schedule::Schedule;
use super::thread::Thread;
use super::translations::SharedTranslations;
use crate::host::clock::VdsoClock;
use crate::host::hidden;
use crate::host::mailbox::Mailbox;
use crate::host::stacks::Stacks;
use crate::host::turn::TurnGuard;
use crate::host::xsave::HostXsave;
use crate::memory::Guest;
use crate::range::RangeRecorder;

/// Where the first stack holds what `/proc/self` must show, since the kernel's copy is the image's.
pub struct Appearance {
    pub arguments: Range<GuestAddr>,
    pub environment: Range<GuestAddr>,
    pub auxiliary: Vec<u8>,
}

/// What all tasks of an address space share.
pub struct AddressSpace {
    pub guest: Guest,
    pub range: RangeRecorder,
    pub schedule: Schedule,
    pub stacks: Stacks,
    pub translations: SharedTranslations,
    /// The current task, and its process.
    pub current: event::Task,
    pub process: Box<Process>,
    /// The other processes that use this memory.
    pub others: Vec<Process>,
    /// Each thread that we have started, to be freed when its mailbox says that it has gone.
    pub spawned: Vec<(&'static Mailbox, NonNull<Thread>)>,
    pub settings: Settings,
    pub layout: Layout,
    pub clock: Option<VdsoClock>,
    /// `None` if the kernel loaded the program.
    pub appearance: Option<Appearance>,
    /// `Some` if signal frames must have this CPU's layout, since the kernel makes and reads them too.
    pub host_xsave: Option<HostXsave>,
    /// The loop that every thread runs.
    pub thread_main: fn(&mut Task) -> !,
}

impl AddressSpace {
    /// Makes a process the current one, and returns its count.
    fn select_process(&mut self, number: u32) -> Count {
        self.process.count = self.guest.count();
        if let Some(other) = self.others.iter_mut().find(|other| other.number == number) {
            core::mem::swap(other, &mut self.process);
        }
        self.process.count
    }

    pub fn log_death(&mut self, task: event::Task) {
        self.guest.log_event(Kind::Death(task));
        self.guest.tasks -= 1;
        self.range.forget(task);
    }
}

pub struct Task<'a> {
    pub thread: &'a mut Thread,
    pub space: TurnGuard<AddressSpace>,
}

impl Task<'_> {
    #[inline]
    pub fn guest(&mut self) -> &mut Guest {
        &mut self.space.guest
    }

    /// Lets a waiting thread run, if there is one.
    pub fn yield_turn(&mut self) {
        if self.space.waiting() == 0 {
            let count = self.space.guest.count();
            return self.space.schedule.start_slice(count);
        }
        self.abort_restartable_sequence();
        let place = self.end_turn();
        self.space.yield_to(place);
        self.begin_turn();
    }

    /// Does something that may block while other threads run.
    ///
    /// # Safety
    /// `work` must not use the heap.
    #[inline]
    pub unsafe fn without_turn<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let place = self.end_turn();
        // SAFETY: the caller's promise.
        let result = unsafe { self.space.unlocked(place, work) };
        self.begin_turn();
        result
    }

    /// Saves this thread's registers. Returns the place in the queue of the thread that runs next.
    pub fn end_turn(&mut self) -> u32 {
        let (thread, AddressSpace { guest, range, schedule, .. }) =
            (&mut *self.thread, &mut *self.space);
        thread.robust_list().publish_unshared(guest);
        thread.saved = (guest.machine.cpu.registers, *guest.machine.cpu.xmm());
        range.park(guest, thread.ids(), (guest.count(), &thread.saved.0));
        schedule.pick()
    }

    /// Makes this thread the current one. The switch is logged only now, when it is known to be one.
    pub fn begin_turn(&mut self) {
        let (id, space) = (self.thread.id, &mut *self.space);
        if space.current != id {
            let count = space.select_process(id.process);
            space.guest.log.switch(&space.guest.machine.cpu, id, count);
            self.load(count);
        }
    }

    /// The same after the current task was killed in the middle of its turn.
    pub fn begin_turn_after_kill(&mut self) {
        let (id, space) = (self.thread.id, &mut *self.space);
        let count = space.select_process(id.process);
        space.guest.log.switch_from_killed(&space.guest.machine.cpu, id, count);
        self.load(count);
    }

    fn load(&mut self, count: Count) {
        let space = &mut *self.space;
        let cpu = &mut space.guest.machine.cpu;
        (space.current, cpu.count) = (self.thread.id, count);
        (cpu.registers, *cpu.xmm()) = self.thread.saved;
        cpu.change_host_thread();
        space.schedule.start_slice(count);
        hidden::make_current(&self.thread.descriptors().hidden);
    }

    /// Must come before another thread or a signal's handler runs.
    #[inline]
    pub fn abort_restartable_sequence(&mut self) {
        let Some(rseq) = self.thread.rseq else { return };
        let guest = self.guest();
        let rip = guest.registers().rip;
        let next = rseq.after_preemption(rip, |address| guest.peek_word(GuestAddr(address)));
        if next != rip {
            guest.set_register(RIP, next);
        }
    }
}
