//! Code that runs straight through, and one run of it.

use iced_x86::Instruction;

/// Instructions that run one after another. Only the last can branch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Code<'a> {
    /// A small number, fit for an index. It is given out again once this code is gone.
    pub id: usize,
    /// Decoded at the guest's own addresses. There is at least one.
    pub instructions: &'a [Instruction],
    /// What they were decoded from.
    pub bytes: &'a [u8],
}

impl<'a> Code<'a> {
    /// Each instruction with its bytes.
    pub fn encodings(&self) -> impl Iterator<Item = (&'a Instruction, &'a [u8])> + use<'a> {
        self.instructions.iter().scan(self.bytes, |rest, instruction| {
            Some((instruction, rest.split_off(..instruction.len())?))
        })
    }
}

/// One run of a [`Code`].
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// See [`Code::id`].
    pub id: usize,
    /// The thread's number in its process.
    pub thread: u32,
    /// The count before its first instruction.
    pub count: u64,
    /// Those that completed: all of the code's, or its first few, and at least one.
    pub instructions: &'a [Instruction],
    pub(super) operands: &'a [Operand],
    /// The operands of all the code's prefetches.
    pub(super) prefetched: &'a [Operand],
    pub(super) words: &'a [[u8; 8]],
    pub(super) repeats: u64,
}

/// One read or one write of memory. An instruction that modifies memory has both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// An index into [`Block::instructions`].
    pub instruction: usize,
    /// Its first byte.
    pub address: u64,
    /// In bytes.
    pub size: u32,
    /// Otherwise it is a read.
    pub is_write: bool,
}

/// An access whose address is in a word of the block's record.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub instruction: u16,
    pub word: u16,
    /// What is added to the word.
    pub offset: u64,
    pub size: u32,
    /// What each repetition adds to the address.
    pub stride: i32,
    pub is_write: bool,
}

impl Block<'_> {
    /// With [`Wants::accesses`](super::Wants::accesses): each access, in order. The stack's are
    /// among them, as is each element of a `rep` instruction or of a gather.
    #[inline]
    pub fn accesses(&self) -> impl Iterator<Item = Access> {
        Accesses { block: *self, rest: self.operands.iter(), repetition: 0 }
    }

    /// With [`Wants::accesses`](super::Wants::accesses): the address of each prefetch, as a read
    /// of one byte. These are not among the [`accesses`](Self::accesses), and need not be mapped.
    #[inline]
    pub fn prefetches(&self) -> impl Iterator<Item = Access> {
        let has_run = |it: &&Operand| usize::from(it.instruction) < self.instructions.len();
        self.prefetched.iter().filter(has_run).map(|operand| self.access(operand, 0))
    }

    #[inline(always)]
    fn access(&self, operand: &Operand, repetition: u64) -> Access {
        let &Operand { instruction, word, offset, size, stride, is_write } = operand;
        let first = u64::from_le_bytes(self.words[usize::from(word)]).wrapping_add(offset);
        let address = first.wrapping_add(repetition.wrapping_mul(stride as u64));
        Access { instruction: instruction.into(), address, size, is_write }
    }
}

struct Accesses<'a> {
    block: Block<'a>,
    rest: std::slice::Iter<'a, Operand>,
    repetition: u64,
}

impl Iterator for Accesses<'_> {
    type Item = Access;

    #[inline(always)]
    fn next(&mut self) -> Option<Access> {
        let operand = self.rest.next().or_else(|| {
            self.repetition += 1;
            (self.repetition < self.block.repeats).then_some(())?;
            self.rest = self.block.operands.iter();
            self.rest.next()
        })?;
        Some(self.block.access(operand, self.repetition))
    }

    /// Nearly every block runs once, and then needs only a plain loop.
    #[inline(always)]
    fn fold<T, F: FnMut(T, Access) -> T>(mut self, mut value: T, mut combine: F) -> T {
        if self.block.repeats > 1 {
            return std::iter::from_fn(|| self.next()).fold(value, combine);
        }
        for operand in self.rest {
            value = combine(value, self.block.access(operand, 0));
        }
        value
    }
}
