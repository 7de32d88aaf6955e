//! Numbers for the functions and source lines that a run meets.

use iced_x86::{Instruction, Mnemonic};
use pinball_replayer::tool::{Code, Guest};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::{Function, Line};

/// A line of a function, as an index into [`Places`].
pub type Place = u32;

/// Consecutive instructions of one function.
#[derive(Clone, Copy)]
pub struct Part {
    pub function: u32,
    /// An index just past its last instruction.
    pub end: u32,
    /// It begins with the function's first instruction.
    pub is_entry: bool,
}

/// Where a block of code comes from.
#[derive(Default)]
pub struct Origin {
    pub parts: Box<[Part]>,
    /// One for each instruction.
    pub places: Box<[Place]>,
    /// Its function and its length, if it is one part; otherwise a length of 0.
    pub whole: (u32, u32),
    /// The last of `places`.
    pub last: Place,
}

/// One frame of a call stack in a report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Caller {
    pub function: String,
    pub image: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Default)]
pub struct Places {
    pub functions: Vec<Function>,
    /// By function: it only passes a call on to the function that the linker chose.
    pub is_linkage: Vec<bool>,
    /// The functions that jump to the loader to have a name bound at its first call.
    pub binders: FxHashSet<u32>,
    pub lines: Vec<(u32, Line)>,
    function_numbers: FxHashMap<(String, String, Line), u32>,
    line_numbers: FxHashMap<(u32, Line), Place>,
}

fn line_at(guest: &Guest, address: u64) -> Line {
    let found = guest.symbol(address).and_then(|symbol| symbol.line());
    found.map_or_else(Line::default, |(file, number)| Line { file: file.into(), number })
}

/// The first entry of a procedure linkage table has no symbol, but always this code.
fn binds_lazily(code: &[Instruction]) -> bool {
    let uses_table = |it: &Instruction| it.is_ip_rel_memory_operand();
    matches!(code, [push, jump] if push.mnemonic() == Mnemonic::Push && jump.is_jmp_near_indirect())
        && code.iter().all(uses_table)
}

impl Places {
    pub fn origin(&mut self, code: &Code, guest: &Guest) -> Origin {
        let (mut parts, mut places, mut last_entry) = (Vec::<Part>::new(), Vec::new(), None);
        for address in code.instructions.iter().map(|instruction| instruction.ip()) {
            let entry = guest.symbol(address).map(|symbol| address.wrapping_sub(symbol.offset()));
            if last_entry.replace(entry) != Some(entry) {
                let function = self.function(guest, entry);
                parts.push(Part { function, end: 0, is_entry: entry == Some(address) });
            }
            if let Some(part) = parts.last_mut() {
                places.push(self.place(part.function, line_at(guest, address)));
                part.end = places.len() as u32;
            }
        }
        if let Some(part) =
            parts.first().filter(|it| it.is_entry && binds_lazily(code.instructions))
        {
            self.is_linkage[part.function as usize] = true;
            self.binders.insert(part.function);
        }
        let whole = if let [only] = parts[..] { (only.function, only.end) } else { (0, 0) };
        let last = places.last().copied().unwrap_or(0);
        Origin { parts: parts.into(), places: places.into(), whole, last }
    }

    /// Code that no file holds, such as a JIT compiler's, is all one function.
    fn function(&mut self, guest: &Guest, entry: Option<u64>) -> u32 {
        let symbol = entry.and_then(|entry| guest.symbol(entry));
        let (name, image) = symbol.map_or(("[generated]", ""), |it| (it.function(), it.image()));
        let entry = entry.map_or_else(Line::default, |entry| line_at(guest, entry));
        let known = self.function_numbers.entry((name.into(), image.into(), entry.clone()));
        *known.or_insert_with(|| {
            self.is_linkage.push(name.ends_with("@plt"));
            let (name, image) = (name.into(), image.into());
            self.functions.push(Function { name, image, entry, ..Function::default() });
            self.functions.len() as u32 - 1
        })
    }

    fn place(&mut self, function: u32, line: Line) -> Place {
        *self.line_numbers.entry((function, line)).or_insert_with_key(|key| {
            self.lines.push(key.clone());
            self.lines.len() as Place - 1
        })
    }

    pub fn function_of(&self, place: Place) -> usize {
        self.lines[place as usize].0 as usize
    }

    pub fn callers(&self, stack: &[Place]) -> Vec<Caller> {
        let caller = |&place: &Place| {
            let (function, line) = &self.lines[place as usize];
            let Function { name, image, .. } = &self.functions[*function as usize];
            let is_known = !line.file.is_empty();
            Caller {
                function: name.clone(),
                image: image.clone(),
                file: is_known.then(|| line.file.clone()),
                line: is_known.then_some(line.number),
            }
        };
        stack.iter().map(caller).collect()
    }
}

impl std::fmt::Display for Caller {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(out, "{} ({file}:{line})", self.function),
            _ => write!(out, "{} ({})", self.function, self.image),
        }
    }
}
