//! What DWARF says about a file's code: its source lines, and the functions inlined into it.
//!
//! Nothing is unpacked until it is asked for. Damaged or missing DWARF gives no answers, and no error.

mod lines;
mod subroutines;

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use addr2line::Context;
use gimli::{EndianArcSlice, LittleEndian, Reader as _, SectionId};
use object::{Object, ObjectSection};

pub use self::subroutines::Subroutine;
use crate::Elf;
use crate::debug_file::DebugFile;
use crate::spelling::demangle;

/// A compressed section that claims to be larger is taken for damaged.
const MAX_SECTION_BYTES: u64 = 4 << 30;

type Reader = EndianArcSlice<LittleEndian>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine<'a> {
    pub file: &'a str,
    pub line: u32,
}

/// A call that the compiler has replaced by the called function's code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inlined<'a> {
    /// Demangled.
    pub function: String,
    /// Where its caller calls it.
    pub call: Option<SourceLine<'a>>,
}

struct Loaded {
    sections: Arc<gimli::Dwarf<Reader>>,
    context: Context<Reader>,
    subroutines: OnceCell<Vec<Subroutine>>,
}

#[derive(Default)]
pub struct Dwarf {
    file: Cell<Option<DebugFile>>,
    loaded: OnceCell<Option<Loaded>>,
}

impl Dwarf {
    pub fn is_in(elf: &Elf) -> bool {
        [".debug_line", ".zdebug_line"].iter().any(|name| elf.section_by_name(name).is_some())
    }

    pub fn new(file: Option<DebugFile>) -> Self {
        Self { file: Cell::new(file), loaded: OnceCell::new() }
    }

    fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get_or_init(|| load(&self.file.take()?)).as_ref()
    }

    pub fn line_at(&self, address: u64) -> Option<SourceLine<'_>> {
        // addr2line adds 1 to the address.
        address.checked_add(1)?;
        source_line(&self.loaded()?.context.find_location(address).ok()??)
    }

    /// The inlined calls that hold `address`, the innermost first.
    pub fn inlined_at(&self, address: u64) -> Vec<Inlined<'_>> {
        let loaded = self.loaded().filter(|_| address != u64::MAX);
        let Some(Ok(mut frames)) =
            loaded.map(|it| it.context.find_frames(address).skip_all_loads())
        else {
            return Vec::new();
        };
        let frames = Vec::from_iter(std::iter::from_fn(|| frames.next().ok()?));
        let inlined = |pair: &[addr2line::Frame<'_, Reader>]| {
            let name = pair[0].function.as_ref().and_then(|it| it.name.to_string_lossy().ok());
            name.map_or(String::new(), |name| demangle(&name).into())
        };
        let calls =
            frames.iter().skip(1).map(|caller| caller.location.as_ref().and_then(source_line));
        frames
            .windows(2)
            .map(inlined)
            .zip(calls)
            .map(|(function, call)| Inlined { function, call })
            .collect()
    }

    /// Every function that has code, and every inlined copy of one.
    pub fn subroutines(&self) -> &[Subroutine] {
        self.loaded()
            .map_or(&[], |it| it.subroutines.get_or_init(|| subroutines::read(&it.sections)))
    }

    /// The statements of the first line from `line` on that has any, in the files whose path ends in `file`.
    pub fn statements(&self, file: &str, line: u32, is_code: impl Fn(u64) -> bool) -> Vec<u64> {
        self.loaded().map_or(Vec::new(), |it| lines::statements(&it.sections, file, line, is_code))
    }
}

fn source_line<'a>(location: &addr2line::Location<'a>) -> Option<SourceLine<'a>> {
    Some(SourceLine { file: location.file?, line: location.line? })
}

fn load(file: &DebugFile) -> Option<Loaded> {
    let elf = Elf::parse(&*file.bytes).ok()?;
    let mut dwarf = sections(&elf)?;
    let supplement = DebugFile::supplement(&file.path, &elf);
    if let Some(shared) = supplement.and_then(|file| sections(&Elf::parse(&*file.bytes).ok()?)) {
        dwarf.set_sup(shared);
    }
    let sections = Arc::new(dwarf);
    let context = Context::from_arc_dwarf(Arc::clone(&sections)).ok()?;
    Some(Loaded { sections, context, subroutines: OnceCell::new() })
}

fn sections(elf: &Elf) -> Option<gimli::Dwarf<Reader>> {
    let unpack = |id: SectionId| {
        let old_name = id.name().replacen('.', ".z", 1);
        let section = elf.section_by_name(id.name()).or_else(|| elf.section_by_name(&old_name))?;
        let stored = section.compressed_data().ok()?;
        (stored.uncompressed_size <= MAX_SECTION_BYTES).then(|| stored.decompress().ok())?
    };
    gimli::Dwarf::load(|id| {
        Ok::<_, ()>(Reader::new(unpack(id).unwrap_or_default().into(), LittleEndian))
    })
    .ok()
}
