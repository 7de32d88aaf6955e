//! What lanes have run, and the log may not have yet.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::UnsafeCell;

use pinball_engine::{Cpu, Lanes, SavedVectors};
use pinball_format::event::Task;
use pinball_guest::Registers;

/// A thread at the end of its stretch.
pub struct Stretch {
    pub ids: (Task, u32),
    pub ran: u64,
    pub at_call: bool,
    pub registers: Registers,
    pub vectors: SavedVectors,
}

/// Where a lane leaves its [`Stretch`]. Only the lane's thread uses it until the lane has stopped.
pub struct Report(&'static UnsafeCell<Stretch>);

impl Report {
    pub fn fill(self, ids: (Task, u32), cpu: &mut Cpu, at_call: bool) {
        // SAFETY: by the promise made to `Stretches::begin`, nobody else looks at it yet.
        let stretch = unsafe { &mut *self.0.get() };
        (stretch.ids, stretch.ran, stretch.at_call) = (ids, cpu.count.0, at_call);
        stretch.registers = cpu.registers;
        cpu.save_vectors(&mut stretch.vectors);
    }
}

pub struct Stretches {
    pub lanes: Rc<Lanes>,
    /// For each lane, with whether its thread has yet to come back for the turn.
    all: Vec<(&'static UnsafeCell<Stretch>, bool)>,
}

impl Stretches {
    pub fn new(lanes: Rc<Lanes>) -> Self {
        Self { lanes, all: Vec::new() }
    }

    /// # Safety
    /// The lane must just have begun a stretch, and fill the report before it is seen to stop.
    pub unsafe fn begin(&mut self, lane: usize) -> Report {
        while self.all.len() <= lane {
            let (ids, registers, vectors) =
                (Default::default(), Default::default(), SavedVectors::EMPTY);
            let empty = Stretch { ids, ran: 0, at_call: false, registers, vectors };
            self.all.push((Box::leak(Box::new(empty.into())), false));
        }
        self.all[lane].1 = true;
        Report(self.all[lane].0)
    }

    /// The lane's thread has the turn again.
    pub fn end(&mut self, lane: usize) -> &Stretch {
        self.all[lane].1 = false;
        // SAFETY: that thread has filled it, and is the caller.
        unsafe { &*self.all[lane].0.get() }
    }

    /// A stretch that has been stopped for the sake of the turn's holder, once.
    pub fn take_stopped(&mut self) -> Option<&Stretch> {
        // SAFETY: the lane has stopped.
        self.lanes.take_stopped().map(|lane| unsafe { &*self.all[lane].0.get() })
    }

    /// Stops all lanes, and lists the threads that have not come back from theirs.
    pub fn away(&self) -> impl Iterator<Item = &Stretch> {
        self.lanes.stop_all();
        // SAFETY: no lane is running, and only `begin` lets one.
        self.all.iter().filter(|it| it.1).map(|it| unsafe { &*it.0.get() })
    }

    /// For the child of a `fork`, which has no other thread.
    pub fn forget_all(&mut self) {
        self.all.iter_mut().for_each(|it| it.1 = false);
    }
}
