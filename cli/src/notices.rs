//! What the user is told while a program is recorded, by `record` or for another command.

use std::io::{self, IsTerminal};

use pinball_capture::{Capturer, Notice};
use pinball_format::Manifest;

use crate::output::{say, warn};

/// For a command that records and then goes on. One that prints JSON keeps stdout to itself.
pub fn capturer(prints_json: bool) -> Capturer<'static> {
    Capturer { stdout_to_stderr: prints_json, notify: &show }
}

pub fn show(notice: Notice) {
    match notice {
        Notice::Attached if io::stderr().is_terminal() => {
            say("recording; Ctrl-C ends that, and the process goes on")
        }
        Notice::Attached => {}
        Notice::Stopped => say("the process is stopped; the recording starts when it is continued"),
        Notice::LeftStopped => {
            say("the process is stopped; the recorder leaves it when it is continued")
        }
        Notice::SpaceRunningOut(seconds) => say(format!(
            "warning: at this rate the disk is full in {seconds} s; free some space, or record elsewhere"
        )),
        Notice::WritingFailed(error) => say(format!("{error}. The program runs on, unrecorded")),
        Notice::WaitingFor(pids) if io::stderr().is_terminal() => say(format!(
            "the program has ended; waiting for the processes that it left, {pids:?}, which --wait first would not"
        )),
        Notice::WaitingFor(_) => {}
    }
}

pub fn warn_if_short(region: &Manifest, wanted: u64) {
    if let Some(region) = region.header.region.filter(|region| region.length < wanted) {
        warn(format!("the run ends first, so the region's length is {}", region.length));
    }
}
