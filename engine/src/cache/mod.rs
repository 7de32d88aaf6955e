//! The code cache: translated code, and the tables that find, link and invalidate it.
//!
//! Code is only ever appended or patched. Invalidating a page closes the entries of its fragments,
//! and their space comes back only when the whole cache is flushed.

mod metadata;
mod snapshot;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MADV_DONTNEED, MADV_HUGEPAGE, MADV_POPULATE_WRITE};
use pinball_guest::{GuestAddr, PAGE};

use self::metadata::NONE;
pub(crate) use self::metadata::{
    Allocation, CodePage, Entry, EntryKind, Exit, ExitReason, Fixup, Fragment, Site,
};
pub use self::snapshot::Snapshot;
use self::snapshot::{SavedPage, Unconfirmed};
use crate::context::Routines;
use crate::emit::{Emitter, Host, JMP};
use crate::layout::{Layout, high, low};
use crate::memory::Memory;
use crate::sys;
use crate::table::{RawTable, Table};

/// No fragment needs more elements than this in any table.
const FRAGMENT_RESERVE: usize = 1 << 12;
const CODE_RESERVE: usize = 1 << 17;
const FIRST_BUCKETS: usize = 1 << 12;
const SHORT_JMP: u8 = 0xeb;
const NOP_5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// The translations of one address space.
pub struct CodeCache {
    layout: Layout,
    pub(crate) routines: Routines,
    pub(crate) code: Emitter,
    stubs: Emitter,
    pub(crate) exits: Table<Exit>,
    pub(crate) entries: Table<Entry>,
    buckets: Table<u32>,
    pub(crate) fragments: Table<Fragment>,
    pub(crate) sites: Table<Site>,
    /// By the low 16 bits of a target: the newest entry for it, which leads on to older ones.
    jump_table: Table<u64>,
    call_table: Table<u64>,
    pages: BTreeMap<GuestAddr, CodePage>,
    /// Entries that are linked to from outside their own mapping. A snapshot must not keep such links.
    pub(crate) foreign_links: Vec<u32>,
    unconfirmed: Vec<Unconfirmed>,
    /// Changes whenever indexes into the tables lose their meaning.
    pub(crate) generation: u64,
}

impl CodeCache {
    /// Maps the low area and the shadow stack.
    ///
    /// # Safety
    /// The layout's areas must be free, and stay the engine's.
    pub(crate) unsafe fn new(layout: Layout) -> sys::Result<Self> {
        let [area, _] = layout.areas();
        let part = |part| layout.in_low(part);
        // SAFETY: the caller's promise. Each table gets a part of its own, and holds plain integers.
        let mut cache = unsafe {
            sys::map_over(&area, 0, sys::FRESH, None)?;
            sys::map_over(&layout.in_high(high::SHADOW_STACK), sys::READ_WRITE, sys::FRESH, None)?;
            let tables = part(low::JUMP_TABLE.start..low::CALL_TABLE.end);
            for open in [&part(low::CONTEXT..low::GUARD), &part(low::SHADOW_LOOKUP), &tables] {
                sys::protect(open, sys::READ_WRITE)?;
            }
            // Huge pages pay only for a large program, so the start of the code does without.
            let _ = sys::advise(&part(low::CODE.start * 2..low::CODE.end), MADV_HUGEPAGE);
            let _ = sys::advise(&tables, MADV_POPULATE_WRITE);
            Self {
                layout,
                routines: Routines::default(),
                code: Table::executable(part(low::CODE)),
                stubs: Table::executable(part(low::STUBS)),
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

    fn tables(&mut self) -> [&mut dyn RawTable; 7] {
        let Self { code, stubs, exits, entries, buckets, fragments, sites, .. } = self;
        [code, stubs, exits, entries, buckets, fragments, sites]
    }

    /// Forgets every translation.
    pub(crate) fn flush(&mut self) {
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
        // SAFETY: the shadow stack holds only hints, and an empty slot is handled.
        let _ = unsafe { sys::advise(&self.layout.in_high(high::SHADOW_STACK), MADV_DONTNEED) };
    }

    /// Whether one more fragment is sure to fit.
    pub(crate) fn has_room(&self) -> bool {
        let tables =
            [self.exits.room(), self.entries.room(), self.fragments.room(), self.sites.room()];
        self.code.room().min(self.stubs.room()) > CODE_RESERVE
            && tables.iter().all(|&room| room > FRAGMENT_RESERVE)
    }

    #[inline]
    fn bucket(&self, pc: GuestAddr) -> usize {
        (pc.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.buckets.len() - 1)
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
    pub(crate) fn entries_at(&self, pc: GuestAddr) -> impl Iterator<Item = u32> {
        let chain = self.chain(self.buckets[self.bucket(pc)]);
        chain.filter(move |&index| self.entries[index as usize].pc == pc)
    }

    #[inline]
    pub(crate) fn find(&self, pc: GuestAddr, kind: EntryKind) -> Option<u32> {
        self.entries_at(pc).find(|&index| self.entries[index as usize].kind == kind)
    }

    /// Starts a fragment at the end of the code.
    pub(crate) fn open_fragment(&mut self, pc: GuestAddr, kind: EntryKind, straddles: bool) {
        let empty = CodePage { last_fragment: NONE, straddles };
        let page = self.pages.entry(pc.page_start()).or_insert(empty);
        page.straddles |= straddles;
        page.last_fragment = self.fragments.push(Fragment {
            pc,
            host: self.code.here(),
            first_entry: self.entries.len() as u32,
            next_in_page: page.last_fragment,
            is_observed: (!kind.is_single()).into(),
        });
    }

    /// Adds an entry to the open fragment.
    pub(crate) fn add_entry(&mut self, entry: Entry) -> u32 {
        let index = self.entries.push(entry);
        if entry.kind != EntryKind::LANDING {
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
    pub(crate) fn add_exit(
        &mut self,
        pc: GuestAddr,
        branch: Host,
        reason: ExitReason,
        state: Allocation,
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
    pub(crate) fn link(&mut self, exit: u32, entry: u32) {
        let (from, to) = (&mut self.exits[exit as usize], &mut self.entries[entry as usize]);
        from.next_incoming = core::mem::replace(&mut to.first_incoming, exit);
        if from.reason == ExitReason::JUMP && from.branch == to.host {
            self.code.patch(from.branch - 5, &NOP_5);
        } else {
            self.code.retarget(from.branch, to.host);
        }
    }

    fn unlink(&mut self, exit: u32) {
        let Exit { branch, reason, .. } = self.exits[exit as usize];
        if reason == ExitReason::JUMP {
            self.code.patch(branch - 5, JMP);
        }
        self.code.retarget(branch, self.stub(exit));
    }

    /// Unlinks every exit into an entry.
    fn unlink_incoming(&mut self, entry: u32) {
        let mut exit = core::mem::replace(&mut self.entries[entry as usize].first_incoming, NONE);
        while exit != NONE {
            self.unlink(exit);
            exit = self.exits[exit as usize].next_incoming;
        }
    }

    fn table_slot(&mut self, entry: &Entry) -> (&mut u64, Host) {
        let slot = usize::from(entry.pc.0 as u16);
        if entry.kind == EntryKind::INDIRECT_CALL {
            (&mut self.call_table[slot], self.routines.call_missed)
        } else {
            (&mut self.jump_table[slot], self.routines.jump_missed)
        }
    }

    /// Puts an entry into the table of indirect branches. One of them must just have missed it:
    /// publishing an entry twice would turn its chain into a cycle.
    pub(crate) fn publish(&mut self, entry: u32) {
        let entry = self.entries[entry as usize];
        let older = core::mem::replace(self.table_slot(&entry).0, entry.host.into());
        // Adopted code is mapped copy-on-write, so a needless write would copy a page of it.
        let end = entry.host + Host::from(entry.check_end);
        if self.code.target(end) != older as Host {
            self.code.retarget(end, older as Host);
        }
    }

    /// Closes every entry into the translations of `range`.
    pub(crate) fn invalidate(&mut self, range: &Range<GuestAddr>) {
        let before = range.start.page_start().saturating_sub(PAGE);
        let reaches =
            |page: &GuestAddr, code: &mut CodePage| *page + PAGE > range.start || code.straddles;
        let stale: Vec<_> = self.pages.extract_if(before..range.end, reaches).collect();
        stale.into_iter().for_each(|(_, page)| self.close_page(page));
    }

    pub(crate) fn invalidate_page(&mut self, page: GuestAddr) {
        if let Some(page) = self.pages.remove(&page) {
            self.close_page(page);
        }
    }

    fn close_page(&mut self, page: CodePage) {
        let mut index = page.last_fragment;
        while index != NONE {
            let fragment = self.fragments[index as usize];
            let next = self.fragments.get(index as usize + 1);
            let end = next.map_or(self.entries.len() as u32, |next| next.first_entry);
            (fragment.first_entry..end).for_each(|entry| self.close_entry(entry));
            index = fragment.next_in_page;
        }
    }

    pub(crate) fn close_entry(&mut self, index: u32) {
        let entry = self.entries[index as usize];
        self.unlink_incoming(index);
        if [EntryKind::LANDING, EntryKind::INDIRECT_JUMP, EntryKind::INDIRECT_CALL]
            .contains(&entry.kind)
        {
            let to_miss = [SHORT_JMP, entry.check_end - entry.check - 7];
            self.code.patch(entry.host + Host::from(entry.check), &to_miss);
        }
        if entry.kind == EntryKind::LANDING {
            return;
        } else if [EntryKind::INDIRECT_JUMP, EntryKind::INDIRECT_CALL].contains(&entry.kind) {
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

    pub(crate) fn fragment_at(&self, host: Host) -> &Fragment {
        &self.fragments[self.fragments.partition_point(|fragment| fragment.host <= host) - 1]
    }

    /// The guest address and the site for a host instruction that can fault.
    pub(crate) fn site_at(&self, host: Host) -> (GuestAddr, Site) {
        let site = self.sites[self.sites.partition_point(|site| site.host <= host) - 1];
        (self.fragment_at(host).pc.page_start() + u64::from(site.offset), site)
    }

    /// The bytes of code in the cache: a measure of what a snapshot would save.
    pub fn translated_bytes(&self) -> u64 {
        self.code.len() as u64
    }

    /// Drops the translations that only this process can use, and describes the rest.
    pub fn snapshot(&mut self, memory: &mut Memory) -> Snapshot<'_> {
        while let Some(range) = memory.stale_code.pop() {
            self.invalidate(&range);
        }
        for entry in core::mem::take(&mut self.foreign_links) {
            self.unlink_incoming(entry);
        }
        let mut saved = Vec::new();
        for (page, code) in self.pages.clone() {
            match memory.origin(page) {
                Some((range, &tag)) if range.end >= code.end(page) => {
                    saved.push(SavedPage::new(page, code, tag))
                }
                _ => self.invalidate_page(page),
            }
        }
        saved.extend(self.unconfirmed.iter().flat_map(Unconfirmed::saved_pages));
        Snapshot::new(self.tables(), saved)
    }

    /// Replaces an empty cache by a snapshot. If that fails, the cache stays empty.
    ///
    /// # Safety
    /// The file's code will run. This same image, with the same layout, must have written it.
    pub unsafe fn adopt(&mut self, fd: i32, offset: u64) -> sys::Result<()> {
        // SAFETY: the caller's promise.
        let adopted = unsafe { snapshot::map(self.tables(), fd, offset) };
        adopted.map(|groups| self.unconfirmed = groups).inspect_err(|_| self.flush())
    }

    /// Whether it holds adopted translations that have not been compared with the memory yet.
    #[inline]
    pub(crate) fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// Keeps the adopted translations around `pc` if their code is mapped there, or else drops them.
    #[inline]
    pub(crate) fn confirm(&mut self, pc: GuestAddr, memory: &Memory) {
        while let Some(at) = self.unconfirmed.iter().position(|group| group.range.contains(&pc)) {
            let Unconfirmed { range, tag, pages } = self.unconfirmed.swap_remove(at);
            match memory.origin(range.start) {
                Some((here, &found)) if found == tag && here.end >= range.end => {
                    self.pages.extend(pages)
                }
                _ => pages.into_iter().for_each(|(_, page)| self.close_page(page)),
            }
        }
    }
}
