//! An ELF program: its headers, and the plan for mapping it. Nothing here changes the process.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::errno::ENOEXEC;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use pinball_link::Refusal;

pub const NOT_A_PROGRAM: Refusal = Refusal::Errno(ENOEXEC as i32);
pub const SEGMENT_HEADER_SIZE: usize = size_of::<ProgramHeader64<LE>>();

/// One of the program headers.
#[derive(Clone, Copy)]
struct Segment {
    kind: elf::ProgramType,
    protection: u8,
    offset: u64,
    address: GuestAddr,
    file_size: u64,
    memory_size: u64,
    alignment: u64,
}

impl Segment {
    fn of(header: &ProgramHeader64<LE>) -> Self {
        let rights = [(elf::PF_R, READ), (elf::PF_W, WRITE), (elf::PF_X, EXECUTE)].into_iter();
        let rights = rights.filter(|(flag, _)| header.p_flags.get(LE).contains(*flag));
        Self {
            kind: header.p_type.get(LE),
            protection: rights.map(|(_, right)| right).sum(),
            offset: header.p_offset.get(LE),
            address: GuestAddr(header.p_vaddr.get(LE)),
            file_size: header.p_filesz.get(LE),
            memory_size: header.p_memsz.get(LE),
            alignment: header.p_align.get(LE),
        }
    }

    fn can_be_loaded(&self) -> bool {
        self.address.saturating_add(self.memory_size) <= GuestAddr::USER_END
            && self.file_size <= self.memory_size
            && (self.file_size == 0 || self.address.page_offset() == self.offset % PAGE)
    }
}

/// One step of loading.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    MapFile {
        pages: Range<GuestAddr>,
        protection: u8,
        offset: u64,
    },
    /// The last page from the file has other contents after the segment's end.
    Clear(Range<GuestAddr>),
    MapZeros {
        pages: Range<GuestAddr>,
        protection: u8,
    },
}

/// The headers of an x86-64 ELF file that can be loaded.
pub struct Elf {
    /// It must be loaded at the addresses that it names.
    pub is_fixed: bool,
    entry: GuestAddr,
    headers_offset: u64,
    segments: Vec<Segment>,
}

impl Elf {
    /// `read` gives at most so many bytes from an offset of the file.
    pub fn parse(read: impl Fn(u64, usize) -> Vec<u8>) -> Result<Self, Refusal> {
        let bytes = read(0, size_of::<FileHeader64<LE>>());
        let (header, _) =
            object::pod::from_bytes::<FileHeader64<LE>>(&bytes).map_err(|()| NOT_A_PROGRAM)?;
        let (machine, count) = (header.e_machine.get(LE), usize::from(header.e_phnum.get(LE)));
        if header.e_ident.magic != elf::ELFMAG {
            return Err(NOT_A_PROGRAM);
        } else if machine != elf::EM_X86_64 && machine != elf::EM_386 {
            return Err(Refusal::OtherArchitecture);
        } else if machine == elf::EM_386 || header.e_ident.class == elf::ELFCLASS32 {
            return Err(Refusal::Is32Bit);
        }
        let (kind, headers_offset) = (header.e_type.get(LE), header.e_phoff.get(LE));
        let table = read(headers_offset, count * SEGMENT_HEADER_SIZE);
        let (headers, _) =
            object::pod::slice_from_bytes(&table, count).map_err(|()| NOT_A_PROGRAM)?;
        let program = Self {
            is_fixed: kind == elf::ET_EXEC,
            entry: GuestAddr(header.e_entry.get(LE)),
            headers_offset,
            segments: headers.iter().map(Segment::of).collect(),
        };
        let is_sound = [elf::ET_EXEC, elf::ET_DYN].contains(&kind)
            && usize::from(header.e_phentsize.get(LE)) == SEGMENT_HEADER_SIZE
            && !program.span().is_empty()
            && program.loads().all(Segment::can_be_loaded);
        if is_sound { Ok(program) } else { Err(NOT_A_PROGRAM) }
    }

    fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|it| it.kind == elf::PT_LOAD && it.memory_size != 0)
    }

    /// The pages of each segment, before any shift.
    pub fn ranges(&self) -> impl Iterator<Item = Range<GuestAddr>> {
        self.loads().map(|it| it.address.span(it.memory_size).pages())
    }

    pub fn span(&self) -> Range<GuestAddr> {
        let joined = self.ranges().reduce(|all, it| all.start.min(it.start)..all.end.max(it.end));
        joined.unwrap_or_default()
    }

    pub fn alignment(&self) -> u64 {
        self.loads().map(|it| it.alignment).filter(|it| it.is_power_of_two()).fold(PAGE, u64::max)
    }

    /// The offset and the size of the dynamic loader's path.
    pub fn interpreter_path(&self) -> Option<(u64, u64)> {
        self.segments
            .iter()
            .find(|it| it.kind == elf::PT_INTERP)
            .map(|it| (it.offset, it.file_size))
    }

    pub fn wants_executable_stack(&self) -> bool {
        self.segments.iter().any(|it| it.kind == elf::PT_GNU_STACK && it.protection & EXECUTE != 0)
    }

    pub fn entry(&self, shift: u64) -> GuestAddr {
        self.entry.wrapping_add(shift)
    }

    /// Where the program headers lie in memory, and how many there are.
    pub fn headers(&self, shift: u64) -> (GuestAddr, usize) {
        let within = |it: &Segment| self.headers_offset.wrapping_sub(it.offset);
        let holder = self.loads().find(|it| within(it) < it.file_size);
        let address = holder.map_or(GuestAddr::NULL, |it| it.address + within(it));
        (address.wrapping_add(shift), self.segments.len())
    }

    /// How to load it, `shift` bytes from the addresses that it names.
    pub fn plan(&self, shift: u64) -> Vec<Step> {
        let mut steps = Vec::new();
        for &Segment { protection, offset, address, file_size, memory_size, .. } in self.loads() {
            let start = address.wrapping_add(shift);
            let (stored_end, end) = (start + file_size, start + memory_size);
            let mut zeros_start = start.page_start();
            if file_size != 0 {
                let pages = (start..stored_end).pages();
                zeros_start = pages.end;
                steps.push(Step::MapFile { pages, protection, offset: offset / PAGE * PAGE });
                if end > stored_end && stored_end < zeros_start {
                    steps.push(Step::Clear(stored_end..zeros_start));
                }
            }
            if end > zeros_start {
                // The kernel makes whole pages of zeros writable, whatever the segment's flags.
                let protection = protection | READ | WRITE;
                steps.push(Step::MapZeros { pages: (zeros_start..end).pages(), protection });
            }
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(bytes: &[u8]) -> Result<Elf, Refusal> {
        Elf::parse(|offset, length| {
            bytes.iter().skip(offset as usize).take(length).copied().collect()
        })
    }

    fn own_headers() -> Vec<u8> {
        let mut bytes = vec![0; 4096];
        std::io::Read::read_exact(&mut std::fs::File::open("/proc/self/exe").unwrap(), &mut bytes)
            .unwrap();
        bytes
    }

    #[test]
    fn other_machines_are_refused_by_name() {
        let mut bytes = own_headers();
        assert!(parse(&bytes).is_ok_and(|program| program.interpreter_path().is_some()));
        for (machine, refusal) in [(3, Refusal::Is32Bit), (183, Refusal::OtherArchitecture)] {
            bytes[18] = machine;
            assert_eq!(parse(&bytes).err(), Some(refusal));
        }
        assert_eq!(parse(&bytes[..40]).err(), Some(NOT_A_PROGRAM));
    }

    proptest! {
        #[test]
        fn each_byte_of_a_segment_comes_from_the_file_or_is_zero(
            offset in 0..3 * PAGE, file_size in 0..3 * PAGE, zeros in 1..3 * PAGE,
        ) {
            let (address, memory_size, shift) = (GuestAddr(0x40_0000 + offset), file_size + zeros, 0x10_000);
            let segment = Segment { kind: elf::PT_LOAD, protection: READ, offset, address, file_size, memory_size, alignment: PAGE };
            let program = Elf { is_fixed: false, entry: address, headers_offset: 0, segments: vec![segment] };
            let plan = program.plan(shift);
            for index in [0, file_size.saturating_sub(1), file_size, memory_size - 1] {
                let at = address + shift + index;
                let source = plan.iter().rev().find_map(|step| match step {
                    Step::MapFile { pages, offset, .. } => pages.contains(&at).then(|| Some(offset + (at - pages.start))),
                    Step::Clear(pages) | Step::MapZeros { pages, .. } => pages.contains(&at).then_some(None),
                });
                assert_eq!(source, Some((index < file_size).then_some(offset + index)));
            }
        }

        #[test]
        fn damaged_headers_are_refused_or_stay_among_the_guests_addresses(
            damage in prop::collection::vec((16..700usize, any::<u8>()), 1..8),
        ) {
            let mut bytes = own_headers();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            for step in parse(&bytes).map_or(Vec::new(), |program| program.plan(0)) {
                let (Step::MapFile { pages, .. } | Step::Clear(pages) | Step::MapZeros { pages, .. }) = step;
                assert!(!pages.is_empty() && pages.end <= GuestAddr::USER_END);
            }
        }
    }
}
