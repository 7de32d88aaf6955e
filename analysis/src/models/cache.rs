//! A data cache of 32 KiB: 8 ways, lines of 64 bytes, least recently used goes first.
//!
//! It sees billions of accesses whose outcome no CPU can predict, so it decides without branches.

use std::mem::replace;

const LINE_BYTES: u64 = 64;
const WAYS: usize = 8;
const SETS: usize = 64;
/// No address lies in this line.
const EMPTY: u64 = u64::MAX;
const BATCH: usize = 1 << 10;
const NIBBLES: u32 = 0x1111_1111;

#[derive(Clone, Copy)]
struct Set {
    lines: [u64; WAYS],
    /// The ways as nibbles, the most recently used lowest.
    order: u32,
}

impl Set {
    #[inline]
    fn misses(&mut self, line: u64) -> bool {
        let oldest = self.order >> 28;
        let ways = (0..).zip(&self.lines);
        let found = ways.fold(0, |found, (way, &it)| found | u32::from(it == line) << way);
        let way = std::hint::select_unpredictable(found == 0, oldest, found.trailing_zeros());
        let others = self.order ^ way.wrapping_mul(NIBBLES);
        // The lowest nibble that is 0 borrows, and no other has its top bit set.
        let place = (others.wrapping_sub(NIBBLES) & NIBBLES << 3).trailing_zeros() & 28;
        let moved = u32::MAX >> (28 - place);
        self.order = self.order & !moved | self.order << 4 & moved | way;
        self.lines[way as usize % WAYS] = line;
        found == 0
    }
}

#[derive(Clone)]
pub struct Cache {
    sets: [Set; SETS],
    /// The line that each set was last asked for. Most accesses are to that one, and change nothing.
    newest: [u64; SETS],
    /// Lines are looked up in batches, by loops whose turns do not wait for each other.
    waiting: [u64; BATCH],
    length: usize,
    misses: u64,
}

impl Default for Cache {
    fn default() -> Self {
        let sets = [Set { lines: [EMPTY; WAYS], order: 0x7654_3210 }; SETS];
        Self { sets, newest: [EMPTY; SETS], waiting: [0; BATCH], length: 0, misses: 0 }
    }
}

impl Cache {
    /// Reads or writes `size` bytes.
    #[inline(always)]
    pub fn access(&mut self, address: u64, size: u32) {
        self.use_line(address / LINE_BYTES);
        let reach = address % LINE_BYTES + u64::from(size);
        if reach > LINE_BYTES {
            self.use_further_lines(address / LINE_BYTES, reach.div_ceil(LINE_BYTES));
        }
    }

    /// How many lines have missed since the last call.
    pub fn take_misses(&mut self) -> u64 {
        self.look_up();
        std::mem::take(&mut self.misses)
    }

    #[inline(always)]
    fn use_line(&mut self, line: u64) {
        self.waiting[self.length % BATCH] = line;
        self.length += 1;
        if self.length == BATCH {
            self.look_up();
        }
    }

    #[cold]
    fn use_further_lines(&mut self, first: u64, lines: u64) {
        (first + 1..first + lines).for_each(|line| self.use_line(line));
    }

    #[cold]
    fn look_up(&mut self) {
        let mut kept = 0;
        for index in 0..std::mem::take(&mut self.length) {
            let line = self.waiting[index % BATCH];
            self.waiting[kept % BATCH] = line;
            kept += usize::from(replace(&mut self.newest[line as usize % SETS], line) != line);
        }
        for &line in &self.waiting[..kept] {
            self.misses += u64::from(self.sets[line as usize % SETS].misses(line));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Draws, Purpose};

    fn second_sweep(bytes: u32) -> u64 {
        let mut cache = Cache::default();
        cache.access(0, bytes);
        cache.take_misses();
        cache.access(0, bytes);
        cache.take_misses()
    }

    #[test]
    fn one_line_too_many_evicts_a_whole_set() {
        assert_eq!(second_sweep(32 << 10), 0);
        assert_eq!(second_sweep((32 << 10) + 1), 9);
    }

    #[test]
    fn an_access_across_two_lines_misses_twice() {
        let mut cache = Cache::default();
        cache.access(60, 8);
        assert_eq!(cache.take_misses(), 2);
    }

    #[test]
    fn it_misses_as_plain_lists_in_order_of_use_do() {
        let (mut cache, mut lists, mut misses) = (Cache::default(), vec![Vec::new(); SETS], 0);
        let mut draws = Draws::new(1, Purpose::Baseline, 0);
        for line in (0..50_000).map(|_| draws.below(12 * SETS)) {
            cache.access(line as u64 * LINE_BYTES, 1);
            let list = &mut lists[line % SETS];
            misses += u64::from(!list.contains(&line));
            list.retain(|&it| it != line);
            list.insert(0, line);
            list.truncate(WAYS);
        }
        assert_eq!(cache.take_misses(), misses);
    }
}
