//! Names and source lines for guest addresses, from the bytes of ELF files. Internal to `pinball`.
//!
//! An [`Image`] is one file, with the addresses that its linker gave it. An [`AddressSpace`]
//! follows where files are mapped as a run goes on.

#![forbid(unsafe_code)]

mod functions;
mod image;
mod lines;
mod names;
mod plt;
mod space;
mod tables;

pub use functions::Function;
pub use image::{Image, MOST_IMAGE_BYTES, NotElf};
pub use lines::SourceLine;
pub use names::Entry;
pub use space::{AddressSpace, FunctionId, Location};
pub use tables::{is_table, tables};

type Elf<'data> = object::read::elf::ElfFile64<'data, object::LittleEndian>;
