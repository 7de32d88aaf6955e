//! Pinballs that earlier releases stored replay, whole, for good. Never record these again: add new
//! ones beside them. Each needs no more than `x86-64-v2`, and its output lies beside it.

use crate::support::{Scratch, tests_dir};

#[test]
fn stored_pinballs_replay_to_their_output() {
    let entries = std::fs::read_dir(tests_dir().join("pinballs/v1"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pinballs: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert_eq!(pinballs.len(), 7);
    for pinball in pinballs {
        let (scratch, dir) = (Scratch::new(), pinball.to_str().unwrap());
        scratch.pinball(&["verify", dir]).assert_exit(0);
        let output = scratch.pinball(&["replay", dir]).assert_exit(0).stdout();
        assert_eq!(
            output,
            std::fs::read_to_string(pinball.with_extension("out")).unwrap(),
            "{dir}"
        );
    }
}
