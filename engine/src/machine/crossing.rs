//! Hands the guest's state to translated code, and makes it exact again when that comes back.

use linux_raw_sys::general as kernel;

use super::{Machine, Next, Stop};
use crate::cache::{Exit, Reason, Way};
use crate::emit::Host;
use crate::fault::Fault;
use crate::layout::{PAGE, high};
use crate::memory::{Denied, READ, WRITE};
use crate::registers::{R10, RCX, RSP, Registers, flags};
use crate::switch::{BRANCHED, CALL_MISSED, Context, FAULTED, JUMP_MISSED};
use crate::translate::{Detour, State, Translator};

impl Machine {
    /// Runs translated code from `host`, and turns what comes back into the guest's state.
    #[inline(always)]
    pub(crate) fn enter(&mut self, host: Host, state: State, budget: u64) -> Next {
        if self.real_fs_base != Some(self.registers.fs_base) {
            self.load_fs_base();
        }
        let Registers { general, rflags, rip, .. } = self.registers;
        if self.observer.wanted.transfers {
            self.observer.trace.enter(rip, self.count, budget);
        }
        let trace_end = self.observer.trace.cursor();
        let lengths = (self.cache.sites.len(), self.cache.fragments.len());
        let context = self.context();
        (context.sites, context.fragments) = lengths;
        let counter = usize::from(state.counter());
        context.raw = general;
        context.raw[counter] = budget.wrapping_neg();
        context.home[counter] = general[counter];
        context.home[R10] = general[R10];
        context.flags = rflags & flags::LIVE | flags::ALWAYS;
        context.entry = host.into();
        context.cursor = trace_end;
        // SAFETY: the context is filled in. The code behind `host` writes only to the context, the
        // observer's tables, the mirror and the guest's memory.
        unsafe { self.cache.routines.run() };

        let Context { flags: live, cursor, exit, .. } = *self.context();
        self.registers.rflags = rflags & !flags::LIVE | live & flags::LIVE;
        self.observer.trace.set_cursor(cursor);
        let forfeited = core::mem::take(&mut self.context().forfeited);
        self.is_hurried |= forfeited != 0;
        self.count += budget - forfeited;
        match exit {
            FAULTED => self.after_fault(),
            BRANCHED | JUMP_MISSED | CALL_MISSED => self.after_indirect(exit),
            _ => self.after_exit(exit),
        }
    }

    /// Takes the guest's registers and the count out of the context.
    #[inline(always)]
    fn recover(&mut self, rip: u64, state: State, pending: i8) {
        let (context, counter) = (self.context(), usize::from(state.counter()));
        let mut general = context.raw;
        let counted = core::mem::replace(&mut general[counter], context.home[counter]);
        if state.has_scratch() {
            general[R10] = context.home[R10];
        }
        (self.registers.general, self.registers.rip) = (general, rip);
        self.count = self.count.wrapping_add(counted).wrapping_add_signed(pending.into());
    }

    #[inline(always)]
    fn after_exit(&mut self, index: u32) -> Next {
        let exit = self.cache.exits[index as usize];
        if exit.reason == Reason::CALL {
            self.finish_call();
        }
        self.recover(exit.pc, exit.state, exit.pending);
        match exit.reason {
            Reason::SYSCALL => Next::Stop(Stop::Syscall),
            Reason::JUMP | Reason::BRANCH => Next::Link(Some(index), Way(exit.state.0)),
            Reason::CALL => Next::Link(Some(index), Way::CALL),
            Reason::SPECIAL => Next::Step,
            Reason::ASIDE => self.after_side_exit(exit),
            Reason::BUDGET => {
                self.observer.cut_block(exit.branch - 1, exit.pc, exit.pending);
                Next::StepAtOnce
            }
            _ => Next::Continue,
        }
    }

    #[cold]
    fn after_side_exit(&mut self, exit: Exit) -> Next {
        let block =
            self.observer.block_at(exit.branch - 1).expect("only counted blocks form groups");
        self.observer.add_pass(block);
        if !self.cache.has_room() {
            self.flush();
            return Next::Continue;
        }
        let Self { cache, observer, plan, target, .. } = self;
        let onwards =
            Translator::new(cache, observer, plan, &[], *target).emit_side_way(exit, block);
        Next::Link(Some(onwards), Way(self.cache.exits[onwards as usize].state.0))
    }

    /// Does what the start of a called fragment would have done.
    fn finish_call(&mut self) {
        let raw = self.context().raw;
        // SAFETY: the host's `call` has just written the stack's top.
        unsafe { (raw[RSP] as *mut u64).write_unaligned(raw[R10]) };
    }

    fn after_indirect(&mut self, exit: u32) -> Next {
        if exit == CALL_MISSED {
            self.finish_call();
        }
        let context = self.context();
        let raw = &mut context.raw;
        let (rip, rcx, next) = match exit {
            BRANCHED => (raw[R10], raw[RCX], Next::Continue),
            JUMP_MISSED => (raw[R10], context.spill, Next::Link(None, Way::INDIRECT_JUMP)),
            _ => (context.target, context.spill, Next::Link(None, Way::INDIRECT_CALL)),
        };
        raw[RCX] = rcx;
        self.recover(rip, State::USUAL, 0);
        next
    }

    /// Does what [`any_landing`](crate::switch::Routines::any_landing) does, and sends the next
    /// return through this slot there.
    fn after_empty_mirror(&mut self) -> Next {
        let (rsp, landing) = (self.context().raw[RSP], self.cache.routines.any_landing);
        let mirror = self.target.layout.high + high::MIRROR_BASE;
        let slot = (mirror + u64::from(rsp as u32)) as *mut u64;
        let context = self.context();
        // SAFETY: the return has just written below the stack, and the slot is in the mirror.
        unsafe {
            ((rsp - 8) as *mut u64).write_unaligned(context.raw[RCX]);
            slot.write_unaligned(landing.into());
        }
        context.raw.swap(R10, RCX);
        self.after_indirect(BRANCHED)
    }

    fn after_fault(&mut self) -> Next {
        let Context { fault, fault_host, .. } = *self.context();
        if fault_host < PAGE {
            return self.after_empty_mirror();
        }
        let (rip, site) = self.cache.site_at(fault_host as Host);
        let (state, detour) = site.unpack();
        let context = self.context();
        match detour {
            Detour::Spilled(register) => context.raw[usize::from(register)] = context.spill,
            Detour::Returning => {
                context.raw[RCX] = context.raw[R10];
                context.raw[RSP] -= 8;
            }
            _ => {}
        }
        self.recover(rip, state, site.pending);
        if self.observer.is_active() && self.cache.fragment_at(fault_host as Host).is_observed != 0
        {
            self.observer.cut_block(fault_host as Host, rip, site.pending);
        }
        match detour {
            Detour::BudgetProbe => Next::Continue,
            Detour::WatchProbe | Detour::Returning => Next::Step,
            _ => self.explain(fault),
        }
    }

    /// Tells the guest's own faults from those that our protections caused.
    fn explain(&mut self, fault: Fault) -> Next {
        if fault.signal == kernel::SIGSEGV && fault.trap == Fault::PAGE_FAULT {
            let byte = fault.address..fault.address.saturating_add(1);
            let right = if fault.error & 2 != 0 { WRITE } else { READ };
            return match self.memory.check(&byte, right) {
                Ok(()) if self.memory.unwatch(&byte) => Next::Step,
                Err(Denied::Hidden(address)) => Next::Stop(Stop::Hidden(address)),
                _ => Next::Stop(Stop::Fault(fault)),
            };
        }
        let names_code = matches!(fault.signal, kernel::SIGILL | kernel::SIGFPE | kernel::SIGTRAP);
        let address = if names_code { self.registers.rip } else { fault.address };
        Next::Stop(Stop::Fault(Fault { address, ..fault }))
    }
}
