//! The parts of an ELF file from which names, source lines and stack frames are found.

use std::ops::Range;

use object::LittleEndian;
use object::elf::{SHF_ALLOC, SHT_NOBITS, SHT_PROGBITS, SHT_RELA, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};

use crate::Elf;

/// Sections of plain bytes that are tables all the same, by how their names begin.
const NAMED: [&[u8]; 6] =
    [b".eh_frame", b".plt", b".interp", b".gnu_debug", b".debug_", b".zdebug_"];

/// Whether names, lines or stack frames are found from a section.
pub fn is_table(section: &SectionHeader64<LittleEndian>, name: &[u8]) -> bool {
    match section.sh_type(LittleEndian) {
        SHT_PROGBITS | SHT_NOBITS => NAMED.iter().any(|start| name.starts_with(start)),
        // Those that `--emit-relocs` leaves for other tools can outweigh the program.
        SHT_RELA => section.sh_flags(LittleEndian).contains(SHF_ALLOC),
        _ => true,
    }
}

/// The offsets of the headers, the symbol and unwind tables, and the debugging information.
pub fn tables(bytes: &[u8]) -> Vec<Range<u64>> {
    let Ok(elf) = Elf::parse(bytes) else { return Vec::new() };
    let (header, sections, endian) = (elf.elf_header(), elf.elf_section_table(), LittleEndian);
    let mut parts = vec![
        (0, size_of_val(header) as u64),
        (header.e_phoff(endian), size_of_val(elf.elf_program_headers()) as u64),
        (header.e_shoff(endian), size_of_val(sections.iter().as_slice()) as u64),
    ];
    for section in sections.iter() {
        let name = sections.section_name(endian, section).unwrap_or_default();
        parts.extend(section.file_range(endian).filter(|_| is_table(section, name)));
    }
    parts.into_iter().map(|(start, length)| start..start.saturating_add(length)).collect()
}
