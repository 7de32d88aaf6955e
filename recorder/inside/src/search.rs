//! Counts the runs of the symbol or the address at which the log is to begin, with breakpoints.

use alloc::collections::BTreeMap;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::{Stop, SymbolBreakpoints};
use pinball_format::event::ObjectId;
use pinball_guest::GuestAddr;
use pinball_link::{Logged, Places};

use crate::calls::Outcome;
use crate::recorder::Recorder;
use crate::space::Backing;
use crate::task::Task;

#[derive(Default)]
pub struct Search {
    marks: SymbolBreakpoints,
    /// What the supervisor has said of each file.
    files: BTreeMap<ObjectId, Places>,
}

impl Recorder {
    /// Starts or ends the search, as the settings say.
    pub fn choose_search(&mut self) {
        self.search = None;
        if let Logged::From { address, .. } = self.settings.logged {
            self.search
                .insert(Search::default())
                .marks
                .replace(address.map(|it| (GuestAddr(it), false)));
        }
        self.set_stops();
    }

    fn set_stops(&mut self) {
        let stops = self.search.iter().flat_map(|search| search.marks.stops());
        self.machine.set_breakpoints(stops.collect());
    }

    pub fn is_marked(&self, address: u64) -> bool {
        self.search.as_ref().is_some_and(|search| search.marks.stops().any(|it| it.0 == address))
    }

    /// Looks for the symbol in a program or library that is about to be mapped.
    pub fn search_file(&mut self, id: ObjectId, fd: i32, path: &[u8]) {
        if let (Some(search), Logged::From { address: None, .. }) =
            (&mut self.search, self.settings.logged)
        {
            let places = search.files.entry(id).or_insert_with(|| self.log.locate(fd, path));
            self.log.control.has_places.fetch_or(!places.is_empty(), Relaxed);
        }
    }

    /// Moves the symbol's breakpoints after a new mapping of `range`.
    pub fn follow_mapping(&mut self, range: &Range<u64>, backing: Backing) {
        let (Some(Search { marks, files }), Logged::From { address: None, .. }) =
            (&mut self.search, self.settings.logged)
        else {
            return;
        };
        let places_in = |backing| match backing {
            Backing::Object(id) => files.get(&id).map_or(&[][..], |places| places),
            _ => &[],
        };
        if places_in(backing).is_empty() && !marks.stops().any(|stop| range.contains(&stop.0)) {
            return;
        }
        marks.replace(self.space.mappings.iter().flat_map(|(range, mapping)| {
            let first = mapping.offset_of(range.start);
            places_in(mapping.backing).iter().filter_map(move |&(offset, is_resolver)| {
                let address = range.start.checked_add(offset.checked_sub(first)?)?;
                range.contains(&address).then_some((GuestAddr(address), is_resolver))
            })
        }));
        self.set_stops();
    }
}

impl Task {
    /// Begins the log at a breakpoint, or runs the instruction there.
    #[cold]
    pub fn meet_mark(&mut self) {
        let recorder = &mut *self.recorder;
        let (Some(Search { marks, .. }), Logged::From { nth, length, .. }) =
            (&mut recorder.search, recorder.settings.logged)
        else {
            return;
        };
        let (machine, hits) = (&recorder.machine, &recorder.log.control.hits);
        let (count, is_hit) = (
            machine.cpu.count.0,
            self.id.process == 0 && marks.is_entry(machine.cpu.registers.pc()),
        );
        if is_hit && hits.fetch_add(1, Relaxed) + 1 == nth {
            return self.begin_log(count.saturating_add(length));
        }
        let read = |address| {
            let mut word = [0; 8];
            machine
                .memory
                .peek(address, &mut word)
                .map_or(GuestAddr::NULL, |()| GuestAddr(u64::from_le_bytes(word)))
        };
        if marks.follow(&machine.cpu.registers, read) {
            recorder.set_stops();
        }
        let stop = match recorder.machine.step() {
            Some(Stop::Hidden(_)) => self.step_over_hidden(),
            other => other,
        };
        let has_run = match stop {
            None => true,
            Some(Stop::Syscall) => self.system_call() != Outcome::NotStarted,
            Some(stop) => {
                self.handle(stop);
                self.recorder.machine.cpu.count.0 != count
            }
        };
        // A fault or a signal came first. The run counts when the guest comes back to it.
        if is_hit && !has_run && self.recorder.search.is_some() {
            hits.fetch_sub(1, Relaxed);
        }
    }
}
