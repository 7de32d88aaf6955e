//! Reads the words of a trace (see `pinball_engine::observe`). The sandbox is not trusted: whatever
//! is malformed gives `None`.

use std::collections::HashMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use pinball_engine::observe::{Transfer as SiteKind, tag};

use super::block::{Block, Code, Operand};

type Words<'a> = &'a [[u8; 8]];

/// More than the engine's table of blocks holds.
const MOST_BLOCKS: usize = 1 << 23;
/// More elements than an address space has bytes.
const MOST_REPEATS: u64 = 1 << 47;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// The id of the code that [`Trace::define_syscall`] gives out.
const SYSCALL_ID: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum ExitKind {
    Call,
    Return,
    Jump,
}

/// How control leaves an instruction.
#[derive(Clone, Copy)]
pub struct Exit {
    pub kind: ExitKind,
    pub from: u64,
    /// Before the instruction; 0 if it is not known.
    pub rsp: u64,
    pub rax: u64,
}

impl Exit {
    pub fn jump(from: u64) -> Self {
        Self { kind: ExitKind::Jump, from, rsp: 0, rax: 0 }
    }

    /// See [`super::Transfer::slot`].
    #[inline]
    pub fn slot(&self) -> u64 {
        match self.kind {
            ExitKind::Call => self.rsp.wrapping_sub(8),
            ExitKind::Return => self.rsp,
            ExitKind::Jump => 0,
        }
    }

    /// See [`super::Transfer::stack_pointer`].
    #[inline]
    pub fn stack_pointer(&self) -> Option<u64> {
        match self.kind {
            ExitKind::Call => Some(self.slot()),
            ExitKind::Return => Some(self.rsp.wrapping_add(8)),
            ExitKind::Jump => Some(self.rsp).filter(|&rsp| rsp != 0),
        }
    }

    #[inline]
    fn call(from: u64, rsp: u64) -> Self {
        Self { kind: ExitKind::Call, from, rsp, rax: 0 }
    }

    fn of(instruction: &Instruction, rsp: u64, rax: u64) -> Self {
        match instruction.mnemonic() {
            Mnemonic::Call => Self::call(instruction.ip(), rsp),
            Mnemonic::Ret => Self { kind: ExitKind::Return, from: instruction.ip(), rsp, rax },
            _ if instruction.is_jmp_near_indirect() => Self { rsp, ..Self::jump(instruction.ip()) },
            _ => Self::jump(instruction.ip()),
        }
    }
}

/// Takes the records of a trace. A block's thread and count are for it to fill in.
pub trait Consumer {
    fn code(&mut self, code: &Code);
    fn block(&mut self, block: Block);
    fn ran(&mut self, id: usize, instructions: usize, times: u64);
    /// The thread is about to run the instruction at `rip`.
    fn reach(&mut self, rip: u64, count: u64);
    /// It has run one alone, and the next [`Self::reach`] shows where that led.
    fn single(&mut self, block: Block, exit: Exit);
    fn transfer(&mut self, exit: Exit, to: u64, count: u64);
}

#[derive(Clone, Default)]
struct Definition {
    instructions: Box<[Instruction]>,
    operands: Box<[Operand]>,
    prefetched: Box<[Operand]>,
    /// The size of each record.
    words: usize,
}

struct Site {
    kind: SiteKind,
    pending: i8,
    from: u64,
    to: u64,
    function: Range<u64>,
}

/// The engine's blocks have the even ids, and instructions that ran alone have the odd ones.
#[derive(Default)]
pub struct Trace {
    blocks: Vec<Definition>,
    sites: Vec<Site>,
    /// The count at which the engine's counter is 0.
    origin: u64,
    singles: HashMap<[[u8; 8]; 3], (usize, Instruction)>,
    single_operands: Vec<Operand>,
    syscall: Instruction,
    /// The next lone instruction is `syscall`, above. The engine reports another after `execve` and
    /// `rt_sigreturn`, which move `rip` before they count.
    pub awaits_syscall: bool,
}

#[inline(always)]
fn number(word: &[u8; 8]) -> u64 {
    u64::from_le_bytes(*word)
}

#[inline(always)]
fn numbers<const N: usize>(words: Words) -> Option<([u64; N], Words)> {
    let (first, rest) = words.split_first_chunk::<N>()?;
    Some((std::array::from_fn(|at| number(&first[at])), rest))
}

fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
}

/// The read and the write that a word of flags stands for.
fn operands(described: u64, offset: u64) -> impl Iterator<Item = Operand> {
    let (instruction, word) = ((described >> 48) as u16, (described >> 32) as u16);
    let size = described as u32 >> 8;
    let stride = if described & tag::BACKWARDS == 0 { size as i32 } else { -(size as i32) };
    let wanted = [(tag::READS, false), (tag::WRITES, true)].into_iter();
    let operand =
        move |(_, is_write)| Operand { instruction, word, offset, size, stride, is_write };
    wanted.filter(move |(flag, _)| described & flag != 0).map(operand)
}

/// The operand of a prefetch, which the engine describes as neither a read nor a write.
fn prefetch(described: u64, offset: u64) -> Option<Operand> {
    let is_prefetch = described & (tag::READS | tag::WRITES) == 0;
    operands(described | tag::READS, offset).next().filter(|_| is_prefetch)
}

impl Trace {
    pub fn read(&mut self, mut words: Words, consumer: &mut impl Consumer) -> Option<()> {
        while let [first, rest @ ..] = words {
            let (tag, argument) = (number(first) >> 32, number(first) as u32);
            words = match tag {
                tag::BLOCK => self.block(argument as usize, words, consumer)?,
                tag::FIRST_SITE.. => self.transfer(tag, argument as i32, rest, consumer)?,
                _ => self.other(tag, argument as usize, rest, consumer)?,
            };
        }
        Some(())
    }

    #[inline(never)]
    fn other<'w>(
        &mut self,
        tag: u64,
        argument: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        match tag {
            tag::DEFINE => self.define(argument, words, consumer),
            tag::SINGLE => self.single(argument, words, consumer),
            tag::SITE => self.define_site(argument, words),
            tag::RUNS => {
                let ([ran, times], rest) = numbers(words)?;
                let known = &self.blocks.get(argument)?.instructions;
                if !known.get(..ran as usize)?.is_empty() {
                    consumer.ran(2 * argument, ran as usize, times);
                }
                Some(rest)
            }
            tag::ENTER => {
                let ([rip, count], rest) = numbers(words)?;
                self.origin = count.wrapping_add(argument as u64);
                consumer.reach(rip, count);
                Some(rest)
            }
            _ => None,
        }
    }

    /// The same bytes at the same address may now be another function's.
    pub fn forget_singles(&mut self) {
        self.singles.clear();
    }

    /// See [`Self::awaits_syscall`].
    pub fn define_syscall(&mut self, address: u64, consumer: &mut impl Consumer) {
        self.syscall = decoder(&SYSCALL, address).decode();
        consumer.code(&Code { id: SYSCALL_ID, instructions: &[self.syscall], bytes: &SYSCALL });
    }

    #[inline(always)]
    fn block<'w>(
        &self,
        index: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let known = self.blocks.get(index)?;
        let (words, mut rest) = words.split_at_checked(known.words)?;
        let (mut instructions, mut operands) = (&known.instructions[..], &known.operands[..]);
        if let [next, after @ ..] = rest
            && number(next) >> 32 == tag::CUT
        {
            let ran = number(next) as u16;
            (instructions, rest) = (instructions.get(..ran.into())?, after);
            operands = &operands[..operands.partition_point(|it| it.instruction < ran)];
        }
        if !instructions.is_empty() {
            let (id, thread, count) = (2 * index, 0, 0);
            let (prefetched, repeats) = (&known.prefetched[..], 1);
            consumer.block(Block {
                id,
                thread,
                count,
                instructions,
                operands,
                prefetched,
                words,
                repeats,
            });
        }
        Some(rest)
    }

    #[inline(always)]
    fn transfer<'w>(
        &self,
        tag: u64,
        counter: i32,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let site = self.sites.get((tag - tag::FIRST_SITE) as usize)?;
        let (from, to) = (site.from, site.to);
        let (exit, to, rest) = match site.kind {
            SiteKind::Jump => (Exit::jump(from), to, words),
            SiteKind::IndirectJump => match numbers(words)? {
                ([to, _], rest) if site.function.contains(&to) => return Some(rest),
                ([to, rsp], rest) => (Exit { rsp, ..Exit::jump(from) }, to, rest),
            },
            SiteKind::Call => {
                numbers(words).map(|([rsp], rest)| (Exit::call(from, rsp), to, rest))?
            }
            SiteKind::IndirectCall => {
                numbers(words).map(|([to, rsp], rest)| (Exit::call(from, rsp), to, rest))?
            }
            SiteKind::Return => {
                let ([to, rsp, rax], rest) = numbers(words)?;
                (Exit { kind: ExitKind::Return, from, rsp, rax }, to, rest)
            }
        };
        let count = self.origin.wrapping_add_signed(i64::from(counter) + i64::from(site.pending));
        consumer.transfer(exit, to, count);
        Some(rest)
    }

    /// Numbers rise by one, and start again when the engine has forgotten its code.
    fn define_site<'w>(&mut self, index: usize, words: Words<'w>) -> Option<Words<'w>> {
        let ([details, from, to, start, end], rest) = numbers(words)?;
        let (kind, pending) = (*SiteKind::ALL.get(details as u8 as usize)?, (details >> 8) as i8);
        self.sites.truncate(index);
        self.sites.push(Site { kind, pending, from, to, function: start..end });
        (self.sites.len() == index + 1 && index < 2 * MOST_BLOCKS).then_some(rest)
    }

    fn define<'w>(
        &mut self,
        index: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let ([address, sizes], rest) = numbers(words)?;
        let (bytes, accesses) = ((sizes >> 32) as usize, usize::from(sizes as u16));
        let words = 1 + usize::from((sizes >> 16) as u16);
        let (code, rest) = rest.split_at_checked(bytes.div_ceil(8))?;
        let (described, rest) = rest.split_at_checked(2 * accesses)?;
        let instructions = Box::from_iter(decoder(&code.as_flattened()[..bytes], address));
        let described = described.as_chunks().0.iter();
        let prefetched = Box::from_iter(
            described.clone().filter_map(|[it, offset]| prefetch(number(it), number(offset))),
        );
        let mut operands =
            Box::from_iter(described.flat_map(|[it, offset]| operands(number(it), number(offset))));
        operands.sort_by_key(|it| (it.instruction, it.is_write));
        let is_stray = |it: &Operand| {
            usize::from(it.instruction) >= instructions.len() || usize::from(it.word) >= words
        };
        if index >= MOST_BLOCKS
            || index > self.blocks.len()
            || instructions.is_empty()
            || operands.iter().chain(&prefetched).any(is_stray)
        {
            return None;
        }
        consumer.code(&Code {
            id: 2 * index,
            instructions: &instructions,
            bytes: &code.as_flattened()[..bytes],
        });
        self.blocks.resize(self.blocks.len().max(index + 1), Definition::default());
        self.blocks[index] = Definition { instructions, operands, prefetched, words };
        Some(rest)
    }

    fn single<'w>(
        &mut self,
        accesses: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let (key, rest) = words.split_first_chunk()?;
        let ([count, rsp, rax], rest) = numbers(rest)?;
        let (mut words, rest) = rest.split_at_checked(3 * usize::from(accesses as u8))?;
        let (id, instruction) = if std::mem::take(&mut self.awaits_syscall) {
            words = &[];
            (SYSCALL_ID, self.syscall)
        } else {
            consumer.reach(number(&key[0]), count);
            self.identify(key, consumer)
        };
        self.single_operands.clear();
        let (mut repeats, mut prefetched) = (0, None);
        for (index, [_, times, flags]) in words.as_chunks().0.iter().enumerate() {
            repeats = Some(number(times)).filter(|&times| times < MOST_REPEATS)?;
            let described = (3 * index as u64) << 32 | u64::from(number(flags) as u32);
            self.single_operands.extend(operands(described, 0));
            prefetched = prefetched.or(prefetch(described, 0));
        }
        self.single_operands.sort_by_key(|it| it.is_write);
        let operands = if repeats == 0 { &[][..] } else { &self.single_operands };
        let (instructions, prefetched) = (&[instruction], prefetched.as_slice());
        let block =
            Block { id, thread: 0, count: 0, instructions, operands, prefetched, words, repeats };
        consumer.single(block, Exit::of(&instruction, rsp, rax));
        Some(rest)
    }

    /// `key` is an address and the code there.
    fn identify(
        &mut self,
        key: &[[u8; 8]; 3],
        consumer: &mut impl Consumer,
    ) -> (usize, Instruction) {
        let id = SYSCALL_ID + 2 * (self.singles.len() + 1);
        *self.singles.entry(*key).or_insert_with(|| {
            let instruction = decoder(key[1..].as_flattened(), number(&key[0])).decode();
            let bytes = &key[1..].as_flattened()[..instruction.len()];
            consumer.code(&Code { id, instructions: &[instruction], bytes });
            (id, instruction)
        })
    }
}
