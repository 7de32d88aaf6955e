//! Names, source lines and stack frames for guest addresses, from the bytes of ELF files. Internal to `pinball`.
//!
//! An [`Image`] is one file, with the addresses that its linker gave it. An [`AddressSpace`]
//! follows where files are mapped as a run goes on. The files are a stranger's, and may have holes:
//! damage loses names, and is never an error or a panic.

#![forbid(unsafe_code)]

mod debug_file;
mod dwarf;
mod functions;
mod image;
mod names;
mod plt;
mod query;
mod space;
mod spelling;
mod tables;
mod unwind;
mod variables;

pub use debug_file::{DebugFile, link_name};
pub use dwarf::{Inlined, SourceLine};
pub use functions::Function;
pub use image::{Image, MOST_IMAGE_BYTES, NotElf};
pub use names::Entry;
pub use query::source_line;
pub use space::{AddressSpace, FunctionId, Location};
pub use tables::{is_table, tables};
pub use unwind::Frame;

type Elf<'data> = object::read::elf::ElfFile64<'data, object::LittleEndian>;
