//! Kills a tree of processes at one moment.
//!
//! All are stopped before any is killed, so that none sees another's end and acts on it: the pinball
//! shows each process where it was.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// How long they may take to stop. One that waits for its `vfork` child, or for a disk, never does.
const PATIENCE: Duration = Duration::from_millis(100);

/// The ids of all processes that we can see.
pub fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// What `/proc/PID/stat` says.
struct Status {
    state: u8,
    parent: Pid,
    threads: u32,
}

impl Status {
    fn of(pid: Pid) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before the parenthesis may hold any bytes.
        let fields = text.rsplit(|&byte| byte == b')').next()?;
        let mut fields = str::from_utf8(fields).ok()?.split_whitespace();
        let (state, parent) = (fields.next()?.as_bytes()[0], fields.next()?.parse().ok()?);
        Some(Self { state, parent: Pid::from_raw(parent), threads: fields.nth(15)?.parse().ok()? })
    }
}

/// Whether a process has ended, even if its parent has yet to wait for it.
pub fn has_ended(pid: Pid) -> bool {
    match Status::of(pid) {
        Some(status) => status.state == b'Z' && status.threads <= 1,
        None => kill(pid, None).is_err(),
    }
}

/// Stops `roots`, which must list parents first, and all their descendants. Returns them all.
pub fn stop(roots: &[Pid]) -> Vec<Pid> {
    let (mut all, mut found) = (Vec::new(), roots.to_vec());
    let mut seen = BTreeSet::from_iter(roots.iter().copied());
    let start = Instant::now();
    // A process can fork until it has stopped, so we look again until there is no new one.
    while !found.is_empty() {
        // One that has gone needs nothing, and nothing can be done about another user's.
        found.retain(|&pid| kill(pid, Signal::SIGSTOP).is_ok());
        let runs = |&pid: &Pid| Status::of(pid).is_some_and(|it| matches!(it.state, b'R' | b'S'));
        while found.iter().any(runs) && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
        all.append(&mut found);
        let is_child = |&pid: &Pid| Status::of(pid).is_some_and(|it| seen.contains(&it.parent));
        found = all_processes().filter(|pid| !seen.contains(pid)).filter(is_child).collect();
        seen.extend(&found);
    }
    all
}

/// Kills what [`stop`] has returned. Children go first: the kernel would wake stopped orphans.
pub fn kill_stopped(all: &[Pid]) {
    all.iter().rev().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
}
