//! A moment of a run, as users name it, and the search for it in a replay.

use std::fmt::{self, Display};
use std::str::FromStr;

use memchr::memmem::Finder;
use pinball_engine::SymbolBreakpoints;
use pinball_format::Process;
use pinball_format::event::Ending;
use pinball_format::units::{UnitError, parse_count};
use pinball_guest::{Count, GuestAddr, Registers};
use pinball_symbols::source_line;

use crate::waiting::Silent;
use crate::{Client, Error, Goal, Halt, Listener, Mark, Output, Reason, Session, Symbols};

/// A POINT. `nth` counts from 1, and from where the replay stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    /// After this many instructions.
    Count(u64),
    /// Just before the first instruction of a function or of a source line.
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
    /// `@end`: just before the exit or the fatal signal.
    End,
    /// `@output:TEXT`: at the system call by which the process first prints the end of this text.
    Output(String),
    /// Just after a mark for simulators.
    Mark {
        /// Which mark.
        mark: Mark,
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
    /// It begins with `@`.
    #[error(
        "not a known moment; write @end, @ssc:0x111, @roi-start, @roi-end, or @output: and the text to look for"
    )]
    Moment,
}

impl FromStr for Point {
    type Err = PointError;

    fn from_str(text: &str) -> Result<Self, PointError> {
        // Blanks may belong to the text of an output.
        if let Some(printed) =
            text.trim_start().strip_prefix("@output:").filter(|it| !it.is_empty())
        {
            return Ok(Self::Output(printed.into()));
        }
        let text = text.trim();
        if let Some(mark) = Mark::parse(text) {
            return Ok(Self::Mark { mark, nth: 1 });
        } else if let Some((place, nth)) = text.rsplit_once(':')
            && let Some(mark) = Mark::parse(place)
        {
            let nth = parse_count(nth).ok().filter(|&nth| nth > 0).ok_or(PointError::Nth)?;
            return Ok(Self::Mark { mark, nth });
        } else if text.starts_with('@') {
            return text
                .eq_ignore_ascii_case("@end")
                .then_some(Self::End)
                .ok_or(PointError::Moment);
        }
        if source_line(text).is_some() {
            return Ok(Self::Symbol { name: text.into(), nth: 1 });
        }
        // A C++ name has colons of its own: in pairs, or in a tag such as `[abi:cxx11]`.
        let suffixed = text.rsplit_once(':');
        let suffixed = suffixed.filter(|(place, nth)| !place.ends_with(':') && !nth.contains(']'));
        // `FILE:FUNCTION` and `FUNCTION:LABEL` end in a name.
        let suffixed = suffixed
            .filter(|it| !it.1.starts_with(|it: char| it.is_alphabetic() || "_'(".contains(it)));
        let (place, nth) = suffixed.unwrap_or((text, "1"));
        let nth = parse_count(nth).ok().filter(|&nth| nth > 0).ok_or(PointError::Nth)?;
        if let Some(hex) = place.strip_prefix("0x").or(place.strip_prefix("0X")) {
            let address = u64::from_str_radix(&hex.replace('_', ""), 16);
            return Ok(Self::Address { address: address.map_err(|_| PointError::Address)?, nth });
        }
        let is_name = place.starts_with(|first: char| !first.is_ascii_digit() && first != '-');
        if is_name || place.contains("+0x") || source_line(place).is_some() {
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
            Self::Mark { mark, nth } => write!(out, "{mark}:{nth}"),
            Self::End => write!(out, "@end"),
            Self::Output(text) => write!(out, "@output:{text}"),
        }
    }
}

impl Point {
    /// The count of `@end`. The call that exits counts 1, and a fatal signal nothing.
    pub(crate) fn end_of(process: &Process) -> Count {
        let exit = u64::from(matches!(process.ending, Some(Ending::Code(_))));
        Count(process.instructions.saturating_sub(exit).max(process.first_count))
    }

    pub(crate) fn no_such_count(process: &Process, count: u64) -> Error {
        let Process { index, first_count: first, instructions: last, .. } = process;
        Error::NoSuchPoint(format!(
            "process {index} never has the count {count}; give a count from {first} to {last}"
        ))
    }

    /// Why a process has not come here in so many `hits`. `was_found` if a file had the symbol.
    pub fn explain_miss(&self, process: u32, was_found: bool, hits: u64) -> String {
        match (self, hits) {
            (Self::Symbol { name, .. }, _) if !was_found && source_line(name).is_some() => format!(
                "no file of process {process} has code for {name}; build it with -g, and give a line \
                 of a function"
            ),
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

impl Point {
    /// As [`Self::reach`] with nobody listening. A count or the end is reached from the nearest checkpoint.
    pub fn seek(&self, session: &mut Session, client: &mut dyn Client) -> Result<Halt, Error> {
        let count = match *self {
            Point::Count(count) => Some(Count(count)),
            Point::End => Some(end_of(session)),
            _ => None,
        };
        count.map(|count| session.jump_towards(count)).transpose()?;
        let mut listener = Silent::new(client, session, count);
        self.reach(session, &mut listener)
    }

    /// Replays to this point, or fails with [`Error::NoSuchPoint`]. It leaves no breakpoint set.
    pub fn reach(&self, session: &mut Session, listener: &mut dyn Listener) -> Result<Halt, Error> {
        let mut breakpoints = SymbolBreakpoints::default();
        let (name, nth) = match *self {
            Point::Count(count) => return run_to_exactly(session, Count(count), listener),
            Point::End => return session.run_to(end_of(session), listener),
            Point::Output(ref text) => return run_to_output(session, text, listener),
            Point::Mark { mark, nth } => {
                let (halt, process) = (mark.run_past(nth, session, listener)?, session.process());
                return halt
                    .map_err(|hits| Error::NoSuchPoint(self.explain_miss(process, true, hits)));
            }
            Point::Symbol { ref name, nth } => (Some(name.as_str()), nth),
            Point::Address { address, nth } => {
                breakpoints.replace([(GuestAddr(address), false)]);
                (None, nth)
            }
        };
        let symbols = session.recording().symbols();
        let mut search = Search { name, symbols, breakpoints, nth, hits: 0, was_found: false };
        let halt = search.run(session, listener)?;
        session.set_breakpoints(Vec::new(), 0)?;
        halt.ok_or_else(|| Error::NoSuchPoint(search.explain(self, session.process())))
    }

    /// How many instructions lie between a session and this later point. The session does not move.
    pub fn length_from(
        &self,
        session: &mut Session,
        client: &mut dyn Client,
    ) -> Result<u64, Error> {
        let (start, mut ahead) = (session.count(), session.fork()?);
        let count = match *self {
            Point::Count(count) => Count(count),
            // A range to the end takes in the exit.
            Point::End => Count(listed(session).map_or(0, |it| it.instructions)),
            _ => {
                // A range from a function to itself ends at its next call.
                if matches!(self, Point::Symbol { .. } | Point::Address { .. }) {
                    ahead.run_to(start + 1, &mut ())?;
                }
                self.seek(&mut ahead, client)?.count
            }
        };
        start.budget_until(count).filter(|&length| length > 0).ok_or_else(|| {
            Error::NoSuchPoint(format!(
                "{self} is not after the start, at count {start}; give a later end"
            ))
        })
    }
}

fn listed(session: &Session) -> Option<&Process> {
    session.recording().pinball().manifest().process(session.process())
}

fn end_of(session: &Session) -> Count {
    listed(session).map_or(Count::ZERO, Point::end_of)
}

fn run_to_exactly(
    session: &mut Session,
    count: Count,
    listener: &mut dyn Listener,
) -> Result<Halt, Error> {
    let halt = session.run_to(count, listener)?;
    if halt.count != count || halt.task.process != session.process() {
        return Err(listed(session).map_or(Error::NoSuchProcess(session.process()), |it| {
            Point::no_such_count(it, count.0)
        }));
    }
    Ok(halt)
}

/// Passes output on, and looks for a text in that of one process. The text may span several writes.
struct OutputSearch<'a> {
    process: u32,
    text: Finder<'a>,
    /// For stdout and stderr: the last bytes, too few to hold the text.
    tails: [Vec<u8>; 2],
    is_found: bool,
    listener: &'a mut dyn Listener,
}

impl Listener for OutputSearch<'_> {
    fn output(&mut self, output: Output, data: &[u8]) -> Result<(), Error> {
        if output.process == self.process {
            let tail = &mut self.tails[output.stream as usize];
            tail.extend(data);
            self.is_found |= self.text.find(tail).is_some();
            tail.drain(..tail.len().saturating_sub(self.text.needle().len()));
        }
        self.listener.output(output, data)
    }

    fn progress(&mut self, process: u32, count: Count) -> Result<(), Error> {
        self.listener.progress(process, count)
    }
}

fn run_to_output(
    session: &mut Session,
    text: &str,
    listener: &mut dyn Listener,
) -> Result<Halt, Error> {
    let (process, tails) = (session.process(), Default::default());
    let mut search =
        OutputSearch { process, text: Finder::new(text), tails, is_found: false, listener };
    while !session.is_over() {
        let halt = session.run(Goal { outputs: true, ..Goal::default() }, &mut search)?;
        if search.is_found {
            return Ok(halt);
        }
    }
    Err(Error::NoSuchPoint(format!(
        "process {process} never prints {text:?}; `pinball replay --mark-output` shows which process \
         prints each line, and --process chooses it"
    )))
}

/// Counts the runs of a symbol or an address.
struct Search<'a> {
    name: Option<&'a str>,
    symbols: Symbols,
    breakpoints: SymbolBreakpoints,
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
            let ignored = if self.breakpoints.has_unbound() { 0 } else { self.nth - self.hits - 1 };
            session.set_breakpoints(self.breakpoints.stops().collect(), ignored)?;
            let halt = session.run(goal, listener)?;
            self.hits += ignored.saturating_sub(halt.ignored);
            goal.passes_breakpoint = halt.reason == Reason::Breakpoint;
            match halt.reason {
                Reason::Breakpoint => {
                    let registers = Registers::from_words(halt.registers.0);
                    let is_entry = self.breakpoints.is_entry(registers.pc());
                    self.hits += u64::from(is_entry && halt.task.process == session.process());
                    if self.hits == self.nth {
                        return Ok(Some(halt));
                    }
                    self.breakpoints.follow(&registers, |address| {
                        let mut word = [0; 8];
                        // A sandbox that has gone fails the next request too.
                        let _ = session.read_memory(address, &mut word);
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
        self.breakpoints
            .replace(found.iter().map(|entry| (GuestAddr(entry.address), entry.is_resolver)));
        Ok(())
    }

    fn explain(&self, point: &Point, process: u32) -> String {
        match self.name {
            Some(name) if self.hits == 0 && self.breakpoints.has_unbound() => format!(
                "{name} is an indirect function that process {process} does not bind in this \
                 pinball; name its implementation, or give its address"
            ),
            Some(name)
                if !self.was_found
                    && source_line(name).is_none()
                    && let nearest @ [_, ..] = &self.symbols.nearest(name)[..] =>
            {
                format!(
                    "no file of process {process} has a function {name}; the nearest are {}",
                    nearest.join(", ")
                )
            }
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
        assert_eq!("@end".parse(), Ok(Point::End));
        assert_eq!("@output:a: 1 ".parse(), Ok(Point::Output("a: 1 ".into())));
        assert_eq!("main".parse(), symbol("main", 1));
        assert_eq!("a::f".parse(), symbol("a::f", 1));
        assert_eq!("a::f(int):3".parse(), symbol("a::f(int)", 3));
        assert_eq!("f[abi:cxx11]".parse(), symbol("f[abi:cxx11]", 1));
        assert_eq!("src/7z.c:12".parse(), symbol("src/7z.c:12", 1));
        assert_eq!("7z.F90:12:3".parse(), symbol("7z.F90:12", 3));
        assert_eq!("f.cold:2".parse(), symbol("f.cold", 2));
        assert_eq!("7z+0x10".parse(), symbol("7z+0x10", 1));
    }

    #[test]
    fn a_bad_point_names_its_fault() {
        assert_eq!("main:0".parse::<Point>(), Err(PointError::Nth));
        assert_eq!("@output:".parse::<Point>(), Err(PointError::Moment));
        assert_eq!("0xg".parse::<Point>(), Err(PointError::Address));
        for text in ["", "-1", "12:3", "3x"] {
            assert_eq!(text.parse::<Point>(), Err(UnitError::NotACount.into()), "{text}");
        }
    }
}
