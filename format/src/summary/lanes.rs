//! What the events of a stream say about its threads that ran side by side.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::event::Task;
use crate::manifest::{Frequent, Parallelism};

const MOST_COUNTED: usize = 4096;
const MOST_LISTED: usize = 5;

/// Counts addresses in bounded memory, as Misra and Gries do. With too many, the counts are lower bounds.
#[derive(Default)]
struct Tally(BTreeMap<u64, u64>);

impl Tally {
    fn add(&mut self, address: u64) {
        *self.0.entry(address).or_default() += 1;
        if self.0.len() > MOST_COUNTED {
            self.0.values_mut().for_each(|count| *count -= 1);
            self.0.retain(|_, count| *count != 0);
        }
    }

    fn most_frequent(&self) -> Vec<Frequent> {
        let mut all =
            Vec::from_iter(self.0.iter().map(|(&address, &count)| Frequent { address, count }));
        all.sort_by_key(|it| Reverse(it.count));
        all.truncate(MOST_LISTED);
        all
    }
}

#[derive(Default)]
pub struct LaneSummary {
    /// The tasks whose stretch has begun, and is not committed.
    running: BTreeSet<Task>,
    lanes: usize,
    stretches: u64,
    instructions: u64,
    handovers: u64,
    addresses: Tally,
    code: Tally,
}

impl LaneSummary {
    pub fn begin(&mut self, task: Task) {
        self.running.insert(task);
        self.lanes = self.lanes.max(self.running.len());
        self.stretches += 1;
    }

    pub fn commit(&mut self, task: Task, ran: u64) {
        self.running.remove(&task);
        self.instructions = self.instructions.saturating_add(ran);
    }

    pub fn hand_over(&mut self, address: u64, code: u64) {
        self.handovers += 1;
        self.addresses.add(address);
        self.code.add(code);
    }

    /// `None` if its threads only took turns.
    pub fn parallelism(&self) -> Option<Parallelism> {
        (self.stretches != 0).then(|| Parallelism {
            lanes: self.lanes as u32,
            stretches: self.stretches,
            instructions: self.instructions,
            handovers: self.handovers,
            addresses: self.addresses.most_frequent(),
            code: self.code.most_frequent(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_address_stands_out_among_any_number_of_others() {
        let mut tally = Tally::default();
        (0..100_000).for_each(|at| tally.add(if at % 100 == 0 { 7 } else { 1000 + at }));
        let top = &tally.most_frequent()[0];
        assert!(top.address == 7 && (970..=1000).contains(&top.count), "{top:?}");
        assert!(tally.0.len() <= MOST_COUNTED);
    }
}
