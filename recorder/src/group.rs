//! `kill -9` of the process group that holds both the program and the supervisor.
//!
//! The kernel would kill the supervisor too, and leave the pinball unfinished. So the program asks us
//! instead, and we kill every member but ourselves.

use std::collections::BTreeSet;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::tree::all_processes;

/// `sender` goes last, so that nobody sees its end and acts on that.
pub fn kill_other_members(sender: Pid) {
    let is_member = |pid: &Pid| getpgid(Some(*pid)) == Ok(getpgrp());
    let mut seen = BTreeSet::from([Pid::this(), sender]);
    // A member can fork before it is killed, so we look again until there is no new one.
    loop {
        let found: Vec<_> =
            all_processes().filter(|pid| is_member(pid) && seen.insert(*pid)).collect();
        if found.is_empty() {
            break;
        }
        // As for the kernel, a member that has gone or is another user's is no failure.
        found.iter().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
    }
    if is_member(&sender) {
        let _ = kill(sender, Signal::SIGKILL);
    }
}
