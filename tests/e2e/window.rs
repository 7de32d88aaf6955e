//! `record --last` and `save`.

use serde_json::Value;

use crate::checkpoints::build_churn;
use crate::debug::{assert_in_order, debug};
use crate::support::Scratch;

/// A shell function that waits until a command succeeds.
const UNTIL: &str = r#"await() { until eval "$1"; do sleep 0.05; done; }; "#;
/// Holds once the spool in `run` has lost the start of the first process.
const HAS_MOVED: &str = "'ls run/0.*.segment && ! ls run/0.0.segment' &> /dev/null";

/// Returns what `info` says of a complete window, and the output of its replay.
fn replayed(scratch: &Scratch, dir: &str) -> (Value, String) {
    scratch.pinball(&["verify", dir]).assert_exit(0);
    let info = scratch.pinball(&["info", dir, "--json"]).json();
    assert_eq!(info["kind"], "region");
    (info, scratch.pinball(&["replay", dir]).assert_exit(0).stdout())
}

#[test]
fn the_end_of_a_threaded_run_is_kept_with_its_crash() {
    let scratch = Scratch::new();
    build_churn(&scratch);
    let record = ["record", "-o", "run", "--last", "0.2", "--", "./churn", "1.2", "abort"];
    let all = scratch.pinball(&record).assert_exit(134).stdout();
    let (info, end) = replayed(&scratch, "run");
    assert_eq!(info["exit"]["signal"], 6);
    assert!(!end.is_empty() && end.len() < all.len() && all.ends_with(&end), "{end}");
    assert_eq!(scratch.shell("ls run | grep -c 'segment\\|object'").stdout(), "0\n");
    let ran = debug(&scratch, &["run", "--start", "@end"], &["bt", "print written_once"]);
    assert_in_order(&ran, &["abort", "in main (", "= 42"]);
}

#[test]
fn children_that_have_slept_since_their_fork_replay() {
    let scratch = Scratch::new();
    let script = "mkfifo wake; for round in {1..99}; do secret=$round; done; echo start
        ( ( read < wake; echo grandchild $secret ); echo child $secret ) &
        secret=later; SECONDS=0; while ((SECONDS < 3)); do :; done
        echo > wake; wait; echo parent $secret; exit 3";
    scratch
        .pinball(&["record", "-o", "run", "--last", "0.2", "--", "bash", "-c", script])
        .assert_exit(3);
    let (info, end) = replayed(&scratch, "run");
    assert_eq!(end, "grandchild 99\nchild 99\nparent later\n");
    assert_ne!(info["processes"][0]["first_count"], 0);
    assert_eq!(info["processes"][1]["parent"], 0);
    let child = scratch.pinball(&["replay", "run", "--process", "2"]).assert_exit(0);
    assert_eq!(child.stdout(), "child 99\n");
}

#[test]
fn a_window_can_be_saved_and_survives_sigkill() {
    let scratch = Scratch::new();
    build_churn(&scratch);
    scratch
        .shell(&format!(
            "{UNTIL} $PINBALL record -o run --last 0.2 -- sh -c 'echo $$ > pid; exec ./churn 60' > all & recorder=$!
            await {HAS_MOVED}; tail -2 all | head -1 > seen
            $PINBALL save run -o saved; status=$?
            kill -KILL $recorder; kill -KILL $(< pid); exit $status"
        ))
        .assert_exit(0);
    let all = std::fs::read_to_string(scratch.path("all")).unwrap();
    let (info, saved) = replayed(&scratch, "saved");
    assert_eq!(info["exit"], Value::Null);
    let seen = std::fs::read_to_string(scratch.path("seen")).unwrap();
    assert!(all.find(&seen).unwrap() < all.find(&saved).unwrap() + saved.len());
    assert!(!saved.starts_with("round 0:"));

    assert!(scratch.pinball(&["verify", "run"]).assert_exit(1).stdout().contains("no-exit-status"));
    let rest = scratch.pinball(&["replay", "run", "--partial"]).assert_exit(0).stdout();
    assert!(!rest.is_empty() && all.contains(&rest));
    scratch.pinball(&["save", "run", "-o", "rescued"]).assert_exit(0);
    assert_eq!(replayed(&scratch, "rescued").1, rest);
    scratch.pinball(&["save", "rescued", "-o", "again"]).assert_exit(2).assert_says("--last");
}
