//! `record --until-failure` gives every run the same input.

use crate::support::Scratch;

const RECORD: &str = "$PINBALL record -o run --until-failure 3 --";

#[test]
fn a_file_a_pipe_and_another_descriptor_are_the_same_for_each_run() {
    let scratch = Scratch::new();
    let sum = scratch.shell("seq 30000 | tee in | cksum").stdout();
    for line in [
        format!("{RECORD} cksum <in"),
        format!("seq 30000 | {RECORD} cksum"),
        format!("{RECORD} sh -c 'cksum <$0' <(seq 30000)"),
        format!("{RECORD} sh -c 'cksum <&7' 7<in"),
    ] {
        let ran = scratch.shell(&line).assert_exit(0).assert_says("no failure in 3 runs");
        assert_eq!(ran.stdout(), sum.repeat(3), "{line}");
    }
}

#[test]
fn only_what_a_run_reads_is_taken_from_a_pipe() {
    let scratch = Scratch::new();
    let shared = format!("printf 'a\\nb\\n' | {{ {RECORD} sh -c 'read x; echo $x'; cat; }}");
    assert_eq!(scratch.shell(&shared).assert_exit(0).stdout(), "a\na\na\nb\n");
    let endless = format!("yes | {RECORD} head -n 1");
    assert_eq!(scratch.shell(&endless).assert_exit(0).stdout(), "y\ny\ny\n");
    let idle = format!("mkfifo idle; {RECORD} true <>idle");
    scratch.shell(&idle).assert_exit(0);
}

#[test]
fn the_run_that_fails_replaces_a_pinball() {
    let scratch = Scratch::new();
    scratch.record(&["true"]).assert_exit(0);
    let second_fails = "sh -c 'cat; ! test -e mark && touch mark'";
    let record =
        format!("echo in | $PINBALL record --force -o run --until-failure 5 -- {second_fails}");
    scratch.shell(&record).assert_exit(1).assert_says("run 2 of 5 failed");
    assert_eq!(scratch.shell("$PINBALL replay run; ls").stdout(), "in\nmark\nrun\n");
}

#[test]
fn runs_side_by_side_get_the_same_input() {
    let scratch = Scratch::new();
    let sum = scratch.shell("seq 30000 | tee in | cksum").stdout();
    let record = "$PINBALL record -o run --until-failure 5 --jobs 3 cksum";
    for line in [format!("{record} <in | cat"), format!("seq 30000 | {record}")] {
        assert_eq!(scratch.shell(&line).assert_exit(0).stdout(), sum.repeat(5), "{line}");
    }
}

#[test]
fn a_failure_ends_the_other_jobs_and_a_hang_is_one() {
    let scratch = Scratch::new();
    let one_fails = "sh -c 'mkdir mark 2>&- && exec sleep 1000; exit 7'";
    let record = format!("$PINBALL record -o run --until-failure 9 --jobs 2 -- {one_fails}");
    scratch.shell(&record).assert_exit(7);
    assert_eq!(
        scratch.shell("$PINBALL verify run --expect-exit 7 >&2 && ls").stdout(),
        "mark\nrun\n"
    );
    let hangs = "$PINBALL record -o hung --until-failure 9 --timeout 0.3 sleep 1000";
    scratch.shell(hangs).assert_exit(124).assert_says("run 1 of 9 failed");
}
