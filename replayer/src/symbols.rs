//! Names for a replayed guest's addresses. The files come from the pinball's page store, since the
//! originals may be gone or have changed.

use std::sync::Arc;

use pinball_format::event::ObjectId;
use pinball_guest::GuestAddr;
use pinball_symbols::{AddressSpace, MOST_IMAGE_BYTES};

use crate::Recording;

/// Which file lies where in a guest. Each file is read once, when it is first needed.
pub type Symbols = AddressSpace<'static, ObjectId>;

impl Recording {
    /// An address space with nothing mapped yet.
    pub fn symbols(self: &Arc<Self>) -> Symbols {
        let recording = Arc::clone(self);
        AddressSpace::new(move |&object| recording.image(object))
    }

    /// The bytes of an ELF file, with zeros where they were not stored.
    pub fn image(&self, object: ObjectId) -> Option<Vec<u8>> {
        let pages = self.pinball().pages().ok()?;
        let size = pages.object(object)?.size;
        let mut magic = [0; 4];
        pages.read(object, 0, &mut magic).ok()?;
        if magic != *b"\x7fELF" || size > MOST_IMAGE_BYTES {
            return None;
        }
        let mut bytes = vec![0; size as usize];
        for (offset, length) in pages.nonzero_pieces(object).take_while(|it| it.0 < size) {
            let part = &mut bytes[offset as usize..size.min(offset + length) as usize];
            self.read(object, offset, part).ok()?;
        }
        Some(bytes)
    }
}

/// An address as `function+0x12 in image`.
pub(crate) fn describe(symbols: &Symbols, address: GuestAddr) -> Option<String> {
    let found = symbols.locate(address.0)?;
    Some(format!("{}+{:#x} in {}", found.function.name(), found.offset, found.image.name()))
}
