//! Allocations, their peak and their leaks, by call stack.

mod leaks;
mod ledger;
mod tracker;

use std::cmp::Reverse;

use pinball_replayer::{Error, Session};
use serde::Serialize;

use self::ledger::{Level, Totals};
use self::tracker::Tracker;
use super::graph::{Graph, Measure};
use super::report::{Axis, Counter, Report, Table, Timeline};
use super::show;
use super::view::{Followed, Scope, follow};
use crate::callers::CallStack;

#[derive(Serialize)]
pub struct Memory {
    #[serde(flatten)]
    pub totals: Totals,
    /// The same without mappings and `sbrk`.
    pub heap: Totals,
    /// Sorted by peak, the largest first.
    pub sites: Vec<Site>,
    pub history: Vec<Level>,
}

/// The allocations of one call stack.
#[derive(Serialize)]
pub struct Site {
    pub allocator: String,
    #[serde(flatten)]
    pub totals: Totals,
    /// The call stack, starting at the allocator's caller.
    pub stack: CallStack,
}

/// Replays the scope, from where `session` stands. `progress` is told each count that is reached.
pub fn memory(
    session: &mut Session,
    scope: Scope,
    progress: &mut dyn FnMut(u64),
) -> Result<Memory, Error> {
    let mut tracker = Tracker::new(scope);
    let Followed { stacks, symbols, end } = follow(session, scope, &mut tracker, progress)?;
    let Tracker { mut ledger, landmarks, origins, .. } = tracker;
    leaks::settle(&mut ledger, landmarks, session, &symbols)?;
    let used = origins.into_iter().zip(&ledger.sites).filter(|(_, it)| it.allocations > 0);
    let mut sites = Vec::from_iter(used.map(|((allocator, stack), &totals)| Site {
        allocator,
        totals,
        stack: stacks.places.call_stack(&stack),
    }));
    sites.sort_by_key(|site| Reverse(site.totals.peak_bytes));
    Ok(Memory { totals: ledger.all, heap: ledger.heap, sites, history: ledger.take_history(end) })
}

impl Report for Memory {
    fn tables(&self) -> Vec<Table> {
        show::memory(self)
    }

    fn graphs(&self) -> Vec<Graph> {
        let graph = |measure, weight: fn(&Totals) -> u64| {
            Graph::of_stacks(measure, self.sites.iter().map(|it| (&it.stack, weight(&it.totals))))
        };
        vec![
            graph(Measure::AllocatedBytes, |it| it.allocated_bytes),
            graph(Measure::Allocations, |it| it.allocations),
            graph(Measure::LeakedBytes, |it| it.leaked_bytes),
            graph(Measure::ReachableBytes, |it| it.reachable_bytes),
        ]
    }

    fn timeline(&self) -> Timeline {
        let counter = |name, bytes: fn(&Level) -> u64| Counter {
            name,
            values: self.history.iter().map(|level| (level.count, bytes(level))).collect(),
        };
        let counters =
            vec![counter("heap", |it| it.heap_bytes), counter("mappings", |it| it.mapped_bytes)];
        Timeline { axis: Axis::Count, tracks: Vec::new(), counters }
    }
}
