//! What the events alone say about a process: which thread ran when, and where programs begin.

use std::ops::RangeInclusive;

use pinball_format::Tracker;
use pinball_format::event::{Ending, Kind};

use crate::{Error, Recording};

pub struct Outline {
    /// The count at which each thread took over, in order.
    turns: Vec<(u64, u32)>,
    /// The first count of each program.
    programs: Vec<u64>,
    last_count: u64,
    pub ending: Option<Ending>,
}

impl Outline {
    pub fn read(recording: &Recording, process: u32) -> Result<Self, Error> {
        let listed = recording.pinball().manifest().process(process);
        let listed = listed.ok_or(Error::NoSuchProcess(process))?;
        let (last_count, ending) = (listed.instructions, listed.ending);
        let (mut turns, mut programs) = (vec![(0, 0)], vec![listed.first_count]);
        let (mut tracker, mut is_replaced) = (Tracker::default(), false);
        if listed.has_stream {
            let mut events = recording.pinball().events(process)?;
            while let Ok(Some(event)) = events.next_event() {
                tracker.follow(&event);
                match event.kind {
                    _ if tracker.task().process != process => {}
                    Kind::Start(_) => turns[0].1 = tracker.task().thread,
                    Kind::Switch(task) => turns.push((tracker.count(), task.thread)),
                    Kind::Exec { .. } => is_replaced = true,
                    Kind::Ready | Kind::Syscall(_) if std::mem::take(&mut is_replaced) => {
                        programs.push(tracker.count());
                    }
                    _ => {}
                }
            }
        }
        Ok(Self { turns, programs, last_count, ending })
    }

    /// The counts of the program that runs at `count`.
    pub fn program_at(&self, count: u64) -> RangeInclusive<u64> {
        let next = self.programs.partition_point(|&first| first <= count).max(1);
        let last = self.programs.get(next).map_or(self.last_count, |first| first.saturating_sub(1));
        self.programs[next - 1]..=last
    }

    pub fn last_count(&self) -> u64 {
        self.last_count
    }

    /// The count just before the last instruction that a thread has completed by `count`.
    pub fn last_instruction(&self, thread: u32, mut count: u64) -> Option<u64> {
        let begun = self.turns.partition_point(|&(start, _)| start < count);
        for &(start, running) in self.turns[..begun].iter().rev() {
            if running == thread && start < count {
                return Some(count - 1);
            }
            count = start;
        }
        None
    }
}
