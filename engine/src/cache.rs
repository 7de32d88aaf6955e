//! The code cache and its books: fragments, the entries into them and the exits out of them.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MADV_DONTNEED, MADV_HUGEPAGE, MADV_POPULATE_WRITE};

use crate::emit::{Emitter, Host, JMP};
use crate::layout::{Layout, PAGE, high, low, page_of};
use crate::snapshot::Unconfirmed;
use crate::switch::Routines;
use crate::sys;
use crate::table::{RawTable, Table};
use crate::translate::State;

/// The end of a list.
const NONE: u32 = u32::MAX;
/// No fragment needs more elements than this in any table.
const FRAGMENT_RESERVE: usize = 1 << 12;
const CODE_RESERVE: usize = 1 << 17;
const FIRST_BUCKETS: usize = 1 << 12;
const SHORT_JMP: u8 = 0xeb;
const NOP_5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// How control arrives at a guest address. Values under 32 are plain jumps in that [`State`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Way(pub u8);

impl Way {
    pub const USUAL: Self = Self(State::USUAL.0);
    pub const CALL: Self = Self(32);
    pub const INDIRECT_JUMP: Self = Self(33);
    pub const INDIRECT_CALL: Self = Self(34);
    /// Where a call returns. Never looked up, only listed so that it can be closed.
    pub const LANDING: Self = Self(35);
    /// One block, linked to nothing.
    pub const BLOCK: Self = Self(36);
    /// One instruction, linked to nothing and not observed.
    pub const SINGLE: Self = Self(37);

    pub fn state(self) -> Option<State> {
        (self.0 < 32).then_some(State(self.0))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Entry {
    pub pc: u64,
    pub host: Host,
    pub next_in_bucket: u32,
    pub first_incoming: u32,
    pub way: Way,
    /// From `host` to the branch that checks the target, where there is one, and to the end of the
    /// `jmp` that a wrong target takes.
    pub check: u8,
    pub check_end: u8,
    /// The instructions in a [`Way::BLOCK`].
    pub length: u8,
}

impl Entry {
    pub fn new(pc: u64, way: Way, host: Host) -> Self {
        Self {
            pc,
            host,
            next_in_bucket: NONE,
            first_incoming: NONE,
            way,
            check: 0,
            check_end: 0,
            length: 0,
        }
    }
}

/// Why translated code comes back to the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Reason(u8);

impl Reason {
    /// An unconditional jump that is not linked yet.
    pub const JUMP: Self = Self(0);
    /// A conditional one.
    pub const BRANCH: Self = Self(1);
    pub const CALL: Self = Self(2);
    /// A jump that must never be linked.
    pub const PAUSE: Self = Self(3);
    /// The budget is spent. The flags are wrong until the next instruction has run.
    pub const BUDGET: Self = Self(4);
    pub const SYSCALL: Self = Self(5);
    /// The next instruction needs the engine.
    pub const SPECIAL: Self = Self(6);
    /// A rare exit from the middle of a group, taken for the first time.
    pub const ASIDE: Self = Self(7);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Exit {
    /// Where the guest goes on.
    pub pc: u64,
    /// The end of the branch that leads here.
    pub branch: Host,
    next_incoming: u32,
    pub fragment: u32,
    pub reason: Reason,
    pub state: State,
    /// Instructions completed, minus those in the counter.
    pub pending: i8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Fragment {
    pub pc: u64,
    pub host: Host,
    first_entry: u32,
    next_in_page: u32,
    /// Its segments are the observer's blocks, if the observer is active. Not a `bool`, so that any
    /// bytes are a valid fragment.
    pub is_observed: u32,
}

/// What is true from a host address on, for a fault there.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Site {
    pub host: Host,
    /// From the start of the fragment's page to the guest instruction.
    pub offset: u16,
    /// As in [`Exit`].
    pub pending: i8,
    /// The [`State`], and above it the [`Detour`](crate::translate::Detour).
    pub state_and_detour: u8,
}

/// The fragments that start in one guest page.
#[derive(Clone, Copy)]
pub(crate) struct CodePage {
    pub last_fragment: u32,
    /// One of them reads from the next page too.
    pub straddles: bool,
}

pub(crate) struct Cache {
    layout: Layout,
    pub routines: Routines,
    pub code: Emitter,
    stubs: Emitter,
    pub exits: Table<Exit>,
    pub entries: Table<Entry>,
    buckets: Table<u32>,
    pub fragments: Table<Fragment>,
    pub sites: Table<Site>,
    /// By the low 16 bits of a target: the newest entry for it, which leads on to older ones.
    jump_table: Table<u64>,
    call_table: Table<u64>,
    pub pages: BTreeMap<u64, CodePage>,
    /// Entries that are linked to from outside their own mapping.
    pub foreign_links: Vec<u32>,
    pub unconfirmed: Vec<Unconfirmed>,
    /// Changes whenever indexes into the tables lose their meaning.
    pub generation: u64,
}

impl Cache {
    /// Maps the low area and the mirror.
    ///
    /// # Safety
    /// The layout's areas must be free, and stay the engine's.
    pub unsafe fn new(layout: Layout) -> sys::Result<Self> {
        let [area, _] = layout.areas();
        let part = |part| layout.in_low(part);
        let guard = part(low::GUARD..low::GUARD + PAGE);
        // SAFETY: the caller's promise. Each table gets a part of its own, and holds plain integers.
        let mut cache = unsafe {
            sys::map_over(&area, sys::READ_WRITE, sys::FRESH, None)?;
            sys::map_over(&layout.in_high(high::MIRROR), sys::READ_WRITE, sys::FRESH, None)?;
            sys::protect(&guard, 0)?;
            sys::protect(&part(low::CODE.start..low::STUBS.end), 7)?;
            // Only a large program gets past the first part, and then gains from large pages.
            let _ = sys::advise(&part(low::CODE.start * 2..low::CODE.end), MADV_HUGEPAGE);
            let tables = part(low::JUMP_TABLE.start..low::CALL_TABLE.end);
            let _ = sys::advise(&tables, MADV_POPULATE_WRITE);
            Self {
                layout,
                routines: Routines::default(),
                code: Table::new(part(low::CODE)),
                stubs: Table::new(part(low::STUBS)),
                exits: Table::new(part(low::EXITS)),
                entries: Table::new(part(low::ENTRIES)),
                buckets: Table::new(part(low::BUCKETS)),
                fragments: Table::new(part(low::FRAGMENTS)),
                sites: Table::new(part(low::SITES)),
                jump_table: Table::new(part(low::JUMP_TABLE)),
                call_table: Table::new(part(low::CALL_TABLE)),
                pages: BTreeMap::new(),
                foreign_links: Vec::new(),
                unconfirmed: Vec::new(),
                generation: 0,
            }
        };
        cache.flush();
        Ok(cache)
    }

    pub fn tables(&mut self) -> [&mut dyn RawTable; 7] {
        let Self { code, stubs, exits, entries, buckets, fragments, sites, .. } = self;
        [code, stubs, exits, entries, buckets, fragments, sites]
    }

    /// Forgets every translation.
    pub fn flush(&mut self) {
        self.tables().into_iter().for_each(|table| _ = table.set_used(0));
        let context = (self.layout.low + low::CONTEXT) as Host;
        self.routines = Routines::emit(&mut self.code, context, self.jump_table.address() as Host);
        self.rehash(FIRST_BUCKETS);
        for (table, missed) in [
            (&mut self.jump_table, self.routines.jump_missed),
            (&mut self.call_table, self.routines.call_missed),
        ] {
            table.set_length(1 << 16);
            table.fill(missed.into());
        }
        self.pages.clear();
        self.foreign_links.clear();
        self.unconfirmed.clear();
        self.generation += 1;
        // SAFETY: the mirror holds only hints, and an empty slot is handled.
        let _ = unsafe { sys::advise(&self.layout.in_high(high::MIRROR), MADV_DONTNEED) };
    }

    /// Whether one more fragment is sure to fit.
    pub fn has_room(&self) -> bool {
        let tables =
            [self.exits.room(), self.entries.room(), self.fragments.room(), self.sites.room()];
        self.code.room().min(self.stubs.room()) > CODE_RESERVE
            && tables.iter().all(|&room| room > FRAGMENT_RESERVE)
    }

    #[inline]
    fn bucket(&self, pc: u64) -> usize {
        (pc.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.buckets.len() - 1)
    }

    fn rehash(&mut self, size: usize) {
        let live: Vec<u32> = self.buckets.iter().flat_map(|&first| self.chain(first)).collect();
        self.buckets.set_length(size);
        self.buckets.fill(NONE);
        live.into_iter().for_each(|index| self.insert(index));
    }

    fn insert(&mut self, index: u32) {
        let bucket = self.bucket(self.entries[index as usize].pc);
        self.entries[index as usize].next_in_bucket = self.buckets[bucket];
        self.buckets[bucket] = index;
    }

    #[inline]
    fn chain(&self, first: u32) -> impl Iterator<Item = u32> {
        let listed = |index: u32| (index != NONE).then_some(index);
        core::iter::successors(listed(first), move |&index| {
            listed(self.entries[index as usize].next_in_bucket)
        })
    }

    /// The indexes of all entries to a guest address.
    #[inline]
    pub fn entries_at(&self, pc: u64) -> impl Iterator<Item = u32> {
        let chain = self.chain(self.buckets[self.bucket(pc)]);
        chain.filter(move |&index| self.entries[index as usize].pc == pc)
    }

    #[inline]
    pub fn find(&self, pc: u64, way: Way) -> Option<u32> {
        self.entries_at(pc).find(|&index| self.entries[index as usize].way == way)
    }

    /// Starts a fragment at the end of the code.
    pub fn open_fragment(&mut self, pc: u64, way: Way, straddles: bool) {
        let empty = CodePage { last_fragment: NONE, straddles };
        let page = self.pages.entry(page_of(pc)).or_insert(empty);
        page.straddles |= straddles;
        page.last_fragment = self.fragments.push(Fragment {
            pc,
            host: self.code.here(),
            first_entry: self.entries.len() as u32,
            next_in_page: page.last_fragment,
            is_observed: (way != Way::SINGLE).into(),
        });
    }

    /// Adds an entry to the open fragment.
    pub fn add_entry(&mut self, entry: Entry) -> u32 {
        let index = self.entries.push(entry);
        if entry.way != Way::LANDING {
            self.insert(index);
        }
        if self.entries.len() > self.buckets.len() && self.buckets.room() >= self.buckets.len() * 3
        {
            self.rehash(self.buckets.len() * 4);
        }
        index
    }

    fn stub(&self, exit: u32) -> Host {
        self.stubs.address() as Host + 16 * exit
    }

    /// Makes the open fragment's branch that ends at `branch` come back to the engine.
    pub fn add_exit(
        &mut self,
        pc: u64,
        branch: Host,
        reason: Reason,
        state: State,
        pending: i8,
    ) -> u32 {
        let (next_incoming, fragment) = (NONE, self.fragments.len() as u32 - 1);
        let index =
            self.exits.push(Exit { pc, branch, next_incoming, fragment, reason, state, pending });
        let stub = self.routines.emit_exit(&mut self.stubs, index);
        self.code.retarget(branch, stub);
        index
    }

    /// Sends an exit straight to an entry.
    pub fn link(&mut self, exit: u32, entry: u32) {
        let (from, to) = (&mut self.exits[exit as usize], &mut self.entries[entry as usize]);
        from.next_incoming = core::mem::replace(&mut to.first_incoming, exit);
        if from.reason == Reason::JUMP && from.branch == to.host {
            self.code.patch(from.branch - 5, &NOP_5);
        } else {
            self.code.retarget(from.branch, to.host);
        }
    }

    fn unlink(&mut self, exit: u32) {
        let Exit { branch, reason, .. } = self.exits[exit as usize];
        if reason == Reason::JUMP {
            self.code.patch(branch - 5, JMP);
        }
        self.code.retarget(branch, self.stub(exit));
    }

    /// Unlinks every exit into an entry.
    pub fn unlink_incoming(&mut self, entry: u32) {
        let mut exit = core::mem::replace(&mut self.entries[entry as usize].first_incoming, NONE);
        while exit != NONE {
            self.unlink(exit);
            exit = self.exits[exit as usize].next_incoming;
        }
    }

    fn table_slot(&mut self, entry: &Entry) -> (&mut u64, Host) {
        let slot = usize::from(entry.pc as u16);
        if entry.way == Way::INDIRECT_CALL {
            (&mut self.call_table[slot], self.routines.call_missed)
        } else {
            (&mut self.jump_table[slot], self.routines.jump_missed)
        }
    }

    /// Lets indirect branches find an entry that one of them has just missed. For any other entry
    /// this would close its chain into a ring.
    pub fn publish(&mut self, entry: u32) {
        let entry = self.entries[entry as usize];
        let older = core::mem::replace(self.table_slot(&entry).0, entry.host.into());
        // A needless write would copy a page of adopted code.
        let end = entry.host + Host::from(entry.check_end);
        if self.code.target(end) != older as Host {
            self.code.retarget(end, older as Host);
        }
    }

    /// Closes every way into the translations of `range`.
    pub fn invalidate(&mut self, range: &Range<u64>) {
        let before = page_of(range.start).saturating_sub(PAGE);
        let reaches =
            |page: &u64, code: &mut CodePage| *page + PAGE > range.start || code.straddles;
        let stale: Vec<_> = self.pages.extract_if(before..range.end, reaches).collect();
        stale.into_iter().for_each(|(_, page)| self.close_page(page));
    }

    pub fn invalidate_page(&mut self, page: u64) {
        if let Some(page) = self.pages.remove(&page) {
            self.close_page(page);
        }
    }

    pub fn close_page(&mut self, page: CodePage) {
        let mut index = page.last_fragment;
        while index != NONE {
            let fragment = self.fragments[index as usize];
            let next = self.fragments.get(index as usize + 1);
            let end = next.map_or(self.entries.len() as u32, |next| next.first_entry);
            (fragment.first_entry..end).for_each(|entry| self.close_entry(entry));
            index = fragment.next_in_page;
        }
    }

    pub fn close_entry(&mut self, index: u32) {
        let entry = self.entries[index as usize];
        self.unlink_incoming(index);
        if [Way::LANDING, Way::INDIRECT_JUMP, Way::INDIRECT_CALL].contains(&entry.way) {
            let to_miss = [SHORT_JMP, entry.check_end - entry.check - 7];
            self.code.patch(entry.host + Host::from(entry.check), &to_miss);
        }
        if entry.way == Way::LANDING {
            return;
        } else if [Way::INDIRECT_JUMP, Way::INDIRECT_CALL].contains(&entry.way) {
            // Live entries of the same slot are published again when they are missed.
            let (slot, missed) = self.table_slot(&entry);
            *slot = missed.into();
        }
        let bucket = self.bucket(entry.pc);
        let is_before = |other: &u32| self.entries[*other as usize].next_in_bucket == index;
        let before = self.chain(self.buckets[bucket]).find(is_before);
        if let Some(before) = before {
            self.entries[before as usize].next_in_bucket = entry.next_in_bucket;
        } else if self.buckets[bucket] == index {
            self.buckets[bucket] = entry.next_in_bucket;
        }
    }

    pub fn fragment_at(&self, host: Host) -> &Fragment {
        &self.fragments[self.fragments.partition_point(|fragment| fragment.host <= host) - 1]
    }

    /// The guest address and the site for a host instruction that can fault.
    pub fn site_at(&self, host: Host) -> (u64, Site) {
        let site = self.sites[self.sites.partition_point(|site| site.host <= host) - 1];
        (page_of(self.fragment_at(host).pc) + u64::from(site.offset), site)
    }
}
