//! Takes [checkpoints](pinball_format::checkpoint) of an address space.
//!
//! The thread whose turn it is stops all lanes and does the work, so nothing changes meanwhile. It finds the changed
//! pages by their hashes: soft-dirty bits are missing in many kernels, and a guest could notice a
//! frozen `fork` of itself. A checkpoint that fails is left out, and the recording goes on.

mod outbox;
mod pacing;
mod pages;

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::O_RDONLY;
use pinball_engine::sys;
use pinball_format::checkpoint::Part;
use pinball_format::event::{self, Event, Kind, Start, Task};
use pinball_guest::GuestAddr;
use pinball_link::Checkpointing;
use pinball_link::checkpoint::MOST_WAITING;
use pinball_runtime::convert::name_vectors;

use self::outbox::{BODY_BYTES, Outbox};
use self::pacing::Pacing;
use self::pages::{Candidates, StoredPages};
use super::parked::ParkedTasks;
use crate::host::files::{self, CWD};
use crate::host::limits::RaisedLimits;
use crate::host::procfs::Pagemap;
use crate::memory::Guest;

pub struct Checkpointer {
    pacing: Pacing,
    /// `None` if each checkpoint has all pages.
    stored: Option<StoredPages>,
    last_count: u64,
}

impl Checkpointer {
    /// For a process that has just been born, or has executed a program.
    pub fn new(checkpointing: Checkpointing) -> Option<Self> {
        let stored =
            (!matches!(checkpointing, Checkpointing::Periodic(_))).then(StoredPages::default);
        Some(Self { pacing: Pacing::new(checkpointing)?, stored, last_count: 0 })
    }

    /// The guest must stand between two instructions, outside any system call.
    #[inline]
    pub fn take_if_due(
        &mut self,
        guest: &mut Guest,
        current: (Task, u32),
        parked: &mut ParkedTasks,
    ) {
        if self.pacing.is_due() {
            parked.stop_lanes(guest);
            self.consider(guest, current, parked);
        }
    }

    #[cold]
    fn consider(&mut self, guest: &mut Guest, current: (Task, u32), parked: &ParkedTasks) {
        let (control, (task, _)) = (guest.log.control, current);
        // A `vfork` child has a count of its own, and soon leaves.
        let siblings = parked.others(task).filter(|(it, _)| it.process == task.process);
        if siblings.count() + 1 != guest.tasks as usize
            || guest.count().0 <= self.last_count
            || !guest.log.channel.is_on()
            || control.refuses_checkpoints.load(Relaxed)
            || control.waiting_checkpoints.load(Relaxed) > MOST_WAITING / 2
        {
            return;
        }
        let (raised, pagemap) = (RaisedLimits::new(), Pagemap::open());
        if !self.pacing.can_list(pagemap.bytes_to_walk(guest.map.total_bytes())) {
            return;
        }
        let candidates = Candidates::list(guest, &pagemap);
        drop(pagemap);
        if !self.pacing.can_store(candidates.bytes()) {
            return;
        }
        guest.log_event(Kind::Checkpoint);
        self.last_count = guest.count().0;
        let mut outbox = Outbox::new(task.process, self.last_count, raised.file_size());
        // After a failure, nothing is taken to be stored.
        let known = self.stored.as_mut().map(core::mem::take);
        let sent =
            pages::send(guest, &candidates, known, &mut outbox).and_then(|(stored, bytes)| {
                send_events(guest, current, parked, &mut outbox)?;
                outbox.put(guest, Part::End { bytes }, &[])?;
                outbox.flush(guest).map(|()| stored)
            });
        if let Ok(stored) = sent {
            self.stored = stored;
        }
        self.pacing.charge(candidates.bytes(), outbox.bytes());
    }
}

/// Sends the events that make the tasks and the mappings.
fn send_events(
    guest: &mut Guest,
    (task, tid): (Task, u32),
    parked: &ParkedTasks,
    outbox: &mut Outbox,
) -> sys::Result<()> {
    let (mut bodies, mut body) = (Vec::new(), Vec::new());
    let mut emit = |kind: Kind| {
        if body.len() >= BODY_BYTES {
            bodies.push(core::mem::take(&mut body));
        }
        Event { kind, ..Event::BLANK }.encode(&mut body);
    };
    let cpu = &mut guest.machine.cpu;
    let (count, chain, components) = (cpu.count.0, guest.log.digest(), cpu.components);
    emit(Kind::Start(Start { task, tid, count, forked: false, chain, components }));
    parked.describe(task, &mut emit);
    emit(Kind::Vectors(name_vectors(&cpu.vectors())));
    emit(Kind::Registers(event::Registers(cpu.registers.to_words())));
    for (task, tid) in parked.others(task).chain([(task, tid)]) {
        emit(Kind::Name { task, name: &name_of(tid) });
    }
    for (range, mapping) in guest.map.overlapping(&GuestAddr::USER) {
        let areas = guest.machine.memory.areas(range);
        for run in areas.chunk_by(|one, next| one.1.protection == next.1.protection) {
            let (range, protection): (Range<GuestAddr>, _) =
                (run[0].0.start..run[run.len() - 1].0.end, run[0].1.protection);
            let (source, name) = (mapping.source_at(range.start), &mapping.name);
            emit(Kind::Map { range: range.into(), protection, source, name });
        }
    }
    bodies.iter().chain([&body]).try_for_each(|body| outbox.put(guest, Part::Events, body))
}

/// Empty without `/proc`.
fn name_of(tid: u32) -> Vec<u8> {
    let (path, mut name) =
        (files::c_string(format!("/proc/self/task/{tid}/comm").as_bytes()), [0; 16]);
    let length =
        files::open(CWD, &path, O_RDONLY).and_then(|file| sys::read_at(file.0, &mut name, 0));
    // A line end follows it.
    name[..length.unwrap_or(0).saturating_sub(1)].into()
}
