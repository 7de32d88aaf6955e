//! The dispatcher: finds or makes translations, runs them on a CPU, and says why they stopped.
//!
//! It owns nothing. It is the only code that holds all of the engine's parts at once, and keeps
//! them in step: no translation runs whose guest code has changed, and at every [`Stop`] the
//! registers and the count are exact.

mod emulate;
mod estimate;
mod exits;
mod lane;

use alloc::vec::Vec;

use iced_x86::{Instruction, Mnemonic};
use linux_raw_sys::general::{SIGTRAP, TRAP_TRACE};
use pinball_guest::GuestAddr;
use pinball_guest::registers::{RAX, RCX, RSP, flags};

use self::exits::Next;
pub use self::lane::{Lane, LaneExit};
use crate::access;
use crate::cache::{Allocation, CodeCache, Entry, EntryKind, Exit, Mode};
use crate::classify::{Addresses, Class, classify, needs_host_gs};
use crate::cpu::Cpu;
use crate::detours::Detour;
use crate::emit::{Emitter, Host};
use crate::fault::Fault;
use crate::features::Features;
use crate::memory::Memory;
use crate::observe::{Blocks, Observer, Stepped};
use crate::stop::{Limit, Remark, Stop};
use crate::translate::{Translator, max_overshoot};

/// A smaller budget could be spent before the first instruction, since segments count ahead.
const LEAST_BUDGET: u64 = 256;
/// The budget probe reads the counter's upper half, which must be all ones until it is spent.
const MOST_BUDGET: u64 = 1 << 31;
/// The `pause` instructions that make a spin. Fewer may be a mere delay; more are waste, since no
/// other thread runs meanwhile.
const SPINS: u32 = 8;
/// A run ends after this many exits from translated code. Such code is slow, and the caller would
/// wait too long for its limit.
const MOST_DISPATCHES: u32 = 1 << 12;

/// One CPU, with the parts that it shares with the other CPUs of its address space.
pub(crate) struct Dispatcher<'a> {
    pub cpu: &'a mut Cpu,
    pub memory: &'a mut Memory,
    pub cache: &'a mut CodeCache,
    pub translator: &'a mut Translator,
    pub observer: &'a mut Observer,
}

impl Dispatcher<'_> {
    #[inline(always)]
    pub fn run(&mut self, limit: Limit) -> Stop {
        let (Limit::Exactly(until) | Limit::About(until)) = limit;
        let (mut next, mut dispatches) = (Next::Continue, 0);
        loop {
            let link = match next {
                Next::Stop(Stop::Syscall) | Next::Step if self.cpu.count >= until => {
                    return Stop::Limit;
                }
                Next::Stop(stop) => return stop,
                Next::Link(exit, kind) => Some((exit, kind)),
                Next::SideExit(exit) => self.complete_side_exit(exit),
                Next::FirstUse => {
                    self.invalidate_page(self.cpu.registers.pc());
                    next = Next::Step;
                    continue;
                }
                Next::Step if self.translator.breakpoints.contains(&self.cpu.registers.pc()) => {
                    return Stop::Breakpoint;
                }
                Next::Step if self.translator.sampler.is_some() => {
                    next = self.sample().map_or(Next::StepAtOnce, Next::Stop);
                    continue;
                }
                Next::Step | Next::StepAtOnce => {
                    next = self.step().map_or_else(Next::Stop, |()| Next::Continue);
                    continue;
                }
                Next::Continue => None,
            };
            let cpu = &mut *self.cpu;
            let mut remaining = cpu.count.budget_until(until).unwrap_or(0);
            dispatches += 1;
            if remaining == 0
                || core::mem::take(&mut cpu.is_preempted)
                || dispatches > MOST_DISPATCHES
            {
                return Stop::Limit;
            } else if cpu.pauses >= SPINS {
                cpu.pauses = 0;
                return Stop::Spinning;
            } else if self.observer.is_trace_full() {
                return Stop::TraceFull;
            } else if cpu.registers.rflags & flags::TRAP != 0 {
                next = Next::Step;
                continue;
            } else if matches!(limit, Limit::Exactly(_)) {
                if remaining < self.overshoot() + LEAST_BUDGET {
                    next = self.run_blocks(link.filter(|it| it.1 == EntryKind::BLOCK), remaining);
                    continue;
                }
                remaining -= self.overshoot();
            }
            next = self.run_linked(link, remaining);
        }
    }

    /// The stop for the next instruction, if the sampler wants it.
    #[cold]
    fn sample(&mut self) -> Option<Stop> {
        let instruction = self.cpu.decode(self.memory).ok()?;
        let sampler = self.translator.sampler.as_mut()?;
        if sampler.wants(&instruction) {
            return Some(Stop::Sampled(instruction));
        } else if sampler.is_page_outdated(&instruction) {
            self.cache.invalidate_page(instruction.pc().page_start());
        }
        None
    }

    fn overshoot(&self) -> u64 {
        max_overshoot(self.observer.counts_blocks())
    }

    #[inline(always)]
    fn enter(&mut self, host: Host, state: Allocation, budget: u64) -> Next {
        exits::enter(self.cpu, self.memory, self.cache, self.observer, (host, state), budget)
    }

    /// Makes the link that the last exit asked for, if any, and runs linked code from `rip`.
    #[inline(always)]
    fn run_linked(&mut self, link: Option<(Option<u32>, EntryKind)>, budget: u64) -> Next {
        let mut budget = budget.clamp(LEAST_BUDGET, MOST_BUDGET);
        if self.observer.counts_blocks() {
            for page in self.observer.review(self.cpu.count) {
                self.cache.invalidate_page(page);
            }
            budget = budget.min(self.observer.review_interval());
        }
        if let Err(stop) = self.reveal_adopted() {
            return Next::Stop(stop);
        }
        let mut kind = EntryKind::USUAL;
        if let Some((exit, wanted)) = link {
            if let Err(stop) = self.link(exit, wanted) {
                return Next::Stop(stop);
            }
            kind = wanted.state().map_or(kind, |_| wanted);
        }
        let host = match self.entry(kind) {
            Ok(entry) => self.cache.entries[entry as usize].host,
            Err(stop) => return Next::Stop(stop),
        };
        if self.observer.is_tracing() {
            budget =
                budget.min(self.observer.trace.most_budget(self.overshoot()).max(LEAST_BUDGET));
        }
        self.enter(host, Allocation(kind.0), budget)
    }

    /// Fails while hidden code keeps the adopted translations around `rip` from being confirmed.
    #[inline]
    fn reveal_adopted(&mut self) -> Result<(), Stop> {
        let hidden = self.cache.needed_to_confirm(self.cpu.registers.pc(), self.memory);
        hidden.map_or(Ok(()), |address| Err(Stop::Hidden(address)))
    }

    /// Sends an exit, or else the indirect branches, to the entry for `rip`.
    fn link(&mut self, exit: Option<u32>, kind: EntryKind) -> Result<(), Stop> {
        let generation = self.cache.generation;
        let entry = self.entry(kind)?;
        let Entry { host, check_end, .. } = self.cache.entries[entry as usize];
        let exit = match exit {
            Some(_) if generation != self.cache.generation => return Ok(()),
            exit => exit.map(|index| (index, self.cache.exits[index as usize])),
        };
        let branch = exit.map_or(host + Host::from(check_end), |(_, exit)| exit.branch);
        if kind.split().1 != Mode::Plain && !Emitter::is_in_one_line(branch) {
            self.memory.lanes.stop_all();
        }
        let Some((exit, Exit { fragment, .. })) = exit else {
            self.cache.publish(entry);
            return Ok(());
        };
        let source = self.cache.fragments[fragment as usize].pc;
        let file = self.memory.file_at(self.cpu.registers.pc());
        if file.is_none() || file != self.memory.file_at(source) {
            self.cache.foreign_links.push(entry);
        }
        self.cache.link(exit, entry);
        Ok(())
    }

    /// Drops the translations of the page around an address.
    pub fn invalidate_page(&mut self, address: GuestAddr) {
        self.memory.lanes.stop_all();
        self.cache.invalidate_page(address.page_start());
    }

    /// Counts the pass that has left by a side exit, and gives the exit a stub that counts the
    /// later ones. Returns the link that the stub needs.
    #[cold]
    fn complete_side_exit(&mut self, exit: u32) -> Option<(Option<u32>, EntryKind)> {
        let exit = self.cache.exits[exit as usize];
        let block =
            self.observer.block_at(exit.branch - 1).expect("only counted blocks form groups");
        self.observer.add_pass(block);
        if !self.cache.has_room() {
            self.flush();
            return None;
        }
        let onwards = self.translator.translate_side_exit(exit, block, self.cache, self.observer);
        Some((Some(onwards), EntryKind(self.cache.exits[onwards as usize].state.0)))
    }

    /// Makes the link that the last exit asked for, if any, and runs the blocks that fit into `remaining`.
    fn run_blocks(&mut self, link: Option<(Option<u32>, EntryKind)>, remaining: u64) -> Next {
        if let Some(Err(stop)) = link.map(|(exit, kind)| self.link(exit, kind)) {
            return Next::Stop(stop);
        }
        let budget = if self.observer.is_active() { 0 } else { remaining + 1 };
        match self.entry(EntryKind::BLOCK).map(|entry| self.cache.entries[entry as usize]) {
            Ok(entry) if u64::from(entry.length) <= remaining => {
                self.enter(entry.host, Allocation::USUAL, budget)
            }
            Ok(_) => Next::Step,
            Err(stop) => Next::Stop(stop),
        }
    }

    /// The entry to `rip`, translated now if need be.
    #[inline]
    fn entry(&mut self, kind: EntryKind) -> Result<u32, Stop> {
        while let Some(range) = self.memory.stale_code.pop() {
            self.memory.lanes.stop_all();
            self.cache.invalidate(&range);
            self.observer.functions.forget(&range);
        }
        let pc = self.cpu.registers.pc();
        if self.cache.has_unconfirmed() {
            self.cache.confirm(pc, self.memory);
        }
        self.cache.find(pc, kind).map_or_else(|| self.translate(kind), Ok)
    }

    #[inline(never)]
    fn translate(&mut self, kind: EntryKind) -> Result<u32, Stop> {
        if !self.cache.has_room() || !self.observer.has_room() {
            self.flush();
        }
        let (pc, first_exit) = (self.cpu.registers.pc(), self.cache.exits.len() as u32);
        let entry =
            self.translator.translate((pc, kind), self.memory, self.cache, self.observer)?;
        if let file @ Some(_) = self.memory.file_at(pc) {
            let is_in_file = |target| self.memory.file_at(target) == file;
            self.cache.link_ahead(first_exit, kind.split().1, is_in_file);
        }
        Ok(entry)
    }

    pub fn flush(&mut self) {
        self.memory.lanes.stop_all();
        self.observer.forget_blocks();
        self.memory.stale_code.clear();
        self.cache.flush();
    }

    /// Runs one instruction, breakpoint or not.
    pub fn step(&mut self) -> Result<(), Stop> {
        let instruction = self.cpu.decode(self.memory)?;
        let is_traced = self.cpu.registers.rflags & flags::TRAP != 0;
        let observed = self.observer.is_active().then(|| self.describe(instruction));
        let mut trap = None;
        let (class, mnemonic) = (classify(&instruction), instruction.mnemonic());
        if is_traced {
            self.cpu.note_detour(Detour::Traced);
        } else if !class.is_translated() && !matches!(mnemonic, Mnemonic::Pause | Mnemonic::Syscall)
        {
            self.cpu.note_detour(Detour::Emulated(mnemonic));
        }
        match class {
            Class::Syscall => return Err(Stop::Syscall),
            Class::Unrepeatable => return Err(Stop::Unrepeatable(instruction)),
            Class::Refused => {
                self.cpu.remarks.push(Remark::Refused(instruction.mnemonic()));
                return Err(Stop::Fault(Fault::illegal(instruction.pc())));
            }
            Class::Emulated if emulate::stores_x87_environment(&instruction) => {
                self.run_natively(&instruction)?;
                emulate::clear_x87_addresses(self.cpu, self.memory, &instruction)?;
            }
            Class::Emulated => trap = emulate::emulate(self.cpu, self.memory, &instruction)?,
            _ => {
                match Features(self.translator.stepped_features().0 & Features::of(&instruction).0)
                {
                    Features::ESTIMATES => self.estimate(&instruction)?,
                    // Our caller would not raise the trap that follows.
                    Features::TRANSCENDENTALS if !is_traced => {
                        return Err(Stop::Unrepeatable(instruction));
                    }
                    _ => self.run_natively(&instruction)?,
                }
            }
        }
        if let Some(mut observed) = observed {
            observed.settle_repeats(self.cpu.registers.general[RCX]);
            self.observer.add_single(&observed);
            if let Some(address) = self.observer.watches.hit(&observed.accesses) {
                return Err(Stop::Watch(address));
            }
        }
        let stepped = Fault::new(SIGTRAP, TRAP_TRACE, self.cpu.registers.pc(), 1);
        trap.or(is_traced.then_some(stepped)).map_or(Ok(()), |trap| Err(Stop::Trap(trap)))
    }

    /// Reports the first use of a feature. Its instructions were stepped in order to see that one
    /// really runs; from now on they are translated like any other.
    fn note_features(&mut self, instruction: &Instruction) {
        let used = self.translator.unused_features.0 & Features::of(instruction).0;
        if used != 0 {
            self.memory.lanes.stop_all();
            self.translator.unused_features.0 &= !used;
            self.cache.feature_sites.trap(&mut self.cache.code, self.translator.unused_features);
            self.cpu.remarks.push(Remark::UsedFeatures(Features(used)));
        }
    }

    pub fn run_natively(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        self.run_alone(instruction, EntryKind::SINGLE)
    }

    pub fn run_on_shadow(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        self.cpu.context().shared.ignores_guards = true;
        let ran = self.run_alone(instruction, EntryKind::SINGLE_SHARED);
        self.cpu.context().shared.ignores_guards = false;
        ran
    }

    fn run_alone(&mut self, instruction: &Instruction, kind: EntryKind) -> Result<(), Stop> {
        if self.memory.lanes.is_any_running() {
            for access in self.cpu.accesses(instruction) {
                self.memory.lanes.stop_users(&access.range(), access.writes);
            }
        }
        loop {
            let entry = self.entry(kind)?;
            // One instruction does not need the shadow stack, so the guest can have GS.
            if needs_host_gs(instruction) {
                self.cpu.load_guest_gs();
            }
            let next = self.enter(self.cache.entries[entry as usize].host, Allocation::USUAL, 0);
            if needs_host_gs(instruction) {
                self.cpu.reset_host_gs();
            }
            match next {
                Next::Stop(stop) => return Err(stop),
                // It wrote to a page of translated code, which is writable now.
                Next::Step => {}
                _ => break,
            }
        }
        self.note_features(instruction);
        Ok(())
    }

    #[inline]
    pub fn retire(&mut self) {
        if self.observer.is_active() {
            // After `execve` or `rt_sigreturn`, `rip` has moved on already.
            let mut instruction = self.cpu.decode(self.memory).unwrap_or_default();
            instruction.set_ip(self.cpu.registers.rip);
            let observed = self.describe(instruction);
            self.observer.add_single(&observed);
        }
        self.cpu.count += 1;
    }

    /// What the observer needs to know before an instruction runs alone.
    fn describe(&mut self, instruction: Instruction) -> Stepped {
        let mut code = [0; 16];
        let _ = self.memory.peek(instruction.pc(), &mut code[..instruction.len()]);
        let mut accesses = match self.observer.observes_memory() {
            true => self.cpu.accesses(&instruction),
            false => Vec::new(),
        };
        if self.observer.mode == Blocks::TracedWithAddresses {
            accesses.extend(access::prefetch(&instruction, &self.cpu.registers));
        }
        let (count, general) = (self.cpu.count, &self.cpu.registers.general);
        Stepped { instruction, code, accesses, count, rsp: general[RSP], rax: general[RAX] }
    }
}
