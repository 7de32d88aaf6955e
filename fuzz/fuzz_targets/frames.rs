//! Frames with any fields and correct checksums, sealed as `docs/format.md` says.
#![no_main]

use std::fs;

/// Compression, unpacked length if not the stored one, label and body.
type Frame<'a> = (u8, Option<u32>, &'a [u8], &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Frame>)| {
    let (_root, dir, mut writer) = pinball_fuzz::begin();
    writer.flush().unwrap();
    let path = dir.join(if input.0 { "pages" } else { "0.events" });
    let mut file = fs::read(&path).unwrap();
    for (compression, raw_length, label, body) in input.1 {
        let length = body.len() as u32;
        let first = u32::from(compression % 4) | (label.len() as u32) << 16;
        let words = [first, length, raw_length.unwrap_or(length), crc32c::crc32c(body)];
        let head = words.map(u32::to_le_bytes).concat();
        let covered = [&file[..44], &(file.len() as u64).to_le_bytes(), &head, label].concat();
        file.extend([&head[..], &crc32c::crc32c(&covered).to_le_bytes(), label, body].concat());
    }
    fs::write(path, file).unwrap();
    pinball_fuzz::read_all(&dir);
});
