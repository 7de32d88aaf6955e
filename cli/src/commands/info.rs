//! `pinball info`

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::disclosure::Disclosure;
use pinball_analysis::handovers::Handovers;
use pinball_format::describe::topic_name;
use pinball_format::event::Ending;
use pinball_format::text::escape;
use pinball_format::units::{show_count, show_size};
use pinball_format::{
    Cpu, Cutoff, Exit, Manifest, Note, Pinball, Problem, Process, Region, check_sizes,
};
use pinball_import::pinplay::{self, Survey};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::output::json_line;

/// Show what a pinball holds: command, status, processes, and calls that were denied
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pinball info run --json\n  pinball info run --inputs")]
pub struct Args {
    /// A pinball, or the basename of one of PinPlay's
    dir: PathBuf,
    /// List instead what it gives away: variables, files and network peers, without their contents
    #[arg(long)]
    inputs: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Facts<'a> {
    manifest: &'a Manifest,
    bytes: u64,
    problems: Vec<Problem>,
    pinplay_version: Option<String>,
    /// By process.
    handovers: BTreeMap<u32, Handovers>,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    if args.inputs {
        return show_inputs(&args);
    } else if let Some(basename) = pinplay::basename(&args.dir) {
        let Survey { version, ref manifest, bytes, problems, .. } = Survey::of(&basename);
        let pinplay_version = version.map(|(major, minor)| format!("{major}.{minor}"));
        let handovers = BTreeMap::new();
        return show(&Facts { manifest, bytes, problems, pinplay_version, handovers }, args.json);
    }
    let pinball = Pinball::open(&args.dir)?;
    let manifest = pinball.manifest();
    let problems = [manifest.shortcomings(), check_sizes(&pinball)].concat();
    let (bytes, handovers) = (pinball.bytes(), Handovers::of_all(&args.dir, manifest));
    show(&Facts { manifest, bytes, problems, pinplay_version: None, handovers }, args.json)
}

fn show_inputs(args: &Args) -> Result<ExitCode, Failure> {
    let (disclosure, mut out) = (
        Disclosure::of(&args.dir, &Pinball::open(&args.dir)?)?,
        BufWriter::new(io::stdout().lock()),
    );
    if args.json {
        json_line(&mut out, &disclosure)?;
    } else {
        disclosure.write(&mut out)?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn show(facts: &Facts, json: bool) -> Result<ExitCode, Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        json_line(&mut out, &to_json(facts))?;
    } else {
        for (label, value) in rows(facts) {
            writeln!(out, "{label:<16}{}", escape(value))?;
        }
        print_processes(&mut out, &facts.manifest.processes)?;
        facts
            .handovers
            .iter()
            .try_for_each(|(&process, it)| print_handovers(&mut out, process, it))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn to_json(facts: &Facts) -> Value {
    let (manifest, header) = (facts.manifest, &facts.manifest.header);
    let process = |it: &Process| {
        json!({
            "index": it.index, "parent": it.parent, "command": it.command,
            "instructions": it.instructions.saturating_sub(it.first_count),
            "first_count": it.first_count,
            "threads": it.threads, "syscalls": it.syscalls, "exit": it.exit(),
            "parallel": facts.handovers.get(&it.index),
        })
    };
    let note =
        |it: &Note| json!({"topic": topic_name(it.topic), "text": it.text, "count": it.count});
    json!({
        "format_version": manifest.format_version,
        "architecture": manifest.architecture,
        "pinplay_version": facts.pinplay_version,
        "kind": if header.region.is_some() { "region" } else { "whole" },
        "complete": facts.problems.is_empty(),
        "command": header.command,
        "instructions": manifest.instructions(),
        "bytes": facts.bytes,
        "exit": manifest.exit,
        "cutoff": manifest.cutoff,
        "last_seconds": manifest.window.map(|window| window.seconds),
        "region": header.region,
        "origin": header.origin,
        "cpu": Cpu { estimates: None, ..header.cpu.clone() },
        "chaos_seed": header.chaos_seed,
        "processes": manifest.processes.iter().map(process).collect::<Value>(),
        "notes": manifest.notes.iter().map(note).collect::<Value>(),
        "problems": facts.problems,
    })
}

fn rows(facts: &Facts) -> Vec<(&'static str, String)> {
    let (manifest, header) = (facts.manifest, &facts.manifest.header);
    let version = facts.pinplay_version.clone().unwrap_or(manifest.format_version.to_string());
    let mut rows = vec![
        ("command", header.command.join(" ")),
        ("complete", if facts.problems.is_empty() { "yes" } else { "no" }.into()),
        (
            "program",
            manifest.exit.map_or("has no recorded exit status".into(), |it| it.to_string()),
        ),
        ("instructions", show_count(manifest.instructions())),
        ("size", show_size(facts.bytes)),
        ("made by", format!("{}, format {version}", header.origin)),
    ];
    rows.extend(manifest.cutoff.as_ref().map(|cutoff| ("cut off", describe_cutoff(cutoff))));
    rows.extend(
        manifest.window.map(|it| ("window", format!("at least the last {} s", it.seconds))),
    );
    rows.extend(header.region.map(|region| ("region", describe_region(region))));
    if !header.cpu.features.is_empty() {
        rows.push(("cpu", format!("{} ({})", header.cpu.vendor, header.cpu.level)));
        rows.push(("features", header.cpu.features.join(" ")));
        let needed = header.cpu.needed.as_ref().map(|it| it.join(" "));
        rows.extend(
            needed.map(|it| ("needs", if it.is_empty() { "any x86-64".into() } else { it })),
        );
    }
    rows.extend(header.chaos_seed.map(|seed| ("chaos seed", seed.to_string())));
    for Note { topic, text, count } in &manifest.notes {
        let times = if *count > 1 { format!(" ({} times)", show_count(*count)) } else { "".into() };
        rows.push((topic_name(*topic), format!("{text}{times}")));
    }
    for problem in &facts.problems {
        rows.push(("problem", format!("{}: {problem}", problem.code.name_and_remedy().0)));
    }
    rows
}

fn describe_cutoff(cutoff: &Cutoff) -> String {
    match cutoff {
        Cutoff::Timeout { seconds, alive } => {
            format!("by --timeout after {seconds} s, which killed the processes {alive:?}")
        }
        Cutoff::FirstProcessEnded => "by --wait first; other processes went on".into(),
    }
}

fn describe_region(region: Region) -> String {
    let [start, warmup, length] = [region.start, region.warmup, region.length].map(show_count);
    let weight = region.weight.map(|weight| format!(", weight {weight}")).unwrap_or_default();
    format!("{length} instructions from {start}, warm-up {warmup}{weight}")
}

fn print_processes(out: &mut impl Write, processes: &[Process]) -> io::Result<()> {
    writeln!(out, "\nprocess  parent       instructions  threads    syscalls  end        command")?;
    for process in processes {
        let end = match (process.exit(), process.ending) {
            (Some(Exit::Code(code)), _) => format!("exit {code}"),
            (Some(Exit::Signal(signal)), _) => format!("signal {signal}"),
            (None, Some(Ending::Unrecorded)) => "went on".into(),
            (None, _) => "unknown".into(),
        };
        writeln!(
            out,
            "{:>7}  {:>6}  {:>17}  {:>7}  {:>10}  {end:<9}  {}",
            process.index,
            process.parent.map_or("-".into(), |parent| parent.to_string()),
            show_count(process.instructions.saturating_sub(process.first_count)),
            process.threads,
            show_count(process.syscalls),
            escape(process.command.join(" ")),
        )?;
    }
    Ok(())
}

fn print_handovers(out: &mut impl Write, process: u32, it: &Handovers) -> io::Result<()> {
    let (lanes, handovers) = (it.lanes, show_count(it.handovers));
    writeln!(out, "\nprocess {process}: lanes {lanes}, memory changed hands {handovers} times")?;
    for (label, places) in [("at", &it.addresses), ("for", &it.code)] {
        for place in places.iter().filter(|place| place.count > 1) {
            let (count, symbol) = (show_count(place.count), place.symbol.as_deref().unwrap_or(""));
            let line = format!("{count:>12} {label:<3} {:>14}  {}", place.address, escape(symbol));
            writeln!(out, "{}", line.trim_end())?;
        }
    }
    Ok(())
}
