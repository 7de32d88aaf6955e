//! Puts into words where a process has been slow.

use std::io::Read;

use pinball_symbols::{AddressSpace, MOST_IMAGE_BYTES};

use crate::source::open_regular;

/// See [`Message::Slow`](pinball_link::Message::Slow).
pub struct SlowPath {
    pub cause: String,
    pub address: u64,
    pub place: Option<(Vec<u8>, u64)>,
}

impl SlowPath {
    pub fn describe(&self) -> String {
        let Self { cause, address, place } = self;
        let place = place.as_ref().map_or_else(String::new, |(path, offset)| {
            let name = String::from_utf8_lossy(path);
            let function = function_at(path, *offset).map(|function| format!("{function} in "));
            format!(" ({}{name})", function.unwrap_or_default())
        });
        format!("most of a process's time went to {cause}, at {address:#x}{place}")
    }
}

fn function_at(path: &[u8], offset: u64) -> Option<String> {
    let mut symbols = AddressSpace::new(|(): &()| {
        let mut bytes = Vec::new();
        open_regular(path)?.take(MOST_IMAGE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
    });
    symbols.map(0..MOST_IMAGE_BYTES, (), &String::from_utf8_lossy(path), 0);
    let found = symbols.locate(offset)?;
    Some(format!("{}+{:#x}", found.function.name(), found.offset))
}
