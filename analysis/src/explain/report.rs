//! What `explain` has found. All text in it is the guest's own, and not yet escaped.

use pinball_format::Exit;
use pinball_format::event::Standard;
use pinball_replayer::Error;
use serde::{Serialize, Serializer};

use super::past::Past;
use crate::callers::CallStack;
use crate::futex::Awaited;

#[derive(Serialize)]
pub struct Explanation {
    pub process: u32,
    pub command: Vec<String>,
    pub exit: Option<Exit>,
    pub cause: Cause,
    #[serde(flatten)]
    pub end: Moment,
    /// The fault that ended it, or whose handler did.
    pub fault: Option<Fault>,
    /// Those of the last lines that went to stderr.
    pub message: Option<String>,
    pub output: Vec<Line>,
    pub failed_calls: Vec<FailedCall>,
    pub threads: Vec<Thread>,
    /// Threads that each wait for the next, and the last for the first.
    pub cycle: Vec<u32>,
    #[serde(flatten)]
    pub found: Findings,
    /// The other processes that a timeout killed.
    pub also_alive: Vec<Relative>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Fault,
    Abort,
    Deadlock,
    Timeout,
    Signal,
    Exit,
}

/// Where a thread stood just before an instruction.
#[derive(Clone, Serialize)]
pub struct Moment {
    pub count: u64,
    pub thread: u32,
    pub stack: CallStack,
    /// The command that opens it.
    pub debug: String,
}

#[derive(Serialize)]
pub struct Fault {
    pub signal: u8,
    pub what: String,
    /// The one that could not be used.
    pub address: Option<Address>,
    pub is_stack_overflow: bool,
    #[serde(flatten)]
    pub at: Moment,
}

/// In JSON, a string in hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(pub u64);

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// The step at which the trouble began. It is in the trail too.
    pub origin: Option<Step>,
    /// What led to the failure.
    pub trail: Vec<Step>,
    /// What was looked for and not found.
    pub unknown: Vec<String>,
}

impl Findings {
    pub fn add_origin(&mut self, step: Step) {
        self.trail.push(step.clone());
        self.origin = Some(step);
    }
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub kind: Role,
    pub what: String,
    #[serde(flatten)]
    pub at: Moment,
}

/// What happened at a step.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Store,
    Load,
    Branch,
    Computation,
    Syscall,
    Allocation,
    Free,
    Unmap,
    Wake,
    Panic,
    Message,
}

#[derive(Serialize)]
pub struct Line {
    #[serde(serialize_with = "stream_name")]
    pub stream: Standard,
    pub text: String,
}

fn stream_name<S: Serializer>(stream: &Standard, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(if *stream == Standard::Out { "stdout" } else { "stderr" })
}

#[derive(Clone, Serialize)]
pub struct FailedCall {
    pub count: u64,
    pub thread: u32,
    pub name: &'static str,
    pub path: Option<String>,
    pub errno: i32,
    pub error: String,
}

#[derive(Serialize)]
pub struct Thread {
    pub index: u32,
    pub tid: u32,
    pub name: String,
    pub stack: CallStack,
    /// The system call that it stands at.
    pub syscall: Option<&'static str>,
    pub waits_for: Option<Wait>,
    #[serde(rename = "loop")]
    pub spins_in: Option<Loop>,
    #[serde(skip)]
    pub arguments: [u64; 6],
}

impl Thread {
    /// Those that are alive where `past` stands.
    pub fn all(past: &mut Past) -> Result<Vec<Self>, Error> {
        let mut all = Vec::new();
        for live in past.threads()? {
            let name = live.name.split(|&byte| byte == 0).next().unwrap_or_default();
            let call = past.syscall_at(&live.registers)?;
            all.push(Self {
                index: live.task.thread,
                tid: live.tid,
                name: String::from_utf8_lossy(name).into(),
                stack: past.stack(&live.registers)?,
                syscall: call.map(|it| it.0),
                arguments: call.map_or([0; 6], |it| it.1),
                waits_for: None,
                spins_in: None,
            });
        }
        Ok(all)
    }
}

#[derive(Serialize)]
pub struct Wait {
    pub kind: Awaited,
    pub address: Address,
    /// The variable there.
    pub name: Option<String>,
    /// The one that holds the lock, or whose end is awaited.
    pub thread: Option<u32>,
    /// Where that thread took the lock.
    pub taken: Option<Moment>,
}

/// The loop that a thread was in at its end.
#[derive(Serialize)]
pub struct Loop {
    pub function: String,
    pub file: Option<String>,
    /// The first and the last.
    pub lines: Option<(u32, u32)>,
    /// Those of its latest round.
    pub instructions: u64,
    /// Its rounds change memory outside the frames of the stack.
    pub writes: bool,
    /// What it reads there, if that is only a few places.
    pub reads: Vec<String>,
}

#[derive(Serialize)]
pub struct Relative {
    pub process: u32,
    pub command: Vec<String>,
}
