//! An explanation as one screen of text.

use std::cmp::Reverse;

use pinball_format::Exit;
use pinball_format::text::escape;
use pinball_format::units::show_count;

use super::report::{Cause, Explanation, Loop, Moment, Role, Step, Thread};
use crate::abbreviation::abbreviate;
use crate::callers::{CallStack, NAME_WIDTH};
use crate::futex::Awaited;

/// The lines of the stacks that matter most, and of the others.
const LONG_STACK: usize = 8;
const SHORT_STACK: usize = 3;
const MOST_STEPS: usize = 4;
const MOST_THREADS: usize = 6;
const LONGEST_LINE: usize = 240;
/// The most frames that one round of a recursion may have, for it to be shown once.
const LONGEST_RECURSION: usize = 8;

impl Explanation {
    /// The lines, escaped for a terminal.
    pub fn lines(&self) -> Vec<String> {
        let parts = [
            self.ending(),
            self.last_output(),
            self.steps(),
            self.others(),
            self.calls(),
            self.rest(),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty()));
        parts.join(&String::new()).into_iter().map(escape).collect()
    }

    fn is_stuck(&self) -> bool {
        matches!(self.cause, Cause::Deadlock | Cause::Timeout | Cause::Signal)
    }

    fn ending(&self) -> Vec<String> {
        let how = match (self.cause, self.exit) {
            (_, None) => "was still running when the recording ended".into(),
            (Cause::Timeout, _) => "was ended by the timeout".into(),
            (Cause::Deadlock, _) => "was in a deadlock when it was killed".into(),
            (_, Some(Exit::Signal(number))) if let Some(name) = signal_name(number) => {
                format!("was killed by signal {number}, {name}")
            }
            (_, Some(exit)) => exit.to_string(),
        };
        let mut lines = vec![format!(
            "Process {} ({}) {how}.",
            self.process,
            clip(&self.command.join(" "), 60)
        )];
        if !self.cycle.is_empty() {
            let around =
                self.cycle.iter().chain(self.cycle.first()).map(|it| format!("thread {it}"));
            lines.push(format!("The cycle: {}.", Vec::from_iter(around).join(" waits for ")));
        }
        match &self.fault {
            _ if self.is_stuck() => lines.push(format!("    $ {}", self.end.debug)),
            Some(fault) => lines.extend(moment(&fault.what, &fault.at, LONG_STACK)),
            None if has_left_main(&self.end.stack) => {
                lines.push(format!("  At {}, main had returned", show_count(self.end.count)));
            }
            None => lines.extend(moment("it ended", &self.end, LONG_STACK)),
        }
        lines
    }

    fn last_output(&self) -> Vec<String> {
        let lines = self
            .output
            .iter()
            .map(|it| format!("  | {}", clip(&it.text.replace('\t', "    "), LONGEST_LINE)));
        titled("Its last output:", lines)
    }

    fn steps(&self) -> Vec<String> {
        let is_origin = |step: &Step| {
            self.found
                .origin
                .as_ref()
                .is_some_and(|it| (it.at.count, it.kind) == (step.at.count, step.kind))
        };
        let mut steps = Vec::from_iter(&self.found.trail);
        steps.sort_by_key(|it| (!is_origin(it), Reverse(it.at.count)));
        let more = steps.len().saturating_sub(MOST_STEPS);
        steps.truncate(MOST_STEPS);
        steps.sort_by_key(|it| Reverse(it.at.count));
        let lines = steps.into_iter().flat_map(|step| match is_origin(step) {
            true => moment(&format!("{} (the origin)", step.what), &step.at, LONG_STACK),
            false => moment(&step.what, &step.at, SHORT_STACK),
        });
        titled("Before that, the latest first:", lines.chain(left_out(more, "steps")))
    }

    /// Threads that have the same stack and the same wait are shown once.
    fn others(&self) -> Vec<String> {
        let mut threads = Vec::from_iter(
            self.threads.iter().filter(|it| self.is_stuck() || it.index != self.end.thread),
        );
        threads.sort_by_key(|it| {
            let waits_for_lock = it.waits_for.as_ref().is_some_and(|it| it.kind == Awaited::Lock);
            let is_awaited = |other: &Thread| {
                other
                    .waits_for
                    .as_ref()
                    .is_some_and(|wait| wait.taken.is_some() && wait.thread == Some(it.index))
            };
            Reverse((
                self.cycle.contains(&it.index),
                self.threads.iter().any(is_awaited),
                it.spins_in.is_some(),
                waits_for_lock,
            ))
        });
        let mut groups = Vec::<(&Thread, String, usize)>::new();
        for thread in threads {
            let doing = self.activity(thread);
            match groups.iter_mut().find(|it| it.1 == doing && it.0.stack == thread.stack) {
                Some(group) => group.2 += 1,
                None => groups.push((thread, doing, 0)),
            }
        }
        let mut lines = Vec::new();
        for (thread, doing, alike) in groups.iter().take(MOST_THREADS) {
            let name =
                if thread.name.is_empty() { String::new() } else { format!(" ({})", thread.name) };
            let alike = if *alike > 0 { format!(", like {alike} more,") } else { String::new() };
            lines.push(format!("  Thread {}{name}{alike} {doing}", thread.index));
            lines.extend(stack(
                &thread.stack,
                if self.is_stuck() { LONG_STACK - 2 } else { SHORT_STACK },
            ));
            let taken = thread.waits_for.as_ref().and_then(|it| it.taken.as_ref());
            lines.extend(
                taken
                    .into_iter()
                    .flat_map(|it| moment("it took the lock", it, SHORT_STACK))
                    .map(|it| format!("  {it}")),
            );
        }
        lines
            .extend(left_out(groups.iter().skip(MOST_THREADS).map(|it| it.2 + 1).sum(), "threads"));
        titled(
            if self.is_stuck() { "Its threads:" } else { "Its other threads:" },
            lines.into_iter(),
        )
    }

    fn activity(&self, thread: &Thread) -> String {
        let Some(wait) = &thread.waits_for else {
            return match (&thread.spins_in, thread.syscall) {
                (Some(spin), _) => spinning(spin),
                (None, Some(call)) => format!("is in {call}"),
                (None, None) => "is running".into(),
            };
        };
        let name = wait
            .name
            .as_ref()
            .map_or(format!("{:#x}", wait.address.0), |it| abbreviate(it, NAME_WIDTH));
        let is_alive = |index| self.threads.iter().any(|it| it.index == index);
        match (wait.kind, wait.thread) {
            (Awaited::Lock, Some(holder)) if holder == thread.index => {
                format!("waits for the lock {name}, which it holds itself")
            }
            (Awaited::Lock, Some(holder)) if is_alive(holder) => {
                format!("waits for the lock {name}, which thread {holder} holds")
            }
            (Awaited::Lock, Some(holder)) => {
                format!("waits for the lock {name}, which thread {holder} held when it ended")
            }
            (Awaited::Lock, None) => format!("waits for the lock {name}"),
            (Awaited::Thread, Some(other)) => format!("waits for thread {other} to end"),
            (Awaited::Thread, None) => "waits for a thread to end".into(),
            (Awaited::Condition, _) => format!("waits to be woken on {name}"),
        }
    }

    fn calls(&self) -> Vec<String> {
        let is_result =
            |it: &Step| matches!(it.kind, Role::Computation | Role::Syscall | Role::Allocation);
        let has_complained =
            self.fault.is_none() && matches!(self.cause, Cause::Abort | Cause::Exit);
        let matter = has_complained || self.found.origin.as_ref().is_some_and(is_result);
        let lines = self.failed_calls.iter().filter(|_| matter).map(|it| {
            let path = it
                .path
                .as_ref()
                .map_or(String::new(), |path| format!(" {}", clip(path, LONGEST_LINE)));
            format!(
                "  At {}, in thread {}: {}{path}: {}",
                show_count(it.count),
                it.thread,
                it.name,
                it.error
            )
        });
        titled("The last system calls that failed:", lines)
    }

    fn rest(&self) -> Vec<String> {
        let alive = self.also_alive.iter().take(MOST_THREADS);
        let alive = alive.map(|it| {
            format!("Also alive, for --process {}: {}", it.process, clip(&it.command.join(" "), 60))
        });
        let more = left_out(self.also_alive.len().saturating_sub(MOST_THREADS), "processes");
        self.found
            .unknown
            .iter()
            .map(|it| format!("Not known: {it}."))
            .chain(alive)
            .chain(more)
            .collect()
    }
}

fn has_left_main(stack: &CallStack) -> bool {
    let start = stack.functions().position(|it| it.starts_with("__libc_start"));
    stack.functions().any(|it| it == "exit")
        && start.is_some_and(|depth| {
            stack.0[..depth].iter().all(|it| it.is_runtime() || it.function.contains("xit"))
        })
}

fn signal_name(number: u8) -> Option<&'static str> {
    nix::sys::signal::Signal::try_from(i32::from(number)).ok().map(|it| it.as_str())
}

fn titled(title: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines = lines.peekable();
    lines.peek().map(|_| title.into()).into_iter().chain(lines).collect()
}

fn left_out(count: usize, things: &str) -> Option<String> {
    (count > 0).then(|| format!("  --json has more {things}: {count}"))
}

fn clip(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]))
}

fn moment(what: &str, at: &Moment, most: usize) -> Vec<String> {
    let first = format!("  At {}, in thread {}, {what}", show_count(at.count), at.thread);
    [first]
        .into_iter()
        .chain(stack(&at.stack, most))
        .chain([format!("    $ {}", at.debug)])
        .collect()
}

fn spinning(spin: &Loop) -> String {
    let lines = match (&spin.file, spin.lines) {
        (Some(file), Some((first, last))) if first < last => format!(" ({file}:{first}-{last})"),
        (Some(file), Some((first, _))) => format!(" ({file}:{first})"),
        _ => String::new(),
    };
    let function = abbreviate(&spin.function, NAME_WIDTH);
    let reads = if spin.reads.is_empty() {
        String::new()
    } else {
        format!(", reading {}", spin.reads.join(" and "))
    };
    let writes = if spin.writes { "" } else { ", and storing nothing outside its stack" };
    let (length, plural) = (spin.instructions, if spin.instructions == 1 { "" } else { "s" });
    format!("loops in {function}{lines}, {length} instruction{plural} a round{reads}{writes}")
}

/// At most so many lines. A recursion shows one round.
fn stack(stack: &CallStack, most: usize) -> Vec<String> {
    let (all, mut lines) = (stack.lines(), Vec::new());
    let mut rest = &all[..];
    while !rest.is_empty() {
        let repeats = |length: usize| {
            (length..rest.len()).take_while(|&it| rest[it] == rest[it - length]).count()
        };
        let round = (1..=LONGEST_RECURSION).find(|&length| repeats(length) >= 3 * length);
        let (shown, again) = round.map_or((1, 0), |length| (length, repeats(length)));
        // The frames that were left out of a deep stack are within its recursion.
        let is_rest = |it: &String| it.starts_with('[') || rest[..shown].contains(it);
        let again =
            again + rest[shown + again..].iter().take_while(|it| again > 0 && is_rest(it)).count();
        lines.extend(
            rest[..shown]
                .iter()
                .cloned()
                .chain((again > 0).then(|| "... and so on, recursively".into())),
        );
        rest = &rest[shown + again..];
    }
    let more = (lines.len() > most + 1).then(|| format!("... {} more", lines.len() - most));
    lines.truncate(most + usize::from(more.is_none()));
    lines.into_iter().chain(more).map(|it| format!("      {it}")).collect()
}
