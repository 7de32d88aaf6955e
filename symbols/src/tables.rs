//! The parts of an ELF file from which names and stack frames are found.

use std::ops::Range;

use object::LittleEndian;
use object::elf::{SHT_NOBITS, SHT_PROGBITS};
use object::read::elf::{FileHeader, SectionHeader};

use crate::Elf;

/// Sections of plain bytes that are tables all the same, by how their names begin.
const NAMED: [&[u8]; 5] = [b".eh_frame", b".plt", b".interp", b".gnu_debug", b".debug_frame"];

/// The offsets of the headers and of the symbol and unwind tables; not of DWARF's lines and types.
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
        let is_table = ![SHT_PROGBITS, SHT_NOBITS].contains(&section.sh_type(endian))
            || NAMED.iter().any(|start| name.starts_with(start));
        parts.extend(section.file_range(endian).filter(|_| is_table));
    }
    parts.into_iter().map(|(start, length)| start..start.saturating_add(length)).collect()
}
