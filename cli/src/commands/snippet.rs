//! `pinball snippet`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinball_format::text::escape;
use pinball_format::units::{parse_count, show_count};
use pinball_format::{Exit, WriteOptions};
use pinball_import::snippet::{self, Fault, Options, Outcome, SnippetError, annotations_for};
use serde_json::{Value, json};

use crate::arguments::positive_count;
use crate::failure::Failure;
use crate::output::{json_line, warn};
use crate::{cleanup, notices};

const FAULTED: u8 = 1;
const USUAL_MMAP_MIN_ADDR: u64 = 65536;

/// Run an llvm-exegesis snippet into a region pinball, and explain a fault
#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 it ran; 1 it faulted, and the pinball ends there; \
2 wrong usage or a wrong snippet.

Example:\n  pinball snippet load.s --repeat 100 --map-missing -o load")]
pub struct Args {
    /// AT&T assembly, with LLVM-EXEGESIS- annotations
    #[arg(value_name = "FILE.s")]
    file: PathBuf,
    /// The directory to make
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Run this many copies of the code, one after another
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive_count)]
    repeat: u64,
    /// Map zeros wherever it faults, and print the annotations for them
    #[arg(long)]
    map_missing: bool,
    /// Judge addresses by this vm.mmap_min_addr [default: this machine's]
    #[arg(long, value_name = "BYTES", value_parser = parse_count)]
    mmap_min_addr: Option<u64>,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let sysctl = || std::fs::read_to_string("/proc/sys/vm/mmap_min_addr").ok()?.trim().parse().ok();
    cleanup::on_signals();
    let options = Options {
        repeat: args.repeat,
        map_missing: args.map_missing,
        lowest_address: args.mmap_min_addr.or_else(sysctl).unwrap_or(USUAL_MMAP_MIN_ADDR),
        write: WriteOptions::derived(args.force),
        capturer: notices::capturer(args.json),
    };
    let file = args.file.display();
    let outcome =
        snippet::run(&args.file, &args.output, &options).map_err(|error| match error {
            SnippetError::Slice(error) => error.into(),
            SnippetError::Read(error) => error.into(),
            SnippetError::Wrong(..) | SnippetError::Capture(_) => {
                Failure::usage(format!("{file}: {error}"))
            }
        })?;
    for warning in &outcome.warnings {
        warn(format!("{file}: {warning}"));
    }
    if args.json {
        json_line(&mut io::stdout(), &report(&outcome))?;
    } else {
        show(&args.file, &outcome)?;
    }
    Ok(ExitCode::from(if outcome.fault.is_some() { FAULTED } else { 0 }))
}

fn show(file: &Path, Outcome { instructions, fault, added, .. }: &Outcome) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "instructions: {}", show_count(*instructions))?;
    if let Some(fault) = fault {
        writeln!(out, "{}", escape(format!("{}: {fault}", file.display())))?;
    }
    let needed =
        added.iter().map(annotations_for).chain(fault.as_ref().and_then(Fault::annotations));
    needed.flatten().try_for_each(|line| writeln!(out, "{line}"))
}

fn report(outcome: &Outcome) -> Value {
    let hex = |address: u64| format!("{address:#x}");
    let fault = outcome.fault.as_ref().map(|fault| {
        let place = fault.place.as_ref();
        json!({
            "signal": fault.signal,
            "rip": hex(fault.rip),
            "instruction": place.map(|place| &place.text),
            "line": place.map(|place| place.line),
            "pass": place.map(|place| place.pass),
            "address": fault.address.map(hex),
            "nearest": fault.nearest.as_ref().map(|(name, range)| {
                json!({"name": name, "start": hex(range.start), "end": hex(range.end)})
            }),
            "annotations": Vec::from_iter(fault.annotations().into_iter().flatten()),
            "message": fault.cause,
        })
    });
    let exit: Option<Exit> = outcome.manifest.exit;
    let added = Vec::from_iter(outcome.added.iter().flat_map(annotations_for));
    json!({"instructions": outcome.instructions, "exit": exit, "fault": fault, "added": added})
}
