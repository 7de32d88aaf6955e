//! Block vectors for parallel programs, as in LoopPoint (Sabu et al., HPCA 2022).
//!
//! How long threads wait differs from run to run, so slices are measured in *work*: the instructions
//! outside spin loops and threading libraries. A slice ends just before a loop's first instruction,
//! whose address and number of runs name the same moment under any schedule. Each thread has its
//! own block numbers, so slices are alike only if the same threads do the same things.

use std::io;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use pinball_replayer::Error;
use pinball_replayer::tool::{self, Block, Code, Guest, Tool, Wants};
use rustc_hash::FxHashMap;

use crate::bb::{self, BlockCount};
use crate::by_code::ByCode;
use crate::subject::Subject;

/// How the names of the files begin whose code only makes threads wait for each other.
const THREADING_LIBRARIES: [&str; 8] =
    ["libgomp", "libomp", "libiomp", "libpthread", "libtbb", "libmpi", "libopen-pal", "libucp"];
/// The same for functions, since the C library holds POSIX threads.
const THREADING_FUNCTIONS: [&str; 5] = ["pthread_", "futex_", "lll_", "sched_yield", "sem_"];
/// Their loops run more or less often from one machine to the next, so no slice ends there.
const SYSTEM_LIBRARIES: [&str; 4] = ["libc.so", "libc-", "ld-", "[vdso]"];
/// A loop around `pause` is taken for a spin loop if it is no longer than this.
const SPIN_LOOP_BYTES: u64 = 128;

/// Replays the process. Returns the count at which each slice begins, and then the last count.
pub fn for_each_slice(
    subject: &Subject,
    slice_size: u64,
    each: impl FnMut(&[BlockCount]) -> io::Result<()>,
    progress: impl FnMut(u64),
) -> Result<Vec<u64>, Error> {
    let (codes, places, by_address, threads, touched) = Default::default();
    let mut slicer = Slicer {
        each,
        progress,
        slice_size,
        codes,
        places,
        by_address,
        threads,
        touched,
        thread: 0,
        numbers: 0,
        work: 0,
        bounds: vec![subject.process.first_count],
        failure: None,
    };
    tool::run(&mut subject.open()?, &mut slicer, None)?;
    // Waiting after the last work belongs to the last slice.
    if slicer.work == 0 && slicer.bounds.len() > 1 {
        slicer.bounds.pop();
    }
    slicer.end_slice(subject.process.instructions);
    slicer.failure.map_or(Ok(slicer.bounds), |cause| Err(Error::Output(cause)))
}

/// An address at which blocks start.
struct Place {
    address: u64,
    is_work: bool,
    /// Whether a slice may end at a loop that starts here.
    is_own_code: bool,
}

#[derive(Default)]
struct KnownCode {
    /// An index into [`Slicer::places`].
    place: usize,
    /// The target of its last instruction, if that branches backwards.
    loop_entry: Option<u64>,
}

#[derive(Default)]
struct Thread {
    /// By place: the block's number, or 0 before its first run, and its work in this slice.
    blocks: Vec<(u64, u64)>,
    /// The [`KnownCode::loop_entry`] of the code that it ran last.
    loop_entry: Option<u64>,
}

struct Slicer<Each, Progress> {
    each: Each,
    progress: Progress,
    slice_size: u64,
    codes: ByCode<KnownCode>,
    places: Vec<Place>,
    by_address: FxHashMap<u64, usize>,
    threads: Vec<Thread>,
    /// An index into `threads`.
    thread: usize,
    /// The threads and places that have work in this slice.
    touched: Vec<(usize, usize)>,
    /// How many block numbers are given out.
    numbers: u64,
    /// That of this slice.
    work: u64,
    bounds: Vec<u64>,
    failure: Option<io::Error>,
}

impl<Each: FnMut(&[BlockCount]) -> io::Result<()>, Progress: FnMut(u64)> Slicer<Each, Progress> {
    #[cold]
    fn end_slice(&mut self, count: u64) {
        let mut blocks = Vec::from_iter(self.touched.drain(..).map(|(thread, place)| {
            let (block, work) = &mut self.threads[thread].blocks[place];
            BlockCount { block: *block, instructions: std::mem::take(work) }
        }));
        blocks.sort_by_key(|it| it.block);
        bb::fit_line(&mut blocks);
        if !blocks.is_empty() && self.failure.is_none() {
            self.failure = (self.each)(&blocks).err();
        }
        self.work = 0;
        self.bounds.push(count);
        (self.progress)(count);
    }
}

impl<Each, Progress> Tool for Slicer<Each, Progress>
where
    Each: FnMut(&[BlockCount]) -> io::Result<()>,
    Progress: FnMut(u64),
{
    fn wants(&self) -> Wants {
        Wants::default().blocks()
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        let address = code.instructions[0].ip();
        let (image, function) =
            guest.symbol(address).map_or(("", ""), |it| (it.image(), it.function()));
        let function = function.trim_start_matches('_');
        let is_threading = THREADING_LIBRARIES.iter().any(|it| image.starts_with(it))
            || THREADING_FUNCTIONS.iter().any(|it| function.starts_with(it));
        let is_own_code = !SYSTEM_LIBRARIES.iter().any(|it| image.starts_with(it));
        let place = *self.by_address.entry(address).or_insert_with(|| {
            self.places.push(Place { address, is_work: !is_threading, is_own_code });
            self.places.len() - 1
        });
        if let Some(spin) = spin_loop(code.instructions) {
            self.places
                .iter_mut()
                .filter(|it| spin.contains(&it.address))
                .for_each(|it| it.is_work = false);
        }
        let loop_entry = code.instructions.last().and_then(backward_target);
        self.codes.insert(code.id, KnownCode { place, loop_entry });
    }

    fn switch(&mut self, thread: u32, _: u32, _: u64) {
        self.thread = thread as usize;
        self.threads.resize_with(self.threads.len().max(self.thread + 1), Thread::default);
    }

    #[inline]
    fn block(&mut self, block: &Block) {
        let KnownCode { place, loop_entry } = self.codes[block.id];
        let Place { address, is_work, is_own_code } = self.places[place];
        let last_target = std::mem::replace(&mut self.threads[self.thread].loop_entry, loop_entry);
        if !is_work {
            return;
        }
        // Where no loop of the program's own comes in time, any block must do.
        let is_loop_entry = is_own_code && last_target == Some(address);
        if self.work >= self.slice_size && (is_loop_entry || self.work / 2 >= self.slice_size) {
            self.end_slice(block.count);
        }
        let blocks = &mut self.threads[self.thread].blocks;
        blocks.resize(blocks.len().max(place + 1), (0, 0));
        let (number, work) = &mut blocks[place];
        if *work == 0 {
            self.touched.push((self.thread, place));
            if *number == 0 {
                self.numbers += 1;
                *number = self.numbers;
            }
        }
        *work += block.instructions.len() as u64;
        self.work += block.instructions.len() as u64;
    }

    fn is_done(&self) -> bool {
        self.failure.is_some()
    }
}

fn backward_target(instruction: &Instruction) -> Option<u64> {
    let is_jump = matches!(
        instruction.flow_control(),
        FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
    );
    Some(instruction.near_branch_target()).filter(|&target| is_jump && target <= instruction.ip())
}

/// The addresses of the spin loop that this code is part of, if it is.
fn spin_loop(code: &[Instruction]) -> Option<Range<u64>> {
    let (start, last) = (code.first()?.ip(), code.last()?);
    let entry = backward_target(last).filter(|entry| last.ip() - entry <= SPIN_LOOP_BYTES);
    if code.iter().any(|it| it.mnemonic() == Mnemonic::Pause) {
        return Some(entry.map_or(start, |entry| entry.min(start))..last.next_ip());
    }
    (entry == Some(start) && !makes_progress(code)).then(|| start..last.next_ip())
}

/// Whether one round of a loop leaves anything for the next, in a register or by a plain store. If
/// not, only another thread can end it.
fn makes_progress(body: &[Instruction]) -> bool {
    let is_write = |access| {
        !matches!(
            access,
            OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess | OpAccess::None
        )
    };
    let (mut factory, mut inputs, mut written) =
        (InstructionInfoFactory::new(), Vec::<Register>::new(), Vec::new());
    for instruction in body {
        let info = factory.info(instruction);
        let is_atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
        if !is_atomic && info.used_memory().iter().any(|it| is_write(it.access())) {
            return true;
        }
        let registers =
            || info.used_registers().iter().map(|it| (it.register().full_register(), it.access()));
        let read = registers().filter(|&(register, access)| {
            access != OpAccess::Write && !written.contains(&register)
        });
        inputs.extend(read.map(|(register, _)| register));
        written.extend(
            registers().filter(|&(_, access)| is_write(access)).map(|(register, _)| register),
        );
    }
    inputs.iter().any(|register| written.contains(register))
}
