//! Reads the words of a trace (see `pinball_engine::observe`). The sandbox is not trusted: whatever
//! is malformed gives `None`.

use std::collections::HashMap;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use pinball_engine::observe::tag;

use super::block::{Block, Code, Operand};

type Words<'a> = &'a [[u8; 8]];

/// More than the engine's table of blocks holds.
const MOST_BLOCKS: usize = 1 << 23;
/// More elements than an address space has bytes.
const MOST_REPEATS: u64 = 1 << 47;
/// The instruction's bytes.
const SYSCALL: u64 = 0x050f;

/// A `call` or `ret` that ends a block.
#[derive(Clone, Copy)]
pub struct Exit {
    pub is_call: bool,
    pub from: u64,
    pub slot: u64,
    pub rax: u64,
}

/// Takes the records of a trace.
pub trait Consumer {
    fn code(&mut self, code: &Code);
    /// The block's thread and count are for the consumer to fill in.
    fn block(&mut self, block: Block, exit: Option<Exit>);
}

#[derive(Clone, Default)]
struct Definition {
    instructions: Box<[Instruction]>,
    operands: Box<[Operand]>,
    /// Those that follow the block's number in each record.
    words: u32,
    /// Whether it ends in a call, if it ends in a call or return.
    is_call: Option<bool>,
}

/// The engine's blocks have the even ids, and instructions that ran alone have the odd ones.
#[derive(Default)]
pub struct Trace {
    blocks: Vec<Definition>,
    singles: HashMap<[[u8; 8]; 3], (usize, Instruction)>,
    single_operands: Vec<Operand>,
    /// The next lone instruction is a `syscall` at this address. The engine reports another after
    /// `execve` and `rt_sigreturn`, which move `rip` before they count.
    pub syscall_at: Option<u64>,
}

#[inline(always)]
fn number(word: &[u8; 8]) -> u64 {
    u64::from_le_bytes(*word)
}

fn is_call(instruction: &Instruction) -> Option<bool> {
    match instruction.mnemonic() {
        Mnemonic::Call => Some(true),
        Mnemonic::Ret => Some(false),
        _ => None,
    }
}

#[inline(always)]
fn exit(is_call: bool, last: &Instruction, [rsp, rax]: &[[u8; 8]; 2]) -> Exit {
    let slot = number(rsp).wrapping_sub(8 * u64::from(is_call));
    Exit { is_call, from: last.ip(), slot, rax: number(rax) }
}

/// The read and the write that a word of flags stands for.
fn operands(described: u64, word: usize) -> impl Iterator<Item = Operand> {
    let (instruction, size) = ((described >> 32) as u32, described as u32 >> 8);
    let stride = if described & tag::BACKWARDS == 0 { size as i32 } else { -(size as i32) };
    let wanted = [(tag::READS, false), (tag::WRITES, true)].into_iter();
    wanted.filter(move |(flag, _)| described & flag != 0).map(move |(_, is_write)| Operand {
        instruction,
        word: word as u32,
        size,
        stride,
        is_write,
    })
}

impl Trace {
    pub fn read(&mut self, mut words: Words, consumer: &mut impl Consumer) -> Option<()> {
        while let [first, rest @ ..] = words {
            let first = number(first);
            let argument = first as u32 as usize;
            words = match first >> 32 {
                0 => self.block(argument, rest, consumer)?,
                tag::DEFINE => self.define(argument, rest, consumer)?,
                tag::SINGLE => self.single(argument & 0xffff, rest, consumer)?,
                _ => return None,
            };
        }
        Some(())
    }

    /// The same bytes at the same address may now be another function's.
    pub fn forget_singles(&mut self) {
        self.singles.clear();
    }

    #[inline(always)]
    fn block<'w>(
        &self,
        index: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let known = self.blocks.get(index)?;
        let (words, mut rest) = words.split_at_checked(known.words as usize)?;
        let (mut instructions, mut operands) = (&known.instructions[..], &known.operands[..]);
        if let [next, after @ ..] = rest
            && number(next) >> 32 == tag::CUT
        {
            let ran = number(next) as u32;
            (instructions, rest) = (instructions.get(..ran as usize)?, after);
            operands = &operands[..operands.partition_point(|it| it.instruction < ran)];
        }
        if let Some(last) = instructions.last() {
            let exit = match known.is_call {
                Some(is_call) if instructions.len() == known.instructions.len() => {
                    Some(exit(is_call, last, words.last_chunk()?))
                }
                _ => None,
            };
            let id = 2 * index;
            let block =
                Block { id, thread: 0, count: 0, instructions, operands, words, repeats: 1 };
            consumer.block(block, exit);
        }
        Some(rest)
    }

    #[cold]
    fn define<'w>(
        &mut self,
        index: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let ([address, sizes], rest) = words.split_first_chunk()?;
        let (bytes, accesses) = ((number(sizes) >> 32) as usize, number(sizes) as u32);
        let (code, rest) = rest.split_at_checked(bytes.div_ceil(8))?;
        let (described, rest) = rest.split_at_checked(accesses as usize)?;
        let code = &code.as_flattened()[..bytes];
        let instructions: Box<[_]> =
            Decoder::with_ip(64, code, number(address), DecoderOptions::NONE).into_iter().collect();
        let described = described.iter().enumerate();
        let mut operands: Box<[_]> =
            described.flat_map(|(word, flags)| operands(number(flags), word)).collect();
        operands.sort_by_key(|it| (it.instruction, it.is_write));
        let last = instructions.last()?;
        let is_stray = |it: &Operand| it.instruction as usize >= instructions.len();
        if index >= MOST_BLOCKS || operands.iter().any(is_stray) {
            return None;
        }
        use FlowControl::{Call, IndirectCall, Return};
        let passes_stack = matches!(last.flow_control(), Call | IndirectCall | Return);
        let (words, is_call) = (accesses + 2 * u32::from(passes_stack), is_call(last));
        consumer.code(&Code { id: 2 * index, instructions: &instructions });
        self.blocks.resize(self.blocks.len().max(index + 1), Definition::default());
        self.blocks[index] = Definition { instructions, operands, words, is_call };
        Some(rest)
    }

    fn single<'w>(
        &mut self,
        accesses: usize,
        words: Words<'w>,
        consumer: &mut impl Consumer,
    ) -> Option<Words<'w>> {
        let (key, rest) = words.split_first_chunk()?;
        let (registers, rest) = rest.split_first_chunk()?;
        let (words, rest) = rest.split_at_checked(3 * accesses)?;
        let syscall = self.syscall_at.take().map(|at| [at, SYSCALL, 0].map(u64::to_le_bytes));
        let (key, words) = syscall.as_ref().map_or((key, words), |key| (key, &[][..]));
        let id = 2 * self.singles.len() + 1;
        let (id, instruction) = self.singles.entry(*key).or_insert_with(|| {
            let (address, code) = (number(&key[0]), key[1..].as_flattened());
            let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
            consumer.code(&Code { id, instructions: &[instruction] });
            (id, instruction)
        });
        self.single_operands.clear();
        let mut repeats = 0;
        for (index, [_, times, flags]) in words.as_chunks().0.iter().enumerate() {
            repeats = Some(number(times)).filter(|&times| times < MOST_REPEATS)?;
            self.single_operands.extend(operands(u64::from(number(flags) as u32), 3 * index));
        }
        self.single_operands.sort_by_key(|it| it.is_write);
        let operands = if repeats == 0 { &[][..] } else { &self.single_operands };
        let instructions = std::slice::from_ref(instruction);
        let block = Block { id: *id, thread: 0, count: 0, instructions, operands, words, repeats };
        consumer.block(block, is_call(instruction).map(|it| exit(it, instruction, registers)));
        Some(rest)
    }
}
