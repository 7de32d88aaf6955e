//! The tests' PinPlay pinball with bytes replaced. Whatever is accepted must import and verify.
#![no_main]

use std::fs;

use pinball_format::WriteOptions;
use pinball_import::pinplay;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../import/tests/pinplay-sample");

libfuzzer_sys::fuzz_target!(|edits: Vec<(u8, u8, u8, &[u8])>| {
    let root = tempfile::tempdir().unwrap();
    let mut files: Vec<_> = fs::read_dir(SAMPLE).unwrap().flatten().collect();
    files.sort_by_key(fs::DirEntry::file_name);
    for (index, file) in files.iter().enumerate() {
        let mut text = fs::read(file.path()).unwrap();
        for &(_, at, length, new) in
            edits.iter().filter(|it| usize::from(it.0) % files.len() == index)
        {
            let start = usize::from(at) % (text.len() + 1);
            text.splice(start..text.len().min(start + usize::from(length)), new.iter().copied());
        }
        fs::write(root.path().join(file.file_name()), text).unwrap();
    }
    if let Ok(log) = pinplay::read(&root.path().join("b")) {
        let out = root.path().join("out");
        pinplay::import(&log, &out, WriteOptions::default(), None).unwrap();
        assert_eq!(pinball_format::verify(&out).unwrap().problems, []);
    }
});
