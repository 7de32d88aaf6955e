//! The dispatcher: finds or makes translations, runs them, and says why they stopped.

mod crossing;

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use iced_x86::Instruction;

use crate::cache::{Cache, Way};
use crate::classify::{Remark, is_vendor_specific};
use crate::cpu;
use crate::fault::{Fault, LOW_AREA};
use crate::layout::{Layout, PAGE, high, low, page_of};
use crate::memory::{Denied, Memory};
use crate::observe::{Misses, Observer, Wanted, Watchpoint};
use crate::registers::{Registers, flags};
use crate::switch::Context;
use crate::sys::{self, Sysno};
use crate::translate::{Barriers, Plan, State, Target, Translator, max_overshoot};

/// A smaller budget could be spent before the first instruction, since segments count ahead.
const LEAST_BUDGET: u64 = 256;
/// The budget probe reads the counter's upper half.
const MOST_BUDGET: u64 = 1 << 31;
/// No other thread runs meanwhile, so a longer spin is waste. A shorter one may be a mere delay.
const SPINS: u32 = 8;
/// Code that keeps coming back to the engine is slow, and its caller must not wait for the limit.
const MOST_TRIPS: u32 = 1 << 12;
const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;

/// The count at which a run ends.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// Just there.
    Exactly(u64),
    /// There or a few thousand instructions later, which is cheaper.
    About(u64),
}

/// Why a run ended. The registers and the count are exact in every case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The limit is reached, or the run has taken long: the count says which.
    Limit,
    /// The guest stands at a `syscall`. Do its work, and call [`Machine::retire`].
    Syscall,
    /// The same, for an instruction whose result cannot be repeated.
    Unrepeatable(Instruction),
    /// The next instruction faults.
    Fault(Fault),
    /// The last instruction completed and raises a signal: `int3`, or any under the trap flag.
    Trap(Fault),
    /// The next instruction needs this hidden address. It may be a `rep` that has begun.
    Hidden(u64),
    /// The guest stands at a breakpoint. Only [`Machine::step`] passes it.
    Breakpoint,
    /// The last instruction used this watched address.
    Watch(u64),
    /// The guest has paused many times, so it is probably waiting for another thread.
    Spinning,
    /// The trace must be taken before the guest can go on.
    TraceFull,
    /// The trace needs [`Machine::learn_functions`] for this page.
    NeedsFunctions(u64),
}

/// What follows a return from translated code.
pub(crate) enum Next {
    /// Go on at `rip`.
    Continue,
    /// Go on at `rip`, and let this exit, or the indirect branches, get there without us.
    Link(Option<u32>, Way),
    /// The next instruction must run alone.
    Step,
    /// It must do so before anything else, since the flags are not exact.
    StepAtOnce,
    Stop(Stop),
}

/// A guest's CPU and memory. There is one for each address space; its threads take turns.
pub struct Machine {
    /// The current thread's general registers.
    pub registers: Registers,
    /// Instructions completed.
    pub count: u64,
    /// The address space.
    pub memory: Memory,
    /// The state components that the guest may use, as bits of `XCR0`.
    pub components: u64,
    /// What was noticed about the code, for the caller to take.
    pub remarks: Vec<Remark>,
    /// Whether `pause` leads to [`Stop::Spinning`], or costs nothing. Set it before the first run.
    pub reports_spinning: bool,
    pub(crate) cache: Cache,
    pub(crate) observer: Observer,
    pub(crate) target: Target,
    pub(crate) breakpoints: BTreeSet<u64>,
    /// `pause` instructions since the last [`Stop::Spinning`].
    pub(crate) pauses: u32,
    pub(crate) plan: Plan,
    /// A signal handler has asked for the run to end.
    is_hurried: bool,
    has_base_instructions: bool,
    /// What the CPU's FS base is known to hold.
    real_fs_base: Option<u64>,
}

impl Machine {
    /// `hardware_capabilities` is the host's `AT_HWCAP2`.
    ///
    /// # Safety
    /// There must be only one in a process, which must use neither FS nor GS, and must send faults
    /// to [`intercept`](crate::fault::intercept) on an alternate stack. The layout's low area and
    /// mirror must be free. Ranges given to [`Memory`] must hold nothing of the caller's.
    pub unsafe fn new(layout: Layout, hardware_capabilities: u64) -> sys::Result<Self> {
        // SAFETY: the caller's promises.
        let (cache, observer, memory) =
            unsafe { (Cache::new(layout)?, Observer::new(layout), Memory::new(layout)) };
        LOW_AREA.store(layout.low, Relaxed);
        let machine = Self {
            registers: Registers { rflags: flags::ALWAYS, ..Registers::default() },
            count: 0,
            memory,
            components: 3,
            remarks: Vec::new(),
            reports_spinning: true,
            cache,
            observer,
            target: Target {
                layout,
                has_bmi2: cpu::host_has_bmi2(),
                has_fast_loop: cpu::vendor() == "AuthenticAMD",
                marks_all: false,
            },
            breakpoints: BTreeSet::new(),
            pauses: 0,
            plan: Plan::new(),
            is_hurried: false,
            has_base_instructions: hardware_capabilities & 2 != 0,
            real_fs_base: None,
        };
        machine.set_real_gs(None);
        Ok(machine)
    }

    #[inline]
    pub(crate) fn context(&mut self) -> &mut Context {
        // SAFETY: the low area starts with the context, and translated code is not running.
        unsafe { &mut *((self.target.layout.low + low::CONTEXT) as *mut Context) }
    }

    /// The guest's `xmm0` to `xmm15`. Its other vector state is in the CPU.
    #[inline]
    pub fn xmm(&mut self) -> &mut [u8; 256] {
        &mut self.context().xmm
    }

    /// Must be called when another host thread than the last is about to run the guest.
    pub fn change_host_thread(&mut self) {
        self.real_fs_base = None;
    }

    /// Points GS at the guest's base, or back at the mirror. A new host thread inherits it.
    pub fn set_real_gs(&self, base: Option<u64>) {
        let base = base.unwrap_or(self.target.layout.high + high::MIRROR_BASE);
        // SAFETY: nothing but translated code uses GS.
        let _ = unsafe { sys::call(Sysno::arch_prctl, [ARCH_SET_GS, base]) };
    }

    #[cold]
    fn load_fs_base(&mut self) {
        let base = self.registers.fs_base;
        self.real_fs_base = Some(base);
        self.context().fs_base = base;
        // SAFETY: nothing but the guest uses FS. The shifts make the address canonical.
        unsafe {
            if self.has_base_instructions {
                core::arch::asm!("wrfsbase {}", in(reg) (base as i64) << 16 >> 16, options(nostack));
            } else {
                let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_FS, base]);
            }
        }
    }

    /// Forgets every translation.
    pub fn flush(&mut self) {
        self.observer.forget_blocks();
        self.memory.changed.clear();
        self.cache.flush();
    }

    /// Chooses what is observed from here on.
    pub fn observe(&mut self, wanted: Wanted) {
        if wanted != self.observer.wanted {
            self.flush();
            self.observer.want(wanted);
        }
    }

    /// Whether translations made now differ from those of a plain run.
    pub fn is_instrumented(&self) -> bool {
        self.observer.is_active() || !self.breakpoints.is_empty()
    }

    /// Replaces the watchpoints.
    pub fn set_watchpoints(&mut self, watchpoints: Vec<Watchpoint>) {
        if watchpoints != self.observer.watches.points {
            self.flush();
            self.observer.watches.set(watchpoints);
        }
    }

    /// The first watched address in a range that something other than an instruction writes.
    pub fn watched_in(&self, range: &core::ops::Range<u64>) -> Option<u64> {
        self.observer.watches.first_in(range, false, true)
    }

    /// Replaces the breakpoints.
    pub fn set_breakpoints(&mut self, breakpoints: BTreeSet<u64>) {
        for &pc in breakpoints.symmetric_difference(&self.breakpoints) {
            self.memory.changed.push(pc..pc.saturating_add(1));
        }
        if !self.cache.unconfirmed.is_empty() && !breakpoints.is_empty() {
            self.flush();
        }
        self.breakpoints = breakpoints;
    }

    /// With counted blocks: the instructions since the last call, by block number in rising order.
    /// Blocks that lead to the same branch have the same number, from 1.
    pub fn take_counts(&mut self, each: impl FnMut(u32, u64)) {
        self.observer.take_counts(each);
    }

    /// With counted blocks: the stretches of code that have run since the last call, and how often.
    /// They overlap.
    pub fn take_runs(&mut self) -> impl Iterator<Item = (core::ops::Range<u64>, u64)> {
        self.observer.take_runs()
    }

    /// Leaves what runs from here on out of those two, or takes it in again.
    pub fn pause_counts(&mut self, is_paused: bool) {
        self.observer.pause_counts(is_paused);
    }

    /// With modelled blocks: the misses since the last call.
    pub fn take_misses(&mut self) -> Misses {
        self.observer.take_misses()
    }

    /// With tallied blocks: writes their runs so far into the trace.
    pub fn tally(&mut self) {
        self.observer.empty_counters();
    }

    /// Takes the bounds of the functions that reach into a page, in rising order.
    pub fn learn_functions(&mut self, page: u64, bounds: Vec<u64>) {
        self.observer.functions.learn(page, bounds);
    }

    /// Hands over the trace so far, in parts of whole records, and empties it.
    pub fn take_trace(&mut self, consume: impl FnMut(&[u64])) {
        self.observer.take_trace(consume);
    }

    /// Runs the guest.
    #[inline(always)]
    pub fn run(&mut self, limit: Limit) -> Stop {
        let (Limit::Exactly(until) | Limit::About(until)) = limit;
        let (mut next, mut trips) = (Next::Continue, 0);
        loop {
            let link = match next {
                Next::Stop(Stop::Syscall) if self.count >= until => return Stop::Limit,
                Next::Stop(stop) => return stop,
                Next::Link(exit, way) => Some((exit, way)),
                Next::Step if self.count >= until => return Stop::Limit,
                Next::Step if self.breakpoints.contains(&self.registers.rip) => {
                    return Stop::Breakpoint;
                }
                Next::Step | Next::StepAtOnce => {
                    next = self.step().map_or(Next::Continue, Next::Stop);
                    continue;
                }
                Next::Continue => None,
            };
            let mut remaining = until.saturating_sub(self.count);
            trips += 1;
            if remaining == 0 || core::mem::take(&mut self.is_hurried) || trips > MOST_TRIPS {
                return Stop::Limit;
            } else if self.pauses >= SPINS {
                self.pauses = 0;
                return Stop::Spinning;
            } else if self.is_trace_full() {
                return Stop::TraceFull;
            } else if self.registers.rflags & flags::TRAP != 0 {
                next = Next::Step;
                continue;
            } else if matches!(limit, Limit::Exactly(_)) {
                if remaining < self.overshoot() + LEAST_BUDGET {
                    next = self.run_block(remaining);
                    continue;
                }
                remaining -= self.overshoot();
            }
            next = self.run_linked(link, remaining);
        }
    }

    fn overshoot(&self) -> u64 {
        max_overshoot(self.observer.counts_blocks())
    }

    /// Whether the trace must be taken before the guest goes on.
    #[inline]
    pub fn is_trace_full(&self) -> bool {
        self.observer.trace.is_full()
    }

    #[inline(always)]
    fn run_linked(&mut self, link: Option<(Option<u32>, Way)>, budget: u64) -> Next {
        let mut budget = budget.clamp(LEAST_BUDGET, MOST_BUDGET);
        if self.observer.counts_blocks() {
            for page in self.observer.review(self.count) {
                self.cache.invalidate_page(page);
            }
            budget = budget.min(self.observer.review_interval());
        }
        let mut way = Way::USUAL;
        if let Some((exit, wanted)) = link {
            let generation = self.cache.generation;
            match (self.entry(wanted), exit) {
                (Err(stop), _) => return Next::Stop(stop),
                (Ok(entry), None) => self.cache.publish(entry),
                (Ok(entry), Some(exit)) if generation == self.cache.generation => {
                    self.link(exit, entry)
                }
                _ => {}
            }
            way = wanted.state().map_or(way, |_| wanted);
        }
        let entry = match self.entry(way) {
            Ok(entry) => self.cache.entries[entry as usize].host,
            Err(stop) => return Next::Stop(stop),
        };
        if self.observer.is_tracing() {
            budget = budget.min(self.observer.trace.room().saturating_sub(self.overshoot()));
        }
        self.enter(entry, State(way.0), budget)
    }

    fn link(&mut self, exit: u32, entry: u32) {
        let source = self.cache.fragments[self.cache.exits[exit as usize].fragment as usize].pc;
        if self.memory.origin(self.registers.rip).is_none_or(|(range, _)| !range.contains(&source))
        {
            self.cache.foreign_links.push(entry);
        }
        self.cache.link(exit, entry);
    }

    /// Runs one block if it fits into `remaining`.
    fn run_block(&mut self, remaining: u64) -> Next {
        match self.entry(Way::BLOCK).map(|entry| self.cache.entries[entry as usize]) {
            Ok(entry) if u64::from(entry.length) <= remaining => {
                self.enter(entry.host, State::USUAL, 0)
            }
            Ok(_) => Next::Step,
            Err(stop) => Next::Stop(stop),
        }
    }

    /// The entry to `rip`, translated now if need be.
    #[inline]
    pub(crate) fn entry(&mut self, way: Way) -> Result<u32, Stop> {
        while let Some(range) = self.memory.changed.pop() {
            self.cache.invalidate(&range);
            self.observer.functions.forget(&range);
        }
        if !self.cache.unconfirmed.is_empty() {
            self.confirm(self.registers.rip);
        }
        self.cache.find(self.registers.rip, way).map_or_else(|| self.translate(way), Ok)
    }

    #[inline(never)]
    fn translate(&mut self, way: Way) -> Result<u32, Stop> {
        if !self.cache.has_room() || !self.observer.has_room() {
            self.flush();
        }
        let pc = self.registers.rip;
        let (code, next_page) =
            self.memory.fetch(pc).map_err(|denied| stop_for(denied, Fault::FETCHING))?;
        let bounds = match self.observer.wanted.transfers && way != Way::SINGLE {
            true => self.observer.functions.at(pc).ok_or(Stop::NeedsFunctions(page_of(pc)))?,
            false => 0..u64::MAX,
        };
        let barriers = Barriers {
            breakpoints: &self.breakpoints,
            counts_pauses: self.reports_spinning,
            counts_blocks: self.observer.counts_blocks(),
            observes_memory: self.observer.observes_memory(),
            odds: self.observer.odds_at(pc),
            bounds,
        };
        self.plan.make(pc, way, code, &self.cache, &barriers);
        if let (true, Err(Denied::Hidden(address))) = (self.plan.ran_out, next_page) {
            return Err(Stop::Hidden(address));
        }
        let mnemonics = self.plan.items.iter().map(|item| item.instruction.mnemonic());
        self.remarks
            .extend(mnemonics.filter(|&it| is_vendor_specific(it)).map(Remark::VendorSpecific));
        let entry =
            Translator::new(&mut self.cache, &mut self.observer, &self.plan, code, self.target)
                .translate();

        let pages = [page_of(pc), page_of(pc) + PAGE * u64::from(self.plan.straddles())];
        if way != Way::SINGLE {
            pages.into_iter().for_each(|page| self.memory.watch(page));
        } else if pages.iter().any(|&page| self.memory.is_writable(page)) {
            // The instruction may be the one that writes to its own page, so that is not watched.
            self.cache.close_entry(entry);
        }
        Ok(entry)
    }
}

pub(crate) fn stop_for(denied: Denied, error: u64) -> Stop {
    match denied {
        Denied::Hidden(address) => Stop::Hidden(address),
        _ => Stop::Fault(Fault::from_denied(denied, error)),
    }
}
