//! Decides for `--threads auto` whether lanes are worth what they cost.
//!
//! An address space earns credit as time passes, and when its lanes get more done than turns would. It pays
//! when they get less done. Lanes close when the credit is gone, so they never cost more than a small share
//! of the run. All times are cycles of the time stamp counter.

/// About a millisecond.
const MILLISECOND: i64 = 3 << 20;
const FIRST_CREDIT: i64 = 15 * MILLISECOND;
const MOST_CREDIT: i64 = 40 * MILLISECOND;
/// A try with less would end before the code is translated.
const LEAST_TO_OPEN: i64 = 8 * MILLISECOND;
/// One cycle in this many is earned anyway.
const CYCLES_PER_CREDIT: i64 = 32;
/// Lanes open when threads have been waiting for the turn for so long.
const LEAST_WAIT: i64 = 4 * MILLISECOND;
/// Code that tests its rights gets this much done, in percent.
const EFFICIENCY: i64 = 75;
/// What the end of a stretch costs besides the wait for the turn: cold caches, and a replay's exact stop.
const STRETCH_COST: i64 = MILLISECOND / 200;
const REVIEW_INTERVAL: i64 = 10 * MILLISECOND;

pub struct Credit {
    credit: i64,
    /// How long threads have been waiting for the turn lately.
    waited: i64,
    updated_at: u64,
    /// Since the last review: the time, the time of all lanes together, and the most that ran at once.
    elapsed: i64,
    worked: i64,
    most_running: u32,
}

impl Credit {
    pub fn new(now: u64) -> Self {
        let credit = FIRST_CREDIT;
        Self { credit, waited: 0, updated_at: now, elapsed: 0, worked: 0, most_running: 0 }
    }

    fn pass_time(&mut self, now: u64) -> i64 {
        let passed =
            (now.wrapping_sub(core::mem::replace(&mut self.updated_at, now)) as i64).max(0);
        self.credit = MOST_CREDIT.min(self.credit + passed / CYCLES_PER_CREDIT);
        passed
    }

    /// For threads that take turns. `is_wanted` if one is waiting now.
    pub fn lets_open(&mut self, now: u64, is_wanted: bool) -> bool {
        let passed = self.pass_time(now).min(LEAST_WAIT / 2);
        self.waited = (self.waited + if is_wanted { passed } else { -passed }).clamp(0, LEAST_WAIT);
        self.waited == LEAST_WAIT && self.credit >= LEAST_TO_OPEN
    }

    /// Must come whenever a stretch begins or ends, with the lanes that have been `running` until now.
    pub fn note_running(&mut self, now: u64, running: u32) {
        // While all threads sleep, turns would get nothing done either.
        let passed =
            self.pass_time(now).min(if running == 0 { MILLISECOND / 20 } else { i64::MAX });
        self.elapsed += passed;
        self.worked += passed * i64::from(running);
        self.most_running = self.most_running.max(running);
    }

    /// Takes note of the end of a stretch, whose thread has then waited so long for the turn.
    pub fn note_stop(&mut self, waited: u64, is_likely_again: bool) {
        self.worked -= waited as i64 + if is_likely_again { STRETCH_COST } else { 0 };
    }

    /// Whether lanes stay open. `cores` gives the percent of one core that the process has had since its
    /// last call; on a busy machine that is less than the lanes suggest.
    pub fn keeps_open(&mut self, cores: impl FnOnce() -> i64) -> bool {
        let elapsed = self.elapsed;
        let gain = |worked: i64| worked * EFFICIENCY / 100 - elapsed;
        if elapsed < REVIEW_INTERVAL && self.credit + gain(self.worked) >= 0 {
            return true;
        }
        self.credit = MOST_CREDIT.min(self.credit + gain(self.worked.min(elapsed * cores() / 100)));
        let stays = self.credit >= 0 && self.most_running > 1;
        (self.elapsed, self.worked, self.most_running, self.waited) = (0, 0, 0, 0);
        stays
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The percent of ten seconds in which lanes are open, if `lanes` of them run stretches of this length.
    fn share_open(lanes: u32, stretch: i64, cores: i64) -> u64 {
        let (mut credit, mut now, mut is_open, mut open_for) = (Credit::new(0), 0, false, 0);
        while now < 10_000 * MILLISECOND as u64 {
            let step = if is_open { stretch as u64 / u64::from(lanes) } else { MILLISECOND as u64 };
            now += step;
            is_open = if is_open {
                open_for += step;
                credit.note_running(now, lanes);
                credit.note_stop(0, true);
                credit.keeps_open(|| cores)
            } else {
                credit.lets_open(now, true)
            };
        }
        100 * open_for / now
    }

    #[test]
    fn lanes_stay_open_only_while_they_gain() {
        assert_eq!(share_open(2, MILLISECOND, 200), 99);
        assert!(share_open(2, MILLISECOND / 200, 200) <= 4);
        assert!(share_open(2, MILLISECOND, 100) <= 15);
        assert!(share_open(1, MILLISECOND, 100) <= 15);
    }

    #[test]
    fn lanes_do_not_open_for_one_busy_thread() {
        let mut credit = Credit::new(0);
        assert!(
            (1..10_000).all(|tick| !credit.lets_open(tick * MILLISECOND as u64, tick % 3 == 0))
        );
    }
}
