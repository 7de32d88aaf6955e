//! Logs only a range of the first process. Until shortly before a count, or until a
//! [search](crate::search) ends, the guest runs with the log muted; then its whole state is logged.
//! The supervisor cuts the exact range from that.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use pinball_engine::Limit;
use pinball_engine::layout::USER_END;
use pinball_engine::vector::VectorState;
use pinball_format::event::{self, Ending, Kind};
use pinball_guest::Count;
use pinball_guest::registers::Registers;
use pinball_link::Logged;
use pinball_runtime::convert::name_vectors;

use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;
use crate::space::{Backing, Pagemap};
use crate::task::Task;

/// More than a guest can run past a limit.
const MARGIN: u64 = 1 << 16;

/// A task that is not current. Most of its vector state is in another thread's CPU.
struct Absent {
    tid: u32,
    count: u64,
    registers: Registers,
    vectors: VectorState,
}

pub struct Window {
    /// The count at which the log is next turned on or off.
    pub edge: u64,
    /// The tasks, for as long as the log has yet to begin.
    tasks: Option<BTreeMap<event::Task, Box<Absent>>>,
}

impl Window {
    pub const UNBOUNDED: Self = Self { edge: u64::MAX, tasks: None };

    /// Ends a run of a process at the edge.
    #[inline]
    pub fn cap(&self, limit: Limit, process: u32) -> Limit {
        let (Limit::About(until) | Limit::Exactly(until)) = limit;
        if until.0 > self.edge && process == 0 { Limit::About(Count(self.edge)) } else { limit }
    }
}

impl Recorder {
    /// Must come before a process logs anything.
    pub fn choose_window(&mut self, process: u32) {
        if process != 0 && self.settings.logged != Logged::All {
            self.settings.logged = Logged::Nothing;
        }
        (self.log.is_muted, self.window) = match self.settings.logged {
            Logged::All => (false, Window::UNBOUNDED),
            Logged::Nothing => (true, Window::UNBOUNDED),
            Logged::Range { start: ..=MARGIN, end } => (false, Window { edge: end, tasks: None }),
            Logged::Range { start, .. } => {
                (true, Window { edge: start - MARGIN, tasks: Some(BTreeMap::new()) })
            }
            Logged::From { .. } => (true, Window { edge: u64::MAX, tasks: Some(BTreeMap::new()) }),
        };
        self.choose_search();
    }

    /// Keeps the state of a task that has the machine's vector registers, and is about to wait.
    #[inline]
    pub fn remember(&mut self, task: event::Task, tid: u32, count: u64, registers: &Registers) {
        if let Some(tasks) = &mut self.window.tasks {
            let (registers, vectors) = (*registers, self.machine.cpu.vectors());
            tasks.insert(task, Box::new(Absent { tid, count, registers, vectors }));
        }
    }

    pub fn log_death(&mut self, task: event::Task) {
        self.log(Kind::Death(task));
        self.tasks -= 1;
        self.window.tasks.iter_mut().for_each(|tasks| _ = tasks.remove(&task));
    }

    /// Opens the current process's stream at its count.
    pub fn log_start(&mut self, task: event::Task, tid: u32, forked: bool) {
        let (count, components) = (self.machine.cpu.count.0, self.machine.cpu.components);
        (self.log.count, self.log.chain, self.log.at_call) = (count, Default::default(), false);
        self.log(Kind::Start(event::Start { task, tid, count, forked, chain: 0, components }));
    }

    fn log_all_memory(&mut self) {
        let pagemap = Pagemap::open();
        for (range, mapping) in self.space.parts(&(0..USER_END)) {
            for (part, area) in self.machine.memory.raw_areas(&range) {
                self.note_mapping(part.clone(), area.protection, mapping.clone());
                let is_zeros = !matches!(mapping.backing, Backing::Object(_));
                pagemap.written(part).into_iter().for_each(|pages| self.log_pages(pages, is_zeros));
            }
        }
    }
}

impl Task {
    #[cold]
    pub fn cross_edge(&mut self) {
        let recorder = &mut *self.recorder;
        let (Logged::Range { end, .. }, 0) = (recorder.settings.logged, self.id.process) else {
            return;
        };
        if recorder.window.tasks.is_some() {
            return self.begin_log(end);
        }
        recorder.log(Kind::End(Ending::Unrecorded));
        recorder.settings.logged = Logged::Nothing;
        recorder.choose_window(0);
    }

    /// Logs the whole state, and all that follows up to the count `end`.
    pub fn begin_log(&mut self, end: u64) {
        let recorder = &mut *self.recorder;
        let mut tasks = recorder.window.tasks.take().unwrap_or_default();
        recorder.settings.logged = Logged::Range { start: 0, end };
        recorder.choose_window(0);
        // What the translator has remarked on must be noted anew.
        recorder.noted.clear();
        recorder.machine.flush();
        recorder.log_start(self.id, self.tid, false);
        tasks.remove(&self.id);
        for (task, absent) in tasks {
            let (tid, count) = (absent.tid, absent.count);
            let registers = event::Registers(absent.registers.to_words());
            recorder.log(Kind::Vectors(name_vectors(&absent.vectors)));
            recorder.log(Kind::Birth { task, tid, count, registers });
        }
        let vectors = recorder.machine.cpu.vectors();
        recorder.log(Kind::Vectors(name_vectors(&vectors)));
        recorder.log_registers();
        recorder.log_all_memory();
        recorder.log(Kind::Ready);
    }

    /// A process that ends before its range leaves a stream that says at which count.
    pub fn log_early_end(&mut self) {
        let recorder = &mut *self.recorder;
        if self.id.process == 0 && recorder.window.tasks.take().is_some() {
            recorder.log.is_muted = false;
            recorder.log_start(self.id, self.tid, false);
            recorder.log(Kind::Ready);
        }
    }
}
