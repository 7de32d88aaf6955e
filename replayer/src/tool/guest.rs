//! What a tool can ask about the guest: names at any time, and memory while the sandbox waits.

use pinball_guest::GuestAddr;
use pinball_symbols::Location;

use crate::{ReadError, Session, Symbols};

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

    /// The global or static variable at an address, as `name` or `name+0x10`.
    pub fn variable(&self, address: u64) -> Option<String> {
        self.symbols.variable_at(address)
    }

    /// Reads memory, and returns how many bytes could be read. `None` except at a function of
    /// [`Wants::stops`](super::Wants::stops): elsewhere the replay has already gone on.
    ///
    /// The bytes end where nothing is mapped, or where the pinball has not stored the memory.
    /// `record --whole-files` and `slice --fat` store more, and [`Self::read_exact`] says which helps.
    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let (length, _) = self.session.as_mut()?.read_known(GuestAddr(address), buffer).ok()?;
        Some(length)
    }

    /// Fills `buffer` as [`Self::read`] does, or says why it cannot.
    pub fn read_exact(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), ReadError> {
        let session = self.session.as_mut().ok_or(ReadError::NotStopped)?;
        let read = session.read_known(GuestAddr(address), buffer);
        read.map_or(Some(ReadError::NotStopped), |(_, why)| why).map_or(Ok(()), Err)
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

    /// The address in its file, as `objdump` and `addr2line` have it. It is the same in every run.
    pub fn file_address(&self) -> u64 {
        self.0.linked_address()
    }

    /// Bytes from the function's first instruction.
    pub fn offset(&self) -> u64 {
        self.0.offset
    }

    /// The source file and line, if the file has DWARF.
    pub fn line(&self) -> Option<(&'a str, u32)> {
        self.0.line().map(|found| (found.file, found.line))
    }

    /// The inlined calls that hold this place, the innermost first: the function of each, and the
    /// file and line of its call.
    pub fn inlined(&self) -> impl Iterator<Item = (String, Option<(&'a str, u32)>)> + use<'a> {
        let calls = self.0.inlined().into_iter();
        calls.map(|it| (it.function, it.call.map(|call| (call.file, call.line))))
    }

    /// Whether this place belongs to a function or a `FILE:LINE`, written as in a POINT. Clones,
    /// cold paths, parallel regions and inlined copies belong to their function.
    pub fn is_of(&self, name: &str) -> bool {
        self.0.is_of(name)
    }
}
