//! `manifest.json`: what was recorded, how it ended, and the size and hash of every other file.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::event::{Ending, RAN_NATIVELY, Topic};
use crate::limits::MAX_PROCESSES;
use crate::name::FileName;
use crate::problem::{Code, Problem};
use crate::units::show_count;

/// The version that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;
/// The only architecture so far. Format 1 does not name it.
pub const ARCHITECTURE: &str = "x86-64";

/// The manifest starts with this, and then the hash of all that follows the hash.
const OPENING: &str = "{\n  \"checksum\": \"";
const HASH_DIGITS: usize = 64;

/// The CPU as the guest was shown it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpu {
    /// The vendor string of `cpuid`; empty if unknown.
    pub vendor: String,
    /// The value of `--cpu`.
    pub level: String,
    /// The features that the guest was shown, and those that it used without asking.
    pub features: Vec<String>,
    /// Those whose instructions ran; `None` if that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needed: Option<Vec<String>>,
    /// The CPU's tables for `rcpps` and `rsqrtps` in hex, if such an instruction ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimates: Option<String>,
    /// Whether each transcendental instruction has an [event](crate::event::Kind::Transcendental).
    #[serde(default)]
    pub logs_transcendentals: bool,
}

impl Cpu {
    /// The features without which a replay is refused.
    pub fn required(&self) -> &[String] {
        self.needed.as_ref().unwrap_or(&self.features)
    }

    /// The bytes of `estimates`, as far as it is hex.
    pub fn estimate_bytes(&self) -> Option<Vec<u8>> {
        let pairs = self.estimates.as_ref()?.as_bytes().chunks(2);
        Some(pairs.map_while(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 16).ok()).collect())
    }
}

/// The part of a run that a region pinball covers: `[start - warmup, start + length)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// The count at which the region proper starts.
    pub start: u64,
    /// Instructions before it.
    pub warmup: u64,
    /// Instructions in it.
    pub length: u64,
    /// The share of the whole run that it stands for.
    pub weight: Option<f64>,
}

/// What is known before the first event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// The CPU as the guest was shown it.
    pub cpu: Cpu,
    /// `None` for a whole run.
    pub region: Option<Region>,
    /// The value of `--chaos`.
    pub chaos_seed: Option<u64>,
    /// What made it: `record`, `slice`, `import`, `attach` or `snippet`.
    pub origin: String,
}

/// A process's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exit {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// The status that an ending gives, if any.
    pub fn of(ending: Ending) -> Option<Self> {
        match ending {
            Ending::Code(code) => Some(Self::Code(code)),
            Ending::Signal(signal) => Some(Self::Signal(signal)),
            Ending::Unrecorded => None,
        }
    }

    /// As a shell shows it: 128 + N for signal N.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(out, "exited with status {code}"),
            Self::Signal(signal) => write!(out, "was killed by signal {signal}"),
        }
    }
}

/// What one process did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its number. Numbers may have gaps.
    pub index: u32,
    /// The process that made it, if that one is in the pinball.
    pub parent: Option<u32>,
    /// The arguments of its last program; cut short with "..." if they are very long.
    pub command: Vec<String>,
    /// Its count where the pinball starts to follow it.
    pub first_count: u64,
    /// Its count at its end, or at its last event.
    pub instructions: u64,
    /// How many threads it had in all.
    pub threads: u64,
    /// How many system calls it completed.
    pub syscalls: u64,
    /// `None` if the recording stops before its end.
    pub ending: Option<Ending>,
    /// Whether there is an `N.events` for it.
    pub has_stream: bool,
    /// Whether it starts from a copy of its parent's memory.
    pub forked: bool,
    /// The stream that holds its `Fork`, or its `Birth` as a `vfork` child.
    pub born_in: Option<u32>,
    /// Its stream has an [`Origin`](crate::event::Kind::Origin), so it needs no other to replay.
    #[serde(default)]
    pub is_root: bool,
    /// `None` if its threads only took turns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parallelism: Option<Parallelism>,
}

/// How the threads of a process ran side by side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parallelism {
    /// The most that did so at once.
    pub lanes: u32,
    /// How many stretches they began.
    pub stretches: u64,
    /// The instructions in those.
    pub instructions: u64,
    /// How often memory changed hands.
    pub handovers: u64,
    /// The memory that did so most often.
    pub addresses: Vec<Frequent>,
    /// The instructions that needed it most often.
    pub code: Vec<Frequent>,
}

/// An address that has come up often.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frequent {
    /// Which.
    pub address: u64,
    /// At least how often.
    pub count: u64,
}

impl Process {
    /// Its status, if that was recorded.
    pub fn exit(&self) -> Option<Exit> {
        self.ending.and_then(Exit::of)
    }

    /// The streams that hold its events, in order. A `vfork` child starts in its parent's.
    pub fn streams(&self) -> Vec<u32> {
        let borrowed = self.born_in.filter(|_| !self.forked);
        borrowed.into_iter().chain(self.has_stream.then_some(self.index)).collect()
    }
}

/// Something that the user should know about the recording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// What sort of thing.
    pub topic: Topic,
    /// The details.
    pub text: String,
    /// How often it happened.
    pub count: u64,
}

/// Why a writer stopped early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// The disk or a quota was full.
    DiskFull,
    /// `--max-size`, the limit on a file's size, or a limit of the format.
    SizeLimit,
    /// Anything else.
    WriteFailed,
}

impl Cause {
    pub(crate) fn code(self) -> Code {
        match self {
            Self::DiskFull => Code::DiskFull,
            Self::SizeLimit => Code::SizeLimit,
            Self::WriteFailed => Code::WriteFailed,
        }
    }
}

/// The failed write that ended a recording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    /// The kind of failure.
    pub cause: Cause,
    /// The file that could not be written.
    pub file: String,
    /// The failure in words.
    pub detail: String,
    /// The first process's count at its last event on disk.
    pub reached: u64,
}

impl Stop {
    /// The stop as `verify` reports it.
    pub fn problem(&self) -> Problem {
        let (detail, reached) = (&self.detail, show_count(self.reached));
        let what = format!("could not be written: {detail}, so the log ends at count {reached}");
        Problem::new(self.cause.code(), &self.file, what)
    }
}

/// Why `record` ended a recording while processes were alive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "kebab-case")]
pub enum Cutoff {
    /// `--timeout` has killed them.
    Timeout {
        /// Its value.
        seconds: f64,
        /// The numbers of those processes, in ascending order.
        alive: Vec<u32>,
    },
    /// `--wait first` has left them running.
    FirstProcessEnded,
}

/// What `record --last` has kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// The value of `--last`.
    pub seconds: f64,
    /// Processes begin at different moments. From this sequence number on, no output is missing.
    pub first_output: u64,
    /// The other files are a spool, and no pinball yet.
    pub is_spooled: bool,
}

/// A file as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    /// Its size.
    pub bytes: u64,
    /// Its hash, in hex.
    pub blake3: String,
}

/// All that `manifest.json` says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// See [`FORMAT_VERSION`].
    pub format_version: u32,
    /// See [`ARCHITECTURE`].
    #[serde(default = "first_architecture")]
    pub architecture: String,
    /// 32 random hex digits, which every other file repeats.
    pub id: String,
    /// What was known at the start.
    pub header: Header,
    /// Whether the recording ended with nothing lost. The files may have been damaged since.
    pub complete: bool,
    /// The first process's status.
    pub exit: Option<Exit>,
    /// `None` unless `record` ended the recording while processes were alive.
    #[serde(default)]
    pub cutoff: Option<Cutoff>,
    /// `None` unless only the end of the run was kept.
    #[serde(default)]
    pub window: Option<Window>,
    /// The failed write that ended the recording, if one did.
    pub stopped: Option<Stop>,
    /// Each different note, once.
    pub notes: Vec<Note>,
    /// In ascending order.
    pub processes: Vec<Process>,
    /// Empty unless the writer finished.
    pub files: BTreeMap<String, FileRecord>,
}

fn first_architecture() -> String {
    ARCHITECTURE.into()
}

impl Manifest {
    /// The processes that `--timeout` has killed, in ascending order; `None` if it did not end the run.
    pub fn timed_out(&self) -> Option<&[u32]> {
        match &self.cutoff {
            Some(Cutoff::Timeout { alive, .. }) => Some(alive),
            _ => None,
        }
    }

    /// Whether a child that has left no trace may have gone on. Otherwise it was killed.
    pub(crate) fn leaves_children_out(&self) -> bool {
        self.header.region.is_some() || self.cutoff == Some(Cutoff::FirstProcessEnded)
    }

    /// The process with this number.
    pub fn process(&self, index: u32) -> Option<&Process> {
        let position = self.processes.binary_search_by_key(&index, |process| process.index);
        position.ok().map(|position| &self.processes[position])
    }

    /// The instructions in the pinball, over all its processes.
    pub fn instructions(&self) -> u64 {
        let ran = |process: &Process| process.instructions.saturating_sub(process.first_count);
        self.processes.iter().map(ran).fold(0, u64::saturating_add)
    }

    /// A sentence for each process that left the recording. The pinball is complete without them,
    /// but a replay lacks what they wrote.
    pub fn missing_output(&self) -> Vec<String> {
        let left = self
            .notes
            .iter()
            .filter(|it| it.topic == Topic::Native && it.text.contains(RAN_NATIVELY));
        left.map(|note| format!("{}; its output is missing from the pinball", note.text)).collect()
    }

    /// Why the recording is not complete; empty if it is.
    pub fn shortcomings(&self) -> Vec<Problem> {
        let mut problems: Vec<_> = self.stopped.iter().map(Stop::problem).collect();
        for note in self.notes.iter().filter(|note| note.topic == Topic::Lost) {
            let what = format!("notes what could not be logged: {}", note.text);
            problems.push(Problem::new(Code::LostEvents, FileName::Manifest, what));
        }
        if self.stopped.is_none() && !self.is_finished() {
            let reached = show_count(self.processes.first().map_or(0, |first| first.instructions));
            let what = format!(
                "has no exit status: the recorder was killed or still runs, \
                 and the log ends at count {reached}"
            );
            problems.push(Problem::new(Code::NoExitStatus, FileName::Manifest, what));
        }
        problems
    }

    /// Whether the writer got to list the files and the processes.
    pub(crate) fn is_finished(&self) -> bool {
        !self.files.is_empty()
    }

    pub(crate) fn is_spool(&self) -> bool {
        self.window.is_some_and(|window| window.is_spooled)
    }

    pub(crate) fn record_of(&self, file: FileName) -> Option<&FileRecord> {
        self.files.get(&file.to_string())
    }

    /// The bytes of `manifest.json`.
    pub fn to_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_string_pretty(self).expect("every key is a string");
        let rest = format!("\",{}\n", &json[1..]);
        format!("{OPENING}{}{rest}", blake3::hash(rest.as_bytes())).into_bytes()
    }

    /// Reads and checks the bytes of `manifest.json`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Problem> {
        let problem = |code, what: &str| Problem::new(code, FileName::Manifest, what);
        // The version comes first: a newer format may have another kind of checksum.
        match serde_json::from_slice::<Version>(bytes) {
            Ok(Version { format_version }) if format_version > FORMAT_VERSION.into() => {
                let what =
                    format!("has format {format_version}, and this build reads {FORMAT_VERSION}");
                return Err(problem(Code::NewerFormat, &what));
            }
            Err(error) if error.is_eof() => return Err(problem(Code::Truncated, "is cut short")),
            _ => {}
        }
        bytes
            .strip_prefix(OPENING.as_bytes())
            .and_then(|rest| rest.split_at_checked(HASH_DIGITS))
            .filter(|(hash, rest)| blake3::hash(rest).to_hex().as_bytes() == *hash)
            .ok_or_else(|| problem(Code::ChecksumMismatch, "does not match its own checksum"))?;
        let manifest: Self = serde_json::from_slice(bytes)
            .map_err(|error| problem(Code::Malformed, &format!("cannot be decoded: {error}")))?;
        if manifest.architecture != ARCHITECTURE {
            let what = format!(
                "is for {}, and this build knows only {ARCHITECTURE}",
                manifest.architecture
            );
            return Err(problem(Code::NewerFormat, &what));
        } else if manifest.processes.len() > MAX_PROCESSES {
            return Err(problem(Code::OverLimit, &format!("lists over {MAX_PROCESSES} processes")));
        }
        manifest.check().map_err(|what| problem(Code::Malformed, what))?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(otherwise);
        let is_hex = self.id.bytes().all(|digit| digit.is_ascii_hexdigit());
        require(self.format_version != 0, "has a format that never existed")?;
        require(self.id.len() == 32 && is_hex, "has no valid id")?;
        require(self.complete == self.shortcomings().is_empty(), "is wrong about being complete")?;
        let ascending = self.processes.is_sorted_by(|a, b| a.index < b.index);
        require(ascending, "lists processes out of order")?;
        let after_parent = |process: &Process| {
            process.parent.into_iter().chain(process.born_in).all(|elder| elder < process.index)
        };
        require(self.processes.iter().all(after_parent), "lists a process before its parent")?;
        if !self.is_finished() {
            return Ok(());
        }
        let (mut needed, mut optional) = (vec![FileName::Pages], 0);
        for process in &self.processes {
            needed.push(FileName::Address(process.index));
            needed.extend(process.has_stream.then_some(FileName::Events(process.index)));
            optional += usize::from(self.record_of(FileName::Checkpoints(process.index)).is_some());
        }
        require(!self.complete || !self.processes.is_empty(), "lists no process")?;
        let all_listed = needed.iter().all(|&file| self.record_of(file).is_some());
        require(all_listed && needed.len() + optional == self.files.len(), "lists the wrong files")
    }
}

#[derive(Deserialize)]
struct Version {
    format_version: u64,
}
