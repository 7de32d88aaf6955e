//! An address space and its CPU: the engine's parts put together, and the operations that need
//! more than one of them.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use iced_x86::Instruction;
use pinball_guest::GuestAddr;

use crate::cache::{CodeCache, Mode, Provenance};
use crate::classify::Addresses;
use crate::cpu::Cpu;
use crate::dispatch::{Dispatcher, Lane, LaneExit};
use crate::handlers::LOW_AREA;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::observe::{Blocks, Observer, Watchpoint};
use crate::stop::{Limit, Stop};
use crate::sys;
use crate::translate::{Listing, Translator};

/// Runs one address space, whose threads take turns on its CPU, or move to lanes. The parts can be borrowed apart.
pub struct Machine {
    /// The current thread.
    pub cpu: Cpu,
    /// The guest's mappings.
    pub memory: Memory,
    /// The translations.
    pub cache: CodeCache,
    /// What makes them.
    pub translator: Translator,
    /// Block counts, the trace and the watchpoints.
    pub observer: Observer,
}

impl Machine {
    /// `hardware_capabilities` is the host's `AT_HWCAP2`.
    ///
    /// # Safety
    /// - There must be only one in a process, and the layout's low area and shadow stack must be free.
    /// - The process must keep nothing that it relies on outside the layout's areas.
    /// - It must use neither FS nor GS, nor floating point, nor more vector state than `xmm0` to `xmm15`.
    /// - It must send faults to [`intercept_fault`](crate::handlers::intercept_fault), on an
    ///   alternate stack.
    /// - It must bear that a guest can write anywhere in it, the engine's areas included.
    pub unsafe fn new(layout: Layout, hardware_capabilities: u64) -> sys::Result<Self> {
        // SAFETY: the caller's promises. The cache maps the low area for the other parts.
        let machine = unsafe {
            let cache = CodeCache::new(layout)?;
            Self {
                cpu: Cpu::new(layout, hardware_capabilities, cache.routines(Mode::Plain).leave),
                memory: Memory::new(layout),
                cache,
                translator: Translator::new(layout),
                observer: Observer::new(layout),
            }
        };
        LOW_AREA.store(layout.low, Relaxed);
        Ok(machine)
    }

    #[inline(always)]
    fn dispatcher(&mut self) -> Dispatcher<'_> {
        let Self { cpu, memory, cache, translator, observer } = self;
        Dispatcher { cpu, memory, cache, translator, observer }
    }

    /// Runs the guest. It tests no rights, so no lane may be running that could conflict with it.
    #[inline(always)]
    pub fn run(&mut self, limit: Limit) -> Stop {
        self.dispatcher().run(limit)
    }

    /// `None` if the host lacks BMI2, the instructions for the base of GS, or the address space.
    ///
    /// # Safety
    /// No other lane with this number may be in use, and all must have the same mode.
    pub unsafe fn open_lane(&mut self, number: usize, mode: Mode) -> Option<Lane> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatcher().open_lane(number, mode) }
    }

    /// Gives the current thread to a lane, which must then [run](Lane::run) without the lock. Nothing
    /// may be observed.
    pub fn begin_stretch(&mut self, lane: &mut Lane, budget: u64) -> Result<(), LaneExit> {
        self.dispatcher().begin_stretch(lane, budget)
    }

    /// Makes a lane's thread the current one again, and leaves the count alone. Returns false if
    /// [`Lanes::take_stopped`](crate::Lanes::take_stopped) has told of the stretch.
    pub fn end_stretch(&mut self, lane: &mut Lane) -> bool {
        self.dispatcher().end_stretch(lane)
    }

    /// Must follow [`Self::end_stretch`], and gets the lane the link or the right that it lacked.
    pub fn follow_stretch(&mut self, lane: &mut Lane) -> LaneExit {
        self.dispatcher().follow_stretch(lane)
    }

    /// Runs one instruction, breakpoint or not. `None` if it completed and nothing else happened.
    pub fn step(&mut self) -> Option<Stop> {
        self.dispatcher().step().err()
    }

    /// Lets the host run `instruction`, which is at `rip`, and counts it if it completes.
    pub fn run_natively(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        self.dispatcher().run_natively(instruction)
    }

    /// Takes note that `instruction`, which is at `rip`, uses the shadowed memory at `address`, so
    /// that translated code does so without a fault from now on. Returns whether
    /// [`Self::run_on_shadow`] can run it.
    pub fn learn_sharing(&mut self, instruction: &Instruction, address: GuestAddr) -> bool {
        let Some(usage) = self.translator.usage_of(instruction) else { return false };
        self.memory.list_shadow(address);
        if self.translator.sharing.insert(instruction.pc()) {
            self.dispatcher().invalidate_page(instruction.pc());
        }
        !usage.leaves()
    }

    /// As [`Self::run_natively`], for such an instruction, and with no regard to guards. It stops
    /// with [`Stop::Hidden`] if what it reads differs between the shadow and the real memory.
    pub fn run_on_shadow(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        self.dispatcher().run_on_shadow(instruction)
    }

    /// Counts the instruction at `rip`, whose work the caller is about to do.
    #[inline]
    pub fn retire(&mut self) {
        self.dispatcher().retire();
    }

    /// The instruction at `rip`.
    pub fn decode(&self) -> Result<Instruction, Stop> {
        self.cpu.decode(&self.memory)
    }

    /// Replaces an empty cache by a snapshot. If that fails, the cache stays empty.
    ///
    /// # Safety
    /// The file's code will run. This build of the engine must have written it, with the same key.
    pub unsafe fn adopt_translations(
        &mut self,
        fd: i32,
        offset: u64,
        provenance: Provenance,
    ) -> sys::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.cache.adopt(fd, offset, provenance) }?;
        self.cache.feature_sites.trap(&mut self.cache.code, self.translator.unused_features);
        Ok(())
    }

    /// Forgets every translation.
    pub fn flush(&mut self) {
        self.dispatcher().flush();
    }

    /// Chooses what is observed from here on. With `transfers`, the trace has each call, return and
    /// jump out of a function.
    pub fn observe(&mut self, blocks: Blocks, transfers: bool) {
        if (blocks, transfers) != (self.observer.mode, self.observer.traces_transfers) {
            self.flush();
            self.observer.set_mode(blocks, transfers, self.cpu.count);
        }
    }

    /// Replaces the watchpoints.
    pub fn set_watchpoints(&mut self, watchpoints: Vec<Watchpoint>) {
        if watchpoints != self.observer.watches.points {
            self.flush();
            self.observer.watches.set(watchpoints);
        }
    }

    /// Replaces the breakpoints.
    pub fn set_breakpoints(&mut self, breakpoints: BTreeSet<GuestAddr>) {
        let changed = breakpoints.symmetric_difference(&self.translator.breakpoints);
        self.memory.stale_code.extend(changed.map(|pc| pc.span(1)));
        // Adopted translations are not listed by page yet, so they cannot be dropped one by one.
        if self.cache.has_unconfirmed() && !breakpoints.is_empty() {
            self.flush();
        }
        self.translator.breakpoints = breakpoints;
    }

    /// Whether translations made now differ from those of a plain run.
    pub fn is_instrumented(&self) -> bool {
        self.observer.is_active()
            || !self.translator.breakpoints.is_empty()
            || self.translator.estimates.is_some()
            || self.translator.sampler.is_some()
    }

    /// Forgets all translations and translates the code at `rip`, unless that cannot be fetched.
    pub fn list_translation(&mut self) -> Option<Listing> {
        self.flush();
        let Self { cpu, memory, cache, translator, observer } = self;
        translator.list(cpu.registers.pc(), memory, cache, observer)
    }
}
