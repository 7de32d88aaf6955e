//! Source lines from DWARF, which is not unpacked until a line is asked for.

use std::cell::{Cell, OnceCell};

use addr2line::Context;
use gimli::{Dwarf, EndianRcSlice, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use crate::Elf;

/// A compressed section that claims to be larger is taken for damaged.
const MAX_SECTION_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceLine<'a> {
    pub file: &'a str,
    pub line: u32,
}

pub struct Lines {
    file: Cell<Option<Vec<u8>>>,
    context: OnceCell<Option<Context<EndianRcSlice<LittleEndian>>>>,
}

impl Lines {
    pub fn are_in(elf: &Elf) -> bool {
        [".debug_line", ".zdebug_line"].iter().any(|name| elf.section_by_name(name).is_some())
    }

    pub fn new(file: Option<Vec<u8>>) -> Self {
        Self { file: Cell::new(file), context: OnceCell::new() }
    }

    pub fn at(&self, address: u64) -> Option<SourceLine<'_>> {
        let context = self.context.get_or_init(|| load(&self.file.take()?)).as_ref()?;
        // addr2line adds 1 to the address.
        address.checked_add(1)?;
        let location = context.find_location(address).ok()??;
        Some(SourceLine { file: location.file?, line: location.line? })
    }
}

fn load(file: &[u8]) -> Option<Context<EndianRcSlice<LittleEndian>>> {
    let elf = Elf::parse(file).ok()?;
    let unpack = |id: SectionId| {
        let old_name = id.name().replacen('.', ".z", 1);
        let section = elf.section_by_name(id.name()).or_else(|| elf.section_by_name(&old_name))?;
        let stored = section.compressed_data().ok()?;
        (stored.uncompressed_size <= MAX_SECTION_BYTES).then(|| stored.decompress().ok())?
    };
    let section =
        |id| Ok::<_, ()>(EndianRcSlice::new(unpack(id).unwrap_or_default().into(), LittleEndian));
    Context::from_dwarf(Dwarf::load(section).ok()?).ok()
}
