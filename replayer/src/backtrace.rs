//! A thread's call stack, unwound from its registers and the memory of a replay that waits.

use std::collections::HashMap;

use pinball_format::event::Registers;
use pinball_guest::{GuestAddr, PAGE};
use pinball_symbols::Frame;

use crate::{Error, Session, Symbols};

const EXECUTE: u8 = 4;

/// Up to `most` frames, the innermost first. `symbols` must show what is mapped now. The frames
/// end early where the unwind tables or the stack are missing or damaged.
pub fn backtrace(
    session: &mut Session,
    symbols: &Symbols,
    registers: &Registers,
    most: usize,
) -> Result<Vec<Frame>, Error> {
    let mut code = session.mappings()?;
    code.retain(|mapping| mapping.protection & EXECUTE != 0);
    let is_code = |address| {
        let after = code.partition_point(|it| it.range.start <= address);
        code[..after].last().is_some_and(|it| it.range.range().contains(&address))
    };
    let mut pages = HashMap::new();
    let mut byte = |address: u64| {
        let page = pages.entry(GuestAddr(address).page_start()).or_insert_with_key(|&start| {
            let mut bytes = vec![0; PAGE as usize];
            // A sandbox that has gone fails the next request too.
            let length = session.read_memory(start, &mut bytes).unwrap_or(0);
            bytes.truncate(length);
            bytes
        });
        page.get((address % PAGE) as usize).copied()
    };
    let mut read = |address: u64| {
        let mut places = (0..8).rev().map(|offset| address.wrapping_add(offset));
        places.try_fold(0, |word, place| Some(word << 8 | u64::from(byte(place)?)))
    };
    let general = std::array::from_fn(|number| Some(registers.0[number]));
    let innermost = Frame { pc: registers.pc().0, has_called: false, registers: general };
    let next = |frame: &Frame| {
        // Only a signal's handler may be on another stack than its caller.
        let rises = |it: &Frame| it.stack_pointer() > frame.stack_pointer() || !it.has_called;
        symbols.caller(frame, is_code, &mut read).filter(rises)
    };
    Ok(std::iter::successors(Some(innermost), next).take(most).collect())
}
