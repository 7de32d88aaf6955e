//! `profile`, on programs with known answers.

use serde_json::Value;

use crate::support::{Scratch, tests_dir};

/// Builds a file of `programs` as `./program`, records it, and returns what it printed.
pub fn record(scratch: &Scratch, source: &str, flags: &str) -> String {
    let compiler = if source.ends_with(".cpp") { "g++" } else { "gcc" };
    let source = tests_dir().join("e2e/programs").join(source);
    let build = format!("{compiler} -g -pthread {flags} '{}' -o program", source.display());
    scratch.shell(&build).assert_exit(0);
    let printed = scratch.record(&["./program"]).stdout();
    std::fs::remove_file(scratch.path("program")).unwrap();
    printed
}

fn view(scratch: &Scratch, view: &str) -> Value {
    scratch.pinball(&["profile", "run", "--view", view, "--json"]).assert_exit(0).json()
}

fn figures<const N: usize>(item: &Value, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| item[key].as_u64().unwrap())
}

#[test]
fn hotspots_are_exact_through_tail_calls_exceptions_and_signals() {
    for flags in ["", "-static"] {
        let scratch = Scratch::new();
        record(&scratch, "calls.cpp", flags);
        let report = view(&scratch, "hotspots");
        let info = scratch.pinball(&["info", "run", "--json"]).json();
        assert_eq!(report["instructions"], info["instructions"]);
        let function = |name: &str| {
            let found =
                report["functions"].as_array().unwrap().iter().find(|it| it["name"] == name);
            figures(found.unwrap(), ["self", "total", "calls"])
        };
        assert_eq!(function("leaf"), [315, 315, 105]);
        assert_eq!(function("tail"), [200, 500, 100]);
        assert_eq!(function("deep::thrower(int)")[2], 20);
        let [own, total, calls] = function("afterwards()");
        assert_eq!((total - own, calls), (500, 1));
        let [own, total, calls] = function("handler(int)");
        assert_eq!((total - own, calls), (15, 5));
    }
}

#[test]
fn a_guests_names_stay_text_in_every_page() {
    let scratch = Scratch::new();
    let program =
        scratch.compile("main", "", "void *malloc(unsigned long); int main() { malloc(1); }");
    std::fs::rename(scratch.path(&program), scratch.path("<img src=x>")).unwrap();
    scratch.record(&["./<img src=x>"]).assert_exit(0);
    for view in ["hotspots", "memory", "threads"] {
        scratch.pinball(&["profile", "run", "--view", view, "--html", "page"]).assert_exit(0);
        let page = std::fs::read_to_string(scratch.path("page")).unwrap();
        assert!(page.contains("&lt;img src=x&gt;") && !page.contains("<img"), "{view}");
    }
}

#[test]
fn allocations_peaks_and_leaks_belong_to_their_callers() {
    for flags in ["", "-static"] {
        let scratch = Scratch::new();
        record(&scratch, "allocations.cpp", flags);
        let report = view(&scratch, "memory");
        let sites = |function: &str| {
            let all = report["sites"].as_array().unwrap().iter();
            let own = all.filter(|site| site["stack"][0]["function"] == function);
            Vec::from_iter(own.map(|it| figures(it, ["allocations", "peak_bytes", "leaked_bytes"])))
        };
        assert_eq!(sites("churns()"), [[100, 1000, 0]]);
        assert_eq!(sites("leaks()"), [[3, 333, 333]]);
        assert_eq!(sites("grows()"), [[1, 8 << 20, 0], [1, 100, 0]]);
        assert_eq!(sites("aligns()"), [[1, 640, 0]]);
        assert_eq!(sites("maps()"), [[1, 5 * 4096, 3 * 4096]]);
        assert!((8 << 20..9 << 20).contains(&report["peak_bytes"].as_u64().unwrap()));
    }
}

#[test]
fn a_wait_names_the_lock_and_the_thread_that_ended_it() {
    let scratch = Scratch::new();
    let lock = record(&scratch, "waits.c", "");
    let report = view(&scratch, "threads");
    let waits = report["waits"].as_array().unwrap();
    let wait = |thread: u64| waits.iter().find(|it| it["thread"] == thread).unwrap();
    assert_eq!((&wait(1)["waited_for"], &wait(1)["lock"]), (&0.into(), &lock.into()));
    assert_eq!(wait(0)["waited_for"], 1);
    let threads = report["threads"].as_array().unwrap().iter();
    let instructions: u64 = threads.map(|it| it["instructions"].as_u64().unwrap()).sum();
    assert_eq!(scratch.pinball(&["info", "run", "--json"]).json()["instructions"], instructions);
}

#[test]
fn a_function_is_left_by_any_branch_and_by_running_on() {
    let scratch = Scratch::new();
    record(&scratch, "crossings.s", "-nostdlib -static");
    let report = view(&scratch, "hotspots");
    let order =
        ["returns", "jumps", "ends_loop", "loops", "tests_rcx", "passes", "branches", "runs_on"];
    let mut total = 0;
    for (name, own) in order.into_iter().zip([1, 2, 1, 2, 1, 1, 2, 1]) {
        let found = report["functions"].as_array().unwrap().iter().find(|it| it["name"] == name);
        total += own;
        let expected = [own, total, 1].map(|each| each * 100_000);
        assert_eq!(figures(found.unwrap(), ["self", "total", "calls"]), expected, "{name}");
    }
}

#[test]
fn lines_stay_exact_when_hot_code_is_laid_out_anew() {
    let scratch = Scratch::new();
    record(&scratch, "turns.s", "-nostdlib -static");
    let report = view(&scratch, "hotspots");
    let functions = report["functions"].as_array().unwrap().iter();
    let lines = functions.flat_map(|function| function["lines"].as_array().unwrap());
    let counted = Vec::from_iter(lines.map(|it| figures(it, ["line", "self"])));
    let numbered = (1..).zip(include_str!("programs/turns.s").lines());
    let expected = numbered
        .filter_map(|(line, text)| Some([line, text.split_once("  # ")?.1.parse().unwrap()]));
    assert_eq!(expected.filter(|line| counted.contains(line)).count(), 27, "{counted:?}");
}

#[test]
fn a_call_that_writes_beside_running_code_counts_once() {
    let scratch = Scratch::new();
    // The stack's page has been translated, so the engine sees each push fault, and runs it again.
    let source = r#"__asm__(".section .both, \"awx\"; .globl _start; _start: mov $top, %esp;"
        "mov $50, %ebx; 1: call leaf; dec %ebx; jnz 1b; mov $60, %eax; xor %edi, %edi; syscall;"
        ".type leaf, @function; leaf: ret; .size leaf, 1; .space 64; top:");"#;
    scratch.record(&[&scratch.compile("both", "-nostdlib -static", source)]).assert_exit(0);
    let report = view(&scratch, "hotspots");
    let leaf = report["functions"].as_array().unwrap().iter().find(|it| it["name"] == "leaf");
    assert_eq!(figures(leaf.unwrap(), ["self", "total", "calls"]), [50, 50, 50]);
    assert_eq!(report["instructions"], 205);
}

#[test]
fn the_memory_view_takes_no_more_memory_for_a_longer_run() {
    let scratch = Scratch::new();
    let source = "#include <stdlib.h>\nint main(int count, char **words) {\
        for (int left = atoi(words[1]); left > 0; left--) free(malloc(left % 999)); }";
    let program = scratch.compile("churn", "-static -fno-builtin", source);
    let [short, long] = [20_000, 400_000].map(|rounds| {
        scratch.record(&[&program, &rounds.to_string()]).assert_exit(0);
        let script = "import os, resource, subprocess as s; s.run([os.environ['PINBALL'], 'profile',\
            'run', '--view', 'memory'], stdout=s.DEVNULL, check=True);\
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
        scratch.run("python3", &["-c", script]).assert_exit(0).json().as_u64().unwrap()
    });
    assert!(long < short + 2048, "{short} kB, then {long} kB");
}
