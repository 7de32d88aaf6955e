//! The guest's machine, its map and its log. They change together, so they are borrowed together.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use core::ops::Range;

use pinball_engine::vector::VectorState;
use pinball_engine::{Lanes, Machine};
use pinball_format::event::{self, Assignment, Kind, MAX_EVENT_DATA, Source, Topic};
use pinball_guest::{Count, GuestAddr, Registers};
use pinball_link::{FileSlot, Identity};
use pinball_runtime::convert::name_vectors;
use rangemap::RangeSet;

use super::alias::Pool;
use super::map::Map;
use super::mapping::Mapping;
use super::objects::Objects;
use super::read_ahead::ReadAhead;
use super::small_mappings::SmallMappings;
use super::watch_list::WatchList;
use crate::host::mailbox::Mailbox;
use crate::log::Log;

pub struct Guest {
    pub machine: Machine,
    pub log: Log,
    pub map: Map,
    pub pool: Pool,
    /// Shadows lie apart from aliases, so that the kernel can join their mappings.
    pub(super) shadow_pool: Pool,
    pub objects: Objects,
    /// How many tasks use this memory: threads, and `vfork` children.
    pub tasks: u32,
    /// Since the last update, the guest may have learnt that others have changed a file or code.
    pub may_have_news: bool,
    /// The kernel may use its memory after the call that named it has returned.
    pub has_async_io: bool,
    /// A mapping has been made since this was last cleared.
    pub has_new_mappings: bool,
    breakpoints: BTreeSet<GuestAddr>,
    pub(super) watch_list: WatchList,
    /// Files that this process has mapped shared and writable, at some time.
    pub(super) written_files: BTreeSet<Identity>,
    /// For each file, where it was last shadowed. That mapping may have gone since.
    pub(super) shadowed_files: BTreeMap<FileSlot, GuestAddr>,
    /// How often a page of a data file was first used that did not follow a used page.
    pub(super) scattered_touches: u32,
    pub(super) read_ahead: ReadAhead,
    pub(super) small_mappings: SmallMappings,
    /// The pages that are mapped for the nodes of our robust lists.
    pub(super) robust_nodes: RangeSet<u64>,
    /// For each lane, the head of the robust list and the mailbox of the thread that is running on it.
    pub robust_lists_on_lanes: [Option<(GuestAddr, &'static Mailbox)>; Lanes::MOST],
}

impl Guest {
    pub fn new(machine: Machine, log: Log, map: Map, [pool, shadow_pool]: [Pool; 2]) -> Self {
        Self {
            watch_list: WatchList::new(log.control),
            machine,
            log,
            map,
            pool,
            shadow_pool,
            objects: Objects::default(),
            tasks: 1,
            may_have_news: false,
            has_async_io: false,
            has_new_mappings: false,
            breakpoints: BTreeSet::new(),
            written_files: BTreeSet::new(),
            shadowed_files: BTreeMap::new(),
            scattered_touches: 0,
            read_ahead: ReadAhead::default(),
            small_mappings: SmallMappings::default(),
            robust_nodes: RangeSet::new(),
            robust_lists_on_lanes: [None; Lanes::MOST],
        }
    }

    #[inline]
    pub fn registers(&mut self) -> &mut Registers {
        &mut self.machine.cpu.registers
    }

    #[inline]
    pub fn count(&self) -> Count {
        self.machine.cpu.count
    }

    /// Stops all lanes, so that the log and the count have all that has run.
    #[inline]
    pub fn stop_lanes(&mut self) {
        self.machine.memory.lanes.stop_all();
        self.log.count_stretches(&mut self.machine.cpu);
    }

    pub fn set_breakpoints(&mut self, breakpoints: BTreeSet<GuestAddr>) {
        self.breakpoints.clone_from(&breakpoints);
        self.machine.set_breakpoints(breakpoints);
    }

    pub fn is_at_breakpoint(&self) -> bool {
        self.breakpoints.contains(&self.machine.cpu.registers.pc())
    }

    #[inline]
    pub fn log_event(&mut self, kind: Kind) {
        self.log.event(&self.machine.cpu, kind);
    }

    /// See [`Log::note_arrival`].
    #[inline]
    pub fn note_arrival(&mut self) {
        self.log.note_arrival(&self.machine.cpu);
    }

    /// Logs an event that completes the instruction at `rip`, and counts that instruction.
    #[inline(always)]
    pub fn complete(&mut self, kind: Kind) {
        self.log.inlined_event(&self.machine.cpu, kind, None);
        self.machine.retire();
        self.log.at_call = false;
    }

    #[inline]
    pub fn log_write(&mut self, address: GuestAddr, bytes: &[u8]) {
        for (index, data) in bytes.chunks(MAX_EVENT_DATA).enumerate() {
            self.log.write(&self.machine.cpu, address + (index * MAX_EVENT_DATA) as u64, data);
        }
    }

    /// Stores whole pages, and returns the event that loads them.
    pub fn store_pages(&mut self, start: GuestAddr, bytes: &[u8]) -> Kind<'static> {
        let source = Source { object: self.log.store(bytes), offset: 0 };
        Kind::Load { range: start.span(bytes.len() as u64).into(), source }
    }

    pub fn log_mapping(&mut self, range: &Range<GuestAddr>, protection: u8, mapping: &Mapping) {
        let (source, name) = (mapping.source_at(range.start), &mapping.name);
        self.log_event(Kind::Map { range: range.clone().into(), protection, source, name });
    }

    pub fn log_registers(&mut self) {
        self.log_event(Kind::Registers(event::Registers(self.machine.cpu.registers.to_words())));
    }

    pub fn log_vectors(&mut self, vectors: &VectorState) {
        self.log_event(Kind::Vectors(name_vectors(vectors)));
    }

    /// Sets one register, by its number, and logs that.
    pub fn set_register(&mut self, register: usize, value: u64) {
        self.log_event(Kind::Register(Assignment { register: register as u8, value }));
        self.registers().word_mut(register).into_iter().for_each(|word| *word = value);
    }

    /// Leaves a note for the user, once for each text.
    pub fn note(&mut self, topic: Topic, text: String) {
        self.log.note(&self.machine.cpu, topic, text);
    }
}
