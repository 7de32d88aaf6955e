//! Finding all that is wrong with a pinball.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::Path;
use std::thread;

use crate::event::Topic;
use crate::manifest::{Exit, FileRecord, Manifest, Process};
use crate::name::FileName;
use crate::pinball::{Pinball, Scan};
use crate::problem::{Code, OpenError, Problem};
use crate::read::files::{self, Files};
use crate::read::framed::FramedFile;
use crate::summary::status_fits;

/// Large enough for BLAKE3's widest code, and small enough to stay in the cache.
const HASH_BUFFER_BYTES: usize = 256 << 10;

/// What `verify` found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Whether there is no problem. The program may still have failed: see `exit`.
    pub complete: bool,
    /// The first process's status, if it was recorded.
    pub exit: Option<Exit>,
    /// The instructions that were recorded, over all processes.
    pub instructions: u64,
    /// All that is wrong.
    pub problems: Vec<Problem>,
    /// A sentence for each process that could not be recorded, so that its output is missing.
    pub missing_output: Vec<String>,
}

/// Reads all of a pinball, and checks both its bytes and their meaning.
///
/// # Errors
/// Only [`OpenError::NotAPinball`]: damage to the manifest is one more problem in the report.
pub fn verify(dir: &Path) -> Result<Report, OpenError> {
    match Pinball::open(dir) {
        Ok(pinball) => Ok(verify_open(&pinball)),
        Err(OpenError::Damaged { problem, .. }) => {
            let readable = problem.code != Code::NewerFormat;
            let mut problems = vec![problem];
            if let Some(rest) = Pinball::salvage(dir).filter(|_| readable) {
                problems.extend(find_damage(&rest));
                problems.extend(empty_address_files(&rest.files));
            }
            Ok(Report { problems, ..Report::default() })
        }
        Err(error) => Err(error),
    }
}

fn verify_open(pinball: &Pinball) -> Report {
    let mut damage = find_damage(pinball);
    let manifest = pinball.manifest();
    if manifest.is_finished() {
        damage.extend(check_meaning(pinball, &damage));
    } else {
        // Half a frame is what a recorder that is cut off leaves, and it is already reported.
        damage.retain(|problem| problem.code != Code::Truncated);
    }
    let problems = [manifest.shortcomings(), damage].concat();
    let (exit, instructions) = (manifest.exit, manifest.instructions());
    let missing_output = pinball.manifest().missing_output();
    Report { complete: problems.is_empty(), exit, instructions, problems, missing_output }
}

/// The first fault of each file.
fn find_damage(pinball: &Pinball) -> Vec<Problem> {
    let check_pages = || pinball.pages().and_then(|pages| pages.check_bodies()).err();
    let (mut problems, pages) = thread::scope(|scope| {
        let hashes = thread::Builder::new().spawn_scoped(scope, || check_files(pinball));
        let pages = thread::Builder::new().spawn_scoped(scope, check_pages);
        pinball.scan();
        (join_or(hashes, || check_files(pinball)), join_or(pages, check_pages))
    });
    let named: BTreeSet<_> = problems.iter().map(|problem| problem.file.clone()).collect();
    let faults = pages.iter().chain(&pinball.scan().faults);
    problems.extend(faults.filter(|fault| !named.contains(&fault.file)).cloned());
    problems
}

/// A thread's result; or the same work, done here, if there was no thread to be had.
fn join_or<T>(
    thread: std::io::Result<thread::ScopedJoinHandle<'_, T>>,
    work: impl FnOnce() -> T,
) -> T {
    match thread {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => work(),
    }
}

fn empty_address_files(files: &Files) -> impl Iterator<Item = Problem> {
    let is_empty = |&name: &FileName| {
        matches!(name, FileName::Address(_)) && files.open(name).is_ok_and(|it| it.size == 0)
    };
    let empty = files.list().unwrap_or_default().into_iter().filter(is_empty);
    empty.map(|name| Problem::new(Code::EmptyAddressFile, name, "is empty"))
}

/// Checks that each file in the manifest is there, with its size and its hash. It unpacks nothing.
/// Whether the recording itself was complete is for [`Manifest::shortcomings`] to say.
pub fn check_files(pinball: &Pinball) -> Vec<Problem> {
    check_each(pinball, |name, record| check_file(pinball, name, record))
}

/// The same, but of checkpoints only the size. Few of their frames are ever read, and each has a checksum.
pub fn check_needed_files(pinball: &Pinball) -> Vec<Problem> {
    check_each(pinball, |name, record| match name {
        FileName::Checkpoints(_) => check_size(pinball, name, record),
        _ => check_file(pinball, name, record),
    })
}

/// Checks only that each file in the manifest is there, with its size. It reads nothing.
pub fn check_sizes(pinball: &Pinball) -> Vec<Problem> {
    check_each(pinball, |name, record| check_size(pinball, name, record))
}

fn check_size(pinball: &Pinball, name: FileName, record: &FileRecord) -> Result<(), Problem> {
    files::check_size(name, pinball.files.open(name)?.size, record)
}

fn check_each(
    pinball: &Pinball,
    check: impl Fn(FileName, &FileRecord) -> Result<(), Problem>,
) -> Vec<Problem> {
    let files = pinball.stored.files.iter();
    let named = files.filter_map(|(name, record)| Some((FileName::parse(name)?, record)));
    named.filter_map(|(name, record)| check(name, record).err()).collect()
}

fn check_file(pinball: &Pinball, name: FileName, record: &FileRecord) -> Result<(), Problem> {
    if !matches!(name, FileName::Address(_)) {
        FramedFile::open(&pinball.files, name, &pinball.stored)?;
    }
    let file = pinball.files.open(name)?;
    files::check_size(name, file.size, record)?;
    let mut hasher = blake3::Hasher::new();
    let buffer_bytes = file.size.min(HASH_BUFFER_BYTES as u64) as usize;
    std::io::copy(&mut BufReader::with_capacity(buffer_bytes, file.reader()), &mut hasher)
        .map_err(|error| Problem::io(name, &error))?;
    files::check_hash(name, hasher.finalize(), record)
}

/// Compares the files with each other, leaving out what `damage` already explains.
fn check_meaning(pinball: &Pinball, damage: &[Problem]) -> Vec<Problem> {
    let (manifest, scan) = (&pinball.stored, pinball.scan());
    let mut problems = scan.dangling.clone();
    if !scan.faults.is_empty() {
        return problems;
    }
    for (stream, what) in scan.summary.misfits() {
        problems.push(Problem::new(Code::BadEvents, FileName::Events(stream), what));
    }
    let contradiction = contradiction(manifest, scan);
    problems.extend(
        contradiction.map(|it| Problem::new(Code::SummaryMismatch, FileName::Manifest, it)),
    );
    let damaged: BTreeSet<_> = damage.iter().map(|problem| &problem.file).collect();
    for &Process { index, .. } in &manifest.processes {
        if !damaged.contains(&FileName::Address(index).to_string()) {
            problems.extend(check_addresses(pinball, index).err());
        }
    }
    problems
}

fn check_addresses(pinball: &Pinball, process: u32) -> Result<(), Problem> {
    if pinball.address_ranges(process)? == pinball.scan().summary.address_ranges(process) {
        return Ok(());
    }
    let what = "does not list the ranges that the events map";
    Err(Problem::new(Code::PagesMismatch, FileName::Address(process), what))
}

/// What the manifest says that the events do not.
fn contradiction(manifest: &Manifest, scan: &Scan) -> Option<String> {
    let found = scan.summary.processes(manifest, true);
    let listed = &manifest.processes;
    if found.len() != listed.len() {
        return Some(format!(
            "lists {} processes, but the events have {}",
            listed.len(),
            found.len()
        ));
    }
    if let Some((process, _)) = listed.iter().zip(&found).find(|(listed, found)| listed != found) {
        return Some(format!("and the events disagree about process {}", process.index));
    }
    if manifest.complete && scan.notes.iter().any(|note| note.topic == Topic::Lost) {
        return Some("says complete, but the events note a loss".into());
    }
    let fits = listed.first().is_some_and(|first| status_fits(manifest.exit, first));
    (manifest.complete && !fits).then(|| "has another exit status than the events".into())
}
