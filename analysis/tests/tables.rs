use std::io::Write;

use pinball_analysis::combine::{Combined, combine};
use pinball_analysis::regions::{self, Counts, Marker, Markers, Region, Regions, Span, Workload};
use pinball_analysis::simpoint::{Point, Selection};
use pinball_analysis::summary;
use tempfile::NamedTempFile;

const WORKLOAD: Workload = Workload { instructions: 300, slices: 3 };

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Regions, String> {
    regions::read(file(bytes).path()).map_err(|error| error.to_string())
}

fn one<B>(bounds: B) -> Vec<Region<B>> {
    vec![Region { id: 1, thread: None, slice: Some(2), weight: 0.25, bounds }]
}

#[test]
fn regions_by_count_start_after_the_slices_before_them() {
    let points = vec![Point { cluster: 0, slice: 2, weight: 0.25 }];
    let made = regions::from_selection(&Selection { points, labels: vec![] }, &[101, 99, 98], None);
    let mut text = Vec::new();
    regions::write_by_count(&mut text, &made, WORKLOAD).unwrap();
    assert_eq!(read(text), Ok(Regions::ByCount(one(Counts { start: 200, length: 98 }))));
}

#[test]
fn regions_by_address_keep_their_warm_up() {
    let at = |count| Marker { address: 0x401100, image: "a.out".into(), offset: 0x1100, count };
    let span = |from, to| Span { start: at(from), end: at(to), end_relative_count: 4, length: 99 };
    let made = one(Markers { span: span(5, 9), warmup: Some(span(1, 5)), multiplier: 2.5 });
    let mut text = Vec::new();
    regions::write_by_address(&mut text, &made, WORKLOAD).unwrap();
    assert_eq!(read(text), Ok(Regions::ByAddress(made)));
}

#[test]
fn a_spreadsheets_regions_read_like_clean_ones() {
    let saved = "\u{feff}My regions;;;\r\nComment;thread;id\r\n;;;\r\n\
                 \"Cluster 0 from slice 2\";GLOBAL;1;200;298;0,25;;\r\n";
    assert_eq!(read(saved), Ok(Regions::ByCount(one(Counts { start: 200, length: 98 }))));
}

#[test]
fn a_wrong_region_is_named_with_its_line() {
    assert!(read("#\na,0,1,9,9,1\n").unwrap_err().contains("line 2: the end 9 is not after"));
    assert!(read("a,0,1,0,9,1\nb,0,1,9,19,0\n").unwrap_err().contains("region 1 occurs twice"));
    assert!(read("a,0,1,0,9\nb,0,2,9,19,0\n").unwrap_err().contains("line 1: it has 5 of"));
}

fn combined(results: &str) -> Result<Combined, String> {
    let region = |(id, weight)| summary::Region {
        path: format!("regions/{id}"),
        start: 0,
        length: 1,
        warmup: 0,
        weight,
        trace: Some(format!("traces/{id}.champsim.xz")),
    };
    let regions = [(1, 0.75), (2, 0.25)].map(region);
    combine(&regions, file(results).path()).map_err(|error| error.to_string())
}

#[test]
fn every_way_to_give_results_gives_one_cpi() {
    for results in [
        "region,cpi\n1,0.5\n2,2\n",
        "Results\n\nRegion;IPC\r\nregions/2/;0,5\r\nregions/1;2\r\n",
        "file\tweight\tcycles\tinstructions\n1.champsim.xz\t9\t500\t1,000\n2.champsim.xz\t9\t20\t10",
    ] {
        assert_eq!(combined(results).unwrap().cpi, Some(0.875), "{results}");
    }
    let means = combined("region,mpki,new_ipc\n1,4,2\n2,8,0.5\n").unwrap().means;
    assert_eq!((means[0].value, means[1].value), (5.0, 1.0 / 0.875));
}

#[test]
fn results_that_cannot_be_weighted_are_refused() {
    for (results, cause) in [
        ("region,cpi\n1,1\n", "regions/2, of weight 0.2500, has no result"),
        ("region,cpi\n1,1\n1,1\n", "line 3: regions/1 occurs twice"),
        ("region,cpi\n1,1\n3,1\n", "'3' is no region"),
        ("region,ipc\n1,1\n2,0\n", "line 3: the IPC is 0"),
        ("region,cpi\n1,1,5\n2,1\n", "more fields than the header"),
        ("1,1\n2,1\n", "no column is named region"),
    ] {
        assert!(combined(results).unwrap_err().contains(cause), "{results}");
    }
}

#[test]
fn regions_whose_columns_are_in_another_order_are_refused() {
    let moved = "# comment,region-id,thread-id,start,end,weight\ncluster,1,0,200,298,0.25\n";
    assert!(read(moved).unwrap_err().contains("line 1: the columns are read by position"));
}
