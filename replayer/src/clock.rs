//! Converts one thread's own instruction count to the count of its process, by the events alone.
//!
//! It reads each stream once, so the counts that it is asked for must rise.

use pinball_format::event::Task;
use pinball_format::{EventReader, Tracker};

use crate::{Error, Recording};

/// Follows one thread's own count, which is 0 where the pinball begins.
pub struct ThreadClock {
    task: Task,
    /// The streams that are left, the next one last.
    streams: Vec<EventReader>,
    tracker: Tracker,
    partial: bool,
    /// The thread's and the process's counts after the thread's latest stretch.
    own: u64,
    count: u64,
}

impl ThreadClock {
    /// A clock before the thread's first instruction.
    pub fn new(recording: &Recording, task: Task) -> Result<Self, Error> {
        let pinball = recording.pinball();
        let listed = pinball.manifest().process(task.process);
        let listed = listed.ok_or(Error::NoSuchProcess(task.process))?;
        let streams = listed.streams().into_iter().rev().map(|stream| pinball.events(stream));
        let (streams, tracker) = (streams.collect::<Result<_, _>>()?, Tracker::default());
        let (partial, count) = (recording.partial, listed.first_count);
        Ok(Self { task, streams, tracker, partial, own: 0, count })
    }

    /// The process's count when the thread has run `own` instructions, or `None` if it never does.
    /// `own` must not go down between calls.
    pub fn count_at(&mut self, own: u64) -> Result<Option<u64>, Error> {
        while self.own < own {
            let Some(stream) = self.streams.last_mut() else { return Ok(None) };
            let event = stream.next_event();
            let Some(event) = event.or_else(|it| if self.partial { Ok(None) } else { Err(it) })?
            else {
                self.streams.pop();
                continue;
            };
            let ran = event.ran.saturating_add(event.kind.completes_instruction().into());
            if ran != 0 && self.tracker.task() == self.task {
                self.own = self.own.saturating_add(ran);
                self.count = self.tracker.count().saturating_add(ran);
            }
            self.tracker.follow(&event);
        }
        Ok(Some(self.count.saturating_sub(self.own - own)))
    }

    /// The process's count after the thread's last instruction so far.
    pub fn latest(&self) -> u64 {
        self.count
    }
}
