//! Finds the symbol at which the log begins, in a file that the program has mapped.

use std::fs::File;
use std::os::unix::fs::FileExt;

use pinball_format::wire;
use pinball_link::{LONGEST_PLACES, Places};
use pinball_symbols::{Entry, Image, MOST_IMAGE_BYTES};

/// The encoded [`Places`] of `symbol`, or why they are not known.
pub fn answer(symbol: &str, file: &File, path: &str) -> Result<Vec<u8>, String> {
    let unreadable = |error| format!("{path} could not be searched for {symbol}: {error}");
    let size = file.metadata().map_err(unreadable)?.len();
    let mut bytes = vec![0; if size > MOST_IMAGE_BYTES { 0 } else { size as usize }];
    // The file's offset is the program's too.
    file.read_exact_at(&mut bytes, 0).map_err(unreadable)?;
    let mut places = Places::new();
    if let Ok(image) = Image::parse(path, bytes) {
        let place = |entry: Entry| Some((image.offset_of(entry.address)?, entry.is_resolver));
        places.extend(image.find(symbol).into_iter().filter_map(place));
    }
    let mut encoded = Vec::new();
    wire::encode(&places, &mut encoded);
    if encoded.len() > LONGEST_PLACES {
        let count = places.len();
        return Err(format!("{path} has {count} functions {symbol}; give a name with its types"));
    }
    Ok(encoded)
}
