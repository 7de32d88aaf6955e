//! Results as ChampSim and gem5 write them, in a directory with a file for each region.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pinball_files::{InputError, Limits, Lines, ReadError, read_text};
use serde_json::Value;

use super::figures::{Combined, Mean};
use super::part::{Part, is_thread, parts};
use crate::summary::Region;

/// What may follow a region's id in the name of its result.
const ENDINGS: [&str; 6] = [".txt", ".json", ".out", ".log", "/stats.txt", "/m5out/stats.txt"];
/// gem5 writes megabytes for each dump of a large system.
const LIMITS: Limits = Limits { bytes: 1 << 30, lines: 20_000_000, ..Limits::SMALL };
/// ChampSim's caches, and our names for their misses per thousand instructions.
const CACHES: [(&str, &str); 4] =
    [("L1I", "l1i_mpki"), ("L1D", "l1d_mpki"), ("L2C", "l2_mpki"), ("LLC", "llc_mpki")];
/// How the name of a gem5 CPU's count of instructions ends, in its various models and versions.
/// The first that a CPU has is taken, since an out-of-order one also counts speculation in the last.
const GEM5_INSTRUCTIONS: [&str; 4] =
    [".commitStats0.numInsts", ".committedInsts", ".exec_context.thread_0.numInsts", ".numInsts"];

#[derive(Debug, thiserror::Error)]
enum SimulationError {
    #[error(
        "{path}, of weight {weight:.4}, has no result; run simulate.sh, or put ChampSim's output \
         in {id}.txt or gem5's in {id}/stats.txt"
    )]
    Missing { path: String, weight: f64, id: String },
    #[error(
        "it has no cycles and instructions from ChampSim or gem5; if the simulation failed or \
         still runs, let it finish"
    )]
    NoFigures,
    #[error("ChampSim started its trace again; leave out --simulation-instructions")]
    Repeated,
    #[error(transparent)]
    Read(#[from] ReadError),
}

/// What one simulation measured.
struct Simulation {
    cpi: f64,
    /// Events per thousand instructions.
    rates: BTreeMap<&'static str, f64>,
}

pub fn combine(regions: &[Region], dir: &Path) -> Result<Combined, InputError> {
    let by_thread =
        parts(regions, true).iter().any(|it| is_thread(&it.id) && find(dir, it).is_ok());
    let parts = parts(regions, by_thread);
    let all: Vec<Simulation> =
        parts.iter().map(|part| read(&find(dir, part)?)).collect::<Result<_, _>>()?;
    let weighted = || all.iter().zip(parts.iter().map(|part| part.weight));
    let cpi: f64 = weighted().map(|(it, share)| it.cpi * share).sum();
    let mean = |&name: &&str| {
        let terms = weighted().map(|(it, share)| Some(it.rates.get(name)? * share));
        Some(Mean { name: name.into(), value: terms.sum::<Option<f64>>()? })
    };
    let means = all[0].rates.keys().filter_map(mean).collect();
    let (regions, ipc) = (regions.len(), Some(cpi.recip()));
    Ok(Combined { regions, cpi: Some(cpi), ipc, means, ignored: Vec::new() })
}

fn find(dir: &Path, Part { id, path, weight }: &Part) -> Result<PathBuf, InputError> {
    let mut candidates = ENDINGS.iter().map(|ending| dir.join(format!("{id}{ending}")));
    candidates.find(|file| file.is_file()).ok_or_else(|| {
        let missing =
            SimulationError::Missing { path: path.clone(), weight: *weight, id: id.clone() };
        InputError::whole(dir, missing)
    })
}

fn read(file: &Path) -> Result<Simulation, InputError> {
    let found = match file.extension().is_some_and(|ending| ending == "json") {
        true => champsim_json(&read_text(file, Limits::SMALL)?),
        false => read_lines(file).map_err(|error| InputError::whole(file, error))?,
    };
    let found = found.filter(|it| it.cpi.is_finite() && it.cpi > 0.0);
    found.ok_or_else(|| InputError::whole(file, SimulationError::NoFigures))
}

fn read_lines(file: &Path) -> Result<Option<Simulation>, SimulationError> {
    let mut lines = Lines::open(file, LIMITS)?;
    let (mut champsim, mut gem5) = (ChampSim::default(), Gem5::default());
    while lines.advance()? {
        if lines.line().contains("Reached end of trace") {
            return Err(SimulationError::Repeated);
        }
        champsim.follow(lines.line());
        gem5.follow(lines.line());
    }
    Ok(champsim.finish().or(gem5.last_cpi.map(|cpi| Simulation { cpi, rates: BTreeMap::new() })))
}

/// The number after `label` in a line.
fn after(line: &str, label: &str) -> Option<f64> {
    line.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

/// The first core's figures in ChampSim's text. A later section, which comes after the warm-up,
/// replaces an earlier one.
#[derive(Default)]
struct ChampSim {
    /// Cycles and instructions.
    counters: Option<(f64, f64)>,
    branch_mpki: Option<f64>,
    misses: BTreeMap<&'static str, f64>,
}

impl ChampSim {
    fn follow(&mut self, line: &str) {
        if line.starts_with("CPU 0 cumulative IPC:") {
            self.counters = after(line, "cycles:").zip(after(line, "instructions:"));
        } else if line.starts_with("CPU 0 Branch Prediction Accuracy:") {
            self.branch_mpki = after(line, "MPKI:");
        } else if let Some((cache, rest)) = line.split_once(" TOTAL ")
            && let Some((_, name)) = CACHES.iter().find(|(level, _)| cache.ends_with(level))
            && let Some(misses) = after(rest, "MISS:")
        {
            self.misses.insert(name, misses);
        }
    }

    fn finish(self) -> Option<Simulation> {
        let (cycles, instructions) = self.counters?;
        let rates = self.misses.into_iter().map(|(name, it)| (name, 1000.0 * it / instructions));
        let rates = rates.chain(self.branch_mpki.map(|rate| ("branch_mpki", rate))).collect();
        Some(Simulation { cpi: cycles / instructions, rates })
    }
}

/// What `--json` writes: a list of phases.
fn champsim_json(text: &str) -> Option<Simulation> {
    let phases: Value = serde_json::from_str(text).ok()?;
    let core = &phases.as_array()?.last()?["roi"]["cores"][0];
    let cpi = core["cycles"].as_f64()? / core["instructions"].as_f64()?;
    Some(Simulation { cpi, rates: BTreeMap::new() })
}

/// gem5 dumps its statistics after the warm-up too, so only the last dump counts. A run that
/// switches CPUs lists them all, and the one that ran is the one with the most instructions.
#[derive(Default)]
struct Gem5 {
    /// The counts of cycles and instructions in the dump that is being read, by their full names.
    counts: BTreeMap<String, f64>,
    /// `None` until a dump has ended, and again when another begins.
    last_cpi: Option<f64>,
}

impl Gem5 {
    fn follow(&mut self, line: &str) {
        let mut words = line.split_whitespace();
        if line.contains("Begin Simulation Statistics") {
            *self = Self::default();
        } else if line.contains("End Simulation Statistics") {
            self.last_cpi = self.cpi();
        } else if let (Some(name), Some(Ok(value))) = (words.next(), words.next().map(str::parse))
            && (name.ends_with(".numCycles") || name.ends_with("Insts"))
        {
            self.counts.insert(name.into(), value);
        }
    }

    fn cpi(&self) -> Option<f64> {
        let cpus = self.counts.iter().filter_map(|(name, cycles)| {
            let cpu = name.strip_suffix(".numCycles")?;
            let count = |ending| self.counts.get(&format!("{cpu}{ending}"));
            Some((cycles, GEM5_INSTRUCTIONS.iter().find_map(count)?))
        });
        cpus.max_by(|a, b| a.1.total_cmp(b.1)).map(|(cycles, instructions)| cycles / instructions)
    }
}
