//! Numbers the functions and source lines of a run. A number stays valid when code is unmapped.

use iced_x86::{Instruction, Mnemonic};
use pinball_replayer::tool::{Code, Guest};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::function::{Function, Line};

/// A line of a function, as an index into [`Places`].
pub type Place = u32;

/// What lies at an address.
#[derive(Clone, Copy)]
pub struct Spot {
    pub function: u32,
    pub place: Place,
    /// It is the function's first instruction.
    pub is_entry: bool,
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
    /// For each function, whether it is a linker's stub, which only passes a call on.
    pub is_linkage: Vec<bool>,
    /// The functions that jump to the loader to have a name bound at its first call.
    pub binders: FxHashSet<u32>,
    pub lines: Vec<(u32, Line)>,
    /// Two caches, cleared when code is mapped. The second is keyed by a function's entry address.
    spots: FxHashMap<u64, Spot>,
    entries: FxHashMap<Option<u64>, u32>,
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
    /// A cached lookup, for the sources and targets of calls and jumps, which repeat often.
    #[inline(always)]
    pub fn at(&mut self, address: u64, guest: &Guest) -> Spot {
        self.spots.get(&address).copied().unwrap_or_else(|| self.remember(address, guest))
    }

    #[cold]
    fn remember(&mut self, address: u64, guest: &Guest) -> Spot {
        let spot = self.look_up(address, guest);
        self.spots.insert(address, spot);
        spot
    }

    pub fn look_up(&mut self, address: u64, guest: &Guest) -> Spot {
        let entry = guest.symbol(address).map(|symbol| address.wrapping_sub(symbol.offset()));
        let function = self.entries.get(&entry).copied().unwrap_or_else(|| {
            let function = self.function(guest, entry);
            self.entries.insert(entry, function);
            function
        });
        let place = self.place(function, line_at(guest, address));
        Spot { function, place, is_entry: entry == Some(address) }
    }

    pub fn forget_addresses(&mut self) {
        (self.spots, self.entries) = Default::default();
    }

    pub fn look_for_binder(&mut self, code: &Code, guest: &Guest) {
        if binds_lazily(code.instructions)
            && let Spot { function, is_entry: true, .. } =
                self.look_up(code.instructions[0].ip(), guest)
        {
            self.is_linkage[function as usize] = true;
            self.binders.insert(function);
        }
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
