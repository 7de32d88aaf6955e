//! Moves a thread from the machine's CPU to a lane, runs it there without the lock, and takes it back.

use core::sync::atomic::Ordering::Relaxed;

use pinball_guest::registers::flags;
use pinball_guest::{Count, GuestAddr};

use super::exits::{self, Left, Next};
use super::{Dispatcher, LEAST_BUDGET, MOST_BUDGET};
use crate::cache::{Allocation, EntryKind, Miss, Mode};
use crate::context::Routines;
use crate::cpu::Cpu;
use crate::emit::Host;
use crate::handlers::LANE_AREAS;
use crate::lanes::Signals;
use crate::layout::lane;
use crate::memory::{Denied, READ};
use crate::stop::Stop;
use crate::sys;
use crate::translate::max_overshoot;

/// After this many misses at one instruction it runs under the lock, so that it cannot starve.
const MOST_MISSES: u32 = 4;

/// A CPU that runs beside others. See [`Lanes`](crate::Lanes).
pub struct Lane {
    number: usize,
    mode: Mode,
    cpu: Cpu,
    signals: &'static Signals,
    /// The low area, the routines for lanes, and the GS base of the machine's own CPU.
    machine: (u64, Routines, u64),
    /// Where the stretch begins, and its budget.
    entry: Option<((Host, Allocation), u64)>,
    left: Left,
    /// The cache's generation and its publications when the stretch began.
    cache_then: (u64, u64),
    /// An entry that suits the next stretch, if that begins there.
    linked: (GuestAddr, EntryKind),
    /// Misses since an instruction last completed.
    misses: u32,
}

/// What follows a stretch.
#[derive(Clone, Copy, PartialEq)]
pub enum LaneExit {
    /// The next can begin.
    Limit,
    /// The same, after a link has been made.
    Linked,
    /// The same, after the right to this address has been taken from another lane.
    Handover(GuestAddr),
    /// The next instruction must be [stepped](crate::Machine::step).
    Step,
    /// The caller has something to do, as after a run.
    Stop(Stop),
}

impl Lane {
    /// A stretch runs at most this many instructions more than its budget.
    pub const OVERSHOOT: u64 = max_overshoot(false) + LEAST_BUDGET;

    /// Its number.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The instructions of its last stretch.
    pub fn ran(&self) -> u64 {
        self.cpu.count.0
    }

    /// Runs the stretch that [`Machine::begin_stretch`](crate::Machine::begin_stretch) has prepared,
    /// on the same host thread. It needs neither the lock nor the heap.
    ///
    /// `has_signal` says whether one came before [`preempt`](crate::handlers::preempt) could end the
    /// stretch. `report` gets the CPU at the end, and whether that stands at a system call, before any
    /// other thread sees that the lane has stopped.
    pub fn run(&mut self, has_signal: impl FnOnce() -> bool, report: impl FnOnce(&mut Cpu, bool)) {
        let (entry, budget) = self.entry.take().expect("a stretch has begun");
        let (area, routines, usual_gs) = &self.machine;
        self.cpu.reset_host_gs();
        if has_signal() {
            self.signals.ask_to_stop();
        }
        // SAFETY: the entry is one for lanes, and a flush waits until we have stopped.
        self.left = unsafe { exits::enter_lane(&mut self.cpu, (*area, routines), entry, budget) };
        self.cpu.set_host_gs(*usual_gs);
        report(&mut self.cpu, matches!(self.left, Left::For(Next::Stop(Stop::Syscall))));
        self.signals.note_stop();
    }
}

impl Dispatcher<'_> {
    /// # Safety
    /// No other lane with this number may be in use.
    pub unsafe fn open_lane(&mut self, number: usize, mode: Mode) -> Option<Lane> {
        let is_possible = self.cpu.has_base_instructions
            && self.translator.can_translate_for_lanes()
            && mode != Mode::Plain
            && (number as u64) < lane::MOST;
        is_possible.then(|| self.cache.prepare_for_lanes().ok())??;
        let (area, layout) = (self.memory.lanes.area(number), self.cache.layout);
        let routines = *self.cache.routines(mode);
        LANE_AREAS.store(self.memory.lanes.area(0), Relaxed);
        // SAFETY: the area is this lane's alone. Without its old rights it only misses more.
        let (cpu, signals) = unsafe {
            sys::map_over(&(area..area + lane::SIZE), sys::READ_WRITE, sys::FRESH, None).ok()?;
            (Cpu::of_lane(layout, area, routines.leave), Signals::of(area))
        };
        Some(Lane {
            number,
            mode,
            cpu,
            signals,
            machine: (layout.low, routines, self.cpu.shadow_stack),
            entry: None,
            left: Left::For(Next::Continue),
            cache_then: (0, 0),
            linked: (GuestAddr::NULL, EntryKind::USUAL),
            misses: 0,
        })
    }

    pub fn begin_stretch(&mut self, lane: &mut Lane, budget: u64) -> Result<(), LaneExit> {
        if self.cpu.registers.rflags & flags::TRAP != 0 || lane.misses >= MOST_MISSES {
            lane.misses = 0;
            return Err(LaneExit::Step);
        }
        let is_linked = lane.linked.0 == self.cpu.registers.pc();
        let kind = if is_linked { lane.linked.1 } else { EntryKind::USUAL };
        self.reveal_adopted().map_err(LaneExit::Stop)?;
        let entry = self.entry(kind.in_mode(lane.mode)).map_err(LaneExit::Stop)?;
        let entry = (self.cache.entries[entry as usize].host, Allocation(kind.0));
        lane.entry = Some((entry, budget.clamp(LEAST_BUDGET, MOST_BUDGET)));
        lane.cache_then = (self.cache.generation, self.cache.publications);
        lane.cpu.take_thread(self.cpu);
        lane.cpu.count = Count::ZERO;
        self.memory.lanes.begin_stretch(lane.number);
        Ok(())
    }

    pub fn end_stretch(&mut self, lane: &mut Lane) -> bool {
        self.cpu.take_thread(&mut lane.cpu);
        self.memory.lanes.end_stretch(lane.number)
    }

    pub fn follow_stretch(&mut self, lane: &mut Lane) -> LaneExit {
        let stale_load = lane.cpu.stale_load.take();
        lane.misses = if lane.ran() == 0 { lane.misses } else { 0 };
        match lane.left {
            Left::Missed(miss) => self.acquire(lane, miss),
            Left::Faulted(address) => match self.memory.check(&address.span(1), READ) {
                Err(Denied::Hidden(_)) => {
                    self.cpu.stale_load = stale_load.map(|(_, range)| (self.cpu.count, range));
                    LaneExit::Stop(Stop::Hidden(address))
                }
                // If the cause is still there, the fault comes again.
                _ => LaneExit::Step,
            },
            Left::For(Next::Link(exit, kind)) => match self.link_lane(lane, exit, kind) {
                Ok(()) => LaneExit::Linked,
                Err(stop) => LaneExit::Stop(stop),
            },
            Left::For(Next::FirstUse) => {
                self.invalidate_page(self.cpu.registers.pc());
                LaneExit::Step
            }
            Left::For(Next::Step) => LaneExit::Step,
            Left::For(Next::Stop(stop)) => LaneExit::Stop(stop),
            Left::For(Next::Continue | Next::StepAtOnce | Next::SideExit(_)) => LaneExit::Limit,
        }
    }

    fn link_lane(
        &mut self,
        lane: &mut Lane,
        exit: Option<u32>,
        kind: EntryKind,
    ) -> Result<(), Stop> {
        lane.linked = (self.cpu.registers.pc(), kind.state().map_or(EntryKind::USUAL, |_| kind));
        let (generation, publications) = lane.cache_then;
        let is_missing = generation == self.cache.generation
            && exit.map_or(publications == self.cache.publications, |it| !self.cache.is_linked(it));
        self.reveal_adopted()?;
        if is_missing { self.link(exit, kind.in_mode(lane.mode)) } else { Ok(()) }
    }

    fn acquire(&mut self, lane: &mut Lane, miss: Miss) -> LaneExit {
        lane.misses += 1;
        let accesses = self.cpu.decode(self.memory).map(|it| self.cpu.accesses(&it));
        // Another thread may have changed the code since.
        let Some(access) =
            accesses.ok().and_then(|all| all.get(usize::from(miss.operand)).copied())
        else {
            return LaneExit::Step;
        };
        let tested = access.address.wrapping_sub(miss.below.into());
        match self.memory.lanes.acquire(lane.number, tested, miss.bits & Miss::WRITES != 0) {
            true => LaneExit::Handover(access.address),
            false => LaneExit::Limit,
        }
    }
}
