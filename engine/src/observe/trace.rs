//! The trace: a buffer of records, and their layouts.
//!
//! Translated code writes the records of blocks and transfers, and this module the rest. Nothing
//! tests for room there, so the dispatcher limits each run's budget to what the buffer can hold.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::{Count, GuestAddr};

use super::block::Stepped;
use super::captures::Use;
use crate::access::Access;
use crate::table::Table;
use crate::vector::little_endian;

/// The upper half of a record's first word. The lower half is an argument.
pub mod tag {
    /// The block of this number ran. Then the words that its addresses are worked out from.
    pub const BLOCK: u64 = 0;
    /// A block's number. Then its address, `bytes << 32 | words << 16 | accesses`, and its code
    /// padded to whole words. Then for each access
    /// `instruction << 48 | word << 32 | size << 8 | flags`, and what to add to that word.
    pub const DEFINE: u64 = 1;
    /// The block before stopped after this many instructions. Its later words mean nothing.
    pub const CUT: u64 = 2;
    /// One instruction with this many accesses ran. Then its address, two words of code, and the
    /// count, `rsp` and `rax` before it. Then for each access its address, its repeats and
    /// `size << 8 | flags`.
    pub const SINGLE: u64 = 3;
    /// A block's number. Then how many of its instructions ran, and how often.
    pub const RUNS: u64 = 4;
    /// Translated code starts with this budget. Then `rip` and the count.
    pub const ENTER: u64 = 5;
    /// A site's number. Then `pending << 8 | kind`, the address of its instruction, its target if
    /// that is fixed, and the start and end of its function. See [`Transfer`](super::Transfer).
    pub const SITE: u64 = 6;
    /// This plus a site's number: control has passed through it. The count afterwards is that of
    /// the last [`ENTER`] plus the budget, the site's `pending` and the signed argument.
    pub const FIRST_SITE: u64 = 16;

    /// A flag of an access. A prefetch has neither this nor [`WRITES`].
    pub const READS: u64 = 1;
    /// A flag of an access.
    pub const WRITES: u64 = 2;
    /// A flag of an access.
    pub const BACKWARDS: u64 = 4;
}

/// A kind of site, with the words that follow the first in its records. Registers are from before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// None.
    Jump,
    /// The target and `rsp`.
    IndirectJump,
    /// `rsp`.
    Call,
    /// The target and `rsp`.
    IndirectCall,
    /// The target, `rsp` and `rax`.
    Return,
}

impl Transfer {
    /// By their numbers.
    pub const ALL: [Self; 5] =
        [Self::Jump, Self::IndirectJump, Self::Call, Self::IndirectCall, Self::Return];

    /// The size of its records.
    pub fn words(self) -> u8 {
        [1, 3, 2, 3, 4][self as usize]
    }
}

/// A block of one `ret`, or of one call through memory, with all that can be wanted.
const MOST_WORDS_PER_INSTRUCTION: usize = 6;
/// More than the records of one translation.
const RESERVE: usize = 1 << 13;
/// A batch of this many words stays in the CPU's cache.
const BATCH: usize = 1 << 14;

pub(crate) struct Trace {
    /// Records that came before those in the table.
    earlier: Vec<u64>,
    table: Table<u64>,
    sites: u32,
    /// The most instructions that its reader wants at a time.
    longest_run: u64,
    /// It is full with this many words.
    batch: usize,
}

fn access_word(size: u64, reads: bool, writes: bool) -> u64 {
    size << 8 | (u64::from(reads) * tag::READS) | (u64::from(writes) * tag::WRITES)
}

impl Trace {
    pub fn new(table: Table<u64>) -> Self {
        Self { earlier: Vec::new(), table, sites: 0, longest_run: u64::MAX, batch: BATCH }
    }

    /// Must come before translated code writes any record.
    pub fn open(&mut self, longest_run: u64) {
        // Modelled code writes at least about one word for four instructions.
        (self.longest_run, self.batch) = (longest_run, (longest_run as usize / 4).clamp(1, BATCH));
        self.table.make_all_accessible();
    }

    /// Where translated code writes its next record.
    #[inline]
    pub fn cursor(&self) -> u64 {
        self.table.as_ptr_range().end as u64
    }

    #[inline]
    pub fn set_cursor(&mut self, cursor: u64) {
        self.table.set_length((cursor - self.table.address()) as usize / 8);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.table.len() >= self.batch
    }

    /// The largest budget for a run that may pass it by `overshoot` instructions.
    pub fn most_budget(&self, overshoot: u64) -> u64 {
        let room = self.table.room().saturating_sub(RESERVE) / MOST_WORDS_PER_INSTRUCTION;
        (room as u64).saturating_sub(overshoot).min(self.longest_run)
    }

    /// For a writer that cannot wait until the trace is taken.
    pub(super) fn make_room(&mut self) {
        if self.is_full() {
            self.earlier.extend_from_slice(&self.table);
            self.table.set_length(0);
        }
    }

    #[inline]
    pub fn take(&mut self, mut consume: impl FnMut(&[u64])) {
        for words in [&core::mem::take(&mut self.earlier)[..], &self.table] {
            if !words.is_empty() {
                consume(words);
            }
        }
        self.table.set_length(0);
    }

    pub(super) fn take_back(&mut self, words: usize) {
        self.table.set_length(self.table.len() - words);
    }

    fn add_code(&mut self, code: &[u8]) {
        code.chunks(8).for_each(|bytes| _ = self.table.push(little_endian(bytes)));
    }

    pub(super) fn define_block(
        &mut self,
        id: u32,
        (pc, code): (GuestAddr, &[u8]),
        words: usize,
        uses: &[Use],
    ) {
        let sizes = code.len() << 32 | words << 16 | uses.len();
        self.table.extend(&[tag::DEFINE << 32 | u64::from(id), pc.0, sizes as u64]);
        self.add_code(code);
        for &Use { instruction, operand, word, offset } in uses {
            let access = access_word(operand.size, operand.reads, operand.writes);
            self.table.extend(&[(instruction << 48 | word << 32) as u64 | access, offset]);
        }
    }

    pub(super) fn cut(&mut self, ran: u8) {
        self.table.push(tag::CUT << 32 | u64::from(ran));
    }

    pub(super) fn add_runs(&mut self, id: usize, instructions: u8, runs: u64) {
        self.table.extend(&[tag::RUNS << 32 | id as u64, instructions.into(), runs]);
    }

    pub(super) fn add_single(&mut self, single: &Stepped, accesses: &[Access]) {
        self.table.extend(&[tag::SINGLE << 32 | accesses.len() as u64, single.instruction.ip()]);
        self.add_code(&single.code);
        self.table.extend(&[single.count.0, single.rsp, single.rax]);
        for access in accesses {
            let flags = access_word(access.size, access.reads, access.writes)
                | (u64::from(access.backwards) * tag::BACKWARDS);
            self.table.extend(&[access.address.0, access.repeats, flags]);
        }
    }

    pub fn enter(&mut self, rip: GuestAddr, count: Count, budget: u64) {
        self.table.extend(&[tag::ENTER << 32 | budget, rip.0, count.0]);
    }

    /// Returns the tag of the new site's records.
    pub fn define_site(
        &mut self,
        kind: Transfer,
        (from, to): (GuestAddr, GuestAddr),
        pending: i8,
        function: &Range<GuestAddr>,
    ) -> u32 {
        let details = u64::from(pending as u8) << 8 | kind as u64;
        let first = tag::SITE << 32 | u64::from(self.sites);
        self.table.extend(&[first, details, from.0, to.0, function.start.0, function.end.0]);
        self.sites += 1;
        tag::FIRST_SITE as u32 + self.sites - 1
    }

    pub(super) fn forget_sites(&mut self) {
        self.sites = 0;
    }
}
