//! Tools: ordinary Rust that watches a replay from outside its sandbox.

mod block;
mod decode;
mod feed;
mod guest;
mod probes;
mod run;

use std::ops::Range;

pub use self::block::{Access, Block, Code};
pub use self::guest::{Guest, Symbol};
pub use self::run::{run, run_with_symbols};

/// Watches one process of a replay. It cannot disturb the guest, and is called in recorded order.
///
/// Every method but [`wants`](Self::wants) does nothing unless you write it.
#[allow(unused_variables)]
pub trait Tool {
    /// Asked once, before the replay. The replay pays only for what is wanted.
    fn wants(&self) -> Wants;

    /// With [`Wants::blocks`] or [`Wants::counts`]: code that may run from now on. Work out here whatever is the same
    /// on every run, and keep it under [`Code::id`].
    fn code(&mut self, code: &Code, guest: &Guest) {}

    /// With [`Wants::blocks`]: instructions have run. Each that counts is in exactly one block.
    fn block(&mut self, block: &Block) {}

    /// With [`Wants::counts`]: the first `instructions` of a code have run so many more `times`.
    /// This comes late and in no order, but before the `id` is given out again.
    fn ran(&mut self, id: usize, instructions: usize, times: u64) {}

    /// With [`Wants::calls`]: a `call` has completed.
    fn call(&mut self, call: &Transfer, guest: &Guest) {}

    /// With [`Wants::calls`]: a `ret` has completed. It need not match any call.
    fn ret(&mut self, ret: &Transfer, guest: &Guest) {}

    /// With [`Wants::calls`]: the thread may have come to another function in any other way, such
    /// as a tail call, an exception, a signal or its own start.
    fn jump(&mut self, jump: &Transfer, guest: &Guest) {}

    /// Memory has become executable, so an address may now belong to another function.
    fn code_mapped(&mut self) {}

    /// Something other than an instruction writes or maps this memory: a system call that is about
    /// to complete, a signal's delivery, a file or another process.
    fn memory_changed(&mut self, range: Range<u64>) {}

    /// A function of [`Wants::probes`] or [`Wants::stops`] is about to run.
    fn enter(&mut self, probe: &Probe, guest: &mut Guest) {}

    /// It has returned `result` in `rax`. For [`Wants::probes`] this needs [`Wants::calls`].
    /// A function that is left by `longjmp` or an exception does not return.
    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {}

    /// A system call completes. Its instruction is counted afterwards.
    fn syscall(&mut self, call: &Syscall, guest: &Guest) {}

    /// Just before [`signal`](Self::signal): the thread was about to run the instruction at `address`.
    fn interrupted(&mut self, thread: u32, address: u64) {}

    /// A signal reaches the current thread. Its handler, if it has one, runs next.
    fn signal(&mut self, number: u8, count: u64) {}

    /// A thread takes over, or is the first to run. `tid` was the kernel's id for it.
    fn switch(&mut self, thread: u32, tid: u32, count: u64) {}

    /// A thread ends before its process does. `name` is the last that it had, or empty.
    fn thread_ended(&mut self, thread: u32, name: &[u8]) {}

    /// Asked between batches of records: `true` ends the replay early.
    fn is_done(&self) -> bool {
        false
    }
}

/// What a [`Tool`] is told, besides system calls, signals and thread switches.
#[derive(Clone, Debug, Default)]
pub struct Wants {
    blocks: bool,
    accesses: bool,
    counts: bool,
    counted_thread: Option<u32>,
    calls: bool,
    /// Each name, and whether the replay stops there.
    functions: Vec<(String, bool)>,
}

impl Wants {
    /// Every block of instructions.
    pub fn blocks(self) -> Self {
        Self { blocks: true, ..self }
    }

    /// Every block, with its [`Block::accesses`].
    pub fn accesses(self) -> Self {
        Self { accesses: true, ..self.blocks() }
    }

    /// How often each block runs. This costs far less than [`blocks`](Self::blocks).
    pub fn counts(self) -> Self {
        Self { counts: true, ..self }
    }

    /// As [`counts`](Self::counts), for one thread alone.
    pub fn counts_of(self, thread: u32) -> Self {
        Self { counted_thread: Some(thread), ..self.counts() }
    }

    /// Every call and return, and every jump out of a function.
    pub fn calls(self) -> Self {
        Self { calls: true, ..self }
    }

    /// Each entry to the functions of this name, however short, in any file that is ever mapped.
    /// The name is written as in a POINT. A plain `f` is every `f` in any scope, with its clones and
    /// inlined copies; `::f` is only the one outside all scopes, and only where it is called.
    pub fn probes(mut self, function: &str) -> Self {
        self.functions.push((function.into(), false));
        self
    }

    /// As [`probes`](Self::probes), and the replay waits at the entry and at the return, so that
    /// [`Guest::read`] works there. This is much slower.
    pub fn stops(mut self, function: &str) -> Self {
        self.functions.push((function.into(), true));
        self
    }
}

/// A call, a return or a jump.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The thread's number in its process.
    pub thread: u32,
    /// The count after it.
    pub count: u64,
    /// The address of the instruction; 0 at the start of a thread.
    pub from: u64,
    /// Where it went.
    pub to: u64,
    /// Where the return address lies on the stack: the same for a call and its return, and 0 for
    /// a jump.
    pub slot: u64,
    /// The stack pointer after it. A direct jump, which stays on its stack, has none.
    pub stack_pointer: Option<u64>,
}

/// One run of a probed function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// Which one: the names in [`Wants`] are numbered from 0, in the order given.
    pub function: usize,
    /// The thread's number in its process.
    pub thread: u32,
    /// The count at its entry.
    pub count: u64,
    /// Its first six integer arguments.
    pub arguments: [u64; 6],
    /// Where its return address lies on the stack.
    pub slot: u64,
    /// It is an inlined copy or a source line. Its `arguments` and `slot` then mean nothing, and
    /// there is no [`Tool::leave`] for it.
    pub is_inlined: bool,
}

/// A system call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Syscall {
    /// The thread's number in its process.
    pub thread: u32,
    /// The count before it.
    pub count: u64,
    /// The address of its instruction.
    pub address: u64,
    /// Its number on x86-64 Linux.
    pub number: u64,
    /// Those that it does not take may be 0.
    pub arguments: [u64; 6],
    /// An error is its number negated. `None` if it does not return to its caller, or is restarted.
    pub result: Option<i64>,
}
