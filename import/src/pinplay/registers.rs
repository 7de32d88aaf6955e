//! `.reg`: a thread's first registers, and the results of its system calls and `rdtsc`s.

use std::collections::BTreeMap;
use std::rc::Rc;

use pinball_format::event::Assignment;
use pinball_format::{Code, Problem};

use super::global::Global;
use super::lines::{Lines, value};
use super::state::{State, assignment};
use super::step::{Action, RIP, Steps};

/// The number after `scs` for a `clone` that makes a thread.
const CLONE: &str = "3";
/// The most registers that an `Instruction` event can hold.
const MAX_RDTSC_RESULTS: usize = 4;

struct Parser<'a> {
    lines: &'a mut Lines,
    global: &'a Global,
    /// The value last logged for each register, by its number.
    logged: BTreeMap<u32, Vec<u8>>,
    /// The registers of the last record.
    numbers: Vec<u32>,
}

/// Returns the first state, and the count in the end marker.
pub fn read(
    lines: &mut Lines,
    global: &Global,
    steps: &mut Steps,
) -> Result<(State, u64), Problem> {
    let mut parser = Parser { lines, global, logged: BTreeMap::new(), numbers: Vec::new() };
    let state = parser.first_state()?;
    let (mut count, mut clones) = (0, false);
    loop {
        parser.lines.expect("its end marker")?;
        let lines = &*parser.lines;
        let (is_syscall, delta, length) = match lines.fields()[..] {
            ["end_marker", end, ..] => {
                return Ok((state, end.parse().map_err(|_| lines.not("an end marker"))?));
            }
            ["scs", CLONE] => {
                clones = true;
                continue;
            }
            [kind @ ("sc" | "rd"), delta, length] => (kind == "sc", delta, length),
            ["sc" | "rd" | "end_marker", ..] => return Err(lines.not("a whole head")),
            _ => return Err(unknown_record(lines)),
        };
        let next = value(delta, count).filter(|&next| next > count);
        let length = length.parse().ok().filter(|&it| is_syscall || it <= MAX_RDTSC_RESULTS);
        let head = next.zip(length).ok_or_else(|| lines.not("the head of a later record"))?;
        count = head.0;
        let results = parser.results(head.1)?;
        let action = match is_syscall {
            true => Action::Syscall { results, clones: std::mem::take(&mut clones) },
            false => Action::Rdtsc(results),
        };
        steps.push(parser.lines, count, action)?;
    }
}

/// The current line starts a record that no known pinball has.
pub fn unknown_record(lines: &Lines) -> Problem {
    let start: String = lines.line().chars().take(40).collect();
    lines.fault(Code::Unsupported, format!("has a record of an unknown kind, \"{start}\""))
}

impl Parser<'_> {
    fn first_state(&mut self) -> Result<State, Problem> {
        self.lines.expect("its first registers")?;
        let length = match self.lines.fields()[..] {
            ["ic", ";0" | "0", length] => length.parse().ok(),
            _ => None,
        };
        self.body(length.ok_or_else(|| self.lines.not("\"ic ;0 N\""))?)?;
        let mut state = State::new();
        for number in &self.numbers {
            let name = &self.global.registers[number].name;
            state.set(name, &self.logged[number]).ok_or_else(|| self.cannot_set(name))?;
        }
        Ok(state)
    }

    fn results(&mut self, length: usize) -> Result<Rc<[Assignment]>, Problem> {
        self.body(length)?;
        let result = |number| {
            let name = &self.global.registers[number].name;
            assignment(name, &self.logged[number]).ok_or_else(|| self.cannot_set(name))
        };
        let results: Rc<[_]> = self.numbers.iter().map(result).collect::<Result<_, _>>()?;
        if !results.iter().any(|result| result.register == RIP) {
            return Err(self.lines.fault(Code::Malformed, "ends a record that does not set rip"));
        }
        Ok(results)
    }

    fn cannot_set(&self, name: &str) -> Problem {
        self.lines.fault(Code::Unsupported, format!("ends a record that sets {name}"))
    }

    /// Reads a record's lines into `numbers` and `logged`.
    fn body(&mut self, length: usize) -> Result<(), Problem> {
        let previous = std::mem::take(&mut self.numbers);
        for index in 0..length {
            self.lines.expect("its last record is whole")?;
            if index == 0 && self.lines.line() == ":" && previous.len() == length {
                self.numbers = previous;
                break;
            }
            self.register().ok_or_else(|| self.lines.not("a known register and its value"))?;
        }
        Ok(())
    }

    fn register(&mut self) -> Option<()> {
        let [number, text] = self.lines.fields()[..] else { return None };
        let number = number.parse().ok().filter(|number| !self.numbers.contains(number))?;
        let room = self.global.registers.get(&number)?.bytes;
        let bytes = match text {
            ":" => self.logged.get(&number)?.clone(),
            "0" => Vec::new(),
            _ => hex_bytes(text).filter(|bytes| bytes.len() <= room)?,
        };
        self.logged.insert(number, bytes);
        self.numbers.push(number);
        Some(())
    }
}

fn hex_bytes(text: &str) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect()
}
