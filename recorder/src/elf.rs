//! The parts of a program or library that a debugger or profiler needs, though it never runs them.

use std::fs::File;
use std::ops::Range;

use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache, elf};

/// The ranges of the file that hold its headers, symbols and unwind tables. With debugging
/// information, all of it: someone will want to look around.
pub fn tables(file: &File, size: u64) -> Option<Vec<Range<u64>>> {
    let data = &ReadCache::new(Positioned { file, position: 0, size });
    let header = elf::FileHeader64::<LE>::parse(data).ok()?;
    let sections = header.sections(LE, data).ok()?;
    let mut ranges = vec![0..1, header.e_shoff(LE)..size];
    for section in sections.iter() {
        match sections.section_name(LE, section).unwrap_or_default() {
            b".debug_info" | b".zdebug_info" => ranges.push(0..size),
            name if pinball_symbols::is_table(section, name) => {
                ranges.extend(
                    section
                        .file_range(LE)
                        .map(|(start, length)| start..start.saturating_add(length)),
                );
            }
            _ => {}
        }
    }
    Some(ranges)
}

/// The end of the last segment that a loader maps from the file.
pub fn loaded_end(file: &File, size: u64) -> Option<u64> {
    let data = &ReadCache::new(Positioned { file, position: 0, size });
    let segments = elf::FileHeader64::<LE>::parse(data).ok()?.program_headers(LE, data).ok()?;
    let loads = segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
    loads.map(|segment| segment.p_offset(LE).saturating_add(segment.p_filesz(LE))).max()
}

/// Reads without moving the file's own position, which the recorded program shares.
struct Positioned<'a> {
    file: &'a File,
    position: u64,
    size: u64,
}

impl object::ReadCacheOps for Positioned<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.size)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        self.read_exact(buffer).map(|()| buffer.len())
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        std::os::unix::fs::FileExt::read_exact_at(self.file, buffer, self.position)
            .map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}
