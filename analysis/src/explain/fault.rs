//! What an instruction that faulted tried to do, and where its bad operand came from.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
use pinball_format::Exit;
use pinball_format::event::Registers;
use pinball_replayer::Error;
use pinball_replayer::history::{Signal, Stop};

use super::dataflow::{Holder, Source, address_source, is_write, read_operand, value_of, whole};
use super::events::{Events, Loss};
use super::heap;
use super::origin::{self, Named};
use super::past::{Past, no_traps};
use super::report::{Address, Fault, Findings, Role};
use super::trail::{Aim, End, Trail, Use, follow};
use super::window::Ran;
use crate::disassembly;

/// An access this near the stack pointer that faults has run out of stack.
const STACK_REACH: u64 = 64 << 10;
const HANDLER_FRAMES: usize = 64;

/// The operand that made an instruction fault.
struct Operand {
    what: String,
    address: Option<u64>,
    from: Source,
    at: Use,
    /// The instruction, if it has loaded the operand itself.
    load: Option<Ran>,
}

/// Looks at the fault that has ended the process, or whose handler has.
pub fn examine(
    past: &mut Past,
    exit: Option<Exit>,
    events: &Events,
    found: &mut Findings,
) -> Result<Option<Fault>, Error> {
    let Some(signal) = go_to_fault(past, exit)? else { return Ok(None) };
    let (at, registers) = (past.moment()?, past.registers()?);
    let is_deep = past.frames(&registers, 2)?.len() > 1;
    let Operand { mut what, address, from, at: used, load } = operand(past, signal, &registers)?;
    if used.count < at.count {
        found.trail.push(past.step(Role::Branch, "it went there")?);
        past.go_to_end(exit)?;
    }
    let is_near = |it: u64| it.abs_diff(registers.sp().0) < STACK_REACH;
    let is_stack_overflow = is_deep
        && address.is_some_and(|it| is_near(it) && it != registers.pc().0)
        && !past.permits(registers.sp().0.wrapping_sub(STACK_REACH / 16), PROT_WRITE);
    if is_stack_overflow {
        what = format!("the stack overflowed: {what}");
    } else if !matches!(from, Source::Computed) || address.is_some() {
        let loss = address.and_then(|it| events.losses.get(&it)).copied();
        let mut trail = follow(past, from, used, Aim::Offset, loss.map_or(0, |it| it.count))?;
        trail.loads.splice(..0, load.map(|ran| (ran.clone(), ran.read.start)));
        let named = if address.is_some() { Named::Address } else { Named::Divisor };
        match loss.filter(|&it| explains(it, &trail)) {
            Some(loss) => name_loss(past, loss, found)?,
            None => trace_origin(past, &trail, named, found)?,
        }
    }
    Ok(Some(Fault {
        signal: signal.number,
        what,
        address: address.map(Address),
        is_stack_overflow,
        at,
    }))
}

/// A handler may end the process, or raise the signal again. That arrives at once, or else when the
/// handler has returned to the instruction that faulted.
fn go_to_fault(past: &mut Past, exit: Option<Exit>) -> Result<Option<Signal>, Error> {
    let fatal = past.go_to_end(exit)?;
    if fatal.is_some_and(|it| it.fault.is_some()) {
        return Ok(fatal);
    }
    let (thread, registers) = (past.thread(), past.registers()?);
    let is_fault = |number: u8| [SIGSEGV, SIGBUS, SIGFPE, SIGILL].contains(&number.into());
    let skipped = usize::from(!fatal.is_some_and(|it| is_fault(it.number)));
    let frames = past.frames(&registers, HANDLER_FRAMES)?;
    let interrupted = Vec::from_iter(frames.iter().skip(skipped).filter(|it| !it.has_called));
    let mut traps = no_traps();
    traps.passed_signals.retain(|&it| !is_fault(it));
    // The first may be the fatal signal itself.
    for _ in 0..2 {
        if interrupted.is_empty() || !matches!(past.back(&traps)?, Stop::Signal(_)) {
            break;
        }
        if let Some(signal) = past.signal().filter(|it| it.fault.is_some()) {
            let pc = past.registers()?.pc().0;
            let is_same = past.thread() == thread && interrupted.iter().any(|it| it.pc == pc);
            return Ok(is_same.then_some(signal));
        }
    }
    Ok(None)
}

/// `past` stands at the fault.
fn operand(past: &mut Past, signal: Signal, registers: &Registers) -> Result<Operand, Error> {
    let (pc, reported) = (registers.pc().0, signal.fault.map_or(0, |it| it.0));
    let at = Use { count: past.count(), thread: past.thread(), size: 8 };
    if !past.permits(pc, PROT_EXEC) {
        let what = format!("it came to {pc:#x}, {}", state(past, pc, "holds no code"));
        let unknown = Operand { what, address: Some(pc), from: Source::Computed, at, load: None };
        let Some(count) = past.last_instruction(at.thread, at.count) else { return Ok(unknown) };
        past.go_before(count)?;
        return Ok(Operand {
            what: unknown.what.clone(),
            ..branch_target(past)?.unwrap_or(unknown)
        });
    }
    let instruction = past.instruction(pc)?;
    let text = disassembly::text(&instruction);
    if matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
        && i32::from(signal.number) == SIGFPE
    {
        let (from, load) = first_operand(&instruction, registers, at);
        let size = match instruction.op0_kind() {
            OpKind::Register => instruction.op0_register().size(),
            _ => instruction.memory_size().size(),
        };
        let what = format!("`{text}` divided by zero, or its quotient was too large");
        return Ok(Operand {
            what,
            address: None,
            from,
            at: Use { size: size as u64, ..at },
            load,
        });
    }
    let mut decoder = InstructionInfoFactory::new();
    let is_access = [SIGSEGV, SIGBUS].contains(&signal.number.into());
    for used in decoder.info(&instruction).used_memory().iter().filter(|_| is_access) {
        let Some(first) = used.virtual_address(0, |it, _, _| value_of(it, registers)) else {
            continue;
        };
        let last = first.wrapping_add(used.memory_size().size().saturating_sub(1) as u64);
        let (verb, rights) =
            if is_write(used.access()) { ("write", PROT_WRITE) } else { ("read", PROT_READ) };
        let is_reported = reported != 0 && (first..=last).contains(&reported);
        let refused = [first, last].into_iter().find(|&it| !past.permits(it, rights));
        if let Some(address) = is_reported.then_some(reported).or(refused) {
            let why = match past.permits(address, rights) {
                true => "which is mapped, but has no memory or file behind it".into(),
                false => state(past, address, "does not permit that"),
            };
            let (what, from) = (
                format!("`{text}` tried to {verb} {address:#x}, {why}"),
                address_source(used.base(), used.index()),
            );
            return Ok(Operand { what, address: Some(address), from, at, load: None });
        }
    }
    let what = format!("`{text}` could not run");
    let unknown = Operand { what, address: None, from: Source::Computed, at, load: None };
    Ok(branch_target(past)?.filter(|_| is_access).unwrap_or(unknown))
}

fn state(past: &Past, address: u64, refusal: &str) -> String {
    match past.mapping(address).map(|it| String::from_utf8_lossy(&it.name)) {
        None => "where nothing is mapped".into(),
        Some(name) if name.is_empty() => format!("in memory that {refusal}"),
        Some(name) => format!("in a part of {name} that {refusal}"),
    }
}

/// Where an instruction's only input is, and the load if that is in memory.
fn first_operand(
    instruction: &Instruction,
    registers: &Registers,
    at: Use,
) -> (Source, Option<Ran>) {
    let operand = read_operand(instruction);
    let Some(address) =
        operand.and_then(|it| it.virtual_address(0, |it, _, _| value_of(it, registers)))
    else {
        return (Source::Copy(whole(instruction.op0_register())), None);
    };
    let (read, Use { count, thread, .. }) = (address..address.saturating_add(8), at);
    let load = Ran { count, thread, instruction: *instruction, read, written: 0..0 };
    let is_frame = operand.is_some_and(|it| it.base() == Register::RSP);
    (Source::Copy(Holder::Memory(address)), Some(load).filter(|_| !is_frame))
}

/// The target of the indirect branch or the return that `past` stands at.
fn branch_target(past: &mut Past) -> Result<Option<Operand>, Error> {
    use FlowControl::{IndirectBranch, IndirectCall, Return};
    let (registers, at) =
        (past.registers()?, Use { count: past.count(), thread: past.thread(), size: 8 });
    let instruction = past.instruction(registers.pc().0)?;
    if !matches!(instruction.flow_control(), IndirectBranch | IndirectCall | Return) {
        return Ok(None);
    }
    let (from, load) = first_operand(&instruction, &registers, at);
    let target = match from {
        Source::Copy(Holder::Memory(address)) => past.number(address, 8)?,
        _ => value_of(instruction.op0_register(), &registers).unwrap_or(0),
    };
    let text = disassembly::text(&instruction);
    let what =
        format!("`{text}` tried to go to {target:#x}, {}", state(past, target, "holds no code"));
    Ok(Some(Operand { what, address: Some(target), from, at, load }))
}

/// An address can fall by chance where something else once was. Then it was made later.
fn explains(loss: Loss, trail: &Trail) -> bool {
    match trail.end {
        _ if trail.stores.iter().any(|it| it.spoils && !it.is_exact) => false,
        End::Older | End::Initial | End::Lost(_) | End::Computed(_) => true,
        End::Constant(_) => !loss.is_unmapped || trail.stores.is_empty(),
        End::Kernel(count, _) | End::Allocated(count, _) => count < loss.count,
    }
}

fn name_loss(past: &mut Past, loss: Loss, found: &mut Findings) -> Result<(), Error> {
    past.go_before(loss.count)?;
    let registers = past.registers()?;
    let call = past.syscall_at(&registers)?.map_or("the kernel", |it| it.0);
    let verb = if loss.is_unmapped { "took the memory away" } else { "set the memory's rights" };
    found.add_origin(past.step(Role::Unmap, format!("{call} {verb}"))?);
    Ok(())
}

fn trace_origin(
    past: &mut Past,
    trail: &Trail,
    named: Named,
    found: &mut Findings,
) -> Result<(), Error> {
    origin::describe(past, trail, named, found)?;
    if heap::find_stale_load(past, trail, found)? {
        return Ok(());
    }
    // An element that was never written may be the wrong one.
    let is_unwritten =
        matches!(trail.end, End::Initial | End::Kernel(_, Some(_))) && trail.stores.is_empty();
    if let Some((ran, _)) = trail.loads.last().filter(|_| is_unwritten && found.origin.is_none())
        && let Some(operand) = read_operand(&ran.instruction)
    {
        let at = Use { count: ran.count, thread: ran.thread, size: 8 };
        let index =
            follow(past, address_source(operand.base(), operand.index()), at, Aim::Offset, 0)?;
        origin::describe_index(past, &index, found)?;
    }
    Ok(())
}
