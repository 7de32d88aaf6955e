//! Names the memory that changed hands most often between the lanes of a process, and the code that took it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use pinball_format::event::Kind;
use pinball_format::{Frequent, Manifest, Parallelism};
use pinball_guest::GuestAddr;
use pinball_replayer::{Recording, Symbols, describe_code};
use serde::Serialize;

/// Names take a pass over a process's events, so only those with the most handovers get them.
const MOST_NAMED: usize = 4;

/// An address that has come up often.
#[derive(Serialize)]
pub struct Place {
    /// In hexadecimal.
    pub address: String,
    /// Its variable or its function, if that is known.
    pub symbol: Option<String>,
    /// At least how often.
    pub count: u64,
}

/// A [`Parallelism`] with names.
#[derive(Serialize)]
#[expect(missing_docs, reason = "they are those of `Parallelism`")]
pub struct Handovers {
    pub lanes: u32,
    pub stretches: u64,
    pub instructions: u64,
    pub handovers: u64,
    pub addresses: Vec<Place>,
    pub code: Vec<Place>,
}

impl Handovers {
    /// For each process whose threads ran side by side. A pinball that cannot be read gives no names.
    pub fn of_all(dir: &Path, manifest: &Manifest) -> BTreeMap<u32, Self> {
        let listed = manifest.processes.iter();
        let mut all =
            Vec::from_iter(listed.filter_map(|it| Some((it.index, it.parallelism.as_ref()?))));
        all.sort_by_key(|(_, it)| Reverse(it.handovers));
        let is_needed = all.first().is_some_and(|(_, it)| it.handovers != 0);
        let recording = is_needed.then(|| Recording::open(dir, true).ok()).flatten();
        let name = |(rank, (process, parallelism))| {
            let recording = recording.as_ref().filter(|_| rank < MOST_NAMED);
            (
                process,
                Self::new(parallelism, recording.and_then(|it| symbols(it, process, parallelism))),
            )
        };
        all.into_iter().enumerate().map(name).collect()
    }

    fn new(parallelism: &Parallelism, symbols: Option<Symbols>) -> Self {
        let name = |list: &[Frequent], find: fn(&Symbols, u64) -> Option<String>| {
            Vec::from_iter(list.iter().map(|&Frequent { address, count }| {
                let symbol = symbols.as_ref().and_then(|it| find(it, address));
                Place { address: format!("{address:#x}"), symbol, count }
            }))
        };
        let Parallelism { lanes, stretches, instructions, handovers, .. } = *parallelism;
        let addresses = name(&parallelism.addresses, Symbols::variable_at);
        let code = name(&parallelism.code, |symbols, at| describe_code(symbols, GuestAddr(at)));
        Self { lanes, stretches, instructions, handovers, addresses, code }
    }
}

/// The mappings at the moment when each listed address has come up.
fn symbols(recording: &Arc<Recording>, process: u32, listed: &Parallelism) -> Option<Symbols> {
    let mut unseen =
        BTreeSet::from_iter(listed.addresses.iter().chain(&listed.code).map(|it| it.address));
    let is_last = |kind: &Kind| {
        if let Kind::Handover { address, code } = kind {
            unseen.retain(|it| it != address && it != code);
        }
        unseen.is_empty()
    };
    recording.symbols_at(process, is_last).ok()
}
