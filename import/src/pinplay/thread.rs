//! The files of one thread: `.result`, `.reg`, `.sel`, `.race` and `.dyn_text`.

use std::path::Path;

use pinball_format::{Code, Problem};

use super::global::Global;
use super::lines::{Lines, find, name_of, problem, value};
use super::registers::{self, unknown_record};
use super::state::State;
use super::step::{Action, Step, Steps};

/// What `.result` says.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub instructions: u64,
    pub syscalls: u64,
    pub tid: u32,
    last_address: Option<u64>,
}

pub struct Thread {
    pub totals: Totals,
    pub state: State,
    pub steps: Vec<Step>,
}

/// The suffix of a thread's file. A lone thread's may have no number.
pub fn suffix(basename: &Path, global: &Global, thread: usize, kind: &str) -> String {
    let (numbered, plain) = (format!(".{thread}.{kind}"), format!(".{kind}"));
    let is_plain = global.threads == 1 && find(basename, &numbered).is_none();
    if is_plain && find(basename, &plain).is_some() { plain } else { numbered }
}

pub fn read_totals(basename: &Path, global: &Global, thread: usize) -> Result<Totals, Problem> {
    let mut lines = Lines::open(basename, &suffix(basename, global, thread, "result"))?;
    let (mut totals, mut instructions) = (Totals::default(), None);
    while lines.advance()? {
        let Some((key, text)) = lines.line().rsplit_once([':', ' ']) else { continue };
        let number = || value(text, 0).ok_or_else(|| lines.not("a key and a number"));
        match key.replace([' ', ':'], "").to_ascii_lowercase().as_str() {
            "inscount" => instructions = Some(number()?),
            "num_syscalls" => totals.syscalls = number()?,
            "ostid" => totals.tid = number()? as u32,
            "ip_typelast_pc" => totals.last_address = Some(number()?),
            "num_signals" if number()? != 0 => {
                return Err(lines.fault(Code::Unsupported, "says that signals were logged"));
            }
            _ => {}
        }
    }
    totals.instructions = instructions.ok_or_else(|| {
        problem(Code::NoExitStatus, &lines.name, "has no inscount: the log did not end")
    })?;
    Ok(totals)
}

/// Reads all of a thread's files, and adds what is wrong with each to `problems`.
pub fn read(
    basename: &Path,
    global: &Global,
    (thread, totals): (usize, Option<Totals>),
    room: usize,
    problems: &mut Vec<Problem>,
) -> Option<Thread> {
    let suffix = |kind| suffix(basename, global, thread, kind);
    let open = |kind| Lines::open(basename, &suffix(kind));
    let is_there = |kind| find(basename, &suffix(kind)).is_some();
    let mut steps = Steps { list: Vec::new(), room };
    let (mut state, mut faults) = (None, Vec::new());
    let check_end = |kind, end, steps: &Steps, from: usize| {
        check_end(&name_of(basename, &suffix(kind)), end, totals, &steps.list[from..])
    };

    // The files are read in the order of `Action`'s variants, and the sort is stable.
    if global.threads > 1 || is_there("race") {
        let waits = open("race").and_then(|mut lines| read_waits(&mut lines, global, &mut steps));
        faults.push(waits.and_then(|()| check_end("race", None, &steps, 0)));
    }
    let from = steps.list.len();
    let end = open("sel").and_then(|mut lines| read_injections(&mut lines, &mut steps));
    faults.push(end.and_then(|end| check_end("sel", Some(end), &steps, from)));
    let from = steps.list.len();
    let read = open("reg").and_then(|mut lines| registers::read(&mut lines, global, &mut steps));
    faults.push(read.and_then(|(first, end)| {
        state = Some(first);
        check_end("reg", Some(end), &steps, from)
    }));
    if is_there("dyn_text") {
        faults.push(open("dyn_text").and_then(refuse_code_changes));
    }
    problems.extend(faults.into_iter().filter_map(Result::err));

    let (totals, state, mut steps) = (totals?, state?, steps.list);
    steps.extend(last_call(&totals, &steps[from..]));
    steps.sort_by_key(|step| step.instruction);
    Some(Thread { totals, state, steps })
}

/// A call that never returns has no record, but `.result` counts it.
fn last_call(totals: &Totals, calls: &[Step]) -> Option<Step> {
    let logged = calls.iter().filter(|step| matches!(step.action, Action::Syscall { .. })).count();
    let has_room = calls.last().map_or(0, |last| last.instruction) < totals.instructions;
    let address = totals.last_address.filter(|_| has_room && totals.syscalls > logged as u64)?;
    Some(Step { instruction: totals.instructions, action: Action::Exit { address } })
}

fn check_end(
    file: &str,
    marker: Option<u64>,
    totals: Option<Totals>,
    steps: &[Step],
) -> Result<(), Problem> {
    let Some(Totals { instructions, .. }) = totals else { return Ok(()) };
    let late = steps.iter().map(|step| step.instruction).find(|&at| at > instructions);
    match marker.filter(|&marker| marker != instructions).or(late) {
        Some(count) => {
            let what = format!("goes to count {count}, but .result says {instructions}");
            Err(problem(Code::SummaryMismatch, file, what))
        }
        None => Ok(()),
    }
}

fn read_waits(lines: &mut Lines, global: &Global, steps: &mut Steps) -> Result<(), Problem> {
    while lines.advance()? {
        let numbers: Result<Vec<u64>, _> = lines.fields().into_iter().map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[at, thread, count]) if thread < global.threads as u64 => {
                steps.push(lines, at, Action::Wait { thread: thread as usize, count })?;
            }
            _ => return Err(lines.not("COUNT THREAD COUNT")),
        }
    }
    Ok(())
}

/// Returns the count in the end marker.
fn read_injections(lines: &mut Lines, steps: &mut Steps) -> Result<u64, Problem> {
    let mut last = [0; 4];
    loop {
        lines.expect("its end marker")?;
        let fields = lines.fields();
        let texts = match (fields[0].split_at_checked(2), &fields[1..]) {
            (Some(("/x", count)), &[size, value, address]) => [count, size, value, address],
            (Some(("/y", count)), &[value, address]) => [count, ";0", value, address],
            (Some(("/x" | "/y", _)), _) => return Err(lines.not("a whole injection")),
            (_, [end, ..]) if fields[0] == "end_marker" => {
                return end.parse().map_err(|_| lines.not("an end marker"));
            }
            _ => return Err(unknown_record(lines)),
        };
        for (field, text) in last.iter_mut().zip(texts) {
            *field = value(text, *field).ok_or_else(|| lines.not("an injection"))?;
        }
        let [count, size, value, address] = last;
        if !(1..=8).contains(&size) {
            return Err(lines.fault(Code::Unsupported, format!("injects {size} bytes at once")));
        }
        steps.push(lines, count, Action::Inject { address, value, size: size as u8 })?;
    }
}

fn refuse_code_changes(mut lines: Lines) -> Result<(), Problem> {
    if lines.advance()? {
        return Err(lines.fault(Code::Unsupported, "changes the program's code"));
    }
    Ok(())
}
