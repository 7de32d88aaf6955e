//! Why a process failed, worked out by going backwards from its end.
//!
//! Every finding is something that the replay did, and what cannot be found is listed as unknown.
//! `past` moves through the replay, `trail` follows a value, and `fault`, `heap`, `hang` and `spin`
//! each ask the questions for one kind of failure.

mod dataflow;
mod events;
mod fault;
mod frees;
mod hang;
mod heap;
mod leap;
mod origin;
mod past;
mod report;
mod show;
mod spin;
mod trail;
mod window;

use iced_x86::Register;
use pinball_format::Exit;
use pinball_format::event::Standard;
use pinball_replayer::history::Signal;
use pinball_replayer::{Client, Error};

use self::dataflow::{Source, whole};
use self::events::{Events, Printed};
use self::past::Past;
pub use self::report::Explanation;
use self::report::{Cause, Findings, Line, Relative, Role, Thread};
use self::trail::{Aim, Use, follow};
use crate::subject::Subject;

const ABORT: u8 = libc::SIGABRT as u8;
const RUST_PANIC: Exit = Exit::Code(101);
const OUTPUT_LINES: usize = 8;
/// An exit's status is followed back through so many instructions.
const STATUS_REACH: u64 = 1 << 28;

/// `debug` is the command that opens the process in a debugger, up to its `--start`.
pub fn explain(
    subject: &Subject,
    debug: String,
    client: &mut dyn Client,
) -> Result<Explanation, Error> {
    let mut past = Past::open(subject, debug, client)?;
    let events = Events::read(subject, past.first_count())?;
    let printed = Printed::read(&events.writes, &mut past)?;
    let exit = subject.process.exit();
    let signal = past.go_to_end(exit)?;
    let (end, mut threads) = (past.moment()?, Thread::all(&mut past)?);
    let alive = subject.recording.pinball().manifest().timed_out().unwrap_or_default();
    let mut cause = cause(exit, signal, alive.contains(&subject.index()));

    let mut found = Findings::default();
    let fault = match cause {
        Cause::Timeout => None,
        _ => fault::examine(&mut past, exit, &events, &mut found)?,
    };
    let mut cycle = Vec::new();
    match (cause, &fault) {
        (Cause::Signal, Some(_)) => cause = Cause::Fault,
        (Cause::Timeout | Cause::Signal, None) => {
            past.go_to_end(exit)?;
            cycle = hang::examine(&mut past, &events, &mut threads, &mut found)?;
            cause = if cycle.is_empty() { cause } else { Cause::Deadlock };
        }
        (Cause::Abort, None) => heap::examine_abort(&mut past, exit, &mut found)?,
        _ => {}
    }
    let has_complained = fault.is_none() && matches!(cause, Cause::Abort | Cause::Exit);
    if has_complained && found.origin.is_none() {
        find_complaint(&mut past, exit, &printed, &mut found)?;
    }

    let lines = printed.lines(OUTPUT_LINES);
    let errors = lines.iter().filter(|it| it.stream == Standard::Error);
    let message = Vec::from_iter(errors.map(|it: &Line| it.text.as_str())).join("\n");
    let others = alive.iter().filter(|&&it| it != subject.index());
    let relative = |&process: &u32| {
        let listed = subject.recording.pinball().manifest().process(process)?;
        Some(Relative { process, command: listed.command.clone() })
    };
    Ok(Explanation {
        process: subject.index(),
        command: subject.process.command.clone(),
        exit,
        cause,
        end,
        fault,
        message: Some(message).filter(|it| !it.is_empty()),
        output: lines,
        failed_calls: events.failed_calls(),
        threads,
        cycle,
        found,
        also_alive: others.filter_map(relative).collect(),
    })
}

fn cause(exit: Option<Exit>, signal: Option<Signal>, has_timed_out: bool) -> Cause {
    match exit {
        Some(Exit::Code(_)) => Cause::Exit,
        _ if has_timed_out => Cause::Timeout,
        Some(Exit::Signal(ABORT)) => Cause::Abort,
        Some(Exit::Signal(_)) if signal.is_some_and(|it| it.fault.is_some()) => Cause::Fault,
        Some(Exit::Signal(_)) => Cause::Signal,
        None => Cause::Timeout,
    }
}

/// A program that exits has left the frames that met its trouble. They show where it said so.
fn find_complaint(
    past: &mut Past,
    exit: Option<Exit>,
    printed: &Printed,
    found: &mut Findings,
) -> Result<(), Error> {
    past.go_to_end(exit)?;
    if exit == Some(RUST_PANIC) && past.back_to_call(&["rust_panic"], None)? {
        found.add_origin(past.step(Role::Panic, "the last panic began")?);
    } else if let Some(Exit::Code(1..)) = exit {
        past.go_to_end(exit)?;
        let at = Use { count: past.count(), thread: past.thread(), size: 1 };
        let status = follow(
            past,
            Source::Copy(whole(Register::RDI)),
            at,
            Aim::Offset,
            at.count.saturating_sub(STATUS_REACH),
        )?;
        origin::describe_status(past, &status, found)?;
        if let Some(count) = printed.last_error() {
            past.go_before(count)?;
            found.trail.push(past.step(Role::Message, "it last wrote to stderr")?);
        }
    }
    Ok(())
}
