//! Finds the symbol at which the log begins, in a file that the program has mapped.

use std::fs::File;
use std::os::unix::fs::FileExt;

use pinball_format::wire;
use pinball_link::{LONGEST_PLACES, Places};
use pinball_symbols::{Entry, Image, MOST_IMAGE_BYTES};

/// Why a file that a process has sent is of no use.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the recorder has run out of descriptors; raise `ulimit -n`")]
    NoDescriptors,
    #[error("{path} could not be searched for {symbol}: {error}")]
    Unreadable { path: String, symbol: String, error: std::io::Error },
    #[error("{path} has {count} functions {symbol}; give a name with its types")]
    TooMany { path: String, symbol: String, count: usize },
}

/// The encoded [`Places`] of `symbol`.
pub fn answer(symbol: &str, file: &File, path: &str) -> Result<Vec<u8>, Failure> {
    let unreadable =
        |error| Failure::Unreadable { path: path.into(), symbol: symbol.into(), error };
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
        return Err(Failure::TooMany {
            path: path.into(),
            symbol: symbol.into(),
            count: places.len(),
        });
    }
    Ok(encoded)
}
