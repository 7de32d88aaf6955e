//! The loop that a thread was running when it was stopped.

use std::collections::BTreeSet;

use iced_x86::{FlowControl, Register};
use pinball_replayer::Error;
use pinball_replayer::tool::Guest;

use super::past::Past;
use super::report::Loop;
use super::window::{Ran, Window};
use crate::callers::Caller;

const TRACED: u64 = 1 << 16;
const SHORTEST: usize = 64;
const FEWEST_ROUNDS: usize = 3;
const MOST_READS: usize = 3;

pub fn find_loop(past: &mut Past, thread: u32, end: u64) -> Result<Option<Loop>, Error> {
    let Some(last) = past.last_instruction(thread, end) else { return Ok(None) };
    let window = Window::before(past, last + 1, TRACED)?;
    let own = Vec::from_iter(window.ran.iter().filter(|it| it.thread == thread));
    // A loop that sleeps has run few instructions, so ever shorter stretches are tried.
    let lengths = std::iter::successors(Some(own.len()), |it| Some(it / 2));
    let stretches = lengths.take_while(|&it| it > SHORTEST).map(|it| &own[own.len() - it..]);
    let Some((stretch, (round, outermost))) =
        stretches.into_iter().find_map(|it| Some((it, last_round(it)?)))
    else {
        return Ok(None);
    };
    // It has left any loop that does not make the call that it is in.
    past.go_after(last, thread)?;
    let registers = past.registers()?;
    let is_in_call = past.syscall_at(&registers)?.is_some();
    if is_in_call && round.iter().all(|it| it.instruction.ip() != registers.pc().0) {
        return Ok(None);
    }
    let guest = Guest::running(&past.symbols);
    let places = in_common_function(outermost.iter().map(|&at| Caller::at(&guest, at)).collect());
    let Some(Caller { function, file, .. }) = places.first().cloned() else { return Ok(None) };
    let lines = places.iter().filter(|it| it.file == file).filter_map(|it| it.line);
    let lines = lines.clone().min().zip(lines.max());

    let top = registers.sp().0;
    let is_outside = |it: &&Ran, address| {
        it.instruction.segment_prefix() != Register::FS
            && past.mapping(address) != past.mapping(top)
    };
    // A failed attempt at a lock stores what was there.
    let stores = |it: &&Ran| !it.written.is_empty() && !it.instruction.has_lock_prefix();
    let writes = round.iter().any(|it| stores(it) && is_outside(it, it.written.start));
    let reads = stretch[stretch.len() / 2..]
        .iter()
        .filter(|it| it.instruction.flow_control() == FlowControl::Next)
        .filter(|it| !it.read.is_empty() && is_outside(it, it.read.start));
    let reads = BTreeSet::from_iter(reads.map(|it| it.read.start));
    let is_data = |&&at: &&u64| past.permits(at, libc::PROT_WRITE);
    let reads =
        Vec::from_iter(reads.iter().filter(is_data).take(MOST_READS + 1).map(|&at| past.place(at)));
    let reads = if reads.len() > MOST_READS { Vec::new() } else { reads };
    Ok(Some(Loop { function, file, lines, instructions: round.len() as u64, writes, reads }))
}

/// The last whole round of the outermost loop, and the addresses of that function's instructions in it.
fn last_round<'a>(ran: &'a [&'a Ran]) -> Option<(&'a [&'a Ran], Vec<u64>)> {
    let depths = Vec::from_iter(ran.iter().scan(0i64, |depth, it| {
        let own = *depth;
        match it.instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall
                if it.instruction.is_stack_instruction() =>
            {
                *depth += 1
            }
            FlowControl::Return => *depth -= 1,
            _ => {}
        }
        Some(own)
    }));
    // The first half may have led up to the loop.
    let recent = ran.len() / 2..ran.len();
    let least = *depths[recent.clone()].iter().min()?;
    let outermost = Vec::from_iter(recent.filter(|&index| depths[index] == least));
    let address = |index: &usize| ran[*index].instruction.ip();
    let head = outermost.iter().map(address).min()?;
    let starts = Vec::from_iter(outermost.iter().filter(|it| address(it) == head));
    let [.., &before, &latest] = starts[..] else { return None };
    let addresses = outermost.iter().filter(|it| (*starts[0]..latest).contains(it)).map(address);
    let addresses = BTreeSet::from_iter(addresses).into_iter().collect();
    // A thread that has gone on for longer than any round has left the loop.
    let longest = starts.windows(2).map(|pair| pair[1] - pair[0]).max()?;
    (starts.len() >= FEWEST_ROUNDS && ran.len() - latest <= 2 * longest)
        .then(|| (&ran[before..latest], addresses))
}

/// Of the inlined calls at each address of a loop, the frame of the innermost function that holds
/// them all and is the program's own.
fn in_common_function(mut stacks: Vec<Vec<Caller>>) -> Vec<Caller> {
    let mut frames = Vec::new();
    while let Some(inner) = stacks.iter_mut().map(Vec::pop).collect::<Option<Vec<_>>>()
        && let Some(first) = inner.first()
        && (frames.is_empty() || inner.iter().all(|it| it.function == first.function))
    {
        if frames.is_empty() || !first.is_runtime() {
            frames = inner;
        }
    }
    frames
}
