//! What the server needs to know about an ELF file, and the changes that make a copy fit for gdb.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use pinball_guest::PAGE;

/// Where a section's type lies in its header.
const SH_TYPE: usize = 4;
const SHT_NULL: [u8; 4] = [0; 4];
/// The entries of `.debug_gdb_scripts` that hold the text of a script, and not a file's name.
const INLINE_SCRIPTS: [u8; 2] = [4, 6];

/// How to find a module's thread-local storage.
#[derive(Clone, Copy)]
pub enum Tls {
    /// It lies this far below the thread pointer.
    Below(u64),
    /// The word at this address is its distance from the thread pointer, plus the second value.
    Offset(u64, u64),
    /// The word at this address is its index in the thread's vector of modules, the DTV.
    Module(u64),
}

/// What an ELF file's headers say, in the addresses of its linker.
#[derive(Default)]
pub struct Headers {
    /// Each segment of code: its offsets, and what turns an offset into an address.
    pub code: Vec<(Range<u64>, u64)>,
    pub entry: u64,
    pub dynamic: u64,
    /// The address of the program headers, if they are loaded, and their number.
    pub table: u64,
    pub segments: u64,
    pub interpreter: Option<Vec<u8>>,
    /// It is no library.
    pub is_program: bool,
    pub tls: Option<Tls>,
    /// It asks gdb for the pretty printers of Rust.
    pub is_rust: bool,
}

impl Headers {
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let file = FileHeader64::<LE>::parse(bytes).ok()?;
        let segments = file.program_headers(LE, bytes).ok()?;
        let (entry, count) = (file.e_entry(LE), segments.len() as u64);
        let mut headers = Self { entry, segments: count, ..Self::default() };
        let (mut tags, mut tls) = (&[][..], None);
        for segment in segments {
            let (address, (offset, size)) = (segment.p_vaddr(LE), segment.file_range(LE));
            let interpreter = segment.interpreter(LE, bytes).ok().flatten();
            headers.interpreter = headers.interpreter.or(interpreter.map(Vec::from));
            tags = segment.dynamic(LE, bytes).ok().flatten().unwrap_or(tags);
            match segment.p_type(LE) {
                elf::PT_LOAD if segment.p_flags(LE).contains(elf::PF_X) => {
                    let offsets = offset / PAGE * PAGE..offset.saturating_add(size);
                    headers.code.push((offsets, address.wrapping_sub(offset)));
                }
                elf::PT_DYNAMIC => headers.dynamic = address,
                elf::PT_PHDR => headers.table = address,
                elf::PT_TLS => tls = Some(segment),
                _ => {}
            }
        }
        // Linkers give every program a slot for a debugger, and no library.
        headers.is_program =
            file.e_type(LE) == elf::ET_EXEC || tags.iter().any(|it| it.d_tag(LE) == elf::DT_DEBUG);
        headers.tls = match tls {
            Some(it) if headers.is_program => {
                let end = it.p_vaddr(LE).checked_add(it.p_memsz(LE));
                let end = end.and_then(|end| end.checked_next_multiple_of(it.p_align(LE).max(1)));
                end.map(|end| Tls::Below(end - it.p_vaddr(LE)))
            }
            Some(_) => library_tls(file, bytes),
            None => None,
        };
        let scripts = || {
            let (_, section) =
                file.sections(LE, bytes).ok()?.section_by_name(LE, b".debug_gdb_scripts")?;
            section.data(LE, bytes).ok()
        };
        headers.is_rust =
            scripts().is_some_and(|names| memchr::memmem::find(names, b"rust").is_some());
        Some(headers)
    }
}

/// The loader decides where a library's storage lies, and tells the library by a relocation.
fn library_tls(file: &FileHeader64<LE>, bytes: &[u8]) -> Option<Tls> {
    let sections = file.sections(LE, bytes).ok()?;
    let symbols = sections.symbols(LE, bytes, elf::SHT_DYNSYM).ok()?;
    let tables = sections.iter().filter_map(|section| section.rela(LE, bytes).ok()?);
    let found = tables.flat_map(|(relocations, _)| relocations).filter_map(|it| {
        let index = it.r_sym(LE, false) as usize;
        let symbol =
            symbols.symbols().get(index).filter(|it| index == 0 || !it.is_undefined(LE))?;
        let offset = symbol.st_value(LE).wrapping_add_signed(it.r_addend.get(LE));
        match it.r_type(LE, false) {
            elf::R_X86_64_TPOFF64 => Some((index, Tls::Offset(it.r_offset.get(LE), offset))),
            elf::R_X86_64_DTPMOD64 => Some((index, Tls::Module(it.r_offset.get(LE)))),
            _ => None,
        }
    });
    // A relocation without a symbol is best: another module may have taken a symbol over.
    found.min_by_key(|&(index, _)| index).map(|(_, tls)| tls)
}

/// Takes two kinds of section out of a copy: debugging information that `is_stored` denies, whose
/// zeros gdb would call corrupt, and scripts that gdb might run, since a pinball is a stranger's.
pub fn sanitise(bytes: &mut [u8], is_stored: impl Fn(u64, u64) -> bool) {
    for header in unwanted_sections(bytes, is_stored).unwrap_or_default() {
        // With no name and no type, gdb ignores it.
        bytes[header..][..SH_TYPE].fill(0);
        bytes[header + SH_TYPE..][..4].copy_from_slice(&SHT_NULL);
    }
}

/// The offsets of their headers.
fn unwanted_sections(bytes: &[u8], is_stored: impl Fn(u64, u64) -> bool) -> Option<Vec<usize>> {
    let file = FileHeader64::<LE>::parse(bytes).ok()?;
    let sections = file.sections(LE, bytes).ok()?;
    let is_unwanted = |section: &elf::SectionHeader64<LE>| {
        let name = sections.section_name(LE, section).unwrap_or_default();
        let is_debugging = name.starts_with(b".debug_") || name.starts_with(b".zdebug_");
        let may_run = || {
            let entries = section.data(LE, bytes).unwrap_or_default().split(|&byte| byte == 0);
            section.sh_flags(LE).contains(elf::SHF_COMPRESSED)
                || name.starts_with(b".z")
                || entries.filter_map(<[u8]>::first).any(|kind| INLINE_SCRIPTS.contains(kind))
        };
        is_debugging && section.file_range(LE).is_some_and(|(at, size)| !is_stored(at, size))
            || name.ends_with(b"debug_gdb_scripts") && may_run()
    };
    let unwanted = sections.iter().enumerate().filter(|(_, section)| is_unwanted(section));
    Some(unwanted.map(|(index, it)| file.e_shoff(LE) as usize + index * size_of_val(it)).collect())
}
