//! Finds where a register was set long ago, without tracing all that has run since.
//!
//! A callee leaves its caller's registers as they were. So only the function's own instructions
//! matter, and breakpoints find those at the speed of a replay.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Register};
use pinball_replayer::history::{Stop, Traps};
use pinball_replayer::{Error, GuestAddr};

use super::dataflow::{value_of, writes};
use super::past::{Past, no_traps};

/// Other threads and recursive calls meet the breakpoints too.
const MOST_STOPS: usize = 32;
const LARGEST_FUNCTION: u64 = 1 << 20;

/// The current thread's value of a register, and what tells its present call from others.
fn state(past: &mut Past, register: Register) -> Result<(Option<u64>, Option<u64>), Error> {
    let registers = past.registers()?;
    let caller = past.frames(&registers, 2)?.get(1).map(|it| it.stack_pointer());
    Ok((value_of(register, &registers), caller))
}

/// `past` stands just after an instruction. Returns an earlier count since which the thread's
/// register has kept its value, and before which it was set; `None` if none can be found.
pub fn back_to_definition(past: &mut Past, register: Register) -> Result<Option<u64>, Error> {
    let (thread, (value, mut call)) = (past.thread(), state(past, register)?);
    let mut traps = definitions(past, register)?;
    for _ in 0..MOST_STOPS {
        let Some((breakpoints, entry)) = traps.as_ref().filter(|_| value.is_some()) else { break };
        if past.back(breakpoints)? != Stop::Breakpoint {
            break;
        } else if past.thread() != thread || state(past, register)?.1 != call {
            continue;
        }
        let (count, pc) = (past.count(), past.registers()?.pc().0);
        let instruction = past.instruction(pc)?;
        if pc != *entry || writes(&mut InstructionInfoFactory::new(), &instruction, register) {
            past.go_after(count, thread)?;
            return Ok((state(past, register)?.0 == value).then_some(count + 1));
        }
        let Some(caller) = past.last_instruction(thread, count) else { break };
        past.go_before(caller)?;
        (call, traps) = (state(past, register)?.1, definitions(past, register)?);
    }
    Ok(None)
}

/// Breakpoints at the current function's entry and at its writes to a register, and that entry.
fn definitions(past: &mut Past, register: Register) -> Result<Option<(Traps, u64)>, Error> {
    let pc = past.registers()?.pc().0;
    let [start, end] = past.symbols.function_bounds(pc..pc.saturating_add(1))[..] else {
        return Ok(None);
    };
    let (code, decoder) = (
        past.read(start, (end - start).min(LARGEST_FUNCTION))?,
        &mut InstructionInfoFactory::new(),
    );
    let all = Decoder::with_ip(64, &code, start, DecoderOptions::NONE).into_iter();
    let wanted = all.filter(|it| it.ip() == start || writes(decoder, it, register));
    let breakpoints = wanted.map(|it| GuestAddr(it.ip())).collect();
    Ok(Some((Traps { breakpoints, ..no_traps() }, start)))
}
