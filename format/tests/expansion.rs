//! What the writer makes of endless zeros stays within the reader's limit on expansion.

mod common;

use common::*;
use pinball_format::limits::{MAX_PIECE_BYTES, most_piece_bytes};
use pinball_format::{Compression, Pinball};

#[test]
fn gigabytes_of_zeros_are_written_so_that_they_can_be_read() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("zeros");
    let (mut writer, zeros) = (create(&dir, Compression::Zstd), vec![0; MAX_PIECE_BYTES]);
    (0..1400).for_each(|index| writer.store_piece(FILE, index << 20, &zeros).unwrap());
    writer.finish(None).unwrap();
    let pinball = Pinball::open(&dir).unwrap();
    let pages = pinball.pages().unwrap();
    assert!(pages.damage().is_none() && pages.covers(FILE, 0, 1400 << 20));
    assert!(most_piece_bytes(dir.join("pages").metadata().unwrap().len()) >= 1400 << 20);
}
