//! Chooses where a segment stops, and makes the machine code that stops it there.
//!
//! A jump of five bytes replaces the instruction at the stop, and leads to a stub. If the segment
//! passes that instruction earlier too, the stub counts the passes down and runs copies of the
//! instructions that the jump covers. It changes no flag, and does not use the guest's stack.

use std::ops::Range;

use iced_x86::{ConditionCode, Decoder, FlowControl};
use pinball_guest::Count;

use crate::survey::{Site, Survey};

pub const JUMP_BYTES: u64 = 5;
/// A stub lies no further than this from its patch.
pub const STUB_REACH: u64 = 256 << 20;
/// What a stub adds to each pass, in instructions.
const PASS_COST: u64 = 7;
/// About what the runtime runs at a stop.
pub const STOP_COST: u64 = 120;
/// To leave out an instruction is as bad as to add this many.
const SKIP_COST: u64 = 1000;
/// The longest instruction.
const LONGEST: u64 = 15;

/// The guest stops when it comes to an address and has passed it so many times before.
#[derive(Clone, Copy)]
pub struct Stop {
    pub address: u64,
    pub passes: u64,
    pub count: Count,
}

impl Stop {
    /// The instructions that its stub adds.
    pub fn overhead(&self) -> u64 {
        self.passes * PASS_COST
    }
}

pub enum Choice {
    /// At the segment's end, or a few instructions before it.
    Last(Stop),
    /// On the way, in code that seldom runs, so that the passes of a hot loop need not be counted
    /// from the segment's start.
    Earlier(Stop),
    /// No instruction can be patched.
    None,
}

/// `end_address` is where the guest stands after the segment.
pub fn choose(survey: &Survey, segment: Range<Count>, end_address: u64) -> Choice {
    let passes = survey.sites.get(&end_address).map_or(0, |site| site.runs);
    let at_end = Stop { address: end_address, passes, count: segment.end };
    let last_runs = survey.sites.iter().filter(|(address, _)| **address != end_address);
    let last_runs =
        last_runs.map(|(&address, it)| Stop { address, passes: it.runs - 1, count: it.last_count });
    let mut stops = Vec::from_iter(last_runs.chain([at_end]).filter(|it| it.count > segment.start));
    let mut cheapest = |cost: &dyn Fn(&Stop) -> u128| {
        stops.sort_by_key(cost);
        stops.iter().find(|stop| can_patch(survey, stop)).map(|stop| (*stop, cost(stop)))
    };
    let (length, left) =
        (segment.end - segment.start, |stop: &Stop| u128::from(segment.end - stop.count));
    let Some((last, cost)) =
        cheapest(&|it| u128::from(it.overhead()) + left(it) * u128::from(SKIP_COST))
    else {
        return Choice::None;
    };
    if last.overhead() <= (length / 10_000).max(4 * STOP_COST) {
        return Choice::Last(last);
    }
    // What remains after an earlier stop is taken to cost its share of the whole.
    match cheapest(&|it| {
        u128::from(it.overhead() + STOP_COST) + cost * left(it) / u128::from(length)
    }) {
        Some((earlier, less)) if less < cost / 2 && earlier.count < last.count => {
            Choice::Earlier(earlier)
        }
        _ => Choice::Last(last),
    }
}

fn can_patch(survey: &Survey, stop: &Stop) -> bool {
    let covered = stop.address..stop.address.saturating_add(JUMP_BYTES);
    let before = survey.sites.range(stop.address.saturating_sub(LONGEST)..stop.address);
    let mut inner = survey.sites.range(covered.clone()).filter(|(at, _)| **at != stop.address);
    let copied = Vec::from_iter(displaced(survey, stop.address));
    let farthest = [stop.address.wrapping_sub(STUB_REACH), stop.address.wrapping_add(STUB_REACH)];
    let is_movable = |site: &&Site| farthest.iter().all(|&to| moved(site, to).is_some());
    before.into_iter().all(|(_, site)| site.instruction.next_ip() <= stop.address)
        && inner
            .all(|(&at, site)| !site.is_target && copied.iter().any(|it| it.instruction.ip() == at))
        && !survey.uses_as_data(
            covered.start..copied.last().map_or(0, |it| it.instruction.next_ip()).max(covered.end),
        )
        && (stop.passes == 0 || copied.iter().all(is_movable))
}

/// The instructions that run in the segment and start under a jump at `address`.
fn displaced(survey: &Survey, address: u64) -> impl Iterator<Item = &Site> {
    let next = |site: &&Site| survey.sites.get(&site.instruction.next_ip());
    std::iter::successors(survey.sites.get(&address), next)
        .take_while(move |site| site.instruction.ip() - address < JUMP_BYTES)
}

/// An opcode that ends in the distance to `target`, as it must be at `address`.
fn relative(opcode: &[u8], address: u64, target: u64) -> Option<Vec<u8>> {
    let distance = target.wrapping_sub(address.wrapping_add(opcode.len() as u64 + 4)) as i64;
    Some([opcode, &i32::try_from(distance).ok()?.to_le_bytes()].concat())
}

/// `None` if it is too far.
pub fn jump(address: u64, target: u64) -> Option<Vec<u8>> {
    relative(&[0xe9], address, target)
}

/// Code that does at `address` what an instruction does in its own place.
fn moved(Site { instruction, bytes, .. }: &Site, address: u64) -> Option<Vec<u8>> {
    match instruction.flow_control() {
        FlowControl::UnconditionalBranch => jump(address, instruction.near_branch_target()),
        FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
            let condition = instruction.condition_code() as u8 - ConditionCode::o as u8;
            relative(&[0x0f, 0x80 | condition], address, instruction.near_branch_target())
        }
        FlowControl::Next | FlowControl::IndirectBranch | FlowControl::Return => {
            let mut copy = bytes.clone();
            if instruction.is_ip_rel_memory_operand() {
                let mut decoder = Decoder::new(64, bytes, 0);
                let decoded = decoder.decode();
                let offset = decoder.get_constant_offsets(&decoded).displacement_offset();
                let next = address.wrapping_add(bytes.len() as u64);
                let distance = instruction.ip_rel_memory_address().wrapping_sub(next) as i64;
                let distance = i32::try_from(distance).ok()?.to_le_bytes();
                copy.get_mut(offset..offset + 4)?.copy_from_slice(&distance);
            }
            Some(copy)
        }
        // A call would push the stub's address.
        _ => None,
    }
}

/// The stub for `stop`, to lie at `address`. The word at `counter` must hold one more than the
/// passes, and the word after it is scratch. The stub leaves by a jump to `runtime`.
pub fn stub(
    survey: &Survey,
    stop: &Stop,
    address: u64,
    counter: u64,
    runtime: u64,
) -> Option<Vec<u8>> {
    const LOAD_RCX: &[u8] = &[0x48, 0x8b, 0x0d];
    const STORE_RCX: &[u8] = &[0x48, 0x89, 0x0d];
    const LOOP: u8 = 0xe2;
    const JUMP_TO_NEXT_WORD: &[u8] = &[0xff, 0x25, 0, 0, 0, 0];
    let leave = [JUMP_TO_NEXT_WORD, &runtime.to_le_bytes()].concat();
    if stop.passes == 0 {
        return Some(leave);
    }
    let (mut code, saved) = (Vec::new(), counter + 8);
    let here = |code: &Vec<u8>| address + code.len() as u64;
    code.extend(relative(STORE_RCX, here(&code), saved)?);
    code.extend(relative(LOAD_RCX, here(&code), counter)?);
    code.extend([LOOP, (LOAD_RCX.len() + 4 + leave.len()) as u8]);
    code.extend(relative(LOAD_RCX, here(&code), saved)?);
    code.extend(leave);
    code.extend(relative(STORE_RCX, here(&code), counter)?);
    code.extend(relative(LOAD_RCX, here(&code), saved)?);
    let mut back = stop.address;
    for site in displaced(survey, stop.address) {
        code.extend(moved(site, here(&code))?);
        back = site.instruction.next_ip();
    }
    code.extend(jump(here(&code), back)?);
    Some(code)
}
