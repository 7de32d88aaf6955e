//! A moment of a run, as users name it: a count, or the Nth time that an instruction runs.

use std::fmt::{self, Display};
use std::str::FromStr;

use pinball_engine::SymbolBreakpoints;
use pinball_format::units::{UnitError, parse_count};
use pinball_guest::{GuestAddr, Registers};

use crate::{Error, Goal, Halt, Listener, Reason, Session, Symbols};

/// A POINT. `nth` counts from 1, and from where the replay stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    /// After this many instructions.
    Count(u64),
    /// Just before a function's first instruction.
    Symbol {
        /// In any spelling that `pinball_symbols` finds.
        name: String,
        /// Which time.
        nth: u64,
    },
    /// Just before the instruction at an address.
    Address {
        /// Where.
        address: u64,
        /// Which time.
        nth: u64,
    },
}

/// Text that is not a POINT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PointError {
    /// It begins like a count.
    #[error(transparent)]
    Count(#[from] UnitError),
    /// It begins like an address.
    #[error("not an address; write it as 0x401000")]
    Address,
    /// What follows the colon is wrong.
    #[error("the number after the colon counts from 1; write it as main:1 or 0x401000:20")]
    Nth,
}

impl FromStr for Point {
    type Err = PointError;

    fn from_str(text: &str) -> Result<Self, PointError> {
        let text = text.trim();
        // A C++ name has colons of its own: in pairs, or in a tag such as `[abi:cxx11]`.
        let suffixed = text.rsplit_once(':');
        let suffixed = suffixed.filter(|(place, nth)| !place.ends_with(':') && !nth.contains(']'));
        let (place, nth) = suffixed.unwrap_or((text, "1"));
        let nth = parse_count(nth).ok().filter(|&nth| nth > 0).ok_or(PointError::Nth)?;
        if let Some(hex) = place.strip_prefix("0x").or(place.strip_prefix("0X")) {
            let address = u64::from_str_radix(&hex.replace('_', ""), 16);
            return Ok(Self::Address { address: address.map_err(|_| PointError::Address)?, nth });
        }
        let is_name = place.starts_with(|first: char| !first.is_ascii_digit() && first != '-');
        if is_name || place.contains("+0x") {
            return Ok(Self::Symbol { name: place.into(), nth });
        }
        Ok(Self::Count(parse_count(text)?))
    }
}

impl Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => write!(out, "{count}"),
            Self::Symbol { name, nth } => write!(out, "{name}:{nth}"),
            Self::Address { address, nth } => write!(out, "{address:#x}:{nth}"),
        }
    }
}

impl Point {
    /// Why a process has not come here in so many `hits`. `was_found` if a file had the symbol.
    pub fn explain_miss(&self, process: u32, was_found: bool, hits: u64) -> String {
        match (self, hits) {
            (Self::Symbol { name, .. }, _) if !was_found => format!(
                "no file of process {process} has a function {name}; \
                 `pinball profile --view hotspots` lists those that ran"
            ),
            (_, 0) => format!("process {process} never reaches {self}; give a place that runs"),
            _ => format!(
                "process {process} never reaches {self}; give a number from 1 to {hits} after the colon"
            ),
        }
    }
}

impl Session {
    /// Replays to a point, or fails with [`Error::NoSuchPoint`]. It leaves no breakpoint set.
    pub fn run_to_point(
        &mut self,
        point: &Point,
        listener: &mut dyn Listener,
    ) -> Result<Halt, Error> {
        let mut marks = SymbolBreakpoints::default();
        let (name, nth) = match *point {
            Point::Count(count) => return self.run_to_exactly(count, listener),
            Point::Symbol { ref name, nth } => (Some(name.as_str()), nth),
            Point::Address { address, nth } => {
                marks.replace([(GuestAddr(address), false)]);
                (None, nth)
            }
        };
        let symbols = self.recording().symbols();
        let mut search = Search { name, symbols, marks, nth, hits: 0, was_found: false };
        let halt = search.run(self, listener)?;
        self.set_breakpoints(Vec::new(), 0)?;
        halt.ok_or_else(|| Error::NoSuchPoint(search.explain(point, self.process())))
    }

    fn run_to_exactly(&mut self, count: u64, listener: &mut dyn Listener) -> Result<Halt, Error> {
        let halt = self.run_to(count, listener)?;
        let listed = self.recording().pinball().manifest().process(self.process());
        let (first, last) = listed.map_or((0, 0), |it| (it.first_count, it.instructions));
        if halt.count != count || halt.task.process != self.process() {
            return Err(Error::NoSuchPoint(format!(
                "process {} never has the count {count}; give a count from {first} to {last}",
                self.process()
            )));
        }
        Ok(halt)
    }
}

struct Search<'a> {
    name: Option<&'a str>,
    symbols: Symbols,
    marks: SymbolBreakpoints,
    nth: u64,
    hits: u64,
    was_found: bool,
}

impl Search<'_> {
    /// `None` if the process ends first.
    fn run(
        &mut self,
        session: &mut Session,
        listener: &mut dyn Listener,
    ) -> Result<Option<Halt>, Error> {
        let mut goal = Goal { code: self.name.is_some(), ..Goal::default() };
        self.look_up(session)?;
        while !session.is_over() {
            // The sandbox counts hits far faster, but cannot tell one breakpoint from another.
            let ignored = if self.marks.has_unbound() { 0 } else { self.nth - self.hits - 1 };
            session.set_breakpoints(self.marks.stops().map(|it| it.0).collect(), ignored)?;
            let halt = session.run(goal, listener)?;
            self.hits += ignored.saturating_sub(halt.ignored);
            goal.passes_breakpoint = halt.reason == Reason::Breakpoint;
            match halt.reason {
                Reason::Breakpoint => {
                    let registers = Registers::from_words(halt.registers.0);
                    let is_entry = self.marks.is_entry(registers.pc());
                    self.hits += u64::from(is_entry && halt.task.process == session.process());
                    if self.hits == self.nth {
                        return Ok(Some(halt));
                    }
                    self.marks.follow(&registers, |address| {
                        let mut word = [0; 8];
                        // A sandbox that has gone fails the next request too.
                        let _ = session.read_memory(address.0, &mut word);
                        GuestAddr(u64::from_le_bytes(word))
                    });
                }
                Reason::Code | Reason::Replaced => self.look_up(session)?,
                _ => {}
            }
        }
        Ok(None)
    }

    /// Finds the name in what is mapped now.
    fn look_up(&mut self, session: &mut Session) -> Result<(), Error> {
        let Some(name) = self.name else { return Ok(()) };
        session.update_symbols(&mut self.symbols)?;
        let found = self.symbols.find(name);
        self.was_found |= !found.is_empty();
        self.marks.replace(found.iter().map(|entry| (GuestAddr(entry.address), entry.is_resolver)));
        Ok(())
    }

    fn explain(&self, point: &Point, process: u32) -> String {
        match self.name {
            Some(name) if self.hits == 0 && self.marks.has_unbound() => format!(
                "{name} is an indirect function that process {process} does not bind in this \
                 pinball; name its implementation, or give its address"
            ),
            _ => point.explain_miss(process, self.was_found, self.hits),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_is_a_count_a_symbol_or_an_address() {
        let symbol = |name: &str, nth| Ok(Point::Symbol { name: name.into(), nth });
        assert_eq!("30M".parse(), Ok(Point::Count(30_000_000)));
        assert_eq!("0x40:2k".parse(), Ok(Point::Address { address: 0x40, nth: 2000 }));
        assert_eq!("main".parse(), symbol("main", 1));
        assert_eq!("a::f".parse(), symbol("a::f", 1));
        assert_eq!("a::f(int):3".parse(), symbol("a::f(int)", 3));
        assert_eq!("f[abi:cxx11]".parse(), symbol("f[abi:cxx11]", 1));
        assert_eq!("7z+0x10".parse(), symbol("7z+0x10", 1));
    }

    #[test]
    fn a_bad_point_names_its_fault() {
        assert_eq!("main:0".parse::<Point>(), Err(PointError::Nth));
        assert_eq!("0xg".parse::<Point>(), Err(PointError::Address));
        for text in ["", "-1", "12:3", "3x"] {
            assert_eq!(text.parse::<Point>(), Err(UnitError::NotACount.into()), "{text}");
        }
    }
}
