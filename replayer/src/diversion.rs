//! A *diversion*: a throw-away copy of a replay, in which a debugger can call a function.
//!
//! Whatever happens in it, the replay that it was forked from stays as it was. Memory that the
//! pinball lacks faults in it, so that no call computes with zeros in place of the program's data.

use std::ops::Range;

use pinball_format::event::{Assignment, Source, Task};
use pinball_guest::{GuestAddr, GuestRange};
use pinball_protocol::{Content, Diversion as Change};
use rangemap::RangeSet;

use crate::history::Traps;
use crate::{Client, Error, Halt, Reason, Session};

/// Instructions between two looks for Ctrl-C.
const SLICE: u64 = 1 << 24;
/// The stack below a thread's top holds nothing yet, so a call may use this much of it.
const FREE_STACK: u64 = 1 << 20;

pub struct Diversion(Session);

impl Diversion {
    pub fn of(replay: &mut Session) -> Result<Self, Error> {
        let mut session = replay.fork()?;
        let missing = missing_pages(&mut session)?;
        match session.divert(Change::Withhold(missing), &mut ())? {
            None => Ok(Self(session)),
            Some(_) => Err(Error::sandbox("it has too many mappings for a call")),
        }
    }

    /// For reading registers and memory.
    pub fn session(&mut self) -> &mut Session {
        &mut self.0
    }

    /// Each of these says whether it worked.
    pub fn set_register(&mut self, task: Task, register: usize, value: u64) -> Result<bool, Error> {
        self.change(Change::SetRegister(task, Assignment { register: register as u8, value }))
    }

    pub fn set_xmm(&mut self, task: Task, number: u8, bytes: [u8; 16]) -> Result<bool, Error> {
        self.change(Change::SetXmm(task, number, bytes))
    }

    pub fn map(&mut self, range: Range<GuestAddr>) -> Result<bool, Error> {
        self.change(Change::Map(range))
    }

    pub fn write(&mut self, address: GuestAddr, bytes: &[u8]) -> Result<bool, Error> {
        self.change(Change::Write(address, bytes))
    }

    fn change(&mut self, change: Change) -> Result<bool, Error> {
        Ok(self.0.divert(change, &mut ())?.is_none())
    }

    /// Runs one task alone, for one instruction or until something stops it.
    pub fn run(
        &mut self,
        task: Task,
        is_step: bool,
        traps: &Traps,
        client: &mut dyn Client,
    ) -> Result<Halt, Error> {
        traps.arm(&mut self.0)?;
        loop {
            let halt = self.0.divert(Change::Run(task, if is_step { 1 } else { SLICE }), client)?;
            let halt = halt.ok_or_else(|| Error::sandbox("it answered out of turn"))?;
            if is_step || halt.reason != Reason::Reached {
                return Ok(halt);
            } else if client.is_interrupted() {
                return Ok(Halt { reason: Reason::Interrupted, ..halt });
            }
        }
    }
}

/// The pages of which the pinball lacks any part.
fn missing_pages(session: &mut Session) -> Result<Vec<Range<GuestAddr>>, Error> {
    let mut missing = RangeSet::new();
    for (range, content) in session.unwritten()? {
        let parts = match content {
            Content::Object(source) => holes(session, &range, source)?,
            Content::File => vec![range.start.round_up_to_page()..range.end.page_start()],
            Content::LeftOut => vec![range],
        };
        missing.extend(
            parts
                .iter()
                .filter(|it| !it.is_empty())
                .map(GuestRange::pages)
                .filter(|it| !it.is_empty()),
        );
    }
    let mappings = session.mappings()?;
    for thread in session.threads()? {
        let top = thread.registers.sp().page_end();
        let stack = mappings
            .iter()
            .map(|it| it.range.addresses())
            .find(|range| range.contains(&thread.registers.sp()));
        let free = stack.map(|it| it.start.max(top.saturating_sub(FREE_STACK))..top);
        free.into_iter().filter(|it| !it.is_empty()).for_each(|free| missing.remove(free));
    }
    Ok(missing.into_iter().collect())
}

/// The parts of `range`, which shows `source`, that the page store lacks.
fn holes(
    session: &Session,
    range: &Range<GuestAddr>,
    Source { object, offset }: Source,
) -> Result<Vec<Range<GuestAddr>>, Error> {
    let pages = session.recording().pinball().pages()?;
    let size = pages.object(object).map_or(0, |file| file.size);
    let shown = offset..offset.saturating_add(range.length()).min(size);
    let stored =
        pages.pieces_in(object, shown.clone()).map(|(start, length)| start..start + length);
    let address = |at: u64| range.start + (at - offset);
    Ok(RangeSet::from_iter(stored)
        .gaps(&shown)
        .map(|gap| address(gap.start)..address(gap.end))
        .collect())
}
