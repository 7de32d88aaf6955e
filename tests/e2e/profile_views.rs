//! What `profile` makes of time, coroutines, locks and allocators, and its files for other programs.

use serde_json::Value;

use crate::profile::record;
use crate::support::{Scratch, tests_dir};

fn view(scratch: &Scratch, view: &str, options: &[&str]) -> Value {
    let command = [&["profile", "run", "--json", "--view", view], options].concat();
    scratch.pinball(&command).assert_exit(0).json()
}

fn all(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn function<'a>(report: &'a Value, name: &str) -> &'a Value {
    all(&report["functions"]).find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

fn names(stack: &Value) -> Vec<&str> {
    all(stack).map(|frame| frame["function"].as_str().unwrap()).collect()
}

fn read(scratch: &Scratch, name: &str) -> String {
    std::fs::read_to_string(scratch.path(name)).unwrap()
}

#[test]
fn time_belongs_to_a_few_slow_instructions_and_to_their_caller() {
    let scratch = Scratch::new();
    record(&scratch, "where_time_goes.c", "-O1");
    let report = view(&scratch, "hotspots", &["--folded", "folded", "--perfetto", "trace"]);
    let share = |name| function(&report, name)["total_time"].as_f64().unwrap();
    assert!(share("clear") > 0.6 && share("main") > 0.9, "{}", report["samples"]);
    assert!(report["functions"][0]["image"] == "libc.so.6");
    let folded = read(&scratch, "folded");
    assert!(folded.contains(";main;clear;") && !folded.contains("_dl_start;_dl_start_user"));
    assert!(read(&scratch, "trace").contains(r#""name":"clear""#));
    assert_eq!(view(&scratch, "hotspots", &["--no-time"])["samples"], 0);
}

#[test]
fn the_time_of_page_faults_stands_apart_from_the_code_that_takes_them() {
    let scratch = Scratch::new();
    record(&scratch, "fresh_pages.c", "-O1");
    let report = view(&scratch, "hotspots", &["--folded", "folded"]);
    let share = |name, key: &str| function(&report, name)[key].as_f64().unwrap();
    assert!(share("[page fault]", "self_time") > share("touch", "self_time"), "{report}");
    assert!(share("touch", "total_time") > 0.5, "{report}");
    assert!(read(&scratch, "folded").contains(";main;touch;[page fault] "));
}

#[test]
fn a_coroutine_keeps_its_own_work() {
    for flags in ["", "-DJUMPS"] {
        let scratch = Scratch::new();
        record(&scratch, "coroutines.c", flags);
        let report = view(&scratch, "hotspots", &["--no-time"]);
        let rounds_of_work =
            |name| function(&report, name)["total"].as_u64().unwrap() / (50 * 2002);
        let found = ["once", "twice", "main", "resume", "yield"].map(rounds_of_work);
        assert_eq!(found, [1, 2, 3, 0, 0], "{flags}");
    }
}

#[test]
fn a_narrowed_view_knows_the_callers_at_its_start() {
    let scratch = Scratch::new();
    record(&scratch, "one_hot_lock.c", "-O2");
    let part =
        view(&scratch, "hotspots", &["--start", "usleep:3", "--length", "5", "--folded", "folded"]);
    assert_eq!((&part["instructions"], &function(&part, "work")["total"]), (&5.into(), &5.into()));
    assert!(read(&scratch, "folded").ends_with(";work;usleep 5\n"));
    let (hotspots, threads) =
        ["hotspots", "threads"].map(|it| view(&scratch, it, &["--thread", "25"])).into();
    assert_eq!(hotspots["instructions"], threads["threads"][0]["instructions"]);
    assert_eq!(function(&hotspots, "usleep")["calls"], 20);
    assert!(function(&hotspots, "main").is_null());
    assert_eq!(view(&scratch, "memory", &["--thread", "25"])["allocations"], 0);
}

#[test]
fn the_contended_lock_comes_first_and_idle_threads_stand_apart() {
    let scratch = Scratch::new();
    record(&scratch, "one_hot_lock.c", "-O2");
    let report = view(&scratch, "threads", &["--html", "page"]);
    let lock = &report["locks"][0];
    assert_eq!(all(&report["locks"]).filter(|it| it["name"] == "map_lock").count(), 1);
    assert_eq!(lock["name"], "map_lock");
    assert!(names(&lock["holders"][0]["stack"]).contains(&"work"));
    assert!(names(&lock["waiters"][0]["stack"]).contains(&"work"));
    assert!(names(&report["idle"][0]["stack"]).contains(&"idle"));
    assert_eq!(all(&report["threads"]).filter(|it| it["name"] == "indexer").count(), 8);
    assert!(read(&scratch, "page").contains("<title>waits for map_lock"));
}

#[test]
fn every_allocator_shows_the_same_leaks() {
    let link = |name| format!("-Wl,--no-as-needed -l:{name}");
    let libraries = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"].map(link);
    for flags in [String::new(), "-static".into()].into_iter().chain(libraries) {
        let scratch = Scratch::new();
        record(&scratch, "leaks.c", &flags);
        let report = view(&scratch, "memory", &[]);
        let sum = |caller: &str, key: &str| {
            let own = all(&report["sites"]).filter(|it| names(&it["stack"]).contains(&caller));
            own.map(|site| site[key].as_u64().unwrap()).sum::<u64>()
        };
        assert_eq!(report["leaked_bytes"], 10_001, "{flags}");
        assert_eq!(sum("keeps", "reachable_bytes"), 564 + (50 << 20), "{flags}");
        assert_eq!(
            [sum("churns", "allocations"), sum("churns", "peak_bytes")],
            [100, 700],
            "{flags}"
        );
        let inlined = all(&report["sites"]).find(|it| it["allocated_bytes"] == 500).unwrap();
        assert_eq!(names(&inlined["stack"])[..3], ["wrapper", "keeps", "main"]);
        assert!(inlined["stack"][0]["inlined"] == true && inlined["stack"][1]["line"] == 16);
    }
}

#[test]
fn rusts_allocator_is_followed_without_malloc() {
    let scratch = Scratch::new();
    let source = tests_dir().join("e2e/programs/bump.rs");
    scratch.run("rustc", &["-g", &source.to_string_lossy()]).assert_exit(0);
    scratch.record(&["./bump"]).assert_exit(0);
    let report = view(&scratch, "memory", &[]);
    let own = all(&report["sites"]).filter(|it| names(&it["stack"]).contains(&"bump::main"));
    let figures = own.map(|it| ["peak_bytes", "leaked_bytes"].map(|key| it[key].as_u64().unwrap()));
    assert_eq!(Vec::from_iter(figures), [[9000, 0], [5000, 5000], [100, 0]]);
}

#[test]
fn pprof_reads_the_stacks_with_their_lines() {
    let scratch = Scratch::new();
    if scratch.lacks("go") {
        return;
    }
    record(&scratch, "leaks.c", "");
    view(&scratch, "memory", &["--pprof", "heap"]);
    let top = scratch
        .shell("go tool pprof -top -lines -unit=B -nodefraction=0 -sample_index=leaked_space heap");
    let top = top.assert_exit(0).stdout();
    assert!(top.starts_with("File: ") && !top.lines().next().unwrap().contains(".so"), "{top}");
    let row = top.lines().find(|line| line.contains("loses_in_thread")).unwrap();
    assert!(row.trim().starts_with("4000B") && row.ends_with("leaks.c:27"), "{top}");
}

#[test]
fn names_and_inlined_frames_come_from_dwz_and_debuginfod() {
    let scratch = Scratch::new();
    let source = tests_dir().join("e2e/programs/leaks.c");
    let build = format!(
        "set -e; gcc -g -Wl,--build-id '{}' -o program; cp program twin; dwz -m shared program twin
        for file in program shared; do
            dir=server/buildid/$(readelf -n $file | awk '/Build ID/ {{ print $3 }}')
            mkdir -p $dir; cp $file $dir/debuginfo
        done
        rm shared; strip program; $PINBALL record -o run -- ./program",
        source.display()
    );
    scratch.shell(&build).assert_exit(0);
    let folded = |urls: &str| {
        let variables = format!("DEBUGINFOD_URLS={urls} DEBUGINFOD_CACHE_PATH=$PWD/cache");
        let profile = "$PINBALL profile run --view memory --folded folded";
        scratch.shell(&format!("{variables} {profile}")).assert_exit(0);
        read(&scratch, "folded")
    };
    assert!(!folded("").contains("keeps"));
    assert!(folded("file://$PWD/server").contains(";main;keeps;wrapper 500\n"));
}

#[test]
fn a_text_trace_has_the_addresses_of_objdump() {
    let scratch = Scratch::new();
    scratch
        .record(&[&scratch.compile("pie", "-pie -fPIE", "int main() { return 0; }")])
        .assert_exit(0);
    let listed = scratch.shell("nm pie | awk '$3 == \"main\" { print $1 }'").stdout();
    let address = format!("{:#x}", u64::from_str_radix(listed.trim(), 16).unwrap());
    for (format, columns) in [("instructions", [3, 6]), ("memory", [6, 7])] {
        let trace =
            scratch.pinball(&["trace", "run", "--format", format, "--function", "main", "-o", "-"]);
        let first = trace.stdout().lines().nth(1).unwrap().to_owned();
        assert_eq!(columns.map(|column| first.split('\t').nth(column).unwrap()), ["pie", &address]);
    }
}
