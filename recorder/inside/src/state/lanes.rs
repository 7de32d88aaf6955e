//! Hands out the lanes of an address space, and says whether its threads use them.
//!
//! A thread keeps its lane, and with it its rights, while it sleeps. Only `width` lanes run at once; other
//! threads wait for a *vacancy*.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID};
use pinball_engine::{Lane, Lanes, Machine, Mode, sys};
use pinball_link::{Settings, Threading};

use super::lane_credit::Credit;
use crate::host::clock::{cycles, nanoseconds};
use crate::host::futex;

/// A futex that changes whenever a waiting thread should look for a vacancy.
pub static VACANCIES: AtomicU32 = AtomicU32::new(0);

/// One lane comes back this often, in instructions, to do what is due now and then. All do while threads wait.
const SHORT_BUDGET: u64 = 1 << 23;
/// The others hardly ever, so private work takes no lock.
const LONG_BUDGET: u64 = 1 << 30;

struct Place {
    /// `None` while its thread runs it.
    lane: Option<Box<Lane>>,
    /// The thread that had it last, unless that has exited, and when.
    thread: Option<u32>,
    used_at: u64,
    budget: u64,
}

pub struct LanePool {
    lanes: Rc<Lanes>,
    width: u32,
    /// `None` if lanes are always open.
    credit: Option<Credit>,
    is_open: bool,
    places: Vec<Place>,
    running: u32,
    /// The sum of their budgets.
    budgets: u64,
    /// The threads that wait for a vacancy.
    pub waiting: u32,
    /// The wall time and the CPU time at the credit's last review.
    clocks: [i128; 2],
}

fn clocks() -> [i128; 2] {
    [CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID].map(nanoseconds)
}

impl LanePool {
    pub fn new(&Settings { threading, lanes, .. }: &Settings, machine: &Machine) -> Self {
        let width = if threading == Threading::Turns { 1 } else { lanes.into() };
        Self {
            lanes: Rc::clone(&machine.memory.lanes),
            width,
            credit: (threading == Threading::Auto).then(|| Credit::new(cycles())),
            is_open: threading == Threading::Parallel && width > 1,
            places: Vec::new(),
            running: 0,
            budgets: 0,
            waiting: 0,
            clocks: [0; 2],
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    fn is_any_back_soon(&self) -> bool {
        self.places.iter().any(|place| (1..=SHORT_BUDGET).contains(&place.budget))
    }

    /// The budget for the next stretch.
    pub fn budget(&self) -> u64 {
        if self.waiting == 0 && self.is_any_back_soon() { LONG_BUDGET } else { SHORT_BUDGET }
    }

    /// The most instructions that the running lanes have been allowed.
    pub fn budgets(&self) -> u64 {
        self.budgets
    }

    pub fn has_vacancy(&self) -> bool {
        self.running < self.width
    }

    /// For threads that take turns. `is_wanted` if one is waiting now.
    pub fn consider_opening(&mut self, now: u64, is_wanted: bool) {
        if !self.is_open
            && self.width > 1
            && self.credit.as_mut().is_some_and(|credit| credit.lets_open(now, is_wanted))
        {
            (self.is_open, self.clocks) = (true, clocks());
        }
    }

    fn close(&mut self) {
        self.is_open = false;
        self.wake_all();
    }

    /// Wakes the threads that wait for a vacancy, since they are to take turns for now.
    #[inline]
    pub fn wake_all(&self) {
        if self.waiting != 0 {
            VACANCIES.fetch_add(1, Relaxed);
            futex::wake_all(sys::input(&VACANCIES));
        }
    }

    /// Must come before the turn's holder sleeps or exits.
    #[inline]
    pub fn offer_vacancy(&self) {
        if self.waiting != 0 && self.has_vacancy() {
            VACANCIES.fetch_add(1, Relaxed);
            futex::wake_one(sys::input(&VACANCIES));
        } else if self.running != 0 && !self.is_any_back_soon() {
            let running = self.places.iter().position(|place| place.budget != 0);
            running.inspect(|&number| self.lanes.ask_to_stop(number));
        }
    }

    /// Ends the stretches that began before this time stamp.
    pub fn end_older(&self, time: u64) {
        let older = self.places.iter().enumerate().filter(|(_, place)| place.used_at < time);
        older.for_each(|(number, _)| self.lanes.ask_to_stop(number));
    }

    /// A thread's own lane, or else a free one, a new one or the longest unused. There must be a vacancy.
    /// If there is no lane at all, they close for good.
    pub fn take(&mut self, machine: &mut Machine, thread: u32) -> Option<Box<Lane>> {
        let idle = self.places.iter().enumerate().filter(|(_, place)| place.lane.is_some());
        let rank = |it: &Place| (it.thread != Some(thread), it.thread.is_some(), it.used_at);
        let mut best = idle.min_by_key(|(_, place)| rank(place)).map(|(number, _)| number);
        if best.is_none_or(|it| self.places[it].thread.is_some_and(|other| other != thread))
            // SAFETY: each number is opened once, or again after a fork has left its thread behind.
            && let Some(lane) = unsafe { machine.open_lane(self.places.len(), Mode::CheckedLane) }
        {
            best = Some(self.places.len());
            self.places.push(Place {
                lane: Some(lane.into()),
                thread: None,
                used_at: 0,
                budget: 0,
            });
        }
        let Some(place) = best.map(|number| &mut self.places[number]) else {
            self.width = 1;
            self.close();
            return None;
        };
        place.thread = Some(thread);
        place.lane.take()
    }

    pub fn give_back(&mut self, lane: Box<Lane>) {
        let number = lane.number();
        self.places[number].lane = Some(lane);
    }

    pub fn note_begin(&mut self, lane: &Lane, budget: u64, now: u64) {
        self.credit.iter_mut().for_each(|credit| credit.note_running(now, self.running));
        let place = &mut self.places[lane.number()];
        (place.used_at, place.budget) = (now, budget);
        (self.running, self.budgets) = (self.running + 1, self.budgets + budget);
    }

    /// The lane stopped at `stopped_at`. `is_likely_again` unless that was for a link.
    pub fn note_end(&mut self, lane: &Lane, stopped_at: u64, is_likely_again: bool) {
        let (now, running) = (cycles(), self.running);
        self.running -= 1;
        self.budgets -= core::mem::take(&mut self.places[lane.number()].budget);
        let Some(credit) = self.credit.as_mut().filter(|_| self.is_open) else { return };
        credit.note_running(now, running);
        credit.note_stop(now.saturating_sub(stopped_at), is_likely_again);
        let cores = || {
            let ([wall_before, cpu_before], [wall, cpu]) = (self.clocks, clocks());
            self.clocks = [wall, cpu];
            (100 * (cpu - cpu_before) / (wall - wall_before).max(1)) as i64
        };
        if !credit.keeps_open(cores) {
            self.close();
        }
    }

    pub fn note_exit(&mut self, thread: u32) {
        self.places.iter_mut().for_each(|place| _ = place.thread.take_if(|it| *it == thread));
        self.offer_vacancy();
    }
}
