//! What is written is what is read, and the summary tells each process's story.

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use common::*;
use pinball_format::event::*;
use pinball_format::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::tempdir;

fn birth(process: u32) -> Kind<'static> {
    Kind::Birth { task: task(process), tid: 2, count: 0, registers: Registers::default() }
}

fn codes(dir: &std::path::Path) -> Vec<Code> {
    verify(dir).unwrap().problems.iter().map(|problem| problem.code).collect()
}

#[test]
fn children_of_every_kind_are_summed_up_in_any_order() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    let mut writer = create(&dir, Compression::Zstd);
    let exec = Kind::Exec { path: b"/bin/ls", command: b"ls\0-l\0" };
    let exit = Kind::End(Ending::Code(4));
    log(&mut writer, 1, &[(0, start(1, 11, false)), (0, exec), (0, map(0x9000, None)), (9, exit)]);
    writer.close_stream(1).unwrap();
    log(&mut writer, 0, &[(0, start(0, 0, false)), (0, map(0x1000, None))]);
    // Process 1 executes a program, 2 is killed at birth, 3 is never born, 4 dies with its parent.
    log(&mut writer, 0, &[(5, birth(1)), (0, Kind::Switch(task(1))), (10, syscall())]);
    log(&mut writer, 0, &[(0, Kind::Death(task(1))), (0, Kind::Switch(task(0)))]);
    log(&mut writer, 0, &[(1, Kind::Fork { process: 2 }), (0, map(0x5000, None))]);
    log(&mut writer, 0, &[(0, Kind::Fork { process: 3 }), (0, Kind::Unborn { process: 3 })]);
    log(&mut writer, 0, &[(0, birth(4)), (0, Kind::Switch(task(4))), (2, Kind::Progress)]);
    let manifest = writer.finish(Some(Exit::Signal(9))).unwrap();

    let story =
        |it: &Process| (it.index, it.instructions, it.threads, it.syscalls, it.exit().unwrap());
    let killed = Exit::Signal(9);
    assert_eq!(
        manifest.processes.iter().map(story).collect::<Vec<_>>(),
        [
            (0, 6, 1, 0, killed),
            (1, 20, 1, 1, Exit::Code(4)),
            (2, 0, 1, 0, killed),
            (4, 2, 1, 0, killed)
        ]
    );
    assert_eq!(manifest.processes[1].command, ["ls", "-l"]);
    assert_eq!(manifest.processes[2].command, ["guest"]);
    let pinball = Pinball::open(&dir).unwrap();
    let starts = |process| -> Vec<_> {
        pinball.address_ranges(process).unwrap().iter().map(|range| range.start).collect()
    };
    assert_eq!([1, 2, 4].map(starts), [vec![0x1000, 0x9000], vec![0x1000], vec![0x1000, 0x5000]]);
    assert_eq!(codes(&dir), []);
}

#[test]
fn what_cannot_be_replayed_is_never_complete() {
    let load = Kind::Load {
        range: Span { start: 0, length: 9 },
        source: Source { object: FILE, offset: 0 },
    };
    for (kind, exit, code) in [
        (Kind::Note { topic: Topic::Lost, text: "a write" }, 0, Code::LostEvents),
        (Kind::Switch(task(8)), 0, Code::BadEvents),
        (map(0x1000, Some(ObjectId(8))), 0, Code::PagesMismatch),
        (load, 0, Code::PagesMismatch),
        (Kind::Progress, 1, Code::LostEvents),
    ] {
        let root = tempdir().unwrap();
        let dir = root.path().join("p");
        let mut writer = create(&dir, Compression::None);
        writer.store_piece(FILE, 0, &[1; 8]).unwrap();
        log(&mut writer, 0, &[(0, start(0, 0, false)), (0, kind), (0, Kind::End(Ending::Code(0)))]);
        writer.finish(Some(Exit::Code(exit))).unwrap();
        assert!(codes(&dir).contains(&code), "{kind:?}");
    }
}

#[test]
fn a_killed_recorder_leaves_all_that_it_flushed() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    let mut writer = create(&dir, Compression::Zstd);
    log(&mut writer, 0, &[(0, start(0, 0, false)), (0, map(0x1000, None)), (41, syscall())]);
    writer.flush().unwrap();
    log(&mut writer, 0, &[(100, syscall())]);
    drop(writer);
    let pinball = Pinball::open(&dir).unwrap();
    assert_eq!(pinball.manifest().instructions(), 42);
    assert_eq!(pinball.address_ranges(0).unwrap().first(), Some(&(0x1000..0x2000)));
    assert_eq!(codes(&dir), [Code::NoExitStatus]);
}

#[test]
fn max_size_is_kept_and_named() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    let options =
        WriteOptions { compression: Compression::None, max_size: Some(9000), ..Default::default() };
    let mut writer = Writer::create(&dir, Header::default(), options).unwrap();
    log(&mut writer, 0, &[(0, start(0, 0, false)), (41, syscall())]);
    writer.flush().unwrap();
    let error = writer.store_piece(FILE, 0, &[1; 9000]).unwrap_err();
    assert_eq!(writer.finish(Some(Exit::Code(1))).unwrap_err(), error);
    let report = verify(&dir).unwrap();
    assert_eq!((codes(&dir), report.exit), (vec![Code::SizeLimit], Some(Exit::Code(1))));
    assert!(report.problems[0].message.ends_with("count 42"));
    assert!(Pinball::open(&dir).unwrap().bytes() <= 9000);
}

#[test]
fn a_pinball_is_private_and_force_replaces_nothing_else() {
    let root = tempdir().unwrap();
    let dir = root.path().join("p");
    sample(&dir, Compression::Zstd);
    for path in [dir.clone(), dir.join("pages"), dir.join("manifest.json")] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let create = |force| {
        Writer::create(&dir, Header::default(), WriteOptions { force, ..Default::default() })
    };
    assert!(matches!(create(false), Err(WriteError::Exists { .. })));
    fs::write(dir.join("thesis.tex"), "").unwrap();
    assert!(matches!(create(true), Err(WriteError::NotAPinball { .. })));
    assert_eq!(codes(&dir), []);
    fs::remove_file(dir.join("thesis.tex")).unwrap();
    let replacing = create(true).unwrap();
    assert!(matches!(create(true), Err(WriteError::InUse { .. })));
    replacing.abandon();
    assert_eq!((codes(&dir), fs::read_dir(&root).unwrap().count()), (vec![], 1));
    fs::remove_dir_all(&dir).unwrap();
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("manifest.json"), r#"{"name": "a web app"}"#).unwrap();
    assert!(matches!(create(true), Err(WriteError::NotAPinball { .. })));
}

#[test]
fn repeated_and_zero_pieces_cost_little() {
    let root = tempdir().unwrap();
    let mut writer = create(&root.path().join("p"), Compression::None);
    writer.store_piece(FILE, 0, &[1; 1 << 20]).unwrap();
    let before = writer.bytes_written().unwrap();
    writer.store_piece(ObjectId(8), 0, &[1; 1 << 20]).unwrap();
    writer.store_piece(ObjectId(9), 0, &[0; 1 << 20]).unwrap();
    assert!(writer.bytes_written().unwrap() - before < 100);
}

fn compression() -> impl Strategy<Value = Compression> {
    prop_oneof![Just(Compression::Zstd), Just(Compression::Bzip2), Just(Compression::None)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn events_come_back_as_they_went_in(
        compression in compression(),
        writes in vec((0..1u64 << 40, any::<u8>(), 0..=MAX_EVENT_DATA), 0..12),
    ) {
        let root = tempdir().unwrap();
        let dir = root.path().join("p");
        let data: Vec<_> = writes.iter().map(|&(_, byte, length)| vec![byte; length]).collect();
        let mut events = vec![(0, start(0, 0, false))];
        events.extend(writes.iter().zip(&data).map(|(it, data)| (it.0, Kind::Write { address: it.0, data })));
        events.push((0, Kind::End(Ending::Code(0))));
        let mut writer = create(&dir, compression);
        log(&mut writer, 0, &events);
        writer.finish(None).unwrap();
        let mut reader = Pinball::open(&dir).unwrap().events(0).unwrap();
        for expected in events {
            assert!(reader.next_event().unwrap().map(|it| (it.ran, it.kind)) == Some(expected));
        }
        assert_eq!((reader.next_event(), codes(&dir)), (Ok(None), vec![]));
    }

    #[test]
    fn a_sparse_object_reads_like_an_array(
        compression in compression(),
        pieces in vec((0..3usize, vec(0..2u8, 1..4)), 1..30),
    ) {
        let root = tempdir().unwrap();
        let dir = root.path().join("p");
        let (mut writer, mut model) = (create(&dir, compression), Vec::new());
        for (gap, bytes) in pieces {
            model.extend(vec![None; gap]);
            writer.store_piece(FILE, model.len() as u64, &bytes).unwrap();
            model.extend(bytes.into_iter().map(Some));
        }
        model.extend([None; 5]);
        let pinball = Pinball::open(&dir).unwrap();
        let pages = pinball.pages().unwrap();
        for (offset, window) in (0..).zip(model.windows(5)) {
            let mut read = [9; 5];
            pages.read(FILE, offset, &mut read).unwrap();
            assert!(read.into_iter().eq(window.iter().map(|byte| byte.unwrap_or(0))));
            assert_eq!(pages.covers(FILE, offset, 5), !window.contains(&None));
        }
    }
}
