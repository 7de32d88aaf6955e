//! The executable's file: a page of headers, a page of the runtime's code, a page of its variables,
//! and then the script's data. Each lies at [`BASE`] plus its offset in the file.

use std::io::{self, Write};
use std::ops::Range;

use object::elf::{self, FileHeader64, Ident, ProgramHeader64};
use object::{LittleEndian, U16, U32, U64, bytes_of};
use pinball_guest::PAGE;

use crate::ExportError;
use crate::layout::{BASE, CODE, DATA, STOP, VARIABLES};
use crate::script::Script;

std::arch::global_asm!(include_str!("runtime.s"), size = const PAGE, stop = const STOP - CODE);

// SAFETY: `runtime.s` defines this symbol as read-only data, and pads it to this size.
unsafe extern "C" {
    #[link_name = "pinball_export_runtime"]
    safe static RUNTIME: [u8; PAGE as usize];
}

/// A static executable for x86-64 Linux.
pub struct Executable {
    data: Vec<u8>,
    first_operation: u64,
}

impl Executable {
    pub(crate) fn new(script: Script, mappings: &[Range<u64>]) -> Result<Self, ExportError> {
        let (data, first_operation) = script.finish(mappings);
        let end = (DATA + data.len() as u64).next_multiple_of(PAGE);
        match mappings.iter().find(|it| it.start < end && BASE < it.end) {
            Some(taken) => Err(ExportError::AddressTaken(taken.start.max(BASE))),
            None => Ok(Self { data, first_operation }),
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let segments = [
            segment(BASE..VARIABLES, elf::PF_R | elf::PF_X),
            segment(VARIABLES..DATA + self.data.len() as u64, elf::PF_R | elf::PF_W),
        ];
        let headers =
            [bytes_of(&header(segments.len() as u16)), object::bytes_of_slice(&segments)].concat();
        for page in [&headers[..], &RUNTIME, &self.first_operation.to_le_bytes()] {
            out.write_all(page)?;
            out.write_all(&[0; PAGE as usize][page.len()..])?;
        }
        out.write_all(&self.data)
    }
}

fn header(segments: u16) -> FileHeader64<LittleEndian> {
    let size = size_of::<FileHeader64<LittleEndian>>();
    FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            // gem5 chooses its system calls by this.
            os_abi: elf::ELFOSABI_LINUX,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LittleEndian, elf::ET_EXEC),
        e_machine: U16::new(LittleEndian, elf::EM_X86_64),
        e_version: U32::new(LittleEndian, 1),
        e_entry: U64::new(LittleEndian, CODE),
        e_phoff: U64::new(LittleEndian, size as u64),
        e_shoff: Default::default(),
        e_flags: Default::default(),
        e_ehsize: U16::new(LittleEndian, size as u16),
        e_phentsize: U16::new(LittleEndian, size_of::<ProgramHeader64<LittleEndian>>() as u16),
        e_phnum: U16::new(LittleEndian, segments),
        e_shentsize: Default::default(),
        e_shnum: Default::default(),
        e_shstrndx: Default::default(),
    }
}

fn segment(addresses: Range<u64>, flags: elf::ProgramFlags) -> ProgramHeader64<LittleEndian> {
    let word = |value| U64::new(LittleEndian, value);
    ProgramHeader64 {
        p_type: U32::new(LittleEndian, elf::PT_LOAD),
        p_flags: U32::new(LittleEndian, flags),
        p_offset: word(addresses.start - BASE),
        p_vaddr: word(addresses.start),
        p_paddr: word(addresses.start),
        p_filesz: word(addresses.end - addresses.start),
        p_memsz: word(addresses.end - addresses.start),
        p_align: word(PAGE),
    }
}
