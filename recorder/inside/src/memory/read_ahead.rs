//! Guesses how much more of a shadow the guest is about to read. Each miss leaves translated code,
//! but each changed byte that is refreshed goes into the log, whether it is read or not.

use core::ops::Range;

use pinball_guest::{Count, GuestAddr, GuestRange};

/// What is refreshed at once starts at a cache line.
pub const LINE: u64 = 64;
const LONGEST: u64 = 16 << 10;
/// Two misses are related if no more instructions than this lie between them.
const SOON: u64 = 256;
/// So many related misses in different lines of a page suggest that it has been rewritten.
const MISSES_FOR_A_PAGE: u32 = 3;
/// An instruction whose miss has led to that gets its page at once this many times, and is then tried again.
const PAGES_ON_TRUST: u32 = 31;

#[derive(Default)]
pub struct ReadAhead {
    /// What was last refreshed, and when.
    last: Range<GuestAddr>,
    count: Count,
    misses_in_page: u32,
    /// The instruction of the first of those misses.
    first_code: GuestAddr,
    /// By a hash of their address: such instructions, and how many more pages each gets.
    trusted: [(GuestAddr, u32); 16],
}

fn place_of(code: GuestAddr) -> usize {
    (code.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) as usize
}

impl ReadAhead {
    /// Whether nothing has been refreshed for the instruction at this count.
    pub fn is_first_try(&self, count: Count) -> bool {
        count != self.count
    }

    /// What to refresh for a read that has missed. It grows while the guest reads straight on.
    pub fn widen(
        &mut self,
        read: &Range<GuestAddr>,
        (code, count): (GuestAddr, Count),
    ) -> Range<GuestAddr> {
        let (last, mut lines) = (&self.last, read.clone());
        lines.start.0 &= !(LINE - 1);
        lines.end = GuestAddr(read.end.0.saturating_add(LINE - 1) & !(LINE - 1));
        let is_related = count.0.wrapping_sub(self.count.0) <= SOON
            && last.start.page_start() == lines.start.page_start()
            && !last.contains(&lines.start);
        self.misses_in_page = if is_related { self.misses_in_page + 1 } else { 1 };
        let more = (2 * last.length()).min(LONGEST);
        if lines.start <= last.end && last.end < lines.end {
            lines.end = lines.end.max(last.end.saturating_add(more));
        } else if lines.start < last.start && last.start <= lines.end {
            lines.start = lines.start.min(last.start.saturating_sub(more));
        }
        if !is_related {
            self.first_code = code;
        }
        let (trusted, left) = &mut self.trusted[place_of(self.first_code)];
        if self.misses_in_page >= MISSES_FOR_A_PAGE {
            (*trusted, *left, lines) = (self.first_code, PAGES_ON_TRUST, lines.pages());
        } else if *trusted == code && *left != 0 {
            (*left, lines) = (*left - 1, lines.pages());
        }
        (self.last, self.count) = (lines.clone(), count);
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lengths that are refreshed for reads of a word, so many instructions apart.
    fn lengths<const N: usize>(offsets: [u64; N], apart: u64) -> [u64; N] {
        let (mut ahead, mut count) = (ReadAhead::default(), Count::ZERO);
        offsets.map(|offset| {
            count += apart;
            ahead.widen(&GuestAddr(0x10_0000 + offset).span(8), (GuestAddr(0x400), count)).length()
        })
    }

    #[test]
    fn only_a_search_or_a_scan_gets_more_than_a_line() {
        assert_eq!(lengths([8, 8, 8, 8], 10), [64; 4]);
        assert_eq!(lengths([8, 2048, 1024], 1000), [64; 3]);
        assert_eq!(lengths([8, 2048, 1024], 10), [64, 64, 4096]);
        assert_eq!(lengths([8, 2048, 1024, 9000], 10), [64, 64, 4096, 4096]);
        assert_eq!(lengths([0, 64, 192], 1000), [64, 128, 256]);
    }
}
