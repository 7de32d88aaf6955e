//! Names for a replayed guest's addresses. The files come from the pinball's page store, since the
//! originals may be gone or have changed.

use std::sync::Arc;

use pinball_format::Problem;
use pinball_format::event::{Kind, ObjectId};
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

    /// What a process has mapped at the first of its events for which `is_last` holds, without a replay.
    pub fn symbols_at(
        self: &Arc<Self>,
        process: u32,
        mut is_last: impl FnMut(&Kind) -> bool,
    ) -> Result<Symbols, Problem> {
        let manifest = self.pinball().manifest();
        // A parent has a lower number, so the walk ends.
        let parent = |&child: &u32| {
            manifest.process(child).filter(|it| it.forked)?.born_in.filter(|&it| it < child)
        };
        let (mut lineage, mut symbols) =
            (Vec::from_iter(std::iter::successors(Some(process), parent)), self.symbols());
        while let Some(stream) = lineage.pop() {
            let mut events = self.pinball().events(stream)?;
            while let Some(event) = events.next_event()? {
                follow(&mut symbols, &event.kind);
                let is_fork = |&process: &u32| event.kind == Kind::Fork { process };
                if lineage.last().map_or_else(|| is_last(&event.kind), is_fork) {
                    break;
                }
            }
        }
        Ok(symbols)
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

/// Takes in an event that may change the mappings.
pub(crate) fn follow(symbols: &mut Symbols, kind: &Kind) {
    match *kind {
        Kind::Exec { .. } => symbols.unmap(0..u64::MAX),
        Kind::Map { range, source: Some(source), name, .. } if !name.is_empty() => {
            symbols.map(range.range(), source.object, &String::from_utf8_lossy(name), source.offset)
        }
        Kind::Map { range, .. } | Kind::Unmap(range) => symbols.unmap(range.range()),
        Kind::Move { range, to } => {
            symbols.remap(range.range(), to..to.saturating_add(range.length))
        }
        _ => {}
    }
}

/// An address as `function+0x12 in image`.
pub fn describe(symbols: &Symbols, address: GuestAddr) -> Option<String> {
    let found = symbols.locate(address.0)?;
    Some(format!("{}+{:#x} in {}", found.function.name(), found.offset, found.image.name()))
}
