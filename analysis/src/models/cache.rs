//! A data cache of 32 KiB: 8 ways, lines of 64 bytes, least recently used goes first.

const LINE_BYTES: u64 = 64;
const WAYS: usize = 8;
const SETS: usize = 64;
/// No address lies in this line.
const EMPTY: u64 = u64::MAX;

#[derive(Clone)]
pub struct Cache {
    /// The lines of each set, the most recently used first.
    sets: [[u64; WAYS]; SETS],
}

impl Default for Cache {
    fn default() -> Self {
        Self { sets: [[EMPTY; WAYS]; SETS] }
    }
}

impl Cache {
    /// Reads or writes `size` bytes, and returns how many lines missed.
    #[inline]
    pub fn access(&mut self, address: u64, size: u64) -> u64 {
        let last = address.saturating_add(size.saturating_sub(1));
        (address / LINE_BYTES..last / LINE_BYTES + 1).map(|line| u64::from(self.misses(line))).sum()
    }

    #[inline]
    fn misses(&mut self, line: u64) -> bool {
        let mut displaced = line;
        for way in &mut self.sets[line as usize % SETS] {
            displaced = std::mem::replace(way, displaced);
            if displaced == line {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::Cache;

    fn second_sweep(bytes: u64) -> u64 {
        let mut cache = Cache::default();
        cache.access(0, bytes);
        cache.access(0, bytes)
    }

    #[test]
    fn one_line_too_many_evicts_a_whole_set() {
        assert_eq!(second_sweep(32 << 10), 0);
        assert_eq!(second_sweep((32 << 10) + 1), 9);
    }

    #[test]
    fn an_access_across_two_lines_misses_twice() {
        assert_eq!(Cache::default().access(60, 8), 2);
    }
}
