//! Finds the counts at which a process does what it could not do again by itself.
//!
//! Every event that changes registers or memory lies in a gap. An event at count N applies after the
//! first moment at N, so its gap is `N..N + 1`.

use std::collections::BTreeMap;
use std::ops::Range;

use pinball_format::event::{Event, Kind};
use pinball_replayer::{Count, Error, Listener, Moment, Observation, Session};

const SIGTRAP: u8 = 5;
const ALL_MEMORY: Range<u64> = 0..u64::MAX;

/// Counts that the executable does not run. It may be empty, and then only stops the guest.
#[derive(Default)]
pub struct Gap {
    pub counts: Range<Count>,
    /// The memory that its events change.
    pub changed: Vec<Range<u64>>,
}

/// The gaps that are still to come, by their first count.
#[derive(Default)]
pub struct Gaps(BTreeMap<Count, Gap>);

impl Gaps {
    /// Replays `session` to its end.
    pub fn find(mut session: Session, first_count: Count) -> Result<Self, Error> {
        let mut finder =
            Finder { gaps: Self::default(), process: session.process(), count: first_count };
        session.observe(Observation { events: true, ..Observation::default() })?;
        session.run(Default::default(), &mut finder)?;
        Ok(finder.gaps)
    }

    pub fn add(&mut self, counts: Range<Count>) -> &mut Gap {
        let gap = self.0.entry(counts.start).or_default();
        gap.counts = counts.start..gap.counts.end.max(counts.end);
        gap
    }

    pub fn next_start(&self) -> Option<Count> {
        self.0.keys().next().copied()
    }

    /// Takes the gaps that start at `count` or follow those without a break, as one.
    pub fn take_at(&mut self, count: Count) -> Gap {
        let mut all = Gap { counts: count..count, changed: Vec::new() };
        while let Some(next) = self.0.first_entry().filter(|it| *it.key() <= all.counts.end) {
            let Gap { counts, changed } = next.remove();
            all.counts.end = all.counts.end.max(counts.end);
            all.changed.extend(changed);
        }
        all
    }
}

struct Finder {
    gaps: Gaps,
    process: u32,
    /// The process's count at its last event.
    count: Count,
}

impl Listener for Finder {
    fn event(&mut self, at: Moment, event: &Event) -> Result<(), Error> {
        let is_ours = at.task.process == self.process;
        self.count = if is_ours { self.count.max(at.count) } else { self.count };
        let changed = match event.kind {
            // A `vfork` child shares the memory, and tools do not see what it writes.
            _ if !is_ours => Some(ALL_MEMORY),
            Kind::Progress
            | Kind::Checkpoint
            | Kind::Stretch
            | Kind::Commit { .. }
            | Kind::Handover { .. }
            | Kind::Waiting(_)
            | Kind::Note { .. }
            | Kind::Chain(_) => return Ok(()),
            // A simulator must see the instruction, so the executable runs it.
            Kind::Transcendental { .. } => return Ok(()),
            Kind::Exec { .. } | Kind::PartialRepeat { .. } => Some(ALL_MEMORY),
            ref other => other.changed_range(),
        };
        // A trap comes after its cause: `int3`, or a `popf` and the instruction that it steps.
        let causes = if matches!(event.kind, Kind::Signal { number: SIGTRAP, .. }) { 2 } else { 0 };
        let start = self.count.saturating_sub(causes);
        let gap = self.gaps.add(start..self.count.saturating_add(1));
        if gap.changed.last() != changed.as_ref() {
            gap.changed.extend(changed);
        }
        Ok(())
    }
}
