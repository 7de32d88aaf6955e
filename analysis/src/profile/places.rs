//! Numbers the functions and source lines of a run. A number stays valid when code is unmapped.

use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic};
use pinball_replayer::tool::{Code, Guest};
use rustc_hash::{FxHashMap, FxHashSet};

use super::function::{Function, Line};
use crate::callers::{CallStack, Caller, GENERATED};

const PAGE_FAULT: &str = "[page fault]";

/// An index into [`Places::all`].
pub type Place = u32;

/// A line of a function.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Source {
    pub function: u32,
    pub line: Line,
    /// The frames there, if it has been asked for as a [`Places::site`].
    frames: CallStack,
}

/// The function at an address.
#[derive(Clone, Copy)]
pub struct Spot {
    pub function: u32,
    /// It is the function's first instruction.
    pub is_entry: bool,
}

#[derive(Default)]
pub struct Places {
    pub functions: Vec<Function>,
    /// For each function, whether it is a linker's stub, which only passes a call on.
    pub is_linkage: Vec<bool>,
    /// The functions that jump to the loader to have a name bound at its first call.
    pub binders: FxHashSet<u32>,
    pub all: Vec<Source>,
    /// Three caches, cleared when code is mapped. The last is keyed by a function's entry address.
    spots: FxHashMap<u64, Spot>,
    sites: FxHashMap<u64, Place>,
    entries: FxHashMap<Option<u64>, u32>,
    /// By name, image and first line. An inlined function has none.
    function_numbers: FxHashMap<(String, String, Option<Line>), u32>,
    place_numbers: FxHashMap<Source, Place>,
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

    fn look_up(&mut self, address: u64, guest: &Guest) -> Spot {
        let entry = guest.symbol(address).map(|symbol| address.wrapping_sub(symbol.offset()));
        let function = self.entries.get(&entry).copied().unwrap_or_else(|| {
            let symbol = entry.and_then(|entry| guest.symbol(entry));
            let (name, image) = symbol.map_or((GENERATED, ""), |it| (it.function(), it.image()));
            let line = entry.map_or_else(Line::default, |entry| line_at(guest, entry));
            let function = self.number(name, image, Some(line));
            self.entries.insert(entry, function);
            function
        });
        Spot { function, is_entry: entry == Some(address) }
    }

    /// The place of an instruction that is counted.
    pub fn line(&mut self, address: u64, guest: &Guest) -> Place {
        self.place(address, CallStack::default(), guest)
    }

    /// The place of an instruction that may appear in a stack, with its inlined calls. Those take
    /// far longer to find than a line.
    pub fn site(&mut self, address: u64, guest: &Guest) -> Place {
        self.sites.get(&address).copied().unwrap_or_else(|| {
            let frames = CallStack(Caller::at(guest, address).into_iter().map(Rc::new).collect());
            let place = self.place(address, frames, guest);
            self.sites.insert(address, place);
            place
        })
    }

    /// The kernel's work for a page fault, as a function that the faulting instruction calls.
    pub fn page_fault(&mut self) -> Place {
        let (function, image) = (PAGE_FAULT.into(), String::new());
        let frame = Caller { function, image, file: None, line: None, inlined: false };
        let function = self.number(PAGE_FAULT, "", Some(Line::default()));
        self.place_of(Source {
            function,
            line: Line::default(),
            frames: CallStack(vec![Rc::new(frame)]),
        })
    }

    pub fn forget_addresses(&mut self) {
        (self.spots, self.sites, self.entries) = Default::default();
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

    fn number(&mut self, name: &str, image: &str, entry: Option<Line>) -> u32 {
        let known = self.function_numbers.entry((name.into(), image.into(), entry.clone()));
        *known.or_insert_with(|| {
            self.is_linkage.push(name.ends_with("@plt"));
            let (name, image) = (name.into(), image.into());
            let (is_inlined, entry) = (entry.is_none(), entry.unwrap_or_default());
            self.functions.push(Function { name, image, is_inlined, entry, ..Function::default() });
            self.functions.len() as u32 - 1
        })
    }

    fn place(&mut self, address: u64, frames: CallStack, guest: &Guest) -> Place {
        let (function, line) = (self.look_up(address, guest).function, line_at(guest, address));
        self.place_of(Source { function, line, frames })
    }

    fn place_of(&mut self, source: Source) -> Place {
        *self.place_numbers.entry(source).or_insert_with_key(|key| {
            self.all.push(key.clone());
            self.all.len() as Place - 1
        })
    }

    pub fn function_of(&self, place: Place) -> usize {
        self.all[place as usize].function as usize
    }

    pub fn function(&self, place: Place) -> &Function {
        &self.functions[self.function_of(place)]
    }

    /// The functions that are inlined at a site, the outermost first.
    pub fn inlined(&mut self, site: Place) -> Vec<u32> {
        let frames = self.all.get(site as usize).map(|it| it.frames.clone()).unwrap_or_default();
        let inlined = frames.0.iter().rev().filter(|frame| frame.inlined);
        inlined.map(|frame| self.number(&frame.function, &frame.image, None)).collect()
    }

    pub fn call_stack(&self, sites: &[Place]) -> CallStack {
        let frames = sites.iter().flat_map(|&site| &self.all[site as usize].frames.0);
        CallStack(frames.cloned().collect())
    }
}
