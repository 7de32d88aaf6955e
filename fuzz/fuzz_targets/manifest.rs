//! A good manifest with bytes replaced, and any `.address` file, under correct checksums.
#![no_main]

use std::fs;

use pinball_format::FileRecord;

/// Where the manifest's own hash stands.
const HASH: std::ops::Range<usize> = 17..81;

libfuzzer_sys::fuzz_target!(|input: (Vec<(u16, u8, &[u8])>, &[u8])| {
    let (edits, addresses) = input;
    let (_root, dir, writer) = pinball_fuzz::begin();
    let mut manifest = writer.finish(None).unwrap();
    fs::write(dir.join("0.address"), addresses).unwrap();
    let (bytes, blake3) = (addresses.len() as u64, blake3::hash(addresses).to_string());
    manifest.files.insert("0.address".into(), FileRecord { bytes, blake3 });
    let mut text = manifest.to_bytes();
    let mut rest = text.split_off(HASH.end);
    for (at, length, new) in edits {
        let start = usize::from(at) % (rest.len() + 1);
        rest.splice(start..rest.len().min(start + usize::from(length)), new.iter().copied());
    }
    text[HASH].copy_from_slice(blake3::hash(&rest).to_hex().as_bytes());
    fs::write(dir.join("manifest.json"), [text, rest].concat()).unwrap();
    pinball_fuzz::read_all(&dir);
});
