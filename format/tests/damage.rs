//! Every damage to every file is found and named.

mod common;

use std::fs;
use std::path::Path;

use common::*;
use pinball_format::{Code, Compression, Exit, Pinball, check_files, verify};
use tempfile::tempdir;

const FILES: [&str; 6] =
    ["manifest.json", "pages", "0.events", "2.events", "0.address", "2.address"];

#[track_caller]
fn assert_blames(dir: &Path, file: &str) -> Code {
    let report = verify(dir).unwrap();
    let blamed: Vec<_> = report.problems.iter().map(|problem| &problem.file).collect();
    assert_eq!((report.complete, blamed), (false, vec![&file.to_owned()]), "{report:?}");
    let looks_whole = Pinball::open(dir).is_ok_and(|pinball| check_files(&pinball).is_empty());
    assert!(!looks_whole, "a replay would accept this {file}");
    report.problems[0].code
}

#[test]
fn each_damage_to_each_file_names_that_file_alone() {
    for compression in [Compression::Zstd, Compression::Bzip2, Compression::None] {
        let root = tempdir().unwrap();
        let (dir, other) = (root.path().join("a"), root.path().join("b"));
        sample(&dir, compression);
        sample(&other, compression);
        for file in FILES {
            let path = dir.join(file);
            let good = fs::read(&path).unwrap();
            let with = |bytes: &[u8]| {
                fs::write(&path, bytes).unwrap();
                assert_blames(&dir, file)
            };
            let is_address = file.ends_with(".address");
            assert_eq!(
                with(b""),
                if is_address { Code::EmptyAddressFile } else { Code::Truncated }
            );
            assert_eq!(with(&good[..good.len() / 2]), Code::Truncated);
            with(&[&good[..], b"\n"].concat());
            with(&fs::read(other.join(file)).unwrap());
            for index in (0..good.len()).rev().step_by(1 + good.len() / 100) {
                let mut flipped = good.clone();
                flipped[index] ^= 1 << (index % 8);
                with(&flipped);
                with(&good[..index]);
            }
            fs::remove_file(&path).unwrap();
            let missing = if file == FILES[0] { Code::NoManifest } else { Code::MissingFile };
            assert_eq!(assert_blames(&dir, file), missing);
            std::os::unix::fs::symlink(other.join(file), &path).unwrap();
            assert_eq!(assert_blames(&dir, file), Code::NotAFile);
            fs::remove_file(&path).unwrap();
            fs::write(&path, good).unwrap();
        }
        fs::write(dir.join(".DS_Store"), "x").unwrap();
        fs::write(dir.join("._0.events"), "x").unwrap();
        let report = verify(&dir).unwrap();
        assert_eq!((report.problems, report.exit), (vec![], Some(Exit::Code(3))));
    }
}

#[test]
fn all_problems_are_reported_even_without_a_manifest() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    sample(&dir, Compression::Zstd);
    fs::remove_file(dir.join("manifest.json")).unwrap();
    fs::remove_file(dir.join("pages")).unwrap();
    fs::write(dir.join("0.address"), "").unwrap();
    let codes: Vec<_> = verify(&dir).unwrap().problems.iter().map(|it| it.code).collect();
    assert_eq!(codes, [Code::NoManifest, Code::MissingFile, Code::EmptyAddressFile]);
}

#[test]
fn a_manifest_with_a_good_checksum_is_still_checked() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    let good = sample(&dir, Compression::Zstd);
    let altered = |alter: fn(&mut pinball_format::Manifest)| {
        let mut manifest = good.clone();
        alter(&mut manifest);
        fs::write(dir.join("manifest.json"), manifest.to_bytes()).unwrap();
        verify(&dir).unwrap().problems[0].code
    };
    assert_eq!(altered(|it| it.format_version += 1), Code::NewerFormat);
    assert_eq!(altered(|it| it.architecture = "aarch64".into()), Code::NewerFormat);
    assert_eq!(altered(|it| it.exit = None), Code::SummaryMismatch);
    assert_eq!(altered(|it| it.processes[1].instructions += 1), Code::SummaryMismatch);
    let escape = |it: &mut pinball_format::Manifest| {
        it.files.insert("../pages".into(), it.files["pages"].clone());
    };
    assert_eq!(altered(escape), Code::Malformed);
}

#[test]
fn a_stream_cut_between_frames_gives_its_events_and_then_an_error() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    let mut writer = create(&dir, Compression::Zstd);
    log(&mut writer, 0, &[(0, start(0, 0, false))]);
    writer.flush().unwrap();
    let first_frame = fs::read(dir.join("0.events")).unwrap();
    writer.finish(None).unwrap();
    fs::write(dir.join("0.events"), first_frame).unwrap();
    let mut events = Pinball::open(&dir).unwrap().events(0).unwrap();
    assert!(events.next_frame().unwrap().is_some());
    assert_eq!(events.next_frame().unwrap_err().code, Code::Truncated);
}
