//! When a checkpoint is taken: when one is wanted, and the run has earned what it will cost.
//!
//! A process earns a share of the time that it runs. So a large one has fewer checkpoints, and the
//! time and the disk that they take stay in proportion to the run. All times are in nanoseconds.

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID};
use pinball_link::Checkpointing;

use crate::host::clock::{cycles, nanoseconds};

/// The time stamp counter is read once in this many calls, and the clocks once in this many cycles.
const CALLS_PER_LOOK: u32 = 8;
const CYCLES_PER_LOOK: u64 = 1 << 27;
/// Incremental checkpoints are this much CPU time apart, or this fraction of the run so far.
const SPARSE: (u64, u64) = (1_500_000_000, 16);
const DENSE: (u64, u64) = (150_000_000, 32);
/// What dense checkpoints may cost before anything has been earned.
const DENSE_CREDIT: u64 = 100_000_000;
/// In percent: of the CPU time, and for periodic checkpoints also of the wall time.
const INCREMENTAL_SHARE: u64 = 4;
const PERIODIC_SHARES: [u64; 2] = [4, 2];
/// What a kilobyte costs: to walk its page table, to hash, to hand over, and to compress and write.
const WALKING: u64 = 1;
const HASHING: u64 = 300;
const SENDING: u64 = 700;
const STORING: u64 = 2500;

fn clock(id: u32) -> u64 {
    nanoseconds(id) as u64
}

pub struct Pacing {
    /// `None` for incremental checkpoints.
    period: Option<u64>,
    is_dense: bool,
    calls_left: u32,
    looked_at: u64,
    born_at: u64,
    /// The wall time and the CPU time at the last checkpoint.
    last: [u64; 2],
    /// The CPU time at which the work in hand began.
    began: u64,
    earned: u64,
    spent: u64,
    /// What the next checkpoint is known to cost at least.
    price: u64,
    /// The bytes that the last checkpoint looked at and did not have to store.
    unchanged: u64,
}

impl Pacing {
    pub fn new(checkpointing: Checkpointing) -> Option<Self> {
        let period = match checkpointing {
            Checkpointing::Off => return None,
            Checkpointing::Incremental | Checkpointing::Dense => None,
            Checkpointing::Periodic(milliseconds) => {
                Some(milliseconds.max(1).saturating_mul(1_000_000))
            }
        };
        let (born_at, looked_at) = (clock(CLOCK_MONOTONIC), cycles());
        let (calls_left, began, earned, spent, price, unchanged) = Default::default();
        Some(Self {
            period,
            is_dense: checkpointing == Checkpointing::Dense,
            calls_left,
            looked_at,
            born_at,
            last: [born_at, 0],
            began,
            earned,
            spent,
            price,
            unchanged,
        })
    }

    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.calls_left = self.calls_left.checked_sub(1).unwrap_or(CALLS_PER_LOOK);
        self.calls_left == 0
            && cycles().wrapping_sub(self.looked_at) > CYCLES_PER_LOOK
            && self.look()
    }

    #[cold]
    fn look(&mut self) -> bool {
        let ([last_wall, last_cpu], wall, cpu) =
            (self.last, clock(CLOCK_MONOTONIC), clock(CLOCK_PROCESS_CPUTIME_ID));
        (self.looked_at, self.began) = (cycles(), cpu);
        let ((least, per_run), credit) =
            if self.is_dense { (DENSE, DENSE_CREDIT) } else { (SPARSE, 0) };
        let is_wanted = match self.period {
            // Periods are counted from the clock's zero, so that they run on through `execve`.
            Some(period) => wall / period != last_wall / period,
            None => cpu.saturating_sub(last_cpu) >= least.max(cpu / per_run),
        };
        let [of_cpu, of_wall] = self.period.map_or([INCREMENTAL_SHARE, 0], |_| PERIODIC_SHARES);
        self.earned =
            credit + cpu / 100 * of_cpu + wall.saturating_sub(self.born_at) / 100 * of_wall;
        is_wanted && self.can_pay(self.price)
    }

    fn can_pay(&mut self, price: u64) -> bool {
        self.price = price;
        self.earned >= self.spent + price
    }

    /// Whether the page tables of so many bytes can be walked now.
    pub fn can_list(&mut self, bytes: u64) -> bool {
        self.can_pay(bytes / 1024 * WALKING)
    }

    /// Whether a checkpoint of so many written bytes can be taken now. It is expected to find as
    /// much unchanged as the last did.
    pub fn can_store(&mut self, bytes: u64) -> bool {
        let listing = self.charge_time();
        let changed = bytes.saturating_sub(self.unchanged);
        let can = self.can_pay(bytes / 1024 * HASHING + changed / 1024 * (SENDING + STORING));
        // The next attempt has to list them again.
        self.price += 2 * listing;
        can
    }

    /// Takes note of a checkpoint that has looked at `bytes`, and sent `sent`.
    pub fn charge(&mut self, bytes: u64, sent: u64) {
        self.charge_time();
        self.spent += sent / 1024 * STORING;
        self.unchanged = bytes.saturating_sub(sent);
        (self.last, self.price) = ([clock(CLOCK_MONOTONIC), self.began], 0);
    }

    fn charge_time(&mut self) -> u64 {
        let now = clock(CLOCK_PROCESS_CPUTIME_ID);
        let took = now.saturating_sub(core::mem::replace(&mut self.began, now));
        self.spent += took;
        took
    }
}
