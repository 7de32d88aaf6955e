use std::io::Write;

use pinball_analysis::bb::{self, BlockCount};
use pinball_analysis::simpoint::{Clusters, Selection, Slices, select};

fn read(bytes: &[u8]) -> Result<Slices, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Slices::read(file.path(), 7).map_err(|error| error.to_string())
}

fn selection(text: &str) -> Selection {
    select(&read(text.as_bytes()).unwrap(), Clusters::AtMost(10)).unwrap()
}

/// Phases of 60, 30 and 10 slices, each with its own blocks and some noise.
fn three_phases() -> String {
    let mut text = Vec::new();
    for slice in 0..100u64 {
        let phase = [0, 0, 1, 0, 0, 1, 0, 2, 0, 1][slice as usize % 10];
        let noise = |block: u64| (slice * 31 + block * 17).pow(2) % 41;
        let count = |block| BlockCount {
            block: phase * 20 + block + 1,
            instructions: 1000 + noise(block) - noise((block + 1) % 20),
        };
        bb::write_slice(&mut text, &(0..20).map(count).collect::<Vec<_>>()).unwrap();
    }
    String::from_utf8(text).unwrap()
}

#[test]
fn planted_phases_are_found_with_their_weights() {
    let found = selection(&three_phases());
    assert_eq!(found.points.iter().map(|p| p.weight).collect::<Vec<_>>(), [0.6, 0.3, 0.1]);
    assert!(found.points.iter().all(|point| found.labels[point.slice] == point.cluster));
}

#[test]
fn coverage_drops_the_lightest_and_rescales_the_rest() {
    let mut found = selection(&three_phases());
    assert!((found.keep_coverage(0.9) - 0.9).abs() < 1e-9);
    let mut weights = Vec::new();
    found.write_weights(&mut weights).unwrap();
    assert_eq!(weights, b"0.666667 0\n0.333333 1\n");
}

#[test]
fn a_short_last_slice_weighs_less_and_is_never_picked() {
    let found = selection("T:1:100\nT:2:100\nT:2:40 :3:10\n");
    let points: Vec<_> = found.points.iter().map(|p| (p.slice, p.weight)).collect();
    assert_eq!(points, [(0, 0.4), (1, 0.6)]);
    assert_eq!(selection("T:1:5\n").points[0].weight, 1.0);
}

#[test]
fn every_producers_spelling_gives_the_same_slices() {
    let clean = "T:1:60 :2:40\nT:3:100\n";
    let spellings: [&[u8]; 4] = [
        b"T:2:40   :1:60   \nT:3:100   \n\n# Thread 1\n",
        b"I: 0\nM: 0x40 1 x\n# Slice ending at 100\nT:1:60 :2:40 \nT:3:100\nEnd of bb\n",
        b"T:0:60 :1:40\nT:2:100",
        b"\xef\xbb\xbfT:1:60 :2:40\r\nTitle\r\n\r\nT:3:100\r\n",
    ];
    for spelling in spellings {
        let slices = read(spelling).unwrap();
        assert_eq!(slices.lengths(), [100, 100]);
        assert_eq!(select(&slices, Clusters::AtMost(10)).unwrap(), selection(clean));
    }
}

#[test]
fn a_bare_t_keeps_its_number_and_has_no_weight() {
    let points = selection("T\nT:1:9\nT\n").points;
    assert_eq!((points.len(), points[0].slice, points[0].weight), (1, 1, 1.0));
}

#[test]
fn a_broken_pair_is_named_with_its_line() {
    assert!(read(b"T:1:9\nT:1:4 :2\n").err().unwrap().contains("line 2: ':2' is not"));
}

#[test]
fn a_file_that_is_cut_in_a_line_is_refused() {
    let whole = b"T:1:60 :2:40 \nT:1:75 :2:25 \n";
    for length in 15..26 {
        assert!(read(&whole[..length]).err().unwrap().contains("cut short"), "{length}");
    }
}

#[test]
fn a_slice_of_very_many_blocks_fits_simpoints_line_and_keeps_its_length_and_hot_blocks() {
    let hot = BlockCount { block: 77_777, instructions: 1_000_000 };
    let count = |block| {
        if block == hot.block { hot } else { BlockCount { block, instructions: 1 + block % 90 } }
    };
    let mut blocks = Vec::from_iter((1..300_000).map(count));
    let length = |blocks: &[BlockCount]| blocks.iter().map(|it| it.instructions).sum::<u64>();
    let (before, mut line) = (length(&blocks), Vec::new());
    bb::fit_line(&mut blocks);
    bb::write_slice(&mut line, &blocks).unwrap();
    assert!((300_000..1 << 20).contains(&line.len()) && blocks.contains(&hot));
    assert_eq!(length(&blocks), before);
}
