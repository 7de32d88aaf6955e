//! The blocks and mappings that a program holds, and the sums over them.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::Serialize;

/// The history has the peak and the end of each of this many equal parts of the run.
const PARTS: u64 = 500;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Totals {
    pub allocations: u64,
    pub allocated_bytes: u64,
    /// The most that was held at one time.
    pub peak_bytes: u64,
    /// Still allocated at the end, with no way to it from the program's variables.
    pub leaked_bytes: u64,
    pub leaked_blocks: u64,
    pub reachable_bytes: u64,
    pub reachable_blocks: u64,
    #[serde(skip)]
    held_bytes: u64,
}

/// What is held from a count on.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Level {
    pub count: u64,
    pub heap_bytes: u64,
    pub mapped_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    /// `None` if it is not reported. It can still point to others.
    pub site: Option<usize>,
    pub size: u64,
    /// It came from the kernel, and not from an allocator.
    pub is_mapping: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub all: Totals,
    pub heap: Totals,
    pub sites: Vec<Totals>,
    blocks: FxHashMap<u64, Allocation>,
    mappings: BTreeMap<u64, Allocation>,
    history: Vec<Level>,
    part_length: u64,
    /// The highest level and the latest, in the present part of the run.
    peak: Level,
    latest: Level,
}

impl Ledger {
    pub fn new(counts: Range<u64>) -> Self {
        let start = Level { count: counts.start, ..Level::default() };
        let part_length = counts.end.saturating_sub(counts.start) / PARTS + 1;
        Self { history: vec![start], part_length, peak: start, latest: start, ..Self::default() }
    }

    fn change(&mut self, allocation: Allocation, change: impl Fn(&mut Totals)) {
        let Some(site) = allocation.site else { return };
        self.sites.resize(self.sites.len().max(site + 1), Totals::default());
        let heap = (!allocation.is_mapping).then_some(&mut self.heap);
        [&mut self.all, &mut self.sites[site]].into_iter().chain(heap).for_each(change);
    }

    /// Counts a new allocation, and holds it.
    pub fn allocate(&mut self, address: u64, allocation: Allocation) {
        self.change(allocation, |totals| {
            totals.allocations += 1;
            totals.allocated_bytes = totals.allocated_bytes.saturating_add(allocation.size);
        });
        self.hold(address, allocation);
    }

    pub fn hold(&mut self, address: u64, allocation: Allocation) {
        // An earlier block at this address must have been freed by a function without a probe.
        let replaced = match allocation.is_mapping {
            true => self.mappings.insert(address, allocation),
            false => self.blocks.insert(address, allocation),
        };
        replaced.into_iter().for_each(|old| self.release(old));
        self.change(allocation, |totals| {
            totals.held_bytes = totals.held_bytes.wrapping_add(allocation.size);
            totals.peak_bytes = totals.peak_bytes.max(totals.held_bytes);
        });
    }

    fn release(&mut self, allocation: Allocation) {
        self.change(allocation, |it| it.held_bytes = it.held_bytes.wrapping_sub(allocation.size));
    }

    pub fn free(&mut self, address: u64) -> Option<Allocation> {
        self.blocks.remove(&address).inspect(|&block| self.release(block))
    }

    /// Says whether any of the program's mappings was there.
    pub fn unmap(&mut self, Range { start, end }: Range<u64>) -> bool {
        let before = self.mappings.range(..end).rev();
        let hit = before.take_while(|(at, it)| at.saturating_add(it.size) > start);
        let hit: Vec<_> = hit.map(|(&at, &it)| (at, it)).collect();
        for &(at, mapping) in &hit {
            self.mappings.remove(&at);
            self.release(mapping);
            let rests = [at..start, end..at.saturating_add(mapping.size)];
            for rest in rests.into_iter().filter(|rest| !rest.is_empty()) {
                self.hold(rest.start, Allocation { size: rest.end - rest.start, ..mapping });
            }
        }
        !hit.is_empty()
    }

    /// The program has been replaced.
    pub fn clear(&mut self) {
        self.unmap(0..u64::MAX);
        std::mem::take(&mut self.blocks).into_values().for_each(|block| self.release(block));
    }

    /// The start of the program's mapping that holds an address.
    pub fn mapping_at(&self, address: u64) -> Option<u64> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.size).then_some(start)
    }

    /// All that is held now, with the mappings first.
    pub fn held(&self) -> Vec<(u64, Allocation)> {
        self.mappings.iter().chain(&self.blocks).map(|(&at, &it)| (at, it)).collect()
    }

    /// Counts what is held at the end as reachable or as lost.
    pub fn settle(&mut self, allocation: Allocation, is_reachable: bool) {
        self.change(allocation, |it| {
            let (bytes, blocks) = match is_reachable {
                true => (&mut it.reachable_bytes, &mut it.reachable_blocks),
                false => (&mut it.leaked_bytes, &mut it.leaked_blocks),
            };
            (*bytes, *blocks) = (bytes.saturating_add(allocation.size), *blocks + 1);
        });
    }

    /// Adds what is held now to the history.
    pub fn note(&mut self, count: u64) {
        // A call is noted at its entry, and another thread may have overtaken it.
        let (count, heap_bytes) = (count.max(self.latest.count), self.heap.held_bytes);
        let now =
            Level { count, heap_bytes, mapped_bytes: self.all.held_bytes.wrapping_sub(heap_bytes) };
        if count / self.part_length != self.latest.count / self.part_length {
            self.history.extend([self.peak, self.latest]);
            self.peak = now;
        } else if self.all.held_bytes > self.peak.heap_bytes.wrapping_add(self.peak.mapped_bytes) {
            self.peak = now;
        }
        self.latest = now;
    }

    pub fn take_history(&mut self, end: u64) -> Vec<Level> {
        self.note(end);
        self.history.extend([self.peak, self.latest]);
        self.history.dedup();
        std::mem::take(&mut self.history)
    }
}
