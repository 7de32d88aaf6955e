//! Enters translated code, and recovers the guest's exact state from each way in which it can exit:
//! a stub, an indirect branch that found no translation, or a fault.

use linux_raw_sys::general as kernel;
use pinball_guest::registers::{R10, RCX, RSP, flags};
use pinball_guest::{Count, GuestAddr, PAGE, Registers};

use crate::cache::{
    Allocation, CodeCache, EntryKind, Exit, ExitReason, Fixup, Miss, Mode, Site, View,
};
use crate::context::{
    BRANCHED, CALL_MISSED, Context, FAULTED, JUMP_MISSED, Routines, SHARED_MISSED, SHARED_UNDONE,
};
use crate::cpu::Cpu;
use crate::detours::Detour;
use crate::emit::Host;
use crate::fault::Fault;
use crate::memory::{Denied, Memory, READ, WRITE, copy_or_fault};
use crate::observe::Observer;
use crate::shared_access::READS;
use crate::stop::Stop;
use crate::sys;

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

/// Runs translated code from `host`, which expects the allocation `state`. Returns the exit's number.
///
/// # Safety
/// The code must be made for this CPU, as the routines are.
#[inline(always)]
unsafe fn run(
    cpu: &mut Cpu,
    routines: &Routines,
    (host, state): (Host, Allocation),
    budget: u64,
) -> u32 {
    cpu.sync_fs_base();
    let Registers { general, rflags, gs_base, .. } = cpu.registers;
    cpu.context().origin = cpu.count.0.wrapping_add(budget);
    let (context, counter) = (cpu.context(), usize::from(state.counter()));
    context.raw = general;
    context.raw[counter] = budget.wrapping_neg();
    context.home[counter] = general[counter];
    context.home[R10] = general[R10];
    context.flags = rflags & flags::LIVE | flags::ALWAYS;
    context.entry = host.into();
    context.gs_base = gs_base;
    // SAFETY: the context is filled in. The code behind `host` writes only to the context, the
    // observer's tables, the shadow stack and the guest's memory.
    unsafe { routines.run() };

    let Context { flags: live, exit, .. } = *cpu.context();
    cpu.registers.rflags = rflags & !flags::LIVE | live & flags::LIVE;
    let forfeited = core::mem::take(&mut cpu.context().forfeited);
    cpu.is_preempted |= forfeited != 0;
    cpu.count += budget - forfeited;
    exit
}

/// Runs plain code on the machine's own CPU.
#[inline(always)]
pub(super) fn enter(
    cpu: &mut Cpu,
    memory: &mut Memory,
    cache: &CodeCache,
    observer: &mut Observer,
    entry: (Host, Allocation),
    budget: u64,
) -> Next {
    if observer.traces_transfers {
        observer.trace.enter(cpu.registers.pc(), cpu.count, budget);
    }
    cpu.context().cursor = observer.trace.cursor();
    // SAFETY: our caller looks for plain code only.
    let number = unsafe { run(cpu, cache.routines(Mode::Plain), entry, budget) };
    observer.trace.set_cursor(cpu.context().cursor);
    match number {
        FAULTED => after_fault(cpu, memory, cache, observer),
        SHARED_MISSED | SHARED_UNDONE => {
            Next::Stop(Stop::Hidden(after_shared(cpu, cache.view(), number)))
        }
        BRANCHED | JUMP_MISSED | CALL_MISSED => after_indirect(cpu, number),
        _ => {
            let exit = cache.exits[number as usize];
            if exit.reason == ExitReason::BUDGET {
                observer.cut_block(exit.branch - 1, exit.pc, exit.pending);
            }
            after_stub(cpu, exit, number)
        }
    }
}

/// Why a lane has left translated code. Much may change before its thread has the lock again.
pub(super) enum Left {
    For(Next),
    Missed(Miss),
    /// The next instruction has faulted, perhaps for this address.
    Faulted(GuestAddr),
}

/// Runs a lane's code, without the lock.
///
/// # Safety
/// GS must be the lane's, `area` the low area, and the entry and the routines those for lanes. The cache
/// must not be flushed meanwhile.
pub(super) unsafe fn enter_lane(
    cpu: &mut Cpu,
    (area, routines): (u64, &Routines),
    entry: (Host, Allocation),
    budget: u64,
) -> Left {
    // SAFETY: the caller's promises.
    let (number, view) = unsafe { (run(cpu, routines, entry, budget), View::published(area)) };
    let Context { fault, fault_host, .. } = *cpu.context();
    match number {
        FAULTED if fault_host < PAGE => Left::For(after_empty_slot(cpu, routines.any_landing)),
        FAULTED => match recover_at_site(cpu, view).unpack().1 {
            Fixup::BudgetProbe => Left::For(Next::Continue),
            _ => Left::Faulted(fault.address),
        },
        SHARED_MISSED | SHARED_UNDONE => Left::Faulted(after_shared(cpu, view, number)),
        BRANCHED | JUMP_MISSED | CALL_MISSED => Left::For(after_indirect(cpu, number)),
        _ => {
            // SAFETY: the caller's promises, and that exit has just been taken.
            let exit = unsafe { View::exit(area, number) };
            if exit.reason != ExitReason::MISS {
                return Left::For(after_stub(cpu, exit, number));
            } else if exit.miss().bits & Miss::HAS_SWAPPED != 0 {
                cpu.context().raw.swap(RCX, R10);
            }
            recover(cpu, exit.pc, exit.state, exit.pending);
            Left::Missed(exit.miss())
        }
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
fn after_stub(cpu: &mut Cpu, exit: Exit, index: u32) -> Next {
    if exit.reason == ExitReason::CALL {
        finish_call(cpu.context());
    }
    recover(cpu, exit.pc, exit.state, exit.pending);
    match exit.reason {
        ExitReason::SYSCALL => Next::Stop(Stop::Syscall),
        ExitReason::SPECIAL => Next::Step,
        ExitReason::FIRST_USE => Next::FirstUse,
        ExitReason::SIDE => Next::SideExit(index),
        ExitReason::BUDGET => Next::StepAtOnce,
        other => {
            other.entry_kind(exit.state).map_or(Next::Continue, |it| Next::Link(Some(index), it))
        }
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

/// Takes the guest back to before an instruction that could not use its shadow, and returns the address.
#[inline(never)]
fn after_shared(cpu: &mut Cpu, view: View, exit: u32) -> GuestAddr {
    let Context { raw, shared, fault_host, .. } = cpu.context();
    let (address, [size, usage, exchanged, ..]) = (GuestAddr(shared.address), shared.request);
    raw[RSP] = shared.guest_stack;
    if exit == SHARED_UNDONE {
        raw[usize::from(exchanged)] = shared.exchanged;
        // SAFETY: the instruction has just written that part of its shadow.
        let _ = unsafe { copy_or_fault(shared.copy, sys::input(&shared.old), size.into()) };
    }
    let host = *fault_host as Host;
    let hints = &mut cpu.site_hints[(host.wrapping_mul(0x9e37_79b1) >> 24) as usize];
    let (rip, site) = view.site_with_hints(host, hints);
    recover(cpu, rip, site.unpack().0, site.pending);
    cpu.stale_load = (usage == READS).then(|| (cpu.count, address.span(size.into())));
    address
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

/// Takes the guest back to before the instruction whose code has faulted.
fn recover_at_site(cpu: &mut Cpu, view: View) -> Site {
    let context = cpu.context();
    let (rip, site) = view.site_at(context.fault_host as Host);
    let (state, fixup) = site.unpack();
    match fixup {
        Fixup::Spilled(register) => context.raw[usize::from(register)] = context.spill,
        Fixup::Returning => {
            context.raw[RCX] = context.raw[R10];
            context.raw[RSP] -= 8;
        }
        _ => {}
    }
    recover(cpu, rip, state, site.pending);
    site
}

fn after_fault(
    cpu: &mut Cpu,
    memory: &mut Memory,
    cache: &CodeCache,
    observer: &mut Observer,
) -> Next {
    let Context { fault, fault_host, .. } = *cpu.context();
    if fault_host < PAGE {
        return after_empty_slot(cpu, cache.routines(Mode::Plain).any_landing);
    }
    let site = recover_at_site(cpu, cache.view());
    if observer.is_active() && cache.view().fragment_at(fault_host as Host).is_observed != 0 {
        observer.cut_block(fault_host as Host, cpu.registers.pc(), site.pending);
    }
    match site.unpack().1 {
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
