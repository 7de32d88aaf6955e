//! Events: all that a replay needs besides the guest's own instructions.
//!
//! A stream holds the events of one address space. Each applies to the *current task*. The effects
//! of a system call come first, and the [`Kind::Syscall`] that completes it last, so "at count N" is
//! the first moment, after [`Kind::Ready`], at which the count is N.
//!
//! The order of fields and variants is the format: add variants at the end, and change nothing.

pub use pinball_guest::PAGE;
pub use pinball_guest::registers::NAMES as REGISTER_NAMES;
use pinball_guest::registers::{RAX, RIP, RSP};
use pinball_guest::{GuestAddr, GuestRange};
use serde::{Deserialize, Serialize};

/// The words by which a note on [`Topic::Native`] says that a process left the recording, so that
/// its output is missing.
pub const RAN_NATIVELY: &str = "ran natively";

/// The most bytes that one event carries. Longer writes are split.
pub const MAX_EVENT_DATA: usize = 256 << 10;

/// One entry of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event<'a> {
    /// Instructions that the current task runs by itself between the previous event and this one.
    pub ran: u64,
    /// The task then stands before an instruction that only an event can complete (see
    /// [`Kind::completes_instruction`]), so a replay need not watch the count on its way there.
    pub at_call: bool,
    /// The stream's [`Chain`](crate::digest::Chain), once this event is added to it.
    pub digest: Option<u64>,
    /// What happens.
    #[serde(borrow)]
    pub kind: Kind<'a>,
}

/// What an event does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind<'a> {
    /// Opens a stream, and makes its first task current.
    Start(Start),
    /// The start state is whole.
    Ready,
    /// The process becomes another program: all memory and all other tasks vanish, and the
    /// vector registers take their first values.
    Exec {
        /// The program's file.
        #[serde(serialize_with = "bytes")]
        path: &'a [u8],
        /// Its arguments, each followed by a zero byte; cut short at [`MAX_EVENT_DATA`].
        #[serde(serialize_with = "bytes")]
        command: &'a [u8],
    },
    /// Creates a task with the current task's vector registers. One of another process is a
    /// `vfork` child: it lives in this stream, and its count starts at `count`.
    Birth {
        /// The new task.
        task: Task,
        /// The kernel's id for it.
        tid: u32,
        /// The count of the task's process, if that process is new to the stream.
        count: u64,
        /// Its first registers.
        registers: Registers,
    },
    /// Makes another task current.
    Switch(Task),
    /// A task leaves the stream: a thread has exited, or a `vfork` child has exited, was killed or
    /// has executed a program. In the last case, its process goes on in a stream of its own.
    Death(Task),
    /// A process starts from a copy of this address space and of the current task.
    Fork {
        /// The child's number.
        process: u32,
    },
    /// The `fork` that was to make this process failed. It never existed.
    Unborn {
        /// The number in the [`Kind::Fork`].
        process: u32,
    },
    /// The current task's process ends, with all its threads.
    End(Ending),
    /// Sets all of the current task's general registers.
    Registers(Registers),
    /// Sets one of them.
    Register(Assignment),
    /// Sets the x87, vector and mask registers.
    Vectors(#[serde(borrow)] Vectors<'a>),
    /// Replaces whatever was in a range with a private mapping.
    Map {
        /// Where.
        range: Span,
        /// `PROT_READ`, `PROT_WRITE` and `PROT_EXEC` bits.
        protection: u8,
        /// The first contents; zeros if `None`. So are parts of an object that were not stored.
        source: Option<Source>,
        /// A path, or a label such as `[stack]`; may be empty.
        #[serde(serialize_with = "bytes")]
        name: &'a [u8],
    },
    /// Removes a range, which may have holes.
    Unmap(Span),
    /// Changes the protection of a mapped range.
    Protect {
        /// Where.
        range: Span,
        /// As in [`Kind::Map`].
        protection: u8,
    },
    /// Moves a mapped range with its contents, replacing whatever was at the destination.
    Move {
        /// From where.
        range: Span,
        /// To where.
        to: u64,
    },
    /// Gives a mapped range back the contents that it was mapped with.
    Discard(Span),
    /// Writes to mapped memory, whatever its protection.
    Write {
        /// Where.
        address: u64,
        /// What.
        #[serde(serialize_with = "bytes")]
        data: &'a [u8],
    },
    /// As [`Kind::Write`], with bytes from the page store.
    Load {
        /// Where. It need not be whole pages.
        range: Span,
        /// What.
        source: Source,
    },
    /// Completes the `syscall` instruction that the current task stands at. Counts 1.
    Syscall(#[serde(borrow)] Syscall<'a>),
    /// Completes an instruction whose result cannot be repeated, such as `rdtsc`. Counts 1.
    Instruction {
        /// Its mnemonic.
        name: &'a str,
        /// Its length, by which `rip` advances before the results are assigned.
        length: u8,
        /// The registers that it changed.
        results: [Option<Assignment>; 4],
    },
    /// The `rep` instruction that the task stands at does some of its work and is then
    /// interrupted by a fault. Counts 0.
    PartialRepeat {
        /// What `rcx` has come down to.
        remaining: u64,
    },
    /// A signal reaches the current task. Its frame and its handler's registers, or the end of the
    /// process, follow as events of their own.
    Signal {
        /// Its number.
        number: u8,
        /// `si_code`.
        code: i32,
        /// `si_addr`, if the task's own instruction raised it.
        fault: Option<u64>,
    },
    /// The task is about to write to the recording's stdout or stderr. If the task has no
    /// [`Kind::Written`] afterwards, all of the bytes are taken to have been written.
    Output {
        /// Orders the outputs of all processes. It rises, but may have gaps.
        sequence: u64,
        /// Where to.
        stream: Standard,
        /// What.
        #[serde(borrow)]
        data: OutputData<'a>,
    },
    /// How many bytes of the current task's last [`Kind::Output`] went out.
    Written(u64),
    /// Does nothing but mark how far the task has come.
    Progress,
    /// Something that the user should know about the recording.
    Note {
        /// What sort of thing.
        topic: Topic,
        /// The details.
        text: &'a str,
    },
    /// The digest goes on from this value: a region joins two streams here.
    Chain(u64),
    /// The task stands at a system call that has not returned. It is logged only where the call's own
    /// event cannot come next: before a [`Kind::Switch`], and at the end of a stream.
    Waiting(Waiting),
    /// As [`Kind::Progress`]. The state here may be stored as a [checkpoint](crate::checkpoint).
    Checkpoint,
    /// Gives a task of a start state its name. Later names are read from the calls that set them.
    Name {
        /// Which.
        task: Task,
        /// At most 15 bytes count.
        #[serde(serialize_with = "bytes")]
        name: &'a [u8],
    },
    /// Follows the [`Kind::Start`] of a *root*: a process whose birth a replay does not pass through.
    /// If it is forked, its parent's state is made by its [prologue](ObjectId::of_prologue).
    Origin {
        /// The process that made it.
        parent: Option<u32>,
        /// As in [`Kind::Exec`]; empty if it is the pinball's.
        #[serde(serialize_with = "bytes")]
        command: &'a [u8],
    },
    /// A root's prologue has mapped this range at some time.
    Inherited(Span),
    /// Completes a transcendental instruction of the x87, whose last bits differ between CPUs. Counts 1.
    Transcendental {
        /// Its length, by which `rip` advances.
        length: u8,
        /// The status word after it. The top of the stack in there says whether it pushed or popped.
        fsw: u16,
        /// The abridged tag word.
        ftw: u8,
        /// `st0`, and `st1` if it has two results: 10 bytes each.
        #[serde(serialize_with = "bytes")]
        results: &'a [u8],
    },
    /// The current task begins a *stretch*: instructions that ran beside all that comes before the task's
    /// next [`Kind::Commit`], and do not conflict with it. So a replay may run them from here on.
    Stretch,
    /// Its `ran` is the task's stretch.
    Commit {
        /// The status flags. Those that no instruction will read may differ from a replay's.
        flags: u16,
    },
    /// As [`Kind::Switch`], but the registers do not join the digest: the recorder may not know them.
    UncheckedSwitch(Task),
    /// The current task has needed memory that another lane held. It is only for people to read.
    Handover {
        /// The memory.
        address: u64,
        /// The instruction.
        code: u64,
    },
    /// As [`Kind::Write`], with bytes that the guest has elsewhere: it has written them to a mapped file.
    Copy {
        /// Where they go. It has at most [`MAX_EVENT_DATA`] bytes.
        range: Span,
        /// Where they are.
        from: u64,
    },
}

impl Kind<'_> {
    /// The addresses to which it gives new contents.
    pub fn changed_range(&self) -> Option<core::ops::Range<u64>> {
        let span = match *self {
            Self::Write { address, data } => Span { start: address, length: data.len() as u64 },
            Self::Move { range, to } => Span { start: to, ..range },
            Self::Load { range, .. }
            | Self::Copy { range, .. }
            | Self::Map { range, .. }
            | Self::Discard(range) => range,
            _ => return None,
        };
        Some(span.range())
    }

    /// The task that a switch of either kind makes current.
    #[inline]
    pub fn switches_to(&self) -> Option<Task> {
        match *self {
            Self::Switch(task) | Self::UncheckedSwitch(task) => Some(task),
            _ => None,
        }
    }

    /// Whether the event stands for one instruction, which adds 1 to the count after `ran`.
    pub fn completes_instruction(&self) -> bool {
        matches!(self, Self::Syscall(_) | Self::Instruction { .. } | Self::Transcendental { .. })
    }

    /// Whether the current task's registers, as they are before the event, join the digest. For
    /// an output from memory, its bytes join after them.
    pub fn is_checked(&self) -> bool {
        self.completes_instruction()
            || matches!(
                self,
                Self::Switch(_)
                    | Self::End(_)
                    | Self::Signal { .. }
                    | Self::Output { .. }
                    | Self::Progress
                    | Self::Checkpoint
            )
    }
}

/// A thread of a process. Both are numbered from 0 in the order of their birth.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Task {
    /// The process's number in the pinball.
    pub process: u32,
    /// The thread's number in the process.
    pub thread: u32,
}

/// How a stream begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// The first task.
    pub task: Task,
    /// The kernel's id for it.
    pub tid: u32,
    /// The count of its process.
    pub count: u64,
    /// Memory and registers are those of the parent at its [`Kind::Fork`]; otherwise there are none.
    pub forked: bool,
    /// The first value of the digest.
    pub chain: u64,
    /// The state components that the guest was shown, as bits of `XCR0`.
    pub components: u64,
}

/// How a process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
    /// It went on, unrecorded: a region ends here, or it executed a program that runs natively.
    Unrecorded,
}

/// A range of guest addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// Its first address.
    pub start: u64,
    /// Its size in bytes.
    pub length: u64,
}

impl Span {
    /// The same addresses as a range, cut short where they would wrap round.
    pub fn range(self) -> core::ops::Range<u64> {
        self.start..self.start.saturating_add(self.length)
    }

    /// [`Self::range`] as guest addresses.
    pub fn addresses(self) -> core::ops::Range<GuestAddr> {
        GuestAddr(self.start).span(self.length)
    }
}

impl From<core::ops::Range<GuestAddr>> for Span {
    fn from(range: core::ops::Range<GuestAddr>) -> Self {
        range.raw().into()
    }
}

impl From<core::ops::Range<u64>> for Span {
    fn from(range: core::ops::Range<u64>) -> Self {
        Self { start: range.start, length: range.end.saturating_sub(range.start) }
    }
}

/// Names a file or a run of pages in the page store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u128);

impl ObjectId {
    /// The name for an object that is known by these bytes: its contents, or its file's identity.
    pub fn of(bytes: &[u8]) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(bytes))
    }

    /// The object whose pieces are the events that lead up to the fork of a root.
    pub fn of_prologue(process: u32) -> Self {
        Self::of(alloc::format!("prologue {process}").as_bytes())
    }
}

/// A place in the page store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Which object.
    pub object: ObjectId,
    /// How far into it.
    pub offset: u64,
}

/// A task's general registers, in the order of [`REGISTER_NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registers(pub [u64; 20]);

impl Registers {
    /// The address of the next instruction.
    pub fn pc(&self) -> GuestAddr {
        GuestAddr(self.0[RIP])
    }

    /// The top of the stack.
    pub fn sp(&self) -> GuestAddr {
        GuestAddr(self.0[RSP])
    }
}

/// A new value for one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// An index into [`REGISTER_NAMES`].
    pub register: u8,
    /// The value.
    pub value: u64,
}

/// A task's x87, vector and mask registers. A slice may be cut short: the rest is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vectors<'a> {
    /// The x87 control word.
    pub fcw: u16,
    /// The x87 status word.
    pub fsw: u16,
    /// The abridged x87 tag word: one bit for each register in use.
    pub ftw: u8,
    /// The SSE control and status register.
    pub mxcsr: u32,
    /// `st0` to `st7`: 16 bytes each, of which 10 count.
    #[serde(serialize_with = "bytes")]
    pub x87: &'a [u8],
    /// `xmm0` to `xmm15`: 16 bytes each.
    #[serde(serialize_with = "bytes")]
    pub xmm: &'a [u8],
    /// The upper halves of `ymm0` to `ymm15`: 16 bytes each.
    #[serde(serialize_with = "bytes")]
    pub ymm_high: &'a [u8],
    /// `k0` to `k7`: 8 bytes each.
    #[serde(serialize_with = "bytes")]
    pub masks: &'a [u8],
    /// The upper halves of `zmm0` to `zmm15`: 32 bytes each.
    #[serde(serialize_with = "bytes")]
    pub zmm_high: &'a [u8],
    /// `zmm16` to `zmm31`: 64 bytes each.
    #[serde(serialize_with = "bytes")]
    pub zmm_extra: &'a [u8],
}

/// A system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Syscall<'a> {
    /// `rax` before the call.
    pub number: u64,
    /// How many of `arguments` are known. A replay compares those, and the rest are 0.
    pub arity: u8,
    /// `rdi`, `rsi`, `rdx`, `r10`, `r8` and `r9` before the call.
    pub arguments: [u64; 6],
    /// The path that it was given, if any; only for people to read.
    #[serde(serialize_with = "bytes")]
    pub path: &'a [u8],
    /// How it ended.
    pub outcome: Outcome,
}

/// A system call that a task has arrived at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    /// `rax`.
    pub number: u64,
    /// `rdi`, `rsi`, `rdx`, `r10`, `r8` and `r9`, whether or not the call uses them.
    pub arguments: [u64; 6],
}

impl Waiting {
    /// The call that a task with these registers stands at.
    #[inline]
    pub fn of(registers: &pinball_guest::Registers) -> Self {
        Self { number: registers.general[RAX], arguments: registers.syscall_arguments() }
    }
}

/// What a system call leaves in the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// `rip` passes the instruction, `rcx` becomes `rip`, and `rax` and `r11` take these values.
    Returned {
        /// The result, or an error number negated.
        result: i64,
        /// The flags, as the CPU copied them.
        r11: u64,
    },
    /// A signal interrupted it, and it will run again: as `Returned`, but `rip` and `rax` stay.
    Restarted {
        /// The flags, as the CPU copied them.
        r11: u64,
    },
    /// The events just before this one have set every register that changes (`execve`,
    /// `rt_sigreturn`), so a replay compares neither the number nor the arguments.
    Replaced,
    /// The task never runs again: only `rip` changes, and passes the instruction.
    Exited,
}

/// One of the two streams that `record` was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standard {
    /// Standard output.
    Out,
    /// Standard error.
    Error,
}

/// Where the bytes of an output are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputData<'a> {
    /// In one range of guest memory.
    Memory(Span),
    /// In several: pairs of a start and a length, each 8 bytes, little-endian.
    Scattered(#[serde(serialize_with = "bytes")] &'a [u8]),
    /// Here, since they never passed through guest memory.
    Inline(#[serde(serialize_with = "bytes")] &'a [u8]),
}

/// What a note is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// The guest asked for something that cannot be recorded, and was told no.
    Denied,
    /// A program ran natively, so what it did is not in the pinball.
    Native,
    /// An instruction ran whose result differs between CPU vendors, and was not kept, as in format 1.
    /// The text is its mnemonic.
    VendorSpecific,
    /// Something happened that could not be logged, so the pinball is not complete.
    Lost,
    /// Recording was slow, for a reason that the user may be able to remove.
    Slow,
}

/// For `#[serde(serialize_with)]`: writes a slice in one piece, where serde would go byte by byte.
#[inline]
pub fn bytes<S: serde::Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}
