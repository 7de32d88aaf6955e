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
    let points = vec![Point { cluster: 0, slice: 2, weight: 0.25, multiplier: None }];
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
    for comment in ["\n# RegionId = ", "\n#Start: pc", "\n#End: pc"] {
        assert_eq!(str::from_utf8(&text).unwrap().matches(comment).count(), 2);
    }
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
    assert!(read("a;0;1;800.000;900.000;1\n").unwrap_err().contains("'800.000': ambiguous"));
    assert!(read("a,0,1,0,9\nb,0,2,9,19,0\n").unwrap_err().contains("line 1: it has 5 of"));
}

fn combined(results: &str) -> Result<Combined, String> {
    combined_from(file(results).path())
}

fn combined_from(results: &std::path::Path) -> Result<Combined, String> {
    let region = |(id, weight)| summary::Region {
        multiplier: None,
        path: format!("regions/{id}"),
        start: 0,
        length: 1,
        warmup: 0,
        weight,
        trace: Some(format!("traces/{id}.champsim.xz")),
        traces: vec![],
    };
    let regions = [(1, 0.75), (2, 0.25)].map(region);
    combine(&regions, results).map_err(|error| error.to_string())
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
        ("region,cycles,instructions\n1,800.000,9\n2,1,1\n", "line 2: the cycles '800.000': ambig"),
        ("region;cpi;misses\n1;0,5;800.000\n2;1;1\n", "line 2: the misses '800.000' may have"),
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

#[test]
fn every_one_of_very_many_columns_is_weighted() {
    let row = |first: &str, cell: &dyn Fn(usize) -> String| {
        Vec::from_iter([first.into()].into_iter().chain((0..50_000).map(cell))).join(",") + "\n"
    };
    let text = row("region", &|n| format!("c{n}"))
        + &row("1", &|n| n.to_string())
        + &row("2", &|n| (n + 4).to_string());
    let means = combined(&text).unwrap().means;
    assert!(means.len() == 50_000 && means.iter().zip(1..).all(|(it, n)| it.value == f64::from(n)));
}

#[test]
fn the_simulators_own_files_are_read() {
    let champsim = |cycles: u32| {
        format!(
            "Warmup finished CPU 0 instructions: 7 cycles: 7 cumulative IPC: 1\n\
             CPU 0 cumulative IPC: 9 instructions: 1000 cycles: {cycles}\n\
             CPU 0 Branch Prediction Accuracy: 99% MPKI: 2.5 Average ROB Occupancy at Mispredict: 3\n\
             cpu0->LLC TOTAL        ACCESS:  50 HIT:  42 MISS:  8 MSHR_MERGE: 0\n"
        )
    };
    let json = |cycles: u32| {
        format!(r#"[{{"roi": {{"cores": [{{"instructions": 1000, "cycles": {cycles}}}]}}}}]"#)
    };
    let dump = |cycles: u32| {
        format!(
            "---------- Begin Simulation Statistics ----------\nsimInsts 9000 # all\n\
             system.cpu.numCycles 0\nsystem.cpu.committedInsts 0\nsystem.switch_cpus.numCycles {cycles}\n\
             system.switch_cpus.numInsts 1300\nsystem.switch_cpus.commitStats0.numInsts 1000 # x\n\
             ---------- End Simulation Statistics   ----------\n"
        )
    };
    let gem5 = |cycles| dump(77_777) + &dump(cycles);
    let kinds: [(&str, &dyn Fn(u32) -> String); 3] =
        [(".txt", &champsim), (".json", &json), ("/stats.txt", &gem5)];
    for (ending, text) in kinds {
        let dir = tempfile::tempdir().unwrap();
        let put = |id: u32, text: String| {
            let path = dir.path().join(format!("{id}{ending}"));
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        };
        put(1, text(500));
        assert!(
            combined_from(dir.path()).unwrap_err().contains("regions/2, of weight 0.2500, has no")
        );
        put(2, text(2000)[..60].into());
        assert!(combined_from(dir.path()).unwrap_err().contains("let it finish"));
        put(2, text(2000));
        let found = combined_from(dir.path()).unwrap();
        assert_eq!(found.cpi, Some(0.875), "{ending}");
        let rates = Vec::from_iter(found.means.iter().map(|it| (&*it.name, it.value)));
        assert!(ending != ".txt" || rates == [("branch_mpki", 2.5), ("llc_mpki", 8.0)]);
    }
}
