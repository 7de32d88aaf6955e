//! The registers of the tasks that wait for their turn.
//!
//! Most of a task's vector state stays in the CPU of its own host thread, where no other can read it.
//! So it is saved whenever the task begins to wait.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use pinball_engine::{Cpu, SavedVectors};
use pinball_format::event::{self, Kind, Task};
use pinball_guest::{Count, Registers};
use pinball_runtime::convert::name_vectors;

use crate::memory::Guest;

struct Parked {
    tid: u32,
    count: Count,
    registers: Registers,
    vectors: SavedVectors,
}

/// Each task as it was when it last began to wait.
#[derive(Default)]
pub struct ParkedTasks(BTreeMap<Task, Box<Parked>>);

impl ParkedTasks {
    /// The task has the vector registers of `cpu`.
    pub fn park(
        &mut self,
        cpu: &mut Cpu,
        (task, tid): (Task, u32),
        (count, registers): (Count, &Registers),
    ) {
        let new =
            || Box::new(Parked { tid, count, registers: *registers, vectors: SavedVectors::EMPTY });
        let parked = self.0.entry(task).or_insert_with(new);
        (parked.tid, parked.count, parked.registers) = (tid, count, *registers);
        cpu.save_vectors(&mut parked.vectors);
    }

    /// Stops all lanes, and parks their threads where they are.
    pub fn stop_lanes(&mut self, guest: &mut Guest) {
        guest.stop_lanes();
        for stretch in guest.log.stretches.away() {
            let ((task, tid), registers) = (stretch.ids, stretch.registers);
            let (count, vectors) = (guest.count(), stretch.vectors.clone());
            self.0.insert(task, Box::new(Parked { tid, count, registers, vectors }));
        }
    }

    pub fn forget(&mut self, task: Task) {
        self.0.remove(&task);
    }

    /// Each task but `current`, with its id.
    pub fn others(&self, current: Task) -> impl Iterator<Item = (Task, u32)> {
        self.0.iter().filter(move |&(&task, _)| task != current).map(|(&task, it)| (task, it.tid))
    }

    /// The events that make those tasks. They leave the vector registers changed.
    pub fn describe(&self, current: Task, mut emit: impl FnMut(Kind)) {
        for (&task, parked) in self.0.iter().filter(|&(&task, _)| task != current) {
            let registers = event::Registers(parked.registers.to_words());
            emit(Kind::Vectors(name_vectors(&parked.vectors.state())));
            emit(Kind::Birth { task, tid: parked.tid, count: parked.count.0, registers });
        }
    }
}
