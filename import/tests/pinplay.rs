//! Imports `pinplay-sample/`, two threads written in PinPlay's syntax for this test.

use std::fs;
use std::io::Write;
use std::path::Path;

use pinball_format::event::{Kind, OutputData, Registers};
use pinball_format::{Code, Exit, Pinball, Tracker, WriteOptions, verify};
use pinball_import::pinplay::{self, Probe, ProbeError, Survey};
use tempfile::{TempDir, tempdir};

/// A copy of the sample, with each file as `save` gives it.
fn sample(save: impl Fn(String, String) -> (String, Vec<u8>)) -> TempDir {
    let dir = tempdir().unwrap();
    for entry in Path::new("tests/pinplay-sample").read_dir().unwrap().flatten() {
        let text = fs::read_to_string(entry.path()).unwrap();
        let (name, bytes) = save(entry.file_name().into_string().unwrap(), text);
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    dir
}

/// The events that matter, as "thread count what".
fn import(dir: &TempDir, probe: Option<&mut dyn Probe>) -> Vec<String> {
    let out = dir.path().join("out");
    pinplay::import(
        &pinplay::read(&dir.path().join("b")).unwrap(),
        &out,
        WriteOptions::default(),
        probe,
    )
    .unwrap();
    assert_eq!(verify(&out).unwrap().problems, []);
    let pinball = Pinball::open(&out).unwrap();
    let (mut events, mut tracker, mut told) =
        (pinball.events(0).unwrap(), Tracker::default(), vec![]);
    while let Some(event) = events.next_event().unwrap() {
        tracker.follow(&event);
        let what = match event.kind {
            Kind::Map { source: Some(source), .. } => {
                let mut words = [0; 24];
                pinball.pages().unwrap().read(source.object, 0, &mut words).unwrap();
                format!("map {:?}", [words[0], words[8], words[16]])
            }
            Kind::Birth { tid, .. } => format!("birth {tid}"),
            Kind::Write { address, data } => format!("{address:#x} = {data:?}"),
            Kind::Output { data: OutputData::Memory(span), .. } => {
                format!("output {}", span.length)
            }
            Kind::Instruction { name, .. } => name.into(),
            Kind::Syscall(_) => "syscall".into(),
            _ => continue,
        };
        told.push(format!("{} {} {what}", tracker.task().thread, tracker.count()));
    }
    told
}

const EXPECTED: [&str; 8] = [
    "0 0 map [5, 3, 3]",
    "0 3 syscall",
    "0 3 birth 77",
    "1 5 rdtsc",
    "0 10 syscall",
    "0 12 0x10800 = [1, 0, 0, 0]",
    "0 13 0x10804 = [2, 0, 0, 0]",
    "0 15 syscall",
];

#[test]
fn threads_take_turns_as_the_race_files_say() {
    assert_eq!(import(&sample(|name, text| (name, text.into())), None), EXPECTED);
}

#[test]
fn compression_and_windows_line_ends_change_nothing() {
    let windows =
        sample(|name, text| (name, format!("\u{feff}{}", text.replace('\n', " \r\n\r\n")).into()));
    assert_eq!(import(&windows, None), EXPECTED);
    let packed = sample(|name, text| {
        let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        (name + ".bz2", encoder.finish().unwrap())
    });
    assert_eq!(import(&packed, None), EXPECTED);
}

#[test]
fn a_probe_supplies_the_output_and_the_status() {
    struct Guest;
    impl Probe for Guest {
        fn registers_at(&mut self, count: u64, _: u32) -> Result<Registers, ProbeError> {
            let mut registers = Registers::default();
            (registers.0[0], registers.0[7]) = match count {
                2 => (56, 0),
                9 => (1, 1),
                14 => (231, 14),
                _ => return Err(ProbeError::NoThread { thread: 0, count }),
            };
            Ok(registers)
        }

        fn read(&mut self, _: u64, _: &mut [u8]) -> Result<(), ProbeError> {
            Err(ProbeError::NoMemory(0))
        }
    }
    let dir = sample(|name, text| (name, text.into()));
    assert!(import(&dir, Some(&mut Guest)).contains(&"0 9 output 77".to_owned()));
    assert_eq!(verify(&dir.path().join("out")).unwrap().exit, Some(Exit::Code(14)));
}

#[test]
fn each_fault_is_named_with_its_file() {
    for (file, from, to, code) in [
        ("b.address", "0x10000 0x11000 text 0\n", "", Code::EmptyAddressFile),
        ("b.text", "0x10000", "0x20000", Code::PagesMismatch),
        ("b.text", ":510", ":509", Code::Truncated),
        ("b.text", "0 0\n", "0 7\n", Code::Unsupported),
        ("b.0.reg", "end_marker 10\n", "", Code::Truncated),
        ("b.0.reg", "sc ;4", "cp ;4", Code::Unsupported),
        ("b.0.sel", "marker 10", "marker 11", Code::SummaryMismatch),
        ("b.0.sel", "0x10800", "0x50800", Code::PagesMismatch),
        ("b.0.race", "8 1 5", "8 1 6", Code::BadEvents),
        ("b.1.result", "inscount: 5", "", Code::NoExitStatus),
        ("b.global.log", "fat: 1", "fat: 0", Code::Unsupported),
        ("b.global.log", "2.11", "2.17", Code::NewerFormat),
    ] {
        let edit =
            |name: &str, text: String| if name == file { text.replace(from, to) } else { text };
        let dir = sample(|name, text| (name.clone(), edit(&name, text).into()));
        let problems = Survey::of(&dir.path().join("b")).problems;
        let found: Vec<_> = problems.iter().map(|it| (it.file.as_str(), it.code)).collect();
        assert_eq!(found, [(file, code)], "{problems:?}");
    }
}
