//! A moment of a run, as users name it: a count, or the Nth time that an instruction runs.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use pinball_format::units::{UnitError, parse_count};

use crate::{Error, Goal, Halt, Listener, Reason, Session, Symbols};

const RAX: usize = 0;
const RSP: usize = 4;
const RIP: usize = 16;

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

impl Session {
    /// Replays to a point, or fails with [`Error::NoSuchPoint`]. It leaves no breakpoint set.
    pub fn run_to_point(
        &mut self,
        point: &Point,
        listener: &mut dyn Listener,
    ) -> Result<Halt, Error> {
        let (name, entries, nth) = match *point {
            Point::Count(count) => return self.run_to_exactly(count, listener),
            Point::Symbol { ref name, nth } => (Some(name.as_str()), Vec::new(), nth),
            Point::Address { address, nth } => (None, vec![address], nth),
        };
        let (symbols, resolvers) = (self.recording().symbols(), BTreeMap::new());
        let was_found = name.is_none();
        let mut search = Search { name, symbols, entries, resolvers, nth, hits: 0, was_found };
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

/// What is known of an indirect function, whose resolver returns the code that calls go to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resolver {
    NotRun,
    ReturningTo(u64),
    Chose(u64),
}

struct Search<'a> {
    name: Option<&'a str>,
    symbols: Symbols,
    /// The addresses that count as hits.
    entries: Vec<u64>,
    resolvers: BTreeMap<u64, Resolver>,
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
            let waits = self.resolver_stops();
            // The sandbox counts hits far faster, but cannot tell one breakpoint from another.
            let ignored = if waits.is_empty() { self.nth - self.hits - 1 } else { 0 };
            session.set_breakpoints([&self.entries[..], &waits].concat(), ignored)?;
            let halt = session.run(goal, listener)?;
            self.hits += ignored.saturating_sub(halt.ignored);
            goal.passes_breakpoint = halt.reason == Reason::Breakpoint;
            match halt.reason {
                Reason::Breakpoint => {
                    let is_entry = self.entries.contains(&halt.registers.0[RIP]);
                    self.hits += u64::from(is_entry && halt.task.process == session.process());
                    if self.hits == self.nth {
                        return Ok(Some(halt));
                    }
                    self.follow_resolvers(session, &halt)?;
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
        let known = std::mem::take(&mut self.resolvers);
        self.entries.clear();
        for entry in self.symbols.find(name) {
            self.was_found = true;
            if !entry.is_resolver {
                self.entries.push(entry.address);
                continue;
            }
            let resolver = known.get(&entry.address).copied().unwrap_or(Resolver::NotRun);
            self.resolvers.insert(entry.address, resolver);
            if let Resolver::Chose(address) = resolver {
                self.entries.push(address);
            }
        }
        Ok(())
    }

    fn resolver_stops(&self) -> Vec<u64> {
        let stop = |(&address, resolver): (&u64, &Resolver)| match *resolver {
            Resolver::NotRun => Some(address),
            Resolver::ReturningTo(caller) => Some(caller),
            Resolver::Chose(_) => None,
        };
        self.resolvers.iter().filter_map(stop).collect()
    }

    fn follow_resolvers(&mut self, session: &mut Session, halt: &Halt) -> Result<(), Error> {
        let registers = &halt.registers.0;
        for (&address, resolver) in &mut self.resolvers {
            if *resolver == Resolver::NotRun && address == registers[RIP] {
                let mut caller = [0; 8];
                session.read_memory(registers[RSP], &mut caller)?;
                *resolver = Resolver::ReturningTo(u64::from_le_bytes(caller));
            } else if *resolver == Resolver::ReturningTo(registers[RIP]) {
                *resolver = Resolver::Chose(registers[RAX]);
                self.entries.push(registers[RAX]);
            }
        }
        Ok(())
    }

    fn explain(&self, point: &Point, process: u32) -> String {
        match (self.name, self.hits) {
            (Some(name), _) if !self.was_found => format!(
                "no file of process {process} has a function {name}; \
                 `pinball profile --view hotspots` lists those that ran"
            ),
            (Some(name), 0) if !self.resolver_stops().is_empty() => format!(
                "{name} is an indirect function that process {process} does not bind in this \
                 pinball; name its implementation, or give its address"
            ),
            (_, 0) => format!("process {process} never reaches {point}; give a place that runs"),
            (_, hits) => format!(
                "process {process} never reaches {point}; give a number from 1 to {hits} after the colon"
            ),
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
