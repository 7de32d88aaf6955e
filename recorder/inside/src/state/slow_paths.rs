//! Tells the user when most of a process's time goes to a slow path.

use alloc::format;
use alloc::string::String;

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID};
use pinball_engine::detours::Detour;
use pinball_link::Message;

use crate::host::clock::{cycles, nanoseconds};
use crate::memory::Guest;

/// Less time than this, a fifth of a second or so, is not worth a word.
const LEAST_CYCLES: u64 = 1 << 29;

/// When the calling process is next judged.
pub struct SlowPaths {
    due: u64,
    /// The time stamp counter and the clock at one moment, to turn the one into the other.
    start: (u64, i128),
}

impl SlowPaths {
    pub fn new() -> Self {
        Self { due: LEAST_CYCLES, start: (cycles(), nanoseconds(CLOCK_MONOTONIC)) }
    }

    #[inline]
    pub fn review(&mut self, guest: &mut Guest) {
        if guest.machine.cpu.detours.cycles >= self.due {
            self.judge(guest);
        }
    }

    #[cold]
    fn judge(&mut self, guest: &mut Guest) {
        let detours = &guest.machine.cpu.detours;
        let elapsed = nanoseconds(CLOCK_MONOTONIC) - self.start.1;
        let ticks = i128::from(cycles().wrapping_sub(self.start.0).max(1));
        let slow = i128::from(detours.cycles) * elapsed / ticks;
        self.due = detours.cycles + LEAST_CYCLES;
        if let Some((detour, pc)) = detours.worst
            && 2 * slow > nanoseconds(CLOCK_PROCESS_CPUTIME_ID)
        {
            self.due = u64::MAX;
            let file = guest.map.get(pc).filter(|it| it.source_at(pc).is_some());
            let place = file.map(|it| (&*it.name, it.offset_of(pc)));
            let cause = &describe(detour);
            guest.log.channel.tell(&Message::Slow { cause, address: pc.0, place }, None);
        }
    }
}

fn describe(detour: Detour) -> String {
    match detour {
        Detour::Emulated(name) => format!("emulating the instruction {name:?}").to_lowercase(),
        Detour::Traced => "running under the trap flag".into(),
        Detour::WritesCode => "writing to pages that also hold running code".into(),
        Detour::SharedMemory => {
            "shared memory that keeps changing, or that needs its instruction run alone".into()
        }
    }
}
