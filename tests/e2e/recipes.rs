//! The recipes of `docs/ci.md` and the tutorial, run as they are written there, on tests that crash.

use std::path::Path;

use crate::support::{PINBALL, Scratch, tests_dir};

const PAGE: &str =
    concat!(include_str!("../../docs/ci.md"), include_str!("../../docs/tutorial.md"));

/// The first block of code under a heading.
fn recipe(heading: &str) -> String {
    let (_, section) = PAGE.split_once(&format!("# {heading}\n")).unwrap();
    let lines = section.lines().skip_while(|it| !it.starts_with("    "));
    Vec::from_iter(lines.map_while(|it| it.strip_prefix("    "))).join("\n")
}

fn project(files: &[(&str, &str)]) -> Scratch {
    let scratch = Scratch::new();
    files.iter().for_each(|(name, text)| std::fs::write(scratch.path(name), text).unwrap());
    scratch
}

/// The job must fail, name the culprit in its log, and leave just the failed run.
#[track_caller]
fn assert_explains(scratch: &Scratch, heading: &str, culprit: &str) {
    let folder = Path::new(PINBALL).parent().unwrap().display();
    let clean = "unset CARGO_TARGET_DIR ${!NEXTEST@}; rm -rf failures";
    let job = format!(
        "PATH='{folder}':$PATH; {clean}\n{}\n{{ {}\n}} 2>&1",
        recipe("Test runners"),
        recipe(heading)
    );
    let ran = scratch.shell(&job);
    let log = ran.stdout();
    let explanation = log.split_once("the failed run is in").map(|it| it.1);
    assert!(!ran.0.status.success() && explanation.is_some_and(|it| it.contains(culprit)), "{log}");
    assert_eq!(
        scratch
            .shell("$PINBALL verify --json --replay failures/*")
            .assert_exit(0)
            .stdout()
            .lines()
            .count(),
        1
    );
}

#[test]
fn cargo_test_and_nextest() {
    let scratch = project(&[
        (
            "Cargo.toml",
            "[package]\nname = 'a'\nedition = '2024'\n[lib]\npath = 'a.rs'\n[workspace]",
        ),
        (
            "a.rs",
            "#[test] fn passes() {}\n#[test] fn fails() { culprit() }\nfn culprit() { panic!() }",
        ),
    ]);
    assert_explains(&scratch, "cargo test", "a::culprit (");
    if !scratch.lacks("cargo-nextest") {
        assert_explains(&scratch, "nextest", "a::culprit (");
    }
}

#[test]
fn ctest() {
    let lists = "cmake_minimum_required(VERSION 3.10)\nproject(a C)\nenable_testing()\nadd_executable(a a.c)
        add_test(NAME passes COMMAND a)\nadd_test(NAME fails COMMAND a now)";
    let source = "int one, *p = &one; void culprit(void) { p = 0; }
        int main(int count, char **words) { if (count > 1) culprit(); return *p; }";
    let scratch = project(&[("CMakeLists.txt", lists), ("a.c", source)]);
    if !scratch.lacks("ctest") {
        assert_explains(&scratch, "ctest", "culprit");
    }
}

#[test]
fn pytest() {
    let scratch = project(&[
        ("test_a.py", "import ctypes\ndef test_fails(): ctypes.CDLL('./a.so').fails()"),
        (
            "a.c",
            "int one, *p = &one; void culprit(void) { p = 0; } int fails(void) { culprit(); return *p; }",
        ),
    ]);
    scratch.shell("gcc -shared -fPIC a.c -o a.so").assert_exit(0);
    assert_explains(&scratch, "pytest", "culprit");
}

#[test]
fn go_test() {
    let test =
        "package a\nimport \"testing\"\nfunc TestFails(t *testing.T) { t.Fatal(\"culprit\") }";
    let scratch = project(&[("go.mod", "module a"), ("a_test.go", test)]);
    if !scratch.lacks("go") {
        assert_explains(&scratch, "go test", "exited with status 1");
    }
}

/// Each `run` of the job is run, as an ordinary user under a container's rules.
#[test]
fn the_github_job_works_in_a_container() {
    let scratch = project(&[("Makefile", "check:\n\t@./bugs freed")]);
    scratch.compile("bugs", "-g -w -pthread", include_str!("programs/failures/bugs.c"));
    let container = scratch.compile("container", "", include_str!("programs/container.c"));
    scratch.shell("cp $PINBALL pinball; chmod 777 .").assert_exit(0);
    let job = recipe("GitHub Actions");
    let steps = job.lines().filter_map(|it| it.split_once("run: ")).map(|it| it.1);
    let script = Vec::from_iter(steps.filter(|it| it.starts_with("pinball"))).join("\n");
    let script = format!(
        "PATH=$PWD:$PATH\n{script}\npinball replay failed.tar && pinball explain failed.tar"
    );
    let ran =
        scratch.run(&container, &["sh", "-c", &script]).assert_exit(0).assert_says("(the origin)");
    assert!(ran.stderr().contains("culprit_freed") && ran.stdout().contains("culprit_freed"));
}

#[test]
fn the_tutorial_leads_to_the_cause() {
    let steps =
        ["Catch it", "Take it to another machine", "Look for yourself"].map(recipe).join("\n");
    let script = format!(
        "ln -s '{}' $PINBALL .; PATH=$PWD:$PATH\n{steps} -- -batch -ex 'watch length' -ex reverse-continue",
        tests_dir().display()
    );
    let ran = Scratch::new().shell(&script).assert_exit(0).assert_says("stored in length");
    assert!(ran.stdout().contains("int slot = length++;"), "{}", ran.stdout());
}
