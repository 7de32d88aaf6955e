//! Watchpoints.
//!
//! Translated code tests each access against a filter of the addresses' low 16 bits. The filter may
//! give a false alarm, after which the instruction is stepped, but it never misses an access.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::{GuestAddr, GuestRange, overlap};
use serde::{Deserialize, Serialize};

use crate::access::{Access, Operand};
use crate::table::Table;

/// Accesses up to this size use the finer of the two filters.
pub(crate) const SMALL_ACCESS: u64 = 8;

/// Memory whose use stops the guest, just after the instruction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watchpoint {
    /// Where.
    pub range: Range<GuestAddr>,
    /// Reading it stops.
    pub reads: bool,
    /// Writing it stops, by an instruction or by the kernel.
    pub writes: bool,
}

pub(crate) struct Watches {
    pub points: Vec<Watchpoint>,
    filters: Table<u8>,
}

impl Watches {
    pub fn new(filters: Table<u8>) -> Self {
        Self { points: Vec::new(), filters }
    }

    fn that_stop(&self, reads: bool, writes: bool) -> impl Iterator<Item = &Watchpoint> {
        self.points.iter().filter(move |point| point.reads && reads || point.writes && writes)
    }

    pub fn concern(&self, operand: &Operand) -> bool {
        self.that_stop(operand.reads, operand.writes).next().is_some()
    }

    /// The first watched address in a range that is read, written or both.
    pub fn first_in(
        &self,
        range: &Range<GuestAddr>,
        reads: bool,
        writes: bool,
    ) -> Option<GuestAddr> {
        let mut common = self.that_stop(reads, writes).map(|point| overlap(&point.range, range));
        common.find(|it| !it.is_empty()).map(|it| it.start)
    }

    /// The first watched address that one of `accesses` uses.
    pub fn hit(&self, accesses: &[Access]) -> Option<GuestAddr> {
        accesses.iter().find_map(|it| self.first_in(&it.range(), it.reads, it.writes))
    }

    /// Marks, by their low 16 bits, the addresses at which an access could reach a watchpoint.
    pub fn set(&mut self, points: Vec<Watchpoint>) {
        self.filters.set_length(2 << 16);
        self.filters.fill(0);
        for (filter, reach) in self.filters.chunks_mut(1 << 16).zip([SMALL_ACCESS, 64]) {
            for Watchpoint { range, .. } in &points {
                let near = range.start.saturating_sub(reach - 1)..range.end;
                near.raw()
                    .take(1 << 16)
                    .for_each(|address| filter[usize::from(address as u16)] = 1);
            }
        }
        self.points = points;
    }
}
