//! What the image learns when it is put into a process that is already running.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::GuestAddr;
use serde::{Deserialize, Serialize};

use crate::{Handoff, Identity};

/// The process as it was found. All its threads are stopped, with every signal blocked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// Its descriptors and limits are the image's to fill in.
    pub handoff: Handoff,
    /// A socket that brings the supervisor's socket, the control file and the detach pipe, and then
    /// the file of each [`Contents::Program`].
    pub channel: i32,
    /// Where the engine's low area starts.
    pub low: u64,
    /// The kernel's `AT_HWCAP2`.
    pub capabilities: u64,
    /// See [`Stubs`].
    pub stubs: Stubs,
    /// In ascending order.
    pub regions: Vec<Region>,
    /// The main thread comes first.
    pub threads: Vec<Thread>,
}

/// The code that has been put into the padding of the vDSO.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stubs {
    /// The part of the vDSO that cannot be recorded. Its code reads memory that the kernel changes.
    pub vdso: Range<GuestAddr>,
    /// A thread's way out: a last system call of ours, and then what [`Resume`] in `ebx` says.
    pub exit: GuestAddr,
    /// The `syscall` instruction of [`Resume::AfterCall`].
    pub wait: GuestAddr,
    /// The start of a [`Continuation`](crate::transfer::Continuation).
    pub transfer: GuestAddr,
    /// Each function of the vDSO, and the stub that does its work by a system call.
    pub redirects: Vec<(GuestAddr, GuestAddr)>,
}

/// How a thread gets back to the guest's code, from the context of a signal frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resume {
    /// By `rt_sigreturn`. The context is on top of the stack; in the other cases, seven words are.
    Sigreturn,
    /// The same, after the guest's call, whose number and arguments are those words. So its timeout
    /// can be shorter than the guest's registers say.
    AfterCall,
    /// By `iretq`, whose frame starts at the context's `rsp`. So the kernel keeps the deadline that
    /// `restart_syscall` needs.
    Iret,
}

/// One of the kernel's mappings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    /// Where.
    pub range: Range<u64>,
    /// As for `mmap`.
    pub protection: u8,
    /// A path or a label.
    pub name: Vec<u8>,
    /// Its file, and the offset there.
    pub file: (Identity, u64),
    /// See [`Contents`].
    pub contents: Contents,
    /// The pages of private memory that have been written.
    pub written: Vec<Range<u64>>,
    /// `fork` drops it.
    pub is_dropped: bool,
    /// `fork` wipes it.
    pub is_wiped: bool,
}

/// What a mapping holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// Private memory with no file.
    Anonymous,
    /// The main stack, which the kernel extends when it is used.
    Stack,
    /// The vDSO.
    Vdso,
    /// What the vDSO reads.
    Clocks,
    /// A program or library.
    Program,
    /// Any other private mapping of a file.
    Data,
    /// A shared mapping that cannot be written through, of a file that has no dirty page.
    CleanShared,
    /// Any other shared mapping.
    Shared,
}

/// A thread, which stands before the call that it was blocked in, if any.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Thread {
    /// The kernel's id for it.
    pub tid: u32,
    /// Its general registers, in the engine's order.
    pub registers: [u64; 20],
    /// `xmm0` to `xmm15`. Its other vector state stays in the CPU.
    pub xmm: [u128; 16],
    /// Its signal mask.
    pub mask: u64,
    /// Its restartable sequences.
    pub rseq: Option<Rseq>,
    /// What a signal's handler does to that call.
    pub interrupted: Option<Restart>,
}

/// A registration of restartable sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rseq {
    /// The thread's area.
    pub area: u64,
    /// Its size.
    pub size: u32,
    /// The word before each abort handler.
    pub signature: u32,
}

impl Rseq {
    /// Where a thread at `rip` goes on after it has been preempted. `read` gives a word of memory.
    pub fn after_preemption(&self, rip: u64, mut read: impl FnMut(u64) -> Option<u64>) -> u64 {
        let section = read(self.area + 8).filter(|&section| section != 0);
        match [8, 16, 24].map(|at| read(section?.wrapping_add(at))) {
            [Some(start), Some(length), Some(abort)] if rip.wrapping_sub(start) < length => abort,
            _ => rip,
        }
    }
}

/// Whether an interrupted call goes on after a signal's handler has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restart {
    /// If the handler has `SA_RESTART`.
    IfAsked,
    /// It fails with `EINTR`.
    Never,
}
