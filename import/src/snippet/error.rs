//! What can be wrong with a snippet, or keep it from running.

use std::io;
use std::ops::Range;

use pinball_capture::CaptureError;
use pinball_files::InputError;
use pinball_format::event::PAGE;
use pinball_replayer::slice::SliceError;

/// Where a program's addresses end.
pub const USER_END: u64 = 0x7fff_ffff_f000;

/// Why there is no pinball.
#[derive(Debug, thiserror::Error)]
pub enum SnippetError {
    #[error(transparent)]
    Read(#[from] InputError),
    /// With the line at fault, if that is known.
    #[error("{}{}", .0.map_or(String::new(), |line| format!("line {line}: ")), .1)]
    Wrong(Option<usize>, Mistake),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Slice(#[from] SliceError),
}

impl From<pinball_replayer::Error> for SnippetError {
    fn from(error: pinball_replayer::Error) -> Self {
        Self::Slice(error.into())
    }
}

impl From<Mistake> for SnippetError {
    fn from(mistake: Mistake) -> Self {
        Self::Wrong(None, mistake)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Mistake {
    /// With the annotation's kind.
    #[error("{0}: {1}")]
    Annotation(String, AnnotationError),
    #[error("it has no instruction; add one")]
    Empty,
    #[error("its copies pass the limit of 256 MiB; lower --repeat")]
    TooLong,
    #[error("the assembler says \"{0}\"; write x86-64 in AT&T syntax")]
    Syntax(String),
    #[error(
        "it needs a linker, for a symbol that is undefined, global or used as a number; use local \
         labels, relative to %rip"
    )]
    NeedsLinker,
    #[error("it has the section {0}; give memory with MEM-DEF")]
    OtherSection(String),
    #[error("its code overlaps {0}; choose another SNIPPET-ADDRESS")]
    CodeOverlaps(String),
    #[error("{name} cannot be mapped at {address} on this machine; choose another address")]
    Unmappable { name: String, address: u64 },
    #[error("a DEFREG fails, since this CPU lacks the register or refuses the value; take it out")]
    RegisterRefused,
    #[error("cannot run `as`: {0}; install binutils")]
    NoAssembler(io::Error),
    #[error("`as` wrote no ELF object: {0}; install binutils")]
    NoObject(object::Error),
    #[error("cannot write its temporary files beside the output: {0}; make room there")]
    Scratch(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum AnnotationError {
    #[error("wrong number of arguments; give {0}")]
    Arguments(&'static str),
    #[error("it is past the limit of {0} annotations; define fewer and larger areas")]
    TooMany(usize),
    #[error("{0:.40} is no register that can be set; name one as RAX or XMM0")]
    UnknownRegister(String),
    #[error("{value:.200} does not fit {register}; give at most {digits} hex digits")]
    TooWide { value: String, register: String, digits: usize },
    #[error("'{0:.40}' is not a decimal number; write it as 4096")]
    NotDecimal(String),
    #[error("'{0:.40}' is not hexadecimal; write it as 7fff")]
    NotHexadecimal(String),
    #[error("{0:.40} has an odd number of digits; put a 0 before it")]
    OddDigits(String),
    #[error("{0:.40} is defined already; choose another name")]
    Redefined(String),
    #[error("{0:.40} is not defined; put its MEM-DEF before this line")]
    Undefined(String),
    #[error("the size is {size}; give one from 1 to {most}")]
    Size { size: u64, most: u64 },
    #[error("it overlaps {other}, at {} to {}; choose another address", .view.start, .view.end)]
    Overlap { other: String, view: Range<u64> },
    #[error("{address} ({address:#x}) is not a multiple of {PAGE}; use {page} ({page:#x})")]
    Unaligned { address: u64, page: u64 },
    #[error("{}; use {safe} or above, or lower that sysctl", too_low(*.address, *.lowest))]
    TooLow { address: u64, lowest: u64, safe: u64 },
    #[error("{0} ({0:#x}) is past a program's addresses; stay below {USER_END}")]
    TooHigh(u64),
}

pub fn too_low(address: u64, lowest: u64) -> String {
    format!(
        "{address} ({address:#x}) is below vm.mmap_min_addr, {lowest}, so the kernel refuses to map it"
    )
}
