//! The names of a file's global and static variables.

use object::{Object, ObjectSymbol, SymbolKind};

use crate::Elf;
use crate::names::split_version;
use crate::spelling::demangle;

struct Variable {
    address: u64,
    size: u64,
    symbol: Box<str>,
}

/// In rising order of their addresses.
#[derive(Default)]
pub struct Variables(Vec<Variable>);

impl Variables {
    pub fn add_from(&mut self, elf: &Elf) {
        let symbols = elf.symbols().chain(elf.dynamic_symbols());
        let data = symbols.filter(|it| it.kind() == SymbolKind::Data && it.size() > 0);
        self.0.extend(data.filter(|it| !it.is_undefined()).filter_map(|it| {
            let symbol = split_version(it.name().ok()?).0.into();
            Some(Variable { address: it.address(), size: it.size(), symbol })
        }));
        // Of several names for one address, the shortest comes last, and is found.
        self.0.sort_by_key(|it| (it.address, std::cmp::Reverse(it.symbol.len())));
    }

    /// `name`, or `name+0x10` for an address inside it.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let variable = self.0[..self.0.partition_point(|it| it.address <= address)].last()?;
        let name = demangle(&variable.symbol);
        match address - variable.address {
            0 => Some(name.into()),
            offset => (offset < variable.size).then(|| format!("{name}+{offset:#x}")),
        }
    }
}
