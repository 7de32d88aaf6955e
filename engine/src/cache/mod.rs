//! The code cache: translated code, and the tables that find, link and invalidate it.
//!
//! Code is only ever appended or patched. Invalidating a page closes the entries of its fragments,
//! and their space comes back only when the whole cache is flushed.

mod feature_sites;
mod index;
mod metadata;
mod snapshot;
mod view;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MADV_DONTNEED, MADV_HUGEPAGE, PROT_READ};
use pinball_guest::{GuestAddr, PAGE};

use self::feature_sites::FeatureSites;
use self::index::Index;
pub use self::metadata::Mode;
use self::metadata::NONE;
pub(crate) use self::metadata::{
    Allocation, CodePage, Entry, EntryKind, Exit, ExitReason, Fixup, Fragment, Miss, Site,
};
use self::snapshot::{NO_TAG, SavedPage, TABLES, Unconfirmed, apply_tags, hash_page};
pub use self::snapshot::{PageTag, Provenance, Snapshot};
pub(crate) use self::view::View;
use crate::context::Routines;
use crate::emit::{Emitter, Host, JMP, Mem};
use crate::layout::{Layout, high, lane, low};
use crate::memory::{Denied, EXECUTE, Memory, Origin};
use crate::sys;
use crate::table::{RawTable, Table};

/// No fragment needs more elements than this in any table.
const FRAGMENT_RESERVE: usize = 1 << 12;
const CODE_RESERVE: usize = 1 << 17;
const SHORT_JMP: u8 = 0xeb;
const NOP_5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// The translations of one address space.
pub struct CodeCache {
    pub(crate) layout: Layout,
    /// For plain code, and for that of lanes.
    routines: [Routines; 2],
    pub(crate) code: Emitter,
    stubs: Emitter,
    pub(crate) exits: Table<Exit>,
    pub(crate) entries: Table<Entry>,
    index: Index,
    pub(crate) fragments: Table<Fragment>,
    pub(crate) sites: Table<Site>,
    pub(crate) feature_sites: FeatureSites,
    /// The jump table and the call table of each of the `routines`. The lanes' are empty until one opens.
    branch_tables: [Table<Host>; 2],
    /// How many entries have been put there.
    pub(crate) publications: u64,
    pages: BTreeMap<GuestAddr, CodePage>,
    /// Entries that are linked to from outside their own file. A snapshot must not keep such links.
    pub(crate) foreign_links: Vec<u32>,
    unconfirmed: Vec<Unconfirmed>,
    /// The bytes of code that came from a snapshot.
    adopted_bytes: u64,
    /// Some adopted page had to be confirmed by its hash.
    has_hashed: bool,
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
            for open in [low::CONTEXT..low::GUARD, low::SHADOW_LOOKUP] {
                sys::protect(&part(open), sys::READ_WRITE)?;
            }
            // Huge pages pay only for a large program, so the start of the code does without.
            let _ = sys::advise(&part(low::CODE.start * 2..low::CODE.end), MADV_HUGEPAGE);
            Self {
                layout,
                routines: Default::default(),
                code: Table::executable(part(low::CODE)),
                stubs: Table::executable(part(low::STUBS)),
                exits: Table::new(part(low::EXITS)),
                entries: Table::new(part(low::ENTRIES)),
                index: Index(Table::new(part(low::BUCKETS))),
                fragments: Table::new(part(low::FRAGMENTS)),
                sites: Table::new(part(low::SITES)),
                feature_sites: FeatureSites(Table::new(part(low::FEATURE_SITES))),
                branch_tables: [low::BRANCH_TABLES, low::LANE_BRANCH_TABLES]
                    .map(|it| Table::new(part(it))),
                publications: 0,
                pages: BTreeMap::new(),
                foreign_links: Vec::new(),
                unconfirmed: Vec::new(),
                adopted_bytes: 0,
                has_hashed: false,
                generation: 0,
            }
        };
        cache.flush();
        Ok(cache)
    }

    fn tables(&mut self) -> [&mut dyn RawTable; TABLES] {
        let Self { code, stubs, exits, entries, index, fragments, sites, feature_sites, .. } = self;
        [code, stubs, exits, entries, &mut index.0, fragments, sites, &mut feature_sites.0]
    }

    /// Forgets every translation.
    pub(crate) fn flush(&mut self) {
        self.tables().into_iter().for_each(|table| _ = table.set_used(0));
        let contexts =
            [Mem::at((self.layout.low + low::CONTEXT) as Host), Mem::in_lane(lane::CONTEXT)];
        self.routines = [0, 1].map(|at| {
            Routines::emit(&mut self.code, contexts[at], self.branch_tables[at].address() as Host)
        });
        self.index.clear();
        self.pages.clear();
        self.foreign_links.clear();
        self.unconfirmed.clear();
        self.adopted_bytes = 0;
        self.generation += 1;
        self.forget_branches(0, high::SHADOW_STACK);
        if self.serves_lanes() {
            self.forget_branches(1, high::LANE_SHADOW_STACKS);
        }
    }

    /// Empties the tables and the shadow stack that go with one of the `routines`.
    fn forget_branches(&mut self, at: usize, shadow_stack: Range<u64>) {
        let (table, routines) = (&mut self.branch_tables[at], &self.routines[at]);
        table.set_length(2 * Routines::TABLE_LENGTH);
        table[..Routines::TABLE_LENGTH].fill(routines.jump_missed);
        table[Routines::TABLE_LENGTH..].fill(routines.call_missed);
        // SAFETY: the shadow stack holds only hints, and an empty slot is handled.
        let _ = unsafe { sys::advise(&self.layout.in_high(shadow_stack), MADV_DONTNEED) };
    }

    fn serves_lanes(&self) -> bool {
        !self.branch_tables[1].is_empty()
    }

    /// Maps what the code of all lanes shares.
    pub(crate) fn prepare_for_lanes(&mut self) -> sys::Result<()> {
        if !self.serves_lanes() {
            let stacks = self.layout.in_high(high::LANE_SHADOW_STACKS);
            // SAFETY: these parts of our areas are not in use yet.
            unsafe {
                sys::map_over(&stacks, sys::READ_WRITE, sys::FRESH, None)?;
                sys::protect(&self.layout.in_low(low::AFTER_GUARD), PROT_READ)?;
            }
            self.forget_branches(1, high::LANE_SHADOW_STACKS);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn routines(&self, mode: Mode) -> &Routines {
        &self.routines[usize::from(mode != Mode::Plain)]
    }

    /// Whether one more fragment is sure to fit.
    pub(crate) fn has_room(&self) -> bool {
        let tables = [
            self.exits.room(),
            self.entries.room(),
            self.fragments.room(),
            self.sites.room(),
            self.feature_sites.0.room(),
        ];
        self.code.room().min(self.stubs.room()) > CODE_RESERVE
            && tables.iter().all(|&room| room > FRAGMENT_RESERVE)
    }

    /// The indexes of all entries to a guest address.
    #[inline]
    pub(crate) fn entries_at(&self, pc: GuestAddr) -> impl Iterator<Item = u32> {
        self.index.find(&self.entries, pc)
    }

    #[inline]
    pub(crate) fn find(&self, pc: GuestAddr, kind: EntryKind) -> Option<u32> {
        self.entries_at(pc).find(|&index| self.entries[index as usize].kind == kind)
    }

    /// Starts a fragment at the end of the code.
    pub(crate) fn open_fragment(&mut self, pc: GuestAddr, kind: EntryKind, straddles: bool) {
        let empty = CodePage { last_fragment: NONE, straddles, hash: None };
        let page = self.pages.entry(pc.page_start()).or_insert(empty);
        if straddles && !page.straddles {
            (page.straddles, page.hash) = (true, None);
        }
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
        if entry.kind.split().0 != EntryKind::LANDING {
            self.index.add(&mut self.entries, index);
        }
        index
    }

    fn stub(&self, exit: u32) -> Host {
        self.stubs.address() as Host + Routines::EXIT_SIZE * exit
    }

    /// Makes the open fragment's branch that ends at `branch` come back to the engine.
    pub(crate) fn add_exit(
        &mut self,
        pc: GuestAddr,
        branch: Host,
        reason: ExitReason,
        (state, mode): (Allocation, Mode),
        pending: i8,
    ) -> u32 {
        let (next_incoming, fragment) = (NONE, self.fragments.len() as u32 - 1);
        let index =
            self.exits.push(Exit { pc, branch, next_incoming, fragment, reason, state, pending });
        let routines = *self.routines(mode);
        let stub = routines.emit_exit(&mut self.stubs, index);
        self.code.retarget(branch, stub);
        index
    }

    /// Two lanes can take the same exit before either has linked it.
    pub(crate) fn is_linked(&self, exit: u32) -> bool {
        self.code.target(self.exits[exit as usize].branch) != self.stub(exit)
    }

    /// Sends an exit straight to an entry.
    pub(crate) fn link(&mut self, exit: u32, entry: u32) {
        let (from, to) = (&mut self.exits[exit as usize], &mut self.entries[entry as usize]);
        from.next_incoming = core::mem::replace(&mut to.first_incoming, exit);
        if from.reason == ExitReason::JUMP && from.branch == to.host {
            self.code.patch_branch(from.branch, &NOP_5);
        } else {
            self.code.patch_branch(from.branch, &to.host.wrapping_sub(from.branch).to_le_bytes());
        }
    }

    /// Links the exits from `first` on to the translations that their own file has already.
    /// That is several times cheaper than coming back to the engine for each.
    pub(crate) fn link_ahead(
        &mut self,
        first: u32,
        mode: Mode,
        is_in_file: impl Fn(GuestAddr) -> bool,
    ) {
        for index in first..self.exits.len() as u32 {
            let Exit { pc, reason, state, fragment, .. } = self.exits[index as usize];
            // The translator has looked in the fragment's own page.
            if pc.page_start() != self.fragments[fragment as usize].pc.page_start()
                && let Some(kind) = reason.entry_kind(state)
                && let Some(entry) = self.find(pc, kind.in_mode(mode))
                && is_in_file(pc)
                && self.unconfirmed_at(pc).is_none()
            {
                self.link(index, entry);
            }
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

    /// The slot for an entry of an indirect branch, and what it holds when it is empty. A snapshot
    /// can have such entries for lanes before they have tables.
    fn table_slot(&mut self, entry: &Entry) -> Option<(&mut Host, Host)> {
        let ((kind, mode), slot) = (entry.kind.split(), usize::from(entry.pc.0 as u16));
        let (slot, missed) = match kind {
            EntryKind::INDIRECT_JUMP => (slot, self.routines(mode).jump_missed),
            EntryKind::INDIRECT_CALL => {
                (Routines::TABLE_LENGTH + slot, self.routines(mode).call_missed)
            }
            _ => return None,
        };
        Some((self.branch_tables[usize::from(mode != Mode::Plain)].get_mut(slot)?, missed))
    }

    /// Puts an entry into the table of indirect branches. One of them must just have missed it:
    /// publishing an entry twice would turn its chain into a cycle.
    pub(crate) fn publish(&mut self, entry: u32) {
        let entry = self.entries[entry as usize];
        let Some((&mut older, _)) = self.table_slot(&entry) else { return };
        // Adopted code is mapped copy-on-write, so a needless write would copy a page of it.
        let end = entry.host + Host::from(entry.check_end);
        if self.code.target(end) != older {
            self.code.patch_branch(end, &older.wrapping_sub(end).to_le_bytes());
        }
        self.table_slot(&entry).into_iter().for_each(|(slot, _)| *slot = entry.host);
        self.publications += 1;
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
        let (kind, _) = entry.kind.split();
        if [EntryKind::LANDING, EntryKind::INDIRECT_JUMP, EntryKind::INDIRECT_CALL].contains(&kind)
        {
            let to_miss = [SHORT_JMP, entry.check_end - entry.check - 7];
            self.code.patch(entry.host + Host::from(entry.check), &to_miss);
        }
        if kind == EntryKind::LANDING {
            return;
        } else if let Some((slot, missed)) = self.table_slot(&entry) {
            // Live entries of the same slot are published again when they are missed.
            *slot = missed;
        }
        self.index.remove(&mut self.entries, index);
    }

    pub(crate) fn view(&self) -> View<'_> {
        View { sites: &self.sites, fragments: &self.fragments }
    }

    /// Must follow each translation.
    pub(crate) fn publish_view(&self) {
        self.view().publish();
    }

    /// The bytes of code in the cache: a measure of what a snapshot would save.
    pub fn translated_bytes(&self) -> u64 {
        self.code.len() as u64
    }

    /// False if a snapshot is sure not to be better than the one that was adopted.
    pub fn has_grown(&self) -> bool {
        self.is_better_with(self.translated_bytes() - self.adopted_bytes)
    }

    /// Whether so much fresh code makes a snapshot worth saving. It also is if the index had to
    /// grow, which every later process would pay for again.
    fn is_better_with(&self, fresh_bytes: u64) -> bool {
        Snapshot::is_worthwhile(self.adopted_bytes + fresh_bytes, self.adopted_bytes)
            || fresh_bytes != 0 && self.index.0.has_grown()
    }

    fn drop_stale(&mut self, memory: &mut Memory) {
        while let Some(range) = memory.stale_code.pop() {
            self.invalidate(&range);
        }
    }

    /// The tags of the confirmed pages, which spare later processes the reading and hashing of them.
    /// There are none if this process had all its tags already.
    pub fn new_tags(&mut self, memory: &mut Memory) -> Vec<PageTag> {
        if !self.has_hashed {
            return Vec::new();
        }
        self.drop_stale(memory);
        let tagged = self.pages.iter().filter_map(|(&page, code)| {
            Some(PageTag { page, hash: code.hash?, tag: memory.origin(&code.range(page))?.tag })
        });
        tagged.collect()
    }

    /// Takes the [tags](Self::new_tags) of another process of this run.
    pub fn learn_tags(&mut self, tags: &[PageTag]) {
        self.unconfirmed.iter_mut().for_each(|group| apply_tags(&mut group.pages, tags));
    }

    /// Drops the translations that only this process can use, and describes the rest.
    pub fn snapshot(&mut self, memory: &mut Memory) -> Snapshot<'_> {
        self.drop_stale(memory);
        for entry in core::mem::take(&mut self.foreign_links) {
            self.unlink_incoming(entry);
        }
        let mut saved = Vec::new();
        for (page, code) in self.pages.clone() {
            let origin = memory.origin(&code.range(page));
            match origin.zip(code.hash.or_else(|| hash_page(memory, page, code).ok())) {
                Some((Origin { file, tag }, hash)) => {
                    let (last_fragment, straddles) = (code.last_fragment, code.straddles.into());
                    saved.push(SavedPage { page, group: file, tag, hash, last_fragment, straddles })
                }
                None => self.invalidate_page(page),
            }
        }
        for Unconfirmed { range, pages, .. } in &self.unconfirmed {
            // Its old number may now be that of a confirmed group.
            saved.extend(pages.iter().map(|&it| SavedPage { group: range.start.0, ..it }));
        }
        let [mut live, mut fresh] = [0; 2];
        for code in saved.iter().flat_map(|it| self.code_of(it.code())) {
            live += u64::from(code.end - code.start);
            if u64::from(code.start) >= self.code.address() + self.adopted_bytes {
                fresh += u64::from(code.end - code.start);
            }
        }
        let is_better = self.is_better_with(fresh);
        // Closed code keeps its room, so a program that keeps changing must start afresh at times.
        if is_better && self.adopted_bytes != 0 && live < self.translated_bytes() / 3 {
            self.flush();
            (saved, live) = (Vec::new(), 0);
        }
        Snapshot::new(self.tables(), saved, live, is_better)
    }

    /// Where each fragment of a page lies.
    fn code_of(&self, page: CodePage) -> impl Iterator<Item = Range<Host>> {
        let listed = |index: u32| (index != NONE).then_some(index as usize);
        let older = move |&index: &usize| listed(self.fragments[index].next_in_page);
        core::iter::successors(listed(page.last_fragment), older).map(|index| {
            let end = self.fragments.get(index + 1).map_or(self.code.here(), |next| next.host);
            self.fragments[index].host..end
        })
    }

    /// Replaces an empty cache by a snapshot. If that fails, the cache stays empty.
    ///
    /// # Safety
    /// The file's code will run. This build of the engine must have written it, with the same key.
    pub(crate) unsafe fn adopt(
        &mut self,
        fd: i32,
        offset: u64,
        provenance: Provenance,
    ) -> sys::Result<()> {
        // SAFETY: the caller's promise.
        let adopted = unsafe { snapshot::map(self.tables(), fd, offset, provenance) };
        self.unconfirmed = adopted.inspect_err(|_| self.flush())?;
        self.publish_view();
        self.adopted_bytes = if self.unconfirmed.is_empty() { 0 } else { self.translated_bytes() };
        Ok(())
    }

    /// Whether it holds adopted translations that have not been compared with the memory yet.
    #[inline]
    pub(crate) fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    #[inline]
    fn unconfirmed_at(&self, pc: GuestAddr) -> Option<usize> {
        self.unconfirmed.iter().position(|group| group.range.contains(&pc))
    }

    /// A hidden address that [`Self::confirm`] would have to read in order to keep a page.
    #[inline]
    pub(crate) fn needed_to_confirm(
        &mut self,
        pc: GuestAddr,
        memory: &Memory,
    ) -> Option<GuestAddr> {
        let at = self.unconfirmed_at(pc)?;
        let (Unconfirmed { pages, revealed, .. }, file) =
            (&mut self.unconfirmed[at], memory.file_at(pc)?);
        while let Some(saved) = pages.get(*revealed) {
            let code = saved.code().range(saved.page);
            if memory.origin(&code).is_some_and(|it| it.file == file && it.tag != saved.tag)
                && let Err(Denied::Hidden(address)) = memory.check(&code, EXECUTE)
            {
                return Some(address);
            }
            *revealed += 1;
        }
        None
    }

    /// Keeps the adopted translations around `pc` whose code is mapped there, and drops the rest.
    #[inline]
    pub(crate) fn confirm(&mut self, pc: GuestAddr, memory: &Memory) {
        while let Some(at) = self.unconfirmed_at(pc) {
            let file = memory.file_at(pc);
            for saved in self.unconfirmed.swap_remove(at).pages {
                let (page, code) = (saved.page, saved.code());
                // Pages of two files must not stay linked: they will be in two groups next time.
                let origin = memory.origin(&code.range(page)).filter(|it| Some(it.file) == file);
                let has_tag = origin.is_some_and(|it| it.tag == saved.tag && it.tag != NO_TAG);
                let is_same =
                    has_tag || origin.is_some() && hash_page(memory, page, code) == Ok(saved.hash);
                if is_same && !self.pages.contains_key(&page) {
                    self.has_hashed |= !has_tag;
                    self.pages.insert(page, code);
                } else {
                    self.close_page(code);
                }
            }
        }
    }
}
