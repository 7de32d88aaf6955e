//! The messages between a replay's caller and its sandbox. Internal to `pinball`.
//!
//! Each is a 32-bit length and a wire-encoded value. The caller sends a [`Request`] and reads
//! [`Reply`]s up to a final one; those named `Need...` it answers on the way.
#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

pub mod condition;

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

pub use pinball_engine::Listing as Translation;
pub use pinball_engine::observe::{Blocks, Misses, Reuse, Watchpoint};
use pinball_engine::{PageTag, Provenance};
use pinball_format::event::{
    Assignment, Ending, ObjectId, Registers, Source, Span, Standard, Task, Vectors, bytes,
};
use pinball_format::wire;
use pinball_guest::{Count, GuestAddr};
use serde::{Deserialize, Serialize};

/// The sandbox's descriptor for its channel.
pub const CHANNEL: i32 = 0;
/// The largest message.
pub const MAX_MESSAGE: usize = 40 << 20;

/// The most memory that one message asks for.
pub const MOST_BYTES_AT_ONCE: usize = 1 << 20;

/// The flags of the `clone` that starts a worker: `CLONE_VM`, `FS`, `FILES`, `SIGHAND` and `THREAD`.
pub const WORKER_FLAGS: u32 = 0x1_0f00;

/// The time between two samples of [`Observation::samples`].
pub const SAMPLE_MICROSECONDS: u64 = 200;

/// Appends a message to `out`.
pub fn frame<T: Serialize>(message: &T, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    wire::encode(message, out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// A block's number and its instructions. They come by the million, so they have a fixed size.
#[inline]
pub fn pack_count(block: u32, instructions: u64) -> [u8; 12] {
    let [bytes @ .., _, _, _, _] =
        (u128::from(instructions) << 32 | u128::from(block)).to_le_bytes();
    bytes
}

/// Undoes [`pack_count`].
#[inline]
pub fn unpack_count(&[a, b, c, d, instructions @ ..]: &[u8; 12]) -> (u32, u64) {
    (u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(instructions))
}

/// From the caller.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// The first request: where the low area goes, and the seccomp programs to install.
    Setup {
        /// See `Layout`.
        low: u64,
        /// BPF instructions that hold each `fork`; none if the sandbox is behind a gate already.
        #[serde(serialize_with = "bytes")]
        gate: &'a [u8],
        /// Those that forbid all else.
        #[serde(serialize_with = "bytes")]
        filter: &'a [u8],
        /// The recording CPU's tables for `rcpps` and `rsqrtps`; empty if the host's will do.
        #[serde(serialize_with = "bytes")]
        estimates: &'a [u8],
        /// Whether the x87's transcendentals have events.
        logs_transcendentals: bool,
    },
    /// Answers a need: with events (none at the end), with bytes, or with an attached file.
    Supply(#[serde(serialize_with = "bytes")] &'a [u8]),
    /// Replays, and ends with [`Reply::Halted`].
    Run(Goal),
    /// Copies the sandbox. The copy serves the attached channel, and answers [`Reply::Forked`] there.
    Fork,
    /// Starts one more thread, if it can. A run with no goal then replays stretches side by side.
    AddWorker,
    /// Drops the events that are left: the next ones are another stream's.
    ChangeStream,
    /// The same, and drops all memory too: the next events are a checkpoint's.
    Clear,
    /// The state is that after this many events of the stream, and the next ones follow those. Answers
    /// with [`Reply::Halted`].
    Resume(u64),
    /// Reads as much of a range as is mapped from its start, up to 1 MiB.
    ReadMemory(Range<GuestAddr>),
    /// Lists all memory that the pinball may lack.
    Unwritten,
    /// Lists the tasks.
    Threads,
    /// Reads a task's vector registers.
    Vectors(Task),
    /// Lists the mappings.
    Mappings,
    /// Chooses what a run reports.
    Observe(Observation),
    /// Replaces the breakpoints. The first `ignored` hits do not stop.
    Breakpoints {
        /// Where.
        addresses: Vec<GuestAddr>,
        /// How many hits to pass.
        ignored: u64,
    },
    /// Replaces the addresses at which a run sends [`Reply::Probe`] and goes on.
    Probes(Vec<GuestAddr>),
    /// Replaces the conditions. A breakpoint or a probe that has any counts only if one may hold.
    Conditions(Vec<(GuestAddr, Vec<condition::Condition>)>),
    /// Replaces the watchpoints.
    Watchpoints(Vec<Watchpoint>),
    /// Takes the block counts.
    TakeCounts,
    /// Lists the address that each block number stands for.
    BlockNames,
    /// Makes runs do so by themselves as a process passes each of these counts, which must rise.
    SliceEnds(u32, Vec<Count>),
    /// Takes how often each instruction has run.
    TakeRuns,
    /// Takes what the models have counted.
    TakeReuse,
    /// Sends the trace with the runs of all blocks so far, and then [`Reply::Done`].
    Tally,
    /// Notes from here on which memory is used.
    TrackTouches,
    /// Lists it.
    Touches,
    /// Takes its translations from the attached file, with the tags that another sandbox has found.
    AdoptTranslations(Provenance, Vec<PageTag>),
    /// Lists the tags that it has found for those.
    Tags,
    /// Writes its translations to the attached file; answers with their size, or 0.
    SaveTranslations,
    /// Translates the code at `rip` anew.
    Translation,
    /// Leaves the recording behind. The sandbox cannot replay afterwards.
    Divert(#[serde(borrow)] Diversion<'a>),
}

/// What a debugger does to a throw-away copy of the sandbox, in order to call a function.
#[derive(Debug, Serialize, Deserialize)]
pub enum Diversion<'a> {
    /// Makes any use of these pages fault.
    Withhold(Vec<Range<GuestAddr>>),
    /// Maps zeros with all rights, if the range is free.
    Map(Range<GuestAddr>),
    /// Sets one of a task's general registers.
    SetRegister(Task, Assignment),
    /// Sets one of its `xmm0` to `xmm15`.
    SetXmm(Task, u8, [u8; 16]),
    /// Writes memory, whatever its protection. Answers with [`Reply::Done`] only if that worked.
    Write(GuestAddr, #[serde(serialize_with = "bytes")] &'a [u8]),
    /// Runs a task alone for about this many instructions, or for just one. Ends with [`Reply::Halted`].
    Run(Task, u64),
}

/// Where a run stops, besides at what always stops it (see [`Reason`]).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goal {
    /// At the first moment that this process is current with at least this count.
    pub count: Option<(u32, Count)>,
    /// As soon as this many events of the stream have been applied.
    pub events: Option<u64>,
    /// When this task has completed one instruction.
    pub step: Option<Task>,
    /// A breakpoint at the current instruction does not stop the run before it has begun.
    pub passes_breakpoint: bool,
    /// After code is mapped.
    pub code: bool,
    /// At a signal, before its handler or the end of the process.
    pub signals: bool,
    /// Before each system call completes. `passes_breakpoint` passes this too.
    pub syscalls: bool,
    /// After each output has been sent.
    pub outputs: bool,
}

/// What a run reports on its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    /// What is kept of the blocks that run.
    pub blocks: Blocks,
    /// The trace has each call, return and jump out of a function.
    pub transfers: bool,
    /// Each event is sent, just before it is applied.
    pub events: bool,
    /// A [`Reply::Sample`] is sent at even intervals of the time that translated code takes.
    pub samples: bool,
    /// Only this process is counted. A trace has all tasks, and the events tell them apart.
    pub process: Option<u32>,
    /// Only this thread is.
    pub thread: Option<u32>,
}

/// From the sandbox. The caller trusts none of it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply<'a> {
    /// Asks for the next events.
    NeedEvents,
    /// Asks for a file with an object's contents.
    NeedObject(ObjectId),
    /// Asks for up to 1 MiB from the page store.
    NeedBytes(Source, u32),
    /// Asks for the bounds of the functions that reach into a page, as rising little-endian words.
    NeedFunctions(GuestAddr),
    /// Asks for the memory that a region lacks at its start, as an encoded list of ranges.
    NeedLeftOut,
    /// An output has been made again.
    Output(Output, #[serde(serialize_with = "bytes")] &'a [u8]),
    /// This many words of the trace follow the message, little-endian. They are whole records.
    Trace(u32),
    /// An encoded event, after the trace that leads to it.
    Event(Moment, #[serde(serialize_with = "bytes")] &'a [u8]),
    /// A task is about to run a probed instruction.
    Probe(Task, Count, Registers),
    /// The timer of a profile has fired.
    Sample(Task, Sample),
    /// With events: the name of a task that is about to die, followed by zeros.
    LastName(Task, [u8; 16]),
    /// A long run has come to this count of this process.
    Progress(u32, Count),
    /// The request is done.
    Done,
    /// The run has ended.
    Halted(Halt),
    /// The id of the new process.
    Forked(i32),
    /// Answers [`Request::ReadMemory`] with the bytes, and those parts that the pinball may lack.
    Memory(#[serde(serialize_with = "bytes")] &'a [u8], Vec<(Range<GuestAddr>, Content)>),
    /// Answers [`Request::Unwritten`].
    Unwritten(Vec<(Range<GuestAddr>, Content)>),
    /// Answers [`Request::Threads`].
    Threads(Vec<Thread>),
    /// Answers [`Request::Vectors`].
    Vectors(#[serde(borrow)] Vectors<'a>),
    /// Answers [`Request::Mappings`].
    Mappings(Vec<Mapping>),
    /// The count at a slice's end, and its instructions by block number: see [`pack_count`].
    Counts(Count, #[serde(serialize_with = "bytes")] &'a [u8]),
    /// Answers [`Request::BlockNames`].
    BlockNames(Vec<GuestAddr>),
    /// Answers [`Request::TakeRuns`].
    Runs(Vec<(Span, u64)>),
    /// Answers [`Request::TakeReuse`].
    Reuse(Reuse),
    /// Answers [`Request::Touches`].
    Touches(Touches),
    /// Answers [`Request::Tags`].
    Tags(Vec<PageTag>),
    /// Answers [`Request::SaveTranslations`].
    Saved(u64),
    /// Answers [`Request::Translation`]; `None` if no code can be fetched there.
    Translation(Option<Translation>),
    /// The sandbox cannot go on.
    Failed(&'a str),
}

/// One write of the guest to its stdout or stderr. Its bytes may come in several parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// Whose.
    pub process: u32,
    /// The count of that process just before the write.
    pub count: Count,
    /// Its place among the outputs of all processes.
    pub sequence: u64,
    /// Where to.
    pub stream: Standard,
}

/// What memory holds that is not anonymous, and that no event has written since it was mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// An object from this offset on, with zeros where the page store lacks it.
    Object(Source),
    /// Zeros in place of a data file or shared memory, whose contents come with later events.
    File,
    /// Anything but what the program had there: the pinball is a region, and never uses it.
    LeftOut,
}

/// Where a replay stands before an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    /// The current task.
    pub task: Task,
    /// The count of its process.
    pub count: Count,
    /// The address of its next instruction.
    pub rip: GuestAddr,
}

/// Where a run has ended, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Halt {
    /// Why.
    pub reason: Reason,
    /// The current task.
    pub task: Task,
    /// The count of its process.
    pub count: Count,
    /// Its registers.
    pub registers: Registers,
    /// How many events of the stream have been applied.
    pub events: u64,
    /// How many of the next event's `ran` instructions have run.
    pub ran: u64,
    /// How many hits of the breakpoints are still to be passed.
    pub ignored: u64,
    /// The digest so far.
    pub chain: u64,
    /// The state components that the guest was shown.
    pub components: u64,
    /// The bytes of translated code; 0 if it has nothing new for another process.
    pub translated: u64,
}

/// Why a run has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The goal's count or step.
    Reached,
    /// The task stands at a breakpoint.
    Breakpoint,
    /// The last instruction used this watched address.
    Watch(GuestAddr),
    /// Code was mapped.
    Code,
    /// This signal arrives.
    Signal(u8),
    /// The task stands at this system call, whose effects on memory have been applied.
    Syscall(u64),
    /// An output has been sent. The system call that made it has yet to complete.
    Output,
    /// In a diversion: the next instruction raises this signal, for this address.
    Fault(u8, GuestAddr),
    /// In a diversion: the debugger asked.
    Interrupted,
    /// This process starts from the present state.
    Forked(u32),
    /// This `vfork` child has left the stream. If it has one of its own, that can start.
    LeftStream(u32),
    /// The next event replaces the program with the one at this path.
    Replacing(Vec<u8>),
    /// The program has been replaced, and nothing is mapped yet.
    Replaced,
    /// A process has ended. If it is the stream's own, so has the stream.
    Ended(u32, Ending),
    /// There is no further event.
    OutOfEvents,
    /// The replay differs from the recording.
    Diverged(Difference),
}

/// What a replay found, against what was recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// The thing compared.
    pub subject: String,
    /// The recording's value.
    pub expected: String,
    /// The replay's.
    pub actual: String,
}

/// About where a task was when the timer of a profile fired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// The instruction, or one shortly before it.
    pub address: GuestAddr,
    /// About the count there, if that is known.
    pub count: Option<Count>,
    /// The kernel was serving a page fault of that instruction.
    pub is_in_fault: bool,
}

/// A live task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// Which.
    pub task: Task,
    /// The kernel's id for it.
    pub tid: u32,
    /// Its name, followed by zeros; all zeros if the pinball does not show it.
    pub name: [u8; 16],
    /// The count of its process.
    pub count: Count,
    /// Its registers.
    pub registers: Registers,
}

/// A mapped range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    /// Where.
    pub range: Span,
    /// The guest's rights.
    pub protection: u8,
    /// What it was mapped from.
    pub source: Option<Source>,
    /// A path or a label.
    pub name: Vec<u8>,
}

/// The memory that has been used since [`Request::TrackTouches`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touches {
    /// Pages of the state at that moment, by the addresses that they had then.
    pub pages: Vec<Span>,
    /// Parts of objects that were mapped, or gone back to, afterwards.
    pub objects: Vec<(ObjectId, Span)>,
}
