//! What a tool can ask about the guest.

use pinball_symbols::Location;

use crate::{Session, Symbols};

/// The guest, as it is at the moment that a tool is told of.
pub struct Guest<'a> {
    pub(super) symbols: &'a Symbols,
    /// Only while the sandbox waits.
    pub(super) session: Option<&'a mut Session>,
}

impl<'a> Guest<'a> {
    #[doc(hidden)]
    #[inline]
    pub fn running(symbols: &'a Symbols) -> Self {
        Self { symbols, session: None }
    }

    /// The function at an address; `None` outside the code of mapped files.
    pub fn symbol(&self, address: u64) -> Option<Symbol<'_>> {
        self.symbols.locate(address).map(Symbol)
    }

    /// Reads memory, and returns how many bytes of it are mapped. `None` except at a function of
    /// [`Wants::stops`](super::Wants::stops): elsewhere the replay has already gone on.
    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        self.session.as_mut()?.read_memory(address, buffer).ok()
    }
}

/// A place in a function. Its names are the guest's, so escape them before you print them.
#[derive(Clone, Copy)]
pub struct Symbol<'a>(Location<'a>);

impl<'a> Symbol<'a> {
    /// Demangled. A linker's stub is `NAME@plt`, and code with no symbol is `IMAGE+0xOFFSET`.
    pub fn function(&self) -> &'a str {
        self.0.function.name()
    }

    /// The name of its file, without the directory.
    pub fn image(&self) -> &'a str {
        self.0.image.name()
    }

    /// Bytes from the function's first instruction.
    pub fn offset(&self) -> u64 {
        self.0.offset
    }

    /// The source file and line, if the file has DWARF.
    pub fn line(&self) -> Option<(&'a str, u32)> {
        self.0.line().map(|found| (found.file, found.line))
    }
}
