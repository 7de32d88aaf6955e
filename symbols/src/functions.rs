//! Which function each address of code belongs to.
//!
//! All code belongs to one. Where no symbol says which, the unwind tables or the sections do.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use object::{Object, ObjectSection, SectionKind};
use rangemap::RangeMap;

use crate::Elf;
use crate::names::{Symbol, Version};
use crate::spelling::demangle;
use crate::unwind::UnwindTable;

pub struct Function {
    /// As linked.
    pub address: u64,
    /// An entry of the procedure linkage table, which only jumps on to the function of its name.
    pub is_stub: bool,
    pub(crate) symbol: String,
    name: OnceCell<String>,
}

impl Function {
    /// Demangled. A stub is `NAME@plt`, and code with no symbol is `IMAGE+0xOFFSET`.
    pub fn name(&self) -> &str {
        let suffix = if self.is_stub { "@plt" } else { "" };
        self.name.get_or_init(|| format!("{}{suffix}", demangle(&self.symbol)))
    }
}

#[derive(Default)]
pub struct Functions {
    all: Vec<Function>,
    by_start: BTreeMap<u64, usize>,
    owners: RangeMap<u64, usize>,
}

impl Functions {
    /// Assigns the code by each source of bounds in turn. A later, more trusted one overrides.
    pub fn new(
        elf: &Elf,
        executable: impl Iterator<Item = Range<u64>>,
        symbols: &[Symbol],
        unwind: &UnwindTable,
        image: &str,
        base: u64,
    ) -> Self {
        let mut best = BTreeMap::<u64, &Symbol>::new();
        for symbol in symbols {
            let kept = best.entry(symbol.entry.address).or_insert(symbol);
            *kept = std::cmp::min_by_key(*kept, symbol, |symbol| symbol.rank());
        }
        let code = elf.sections().filter(|section| section.kind() == SectionKind::Text);
        let sections: Vec<_> =
            code.map(|section| sized(section.address(), section.size())).collect();
        // Each runs to the end of its section, until the next one overrides it.
        let starts = best.keys().filter_map(|start| {
            Some(*start..sections.iter().find(|section| section.contains(start))?.end)
        });
        let labels = starts.filter(|range| best[&range.start].size == 0);
        let whole = best.iter().map(|(&start, symbol)| sized(start, symbol.size));
        let layers = executable.chain(sections.clone());
        let mut functions = Self::default();
        for range in layers.chain(labels).chain(unwind.functions()).chain(whole) {
            let start = range.start;
            functions.assign(range, || match best.get(&start) {
                Some(symbol) => (symbol.name.clone(), symbol.version == Version::Stub),
                None => (format!("{image}+{:#x}", start.wrapping_sub(base)), false),
            });
        }
        functions
    }

    pub fn whole_file(image: &str) -> Self {
        let mut functions = Self::default();
        functions.assign(0..u64::MAX, || (format!("{image}+0x0"), false));
        functions
    }

    fn assign(&mut self, range: Range<u64>, describe: impl FnOnce() -> (String, bool)) {
        if range.is_empty() {
            return;
        }
        let index = *self.by_start.entry(range.start).or_insert_with(|| {
            let (symbol, is_stub) = describe();
            self.all.push(Function {
                address: range.start,
                is_stub,
                symbol,
                name: OnceCell::new(),
            });
            self.all.len() - 1
        });
        self.owners.insert(range, index);
    }

    pub fn all(&self) -> &[Function] {
        &self.all
    }

    /// The addresses around `address` that belong to its function without a gap.
    pub fn extent(&self, address: u64) -> Option<&Range<u64>> {
        self.owners.get_key_value(&address).map(|(range, _)| range)
    }

    pub fn at(&self, address: u64) -> Option<usize> {
        self.owners.get(&address).copied()
    }
}

fn sized(start: u64, size: u64) -> Range<u64> {
    start..start.saturating_add(size)
}
