//! Pinballs that earlier releases stored replay, whole, for good. Never record these again: add new
//! ones beside them. Each needs no more than `x86-64-v2`, and its output lies beside it.
//!
//! Those of format 2 have what is new in it: `timeout` its waiting threads, `window` two roots, a
//! prologue and a thread's name, `lanes` the stretches of racing threads, `copies` writes to a
//! mapped file, and the packed `inexact.tar` an AMD CPU's estimates and transcendentals.

use crate::support::{Scratch, tests_dir};

#[test]
fn stored_pinballs_replay_to_their_output() {
    for (format, number) in [(1, 7), (2, 6)] {
        let entries = std::fs::read_dir(tests_dir().join(format!("pinballs/v{format}"))).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let pinballs = Vec::from_iter(paths.filter(|it| it.extension() != Some("out".as_ref())));
        assert_eq!(pinballs.len(), number);
        for pinball in pinballs {
            let (scratch, dir) = (Scratch::new(), pinball.to_str().unwrap());
            assert_eq!(scratch.pinball(&["info", dir, "--json"]).json()["format_version"], format);
            scratch.pinball(&["verify", dir]).assert_exit(0);
            let output = scratch.pinball(&["replay", dir]).assert_exit(0).stdout();
            let expected = std::fs::read_to_string(pinball.with_extension("out")).unwrap();
            assert_eq!(output, expected, "{dir}");
        }
    }
}

#[test]
fn a_stored_checkpoint_leads_to_the_state_that_a_whole_replay_reaches() {
    let pinball = tests_dir().join("pinballs/v2/checkpoints");
    let recording = pinball_replayer::Recording::open(&pinball, false).unwrap();
    assert!(!recording.checkpoints(0).unwrap().is_empty());
    let (scratch, replay) = (Scratch::new(), ["replay", pinball.to_str().unwrap(), "--json"]);
    let whole = scratch.pinball(&replay).assert_exit(0).json();
    let sought = scratch.pinball(&[&replay[..], &["--stop-at", "@end"]].concat()).assert_exit(0);
    assert_eq!(sought.json(), whole);
}
