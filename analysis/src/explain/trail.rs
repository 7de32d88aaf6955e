//! Follows a value back through registers and memory, to where it was made.
//!
//! A register's last writer is found in a trace of the instructions just before. Memory that none
//! of those wrote gets a watchpoint, so distance costs about as much as a replay.

use iced_x86::{InstructionInfoFactory, MemorySize, Mnemonic, Register};
use pinball_replayer::Error;
use rustc_hash::FxHashMap;

use super::dataflow::{Holder, Source, source, value_of, writes};
use super::leap;
use super::past::Past;
use super::window::{Ran, Window};
use crate::allocators;

/// The lengths of the traces: they double from the first to the second.
const WINDOWS: (u64, u64) = (1 << 12, 1 << 17);
/// After this many traced instructions, a register's writer is looked for by breakpoints.
const PATIENCE: u64 = 1 << 18;
/// A value that has been moved further than any of these is given up.
const MOST_TRACED: u64 = 1 << 21;
const MOST_SEARCHES: usize = 48;
const MOST_STORES: usize = 16;

/// Which part of a sum is followed, if one is a valid address and the other is not.
#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    Pointer,
    Offset,
}

/// A value that a thread is about to use.
#[derive(Clone, Copy)]
pub struct Use {
    pub count: u64,
    pub thread: u32,
    pub size: u64,
}

/// A write of the value to memory, other than to a function's own variable.
pub struct Store {
    pub ran: Ran,
    pub address: u64,
    pub old: u64,
    pub new: u64,
    /// It moved this value alone, and not a run of bytes.
    pub is_exact: bool,
    /// It replaced a valid address by something that is neither one nor null.
    pub spoils: bool,
}

pub enum End {
    /// The instruction at this count holds the value.
    Constant(u64),
    /// It makes the value from several others, or writes only a part of it.
    Computed(u64),
    /// It is a system call that returned the value, or wrote or mapped it at this address.
    Kernel(u64, Option<u64>),
    /// It is an allocator's return, with this block.
    Allocated(u64, u64),
    /// Nothing in the pinball has written it.
    Initial,
    /// It is older than the caller cares about.
    Older,
    /// It was followed back to this count, and no further.
    Lost(u64),
}

pub struct Trail {
    /// Each list has the latest first.
    pub stores: Vec<Store>,
    /// The reads of memory other than a function's own variables, each with the address.
    pub loads: Vec<(Ran, u64)>,
    /// The count of the first return that had the value as its result, since the earliest of the stores.
    pub returned: Option<u64>,
    pub end: End,
}

enum Writer {
    Instruction(Ran),
    Other(End),
}

struct Follower<'a, 'b> {
    past: &'a mut Past<'b>,
    aim: Aim,
    at: Use,
    oldest: u64,
    window: Window,
    traced: u64,
    traced_at_last_search: u64,
    searches: usize,
    /// By an instruction's address: whether a sum follows its first part.
    choices: FxHashMap<u64, bool>,
    /// And whether its `rbp` is a frame's.
    frames: FxHashMap<u64, bool>,
    decoder: InstructionInfoFactory,
    trail: Trail,
}

/// Follows what a use is made from, but not to before the count `oldest`.
pub fn follow(
    past: &mut Past,
    from: Source,
    at: Use,
    aim: Aim,
    oldest: u64,
) -> Result<Trail, Error> {
    let trail = Trail { stores: Vec::new(), loads: Vec::new(), returned: None, end: End::Older };
    let (window, choices, frames) = Default::default();
    let mut follower = Follower {
        past,
        aim,
        at,
        oldest,
        window,
        traced: 0,
        traced_at_last_search: 0,
        searches: 0,
        choices,
        frames,
        decoder: InstructionInfoFactory::new(),
        trail,
    };
    let end = follower.run(from)?;
    Ok(Trail { end, ..follower.trail })
}

impl Follower<'_, '_> {
    fn run(&mut self, mut from: Source) -> Result<End, Error> {
        let mut last: Option<Ran> = None;
        loop {
            let count = self.at.count;
            let holder = match from {
                Source::Constant => return Ok(End::Constant(count)),
                Source::Computed => return Ok(End::Computed(count)),
                Source::Copy(holder) | Source::Adjusted(holder) => holder,
                Source::Sum(one, other) => {
                    let known = last.as_ref().and_then(|it| self.choices.get(&it.instruction.ip()));
                    let first = known.copied().map_or_else(|| self.prefers(one, other), Ok)?;
                    self.choices.extend(last.as_ref().map(|it| (it.instruction.ip(), first)));
                    if first { one } else { other }
                }
                Source::Choice(kept, taken) => {
                    if self.changes(kept)? {
                        taken
                    } else {
                        kept
                    }
                }
            };
            if let (Holder::Memory(address), Some(ran)) = (holder, last) {
                self.at.size = self.at.size.min(ran.read.end.saturating_sub(address)).max(1);
                if self.trail.loads.len() < MOST_STORES && !self.is_local(&ran, address)? {
                    self.trail.loads.push((ran, address));
                }
            }
            let ran = match self.writer(holder)? {
                Writer::Instruction(ran) => ran,
                Writer::Other(end) => return Ok(end),
            };
            (self.at.count, self.at.thread) = (ran.count, ran.thread);
            if let Some(end) = self.note(&ran, holder)? {
                return Ok(end);
            }
            (from, last) = (source(&ran, holder), Some(ran));
        }
    }

    /// Takes in a writer of the value, and says whether the trail ends there.
    fn note(&mut self, ran: &Ran, holder: Holder) -> Result<Option<End>, Error> {
        let (count, size) = (ran.count, self.at.size);
        let Holder::Memory(address) = holder else {
            let is_result = ran.instruction.mnemonic() == Mnemonic::Syscall;
            return Ok(is_result.then_some(End::Kernel(count, None)));
        };
        let is_whole = ran.written.start <= address && address + size <= ran.written.end;
        if !is_whole || !self.is_local(ran, address)? {
            self.past.go_before(count)?;
            let old = self.past.number(address, size)?;
            let was_valid = self.past.mapping(old).is_some();
            self.past.go_after(count, ran.thread)?;
            let new = self.past.number(address, size)?;
            let spoils = was_valid && new != 0 && self.past.mapping(new).is_none();
            let is_exact = ran.written == (address..address + size);
            self.trail.stores.push(Store { ran: ran.clone(), address, old, new, is_exact, spoils });
            self.trail.returned = None;
            if !is_whole || spoils && !is_exact && self.aim == Aim::Offset {
                return Ok(Some(End::Computed(count)));
            }
        }
        Ok((self.trail.stores.len() > MOST_STORES).then_some(End::Lost(count)))
    }

    /// Whether an access is to a fixed place in its function's frame.
    fn is_local(&mut self, ran: &Ran, address: u64) -> Result<bool, Error> {
        let instruction = &ran.instruction;
        match (instruction.memory_base(), instruction.memory_index()) {
            (Register::RSP, Register::None) => Ok(true),
            (Register::RBP, Register::None)
                if let Some(&known) = self.frames.get(&instruction.ip()) =>
            {
                Ok(known)
            }
            (Register::RBP, Register::None) => {
                self.past.go_before(ran.count)?;
                let top = self.past.registers()?.sp().0;
                let is_frame = self.past.mapping(top) == self.past.mapping(address);
                Ok(*self.frames.entry(instruction.ip()).or_insert(is_frame))
            }
            (Register::None, Register::None) => Ok(instruction.is_stack_instruction()),
            _ => Ok(instruction.mnemonic() == Mnemonic::Push && ran.written.contains(&address)),
        }
    }

    fn value(&mut self, holder: Holder) -> Result<u64, Error> {
        match holder {
            Holder::Register(register, _) => {
                Ok(value_of(register, &self.past.registers()?).unwrap_or(0))
            }
            Holder::Memory(address) => self.past.number(address, self.at.size),
        }
    }

    /// Whether the instruction at the present count changes a value.
    fn changes(&mut self, holder: Holder) -> Result<bool, Error> {
        self.searches += 1;
        self.past.go_before(self.at.count)?;
        let before = self.value(holder)?;
        self.past.go_after(self.at.count, self.at.thread)?;
        Ok(self.value(holder)? != before)
    }

    /// Whether to follow the first part of the sum at the present count.
    fn prefers(&mut self, one: Holder, other: Holder) -> Result<bool, Error> {
        let Use { count, thread, .. } = self.at;
        match self.past.last_instruction(thread, count) {
            Some(previous) if previous + 1 == count => self.past.go_after(previous, thread)?,
            _ => self.past.go_before(count)?,
        }
        let values = [self.value(one)?, self.value(other)?];
        let [a, b] = values.map(|value| (value as i64).unsigned_abs());
        Ok(match values.map(|value| self.past.mapping(value).is_some()) {
            [first, second] if first != second => first == (self.aim == Aim::Pointer),
            _ if a.max(b) > u32::MAX.into() => a >= b,
            // A null pointer has an offset added.
            _ if a != b => a < b,
            _ => !self.is_scaled(one),
        })
    }

    /// Whether a register was last set as an index is.
    fn is_scaled(&mut self, holder: Holder) -> bool {
        use Mnemonic::*;
        let Holder::Register(register, _) = holder else { return false };
        let own = self.window.back_from(self.at.count).filter(|it| it.thread == self.at.thread);
        let writer =
            own.map(|it| &it.instruction).find(|it| writes(&mut self.decoder, it, register));
        writer.is_some_and(|it| matches!(it.mnemonic(), Shl | Sal | Imul | Lea | Movsxd | Cdqe))
    }

    /// Makes the window hold the instruction before `end`.
    fn trace_to(&mut self, end: u64) -> Result<(), Error> {
        if !self.window.counts.contains(&(end - 1)) {
            let length = (self.traced - self.traced_at_last_search).clamp(WINDOWS.0, WINDOWS.1);
            self.window = Window::before(self.past, end, length)?;
            self.traced += length;
        }
        Ok(())
    }

    fn writer(&mut self, holder: Holder) -> Result<Writer, Error> {
        loop {
            let count = self.at.count;
            if count < self.oldest {
                return Ok(Writer::Other(End::Older));
            } else if self.traced > MOST_TRACED || self.searches > MOST_SEARCHES {
                return Ok(Writer::Other(End::Lost(count)));
            }
            let found = match holder {
                Holder::Register(register, _) => self.search_register(register)?,
                Holder::Memory(address) => self.search_memory(address)?,
            };
            match found {
                Some(Writer::Instruction(ran)) if ran.count < self.oldest => {
                    self.at.count = ran.count
                }
                Some(writer) => return Ok(writer),
                None => {}
            }
        }
    }

    /// Looks through one window, and moves the present count past it.
    fn search_register(&mut self, register: Register) -> Result<Option<Writer>, Error> {
        let thread = self.at.thread;
        let Some(mut last) = self.past.last_instruction(thread, self.at.count) else {
            return Ok(Some(Writer::Other(End::Lost(self.at.count))));
        };
        if self.traced - self.traced_at_last_search > PATIENCE {
            self.past.go_after(last, thread)?;
            let defined = leap::back_to_definition(self.past, register)?;
            // A short leap has only come to where a callee restored the register.
            if defined.is_none_or(|count| count + WINDOWS.1 < last) {
                self.traced_at_last_search = self.traced;
            }
            last = defined.map_or(last, |count| count - 1);
        }
        self.trace_to(last + 1)?;
        // A signal's handler leaves every register as it was.
        let mut handlers = 0;
        for ran in self.window.back_from(last + 1).filter(|it| it.thread == thread) {
            handlers += usize::from(self.window.signal_returns.contains(&ran.count));
            if handlers > 0 {
                handlers -= usize::from(self.window.signals.contains(&ran.count));
            } else if writes(&mut self.decoder, &ran.instruction, register) {
                return Ok(Some(Writer::Instruction(ran.clone())));
            } else if register == Register::RAX && ran.instruction.mnemonic() == Mnemonic::Ret {
                self.trail.returned = Some(ran.count);
                let at = self.past.symbols.locate(ran.instruction.ip());
                if at.is_some_and(|it| {
                    allocators::returns_block(it.function.name(), it.image.name())
                }) {
                    let count = ran.count;
                    self.past.go_before(count)?;
                    let block = value_of(register, &self.past.registers()?).unwrap_or(0);
                    return Ok(Some(Writer::Other(End::Allocated(count, block))));
                }
            }
        }
        self.at.count = self.window.counts.start;
        Ok((handlers > 0).then_some(Writer::Other(End::Lost(last))))
    }

    /// Looks through the window, and then with a watchpoint.
    fn search_memory(&mut self, address: u64) -> Result<Option<Writer>, Error> {
        let (range, count) = (address..address.saturating_add(self.at.size), self.at.count);
        if count <= self.past.first_count() {
            return Ok(Some(Writer::Other(End::Initial)));
        }
        self.trace_to(count)?;
        let meets =
            |other: &std::ops::Range<u64>| other.start < range.end && range.start < other.end;
        let stored = self.window.back_from(count).find(|it| meets(&it.written)).cloned();
        let changed = self.window.changes.iter().rfind(|it| it.0 < count && meets(&it.1));
        if let Some(&(at, _)) =
            changed.filter(|it| stored.as_ref().is_none_or(|ran| ran.count < it.0))
        {
            return Ok(Some(Writer::Other(End::Kernel(at, Some(address)))));
        }
        let Some(ran) = stored else {
            let start = self.window.counts.start;
            self.searches += 1;
            self.past.go_before(start)?;
            if !self.past.back_to_write(range)? {
                return Ok(Some(Writer::Other(End::Initial)));
            }
            self.at.count = self.past.count() + 1;
            if self.at.count + WINDOWS.0 < start {
                self.traced_at_last_search = self.traced;
            }
            return Ok(None);
        };
        // These may leave the bytes alone.
        let instruction = &ran.instruction;
        let is_state = matches!(instruction.memory_size(), MemorySize::Xsave | MemorySize::Xsave64);
        if is_state
            || instruction.op_mask() != Register::None
            || instruction.mnemonic() == Mnemonic::Cmpxchg
        {
            (self.at.count, self.at.thread) = (ran.count, ran.thread);
            return Ok(self.changes(Holder::Memory(address))?.then_some(Writer::Instruction(ran)));
        }
        Ok(Some(Writer::Instruction(ran)))
    }
}
