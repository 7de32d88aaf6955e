//! `record --timeout`, `--wait first` and `--keep failure`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::Scratch;

#[test]
fn a_timeout_leaves_every_thread_at_the_call_that_it_was_stuck_in() {
    let scratch = Scratch::new();
    scratch.compile("deadlock", "-pthread", include_str!("programs/deadlock.c"));
    let record = "$PINBALL record -o run --timeout 2 -- sh -c './deadlock | cat; echo no'";
    let ran = scratch.shell(record).assert_exit(124).assert_says("timed out after 2 s");
    assert_eq!(ran.stdout(), "started\n");
    scratch.pinball(&["verify", "run"]).assert_exit(0);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "started\n");
    assert_eq!(
        scratch.pinball(&["info", "run", "--json"]).json()["cutoff"]["alive"],
        json!([0, 1, 2])
    );

    let mut stuck = BTreeMap::new();
    for line in scratch.pinball(&["dump", "run", "--json"]).stdout().lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        let task = (event["process"].as_u64(), event["thread"].as_u64());
        match event["kind"].as_str().unwrap() {
            "waiting" => stuck.insert(task, event["name"].clone()),
            "syscall" => stuck.remove(&task),
            _ => None,
        };
    }
    assert_eq!(Vec::from_iter(stuck.into_values()), ["wait4", "futex", "futex", "futex", "read"]);
    // The youngest process is `cat`, and `read` has the number 0.
    let end = scratch.pinball(&["replay", "run", "--process", "failed", "--json"]).json();
    assert_eq!((&end["registers"]["rax"], &end["exit"]), (&json!("0x0"), &json!({"signal": 9})));
}

#[test]
fn waiting_for_the_first_process_leaves_a_daemon_running() {
    let scratch = Scratch::new();
    let script = "mkfifo go done
        $PINBALL record -o run --wait first -- sh -c '(read x <go; echo $x >done) >&- 2>&- & exit 3'
        echo $?; echo alive >go; cat done";
    assert_eq!(scratch.shell(script).stdout(), "3\nalive\n");
    scratch.pinball(&["verify", "run", "--replay", "--expect-exit", "3"]).assert_exit(0);
    let info = scratch.pinball(&["info", "run", "--json"]).json();
    assert_eq!(info["processes"][1]["exit"], Value::Null);
}

#[test]
fn a_pipe_that_the_program_closes_is_closed() {
    let script = "mkfifo go
        $PINBALL record -o run -- sh -c 'exec >&- 2>&- 5>&-; read x <go' 2>&1 5>&1 | { cat; echo >go; }";
    Scratch::new().shell(script).assert_exit(0);
}

#[test]
fn only_a_failure_is_kept_if_so_asked() {
    let scratch = Scratch::new();
    let record = |program| {
        scratch.shell(&format!("$PINBALL record --force -o run --keep failure {program}"))
    };
    record("true").assert_exit(0);
    assert_eq!(scratch.shell("ls -A").stdout(), "");
    record("false").assert_exit(1);
    record("true").assert_exit(0);
    assert_eq!(scratch.shell("ls -A").stdout(), "run\n");
    scratch.pinball(&["verify", "run", "--expect-exit", "1"]).assert_exit(0);
}
