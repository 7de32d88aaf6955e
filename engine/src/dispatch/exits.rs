//! Enters translated code, and recovers the guest's exact state from each way in which it can exit:
//! a stub, an indirect branch that found no translation, or a fault.

use linux_raw_sys::general as kernel;
use pinball_guest::registers::{R10, RCX, RSP, flags};
use pinball_guest::{Count, GuestAddr, PAGE, Registers};

use crate::cache::{Allocation, CodeCache, EntryKind, ExitReason, Fixup};
use crate::context::{
    BRANCHED, CALL_MISSED, Context, FAULTED, JUMP_MISSED, SHARED_MISSED, SHARED_UNDONE,
};
use crate::cpu::Cpu;
use crate::detours::Detour;
use crate::emit::Host;
use crate::fault::Fault;
use crate::memory::{Denied, Memory, READ, WRITE};
use crate::observe::Observer;
use crate::shared_access::READS;
use crate::stop::Stop;

/// What the dispatcher must do after translated code has exited.
pub(super) enum Next {
    /// Go on at `rip`.
    Continue,
    /// Go on at `rip`, and link this exit (or else the indirect branches) to that translation.
    Link(Option<u32>, EntryKind),
    /// This side exit was taken for the first time, and needs its stub.
    SideExit(u32),
    /// The next instruction must run alone.
    Step,
    /// It must do so this once, so that the features which it needs are noticed.
    FirstUse,
    /// It must do so before anything else, since the flags are not exact.
    StepAtOnce,
    Stop(Stop),
}

/// Runs translated code from `host`, which expects the allocation `state`.
#[inline(always)]
pub(super) fn enter(
    cpu: &mut Cpu,
    memory: &mut Memory,
    cache: &CodeCache,
    observer: &mut Observer,
    (host, state): (Host, Allocation),
    budget: u64,
) -> Next {
    cpu.sync_fs_base();
    let Registers { general, rflags, gs_base, .. } = cpu.registers;
    if observer.traces_transfers {
        observer.trace.enter(cpu.registers.pc(), cpu.count, budget);
    }
    cpu.context().origin = cpu.count.0.wrapping_add(budget);
    let context = cpu.context();
    (context.sites, context.fragments) = (cache.sites.len(), cache.fragments.len());
    let counter = usize::from(state.counter());
    context.raw = general;
    context.raw[counter] = budget.wrapping_neg();
    context.home[counter] = general[counter];
    context.home[R10] = general[R10];
    context.flags = rflags & flags::LIVE | flags::ALWAYS;
    context.entry = host.into();
    context.gs_base = gs_base;
    context.cursor = observer.trace.cursor();
    // SAFETY: the context is filled in. The code behind `host` writes only to the context, the
    // observer's tables, the shadow stack and the guest's memory.
    unsafe { cache.routines.run() };

    let Context { flags: live, cursor, exit, .. } = *cpu.context();
    cpu.registers.rflags = rflags & !flags::LIVE | live & flags::LIVE;
    observer.trace.set_cursor(cursor);
    let forfeited = core::mem::take(&mut cpu.context().forfeited);
    cpu.is_preempted |= forfeited != 0;
    cpu.count += budget - forfeited;
    match exit {
        FAULTED => after_fault(cpu, memory, cache, observer),
        SHARED_MISSED | SHARED_UNDONE => after_shared(cpu, memory, cache, exit),
        BRANCHED | JUMP_MISSED | CALL_MISSED => after_indirect(cpu, exit),
        _ => after_stub(cpu, cache, observer, exit),
    }
}

/// Takes the guest's registers and the count out of the context.
#[inline(always)]
fn recover(cpu: &mut Cpu, rip: GuestAddr, state: Allocation, pending: i8) {
    let (context, counter) = (cpu.context(), usize::from(state.counter()));
    let mut general = context.raw;
    let counted = core::mem::replace(&mut general[counter], context.home[counter]);
    if state.has_scratch() {
        general[R10] = context.home[R10];
    }
    (cpu.registers.general, cpu.registers.rip) = (general, rip.0);
    cpu.count = Count(cpu.count.0.wrapping_add(counted).wrapping_add_signed(pending.into()));
}

#[inline(always)]
fn after_stub(cpu: &mut Cpu, cache: &CodeCache, observer: &mut Observer, index: u32) -> Next {
    let exit = cache.exits[index as usize];
    if exit.reason == ExitReason::CALL {
        finish_call(cpu.context());
    }
    recover(cpu, exit.pc, exit.state, exit.pending);
    match exit.reason {
        ExitReason::SYSCALL => Next::Stop(Stop::Syscall),
        ExitReason::JUMP | ExitReason::BRANCH => Next::Link(Some(index), EntryKind(exit.state.0)),
        ExitReason::CALL => Next::Link(Some(index), EntryKind::CALL),
        ExitReason::SPECIAL => Next::Step,
        ExitReason::FIRST_USE => Next::FirstUse,
        ExitReason::SIDE => Next::SideExit(index),
        ExitReason::BUDGET => {
            observer.cut_block(exit.branch - 1, exit.pc, exit.pending);
            Next::StepAtOnce
        }
        _ => Next::Continue,
    }
}

/// Replaces the host's return address by the guest's, as the called fragment would have done.
fn finish_call(Context { raw, .. }: &Context) {
    // SAFETY: the host's `call` has just written the top of the guest's stack.
    unsafe { (raw[RSP] as *mut u64).write_unaligned(raw[R10]) };
}

fn after_indirect(cpu: &mut Cpu, exit: u32) -> Next {
    let context = cpu.context();
    if exit == CALL_MISSED {
        finish_call(context);
    }
    let raw = &mut context.raw;
    let (rip, rcx, next) = match exit {
        BRANCHED => (raw[R10], raw[RCX], Next::Continue),
        JUMP_MISSED => (raw[R10], context.spill, Next::Link(None, EntryKind::INDIRECT_JUMP)),
        _ => (context.target, context.spill, Next::Link(None, EntryKind::INDIRECT_CALL)),
    };
    raw[RCX] = rcx;
    recover(cpu, GuestAddr(rip), Allocation::USUAL, 0);
    next
}

/// Takes the guest back to before an instruction that could not use its shadow.
#[inline(never)]
fn after_shared(cpu: &mut Cpu, memory: &mut Memory, cache: &CodeCache, exit: u32) -> Next {
    let Context { raw, shared, fault_host, .. } = cpu.context();
    let (address, [size, usage, exchanged, ..]) = (GuestAddr(shared.address), shared.request);
    raw[RSP] = shared.guest_stack;
    if exit == SHARED_UNDONE {
        raw[usize::from(exchanged)] = shared.exchanged;
        // A shadow can always be written.
        let _ = memory.poke(address, &shared.old[..size.into()]);
    }
    let (rip, site) = cache.site_at(*fault_host as Host);
    recover(cpu, rip, site.unpack().0, site.pending);
    cpu.stale_load = (usage == READS).then(|| (cpu.count, address.span(size.into())));
    Next::Stop(Stop::Hidden(address))
}

/// A return has found an empty slot in the shadow stack. This does what
/// [`any_landing`](crate::context::Routines::any_landing) does, and points the slot there.
fn after_empty_slot(cpu: &mut Cpu, any_landing: Host) -> Next {
    let rsp = cpu.context().raw[RSP];
    let slot = (cpu.shadow_stack + u64::from(rsp as u32)) as *mut u64;
    let context = cpu.context();
    // SAFETY: the return has just written below the stack, and the slot is in the shadow stack.
    unsafe {
        ((rsp - 8) as *mut u64).write_unaligned(context.raw[RCX]);
        slot.write_unaligned(any_landing.into());
    }
    context.raw.swap(R10, RCX);
    after_indirect(cpu, BRANCHED)
}

fn after_fault(
    cpu: &mut Cpu,
    memory: &mut Memory,
    cache: &CodeCache,
    observer: &mut Observer,
) -> Next {
    let Context { fault, fault_host, .. } = *cpu.context();
    if fault_host < PAGE {
        return after_empty_slot(cpu, cache.routines.any_landing);
    }
    let (rip, site) = cache.site_at(fault_host as Host);
    let (state, fixup) = site.unpack();
    let context = cpu.context();
    match fixup {
        Fixup::Spilled(register) => context.raw[usize::from(register)] = context.spill,
        Fixup::Returning => {
            context.raw[RCX] = context.raw[R10];
            context.raw[RSP] -= 8;
        }
        _ => {}
    }
    recover(cpu, rip, state, site.pending);
    if observer.is_active() && cache.fragment_at(fault_host as Host).is_observed != 0 {
        observer.cut_block(fault_host as Host, rip, site.pending);
    }
    match fixup {
        Fixup::BudgetProbe => Next::Continue,
        Fixup::WatchProbe | Fixup::Returning => Next::Step,
        _ if cache.feature_sites.is_trap(&cache.code, fault_host as Host) => Next::StepAtOnce,
        _ => attribute(fault, cpu, memory),
    }
}

/// Tells the guest's own faults from those that our protections caused.
fn attribute(fault: Fault, cpu: &mut Cpu, memory: &mut Memory) -> Next {
    if fault.signal == kernel::SIGSEGV && fault.trap == Fault::PAGE_FAULT {
        let byte = fault.address.span(1);
        let right = if fault.error & 2 != 0 { WRITE } else { READ };
        return match memory.check(&byte, right) {
            Ok(()) if memory.unprotect_code(&byte) => {
                cpu.note_detour(Detour::WritesCode);
                Next::Step
            }
            Err(Denied::Hidden(address)) => Next::Stop(Stop::Hidden(address)),
            _ => Next::Stop(Stop::Fault(fault)),
        };
    }
    // A store to the real memory behind a shadow has gone past the end of its file.
    if fault.signal == kernel::SIGBUS
        && let Some(address) = memory.shadows.guest_address_of(fault.address.0)
    {
        return Next::Stop(Stop::Hidden(address));
    }
    let names_code = matches!(fault.signal, kernel::SIGILL | kernel::SIGFPE | kernel::SIGTRAP);
    Next::Stop(Stop::Fault(Fault {
        address: if names_code { cpu.registers.pc() } else { fault.address },
        ..fault
    }))
}
