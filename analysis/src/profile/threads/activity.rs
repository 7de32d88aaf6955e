//! What one thread did when, in a bounded number of stretches.

/// When a thread has more, short neighbours are joined.
const MOST_STRETCHES: usize = 4000;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    /// It could run, but another thread has the turn.
    Ready,
    /// It waits for the lock at this address.
    Locked(u64),
    /// It waits for a condition or a thread, or is in another system call.
    Idle,
}

#[derive(Clone, Copy)]
pub struct Stretch {
    pub state: State,
    pub start: u64,
    pub end: u64,
}

/// Stretches that follow each other without a gap.
pub struct Activity {
    pub stretches: Vec<Stretch>,
    end: u64,
    /// Two neighbours that are both shorter become one, with the state of the longer.
    resolution: u64,
}

impl Activity {
    pub fn new(start: u64) -> Self {
        Self { stretches: Vec::new(), end: start, resolution: 0 }
    }

    /// The thread was in this state from the end of the last stretch up to `end`.
    pub fn extend_to(&mut self, end: u64, state: State) {
        if end > self.end {
            let start = std::mem::replace(&mut self.end, end);
            self.push(Stretch { state, start, end });
        }
        while self.stretches.len() > MOST_STRETCHES {
            let length = self.end - self.stretches[0].start;
            self.resolution = (2 * self.resolution).max(2 * length / MOST_STRETCHES as u64);
            std::mem::take(&mut self.stretches).into_iter().for_each(|it| self.push(it));
        }
    }

    fn push(&mut self, next: Stretch) {
        let length = |it: &Stretch| it.end - it.start;
        match self.stretches.last_mut() {
            Some(last) if last.state == next.state => last.end = next.end,
            Some(last) if length(last).max(length(&next)) < self.resolution => {
                last.state = if length(last) < length(&next) { next.state } else { last.state };
                last.end = next.end;
            }
            _ => self.stretches.push(next),
        }
    }
}
