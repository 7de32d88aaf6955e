//! A running thread together with the state of its address space, and the switch between threads.
//!
//! Whenever a [`Task`] can be used, it is that thread's turn, the CPU holds its registers, and
//! `space.process` is its process.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Acquire;

use pinball_engine::layout::Layout;
use pinball_format::event::{self, Kind};
use pinball_guest::{Count, GuestAddr};
use pinball_link::Settings;

use super::lanes::LanePool;
use super::links::Party;
use super::process::Process;
use super::races::RaceFinder;
use super::rseq;
use super::schedule::Schedule;
use super::slow_paths::SlowPaths;
use super::thread::Thread;
use super::translations::SharedTranslations;
use crate::async_io::AsyncIo;
use crate::host::card::Card;
use crate::host::clock::VdsoClock;
use crate::host::hidden;
use crate::host::ids::Id;
use crate::host::mailbox::Mailbox;
use crate::host::stacks::Stacks;
use crate::host::turn::TurnGuard;
use crate::host::xsave::HostXsave;
use crate::memory::{Guest, dump};
use crate::range::RangeRecorder;

/// Where the first stack holds what `/proc/self` must show, since the kernel's copy is the image's.
pub struct Appearance {
    pub arguments: Range<GuestAddr>,
    pub environment: Range<GuestAddr>,
    pub auxiliary: Vec<u8>,
}

/// A child that borrows this memory while its parent runs on.
pub struct Sharer {
    pub id: event::Task,
    pub mailbox: &'static Mailbox,
    /// It has logged its end.
    pub has_ended: bool,
    /// It is executing a program.
    pub is_leaving: bool,
}

/// What all tasks of an address space share.
pub struct AddressSpace {
    pub guest: Guest,
    pub async_io: AsyncIo,
    pub range: RangeRecorder,
    pub schedule: Schedule,
    pub lanes: LanePool,
    /// `Some` once a chaotic run has threads.
    pub race_finder: Option<RaceFinder>,
    pub stacks: Stacks,
    pub translations: SharedTranslations,
    pub slow_paths: SlowPaths,
    /// The current task, and its process.
    pub current: event::Task,
    pub process: Box<Process>,
    /// The other processes that use this memory.
    pub others: Vec<Process>,
    pub sharers: Vec<Sharer>,
    /// The process whose stream this is has ended or executed a program. Those that borrow its
    /// memory go on without a log.
    pub is_orphaned: bool,
    pub current_mailbox: &'static Mailbox,
    /// Each thread that we have started, to be freed when its mailbox says that it has gone.
    pub spawned: Vec<(&'static Mailbox, NonNull<Thread>)>,
    /// The part of its card that does not change.
    pub card: Card,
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

    /// Whether threads now run on lanes. They take turns with a child that borrows their memory.
    #[inline]
    pub fn uses_lanes(&self) -> bool {
        self.lanes.is_open() && self.guest.tasks > 1 && self.others.is_empty()
    }

    pub fn log_death(&mut self, task: event::Task) {
        self.guest.log_event(Kind::Death(task));
        self.guest.tasks -= 1;
        self.range.forget(task);
    }

    /// Logs the end of each sharer that has gone.
    pub fn reap_sharers(&mut self) {
        let has_gone = |it: &mut Sharer| it.has_ended || it.mailbox.occupied.load(Acquire) == 0;
        for Sharer { id, .. } in Vec::from_iter(self.sharers.extract_if(.., has_gone)) {
            self.log_death(id);
            self.others.retain(|process| process.number != id.process);
        }
    }

    /// Brings both sides of each `io_uring` up to date.
    #[inline]
    pub fn exchange_with_rings(&mut self) {
        if !self.async_io.rings.is_empty() && self.async_io.exchange(&mut self.guest) {
            self.schedule.note_signal(self.guest.count());
        }
    }

    /// Tells other processes how this one is. See [`Card`].
    #[inline]
    pub fn publish_card(&self) {
        if !self.process.borrows_memory {
            let Process { caught, ignored, .. } = *self.process;
            Card { size: self.guest.map.size_in_use(), caught, ignored, ..self.card }.publish();
        }
    }

    /// The current task, if it is a sharer.
    pub fn current_sharer(&mut self) -> Option<&mut Sharer> {
        self.sharers.iter_mut().find(|sharer| sharer.id == self.current)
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
        self.space.lanes.offer_vacancy();
        let mailbox = self.thread.mailbox;
        // SAFETY: the caller's promise.
        unsafe { self.wait_without_turn(|| mailbox.blocked_in(work)) }
    }

    /// The same, with no other thread woken to use a lane.
    ///
    /// # Safety
    /// `work` must not use the heap.
    #[inline]
    pub unsafe fn wait_without_turn<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let place = self.end_turn();
        // SAFETY: the caller's promise.
        let result = unsafe { self.space.unlocked(place, work) };
        self.begin_turn();
        result
    }

    /// Does something that seldom blocks. If it does, other threads run after a moment.
    ///
    /// # Safety
    /// `work` must not use the heap.
    #[inline]
    pub unsafe fn with_turn_lent<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let mailbox = self.thread.mailbox;
        let work = || mailbox.blocked_in(work);
        if self.space.guest.tasks == 1 {
            return work();
        } else if self.space.uses_lanes() {
            // SAFETY: the caller's promise. Waiting threads find the vacancy if it takes long.
            return unsafe { self.wait_without_turn(work) };
        }
        self.save();
        let patience = self.space.schedule.patience();
        // SAFETY: the caller's promise.
        let result = unsafe { self.space.lent(patience, work) };
        self.begin_turn();
        result
    }

    /// Keeps signals from this thread, until its mask is set again. Returns false if one has come.
    ///
    /// Those that would be dropped stay open. Blocked, they would interrupt another thread's call.
    pub fn hold_off_signals(&self) -> bool {
        self.thread.mailbox.set_mask(self.thread.mask | !self.space.process.discarded())
    }

    /// This thread, as other recorded processes know it.
    pub fn party(&self) -> Party {
        Party { number: self.thread.id.process, pid: Id::Process.get(), tid: self.thread.tid }
    }

    /// Saves this thread's registers. Returns the place in the queue of the thread that runs next.
    pub fn end_turn(&mut self) -> u32 {
        self.save();
        self.space.schedule.pick()
    }

    fn save(&mut self) {
        let (thread, AddressSpace { guest, range, .. }) = (&mut *self.thread, &mut *self.space);
        thread.robust_list().publish_unshared(guest);
        thread.saved = (guest.machine.cpu.registers, *guest.machine.cpu.xmm());
        range.park(guest, thread.ids(), (guest.count(), &thread.saved.0));
    }

    /// Makes this thread the current one. The switch is logged only now, when it is known to be one.
    pub fn begin_turn(&mut self) {
        let is_switch = self.become_current();
        if is_switch {
            self.note_preemption();
        }
        if !self.space.sharers.is_empty() {
            self.space.reap_sharers();
        }
    }

    /// The part of that which touches no guest memory. Returns whether another task was current.
    pub fn become_current(&mut self) -> bool {
        let (id, was_orphaned) = (self.thread.id, self.space.take_orphaned());
        let space = &mut *self.space;
        if was_orphaned && space.is_orphaned {
            space.guest.log.channel.disconnect();
        }
        if was_orphaned && space.current_mailbox.occupied.load(Acquire) == 0 {
            self.begin_turn_after_kill();
        } else if space.current != id {
            let count = space.select_process(id.process);
            space.guest.log.switch(&space.guest.machine.cpu, id, count);
            self.load(count);
            return true;
        }
        false
    }

    /// The same after `SIGKILL` has ended the current task between two events. A replay takes it up
    /// to the first of them, and gets all that it may have stored since then as data.
    #[cold]
    pub fn begin_turn_after_kill(&mut self) {
        let (id, space) = (self.thread.id, &mut *self.space);
        let (count, guest) = (space.select_process(id.process), &mut space.guest);
        guest.log.switch_from_killed(&guest.machine.cpu, id, count);
        // It may have been in the middle of a translation, or of a step through shadowed memory.
        guest.machine.flush();
        for (pages, _) in guest.map.shadowed_parts(&GuestAddr::USER) {
            let _ = guest.machine.memory.set_hidden(&pages, true);
        }
        guest.machine.cpu.count = count;
        dump::log_writable(guest);
        self.load(count);
        self.note_preemption();
    }

    fn load(&mut self, count: Count) {
        let space = &mut *self.space;
        let cpu = &mut space.guest.machine.cpu;
        (space.current, cpu.count) = (self.thread.id, count);
        (cpu.registers, *cpu.xmm()) = self.thread.saved;
        cpu.change_host_thread();
        space.schedule.start_slice(count);
        space.current_mailbox = self.thread.mailbox;
        hidden::make_current(&self.thread.descriptors().hidden);
    }

    /// Must come when other threads have run, and before a signal's handler does.
    #[inline]
    pub fn note_preemption(&mut self) {
        if let Some(area) = self.thread.rseq {
            // The guest finds out for itself that its area has gone.
            let _ = rseq::preempt(self.guest(), area);
        }
    }
}
