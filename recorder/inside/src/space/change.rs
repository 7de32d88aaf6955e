//! Makes, changes and removes mappings, and logs it.

use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::layout::{PAGE, USER_END, page_of};
use pinball_engine::memory::{Area, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Kind, Source};
use pinball_guest::registers::RSP;

use super::{Backing, LARGEST_STACK, Mapping};
use crate::kernel;
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;

impl Recorder {
    /// Maps zeros, or an object's file, at the guest's own addresses.
    pub(super) fn install(
        &mut self,
        range: Range<u64>,
        area: Area,
        flags: u32,
        mapping: Mapping,
        fd: Option<i32>,
    ) -> sys::Result<()> {
        let offset = mapping.offset_of(range.start);
        let flags = flags | k::MAP_PRIVATE | if fd.is_none() { k::MAP_ANONYMOUS } else { 0 };
        self.share_what_is_cut(&range);
        self.machine.memory.raw_map(range.clone(), area, flags, fd.map(|fd| (fd, offset)))?;
        self.release_aliases(&range);
        self.note_mapping(range, area.protection, mapping);
        Ok(())
    }

    /// Logs and lists a mapping that has been made.
    pub fn note_mapping(&mut self, range: Range<u64>, protection: u8, mapping: Mapping) {
        let source = match mapping.backing {
            Backing::Object(object) => {
                Some(Source { object, offset: mapping.offset_of(range.start) })
            }
            _ => None,
        };
        self.log(Kind::Map {
            range: range.clone().into(),
            protection,
            source,
            name: &mapping.name,
        });
        let backing = mapping.backing;
        self.space.insert(range.clone(), mapping);
        self.follow_mapping(&range, backing);
    }

    /// Makes a mapping that a running process has the alias of a new shadow.
    pub fn move_to_alias(
        &mut self,
        range: Range<u64>,
        protection: u8,
        mapping: Mapping,
        is_live: bool,
    ) -> sys::Result<()> {
        // SAFETY: the range is the guest's, and `make_alias` passes a vacant one.
        let alias = self.make_alias(range.clone(), |at| unsafe {
            sys::move_pages(range.clone(), at.start)?;
            Ok(sys::protect(at, (protection & WRITE | READ).into()).unwrap_or(0))
        })?;
        let backing = if is_live { Backing::Live { alias } } else { Backing::Copied { alias } };
        let (area, is_presumed_still) =
            (Area { protection, hidden: true }, mapping.is_shared && !is_live);
        self.install(range.clone(), area, k::MAP_NORESERVE, Mapping { backing, ..mapping }, None)?;
        if is_presumed_still {
            self.space.presumed_still.insert(range);
        }
        Ok(())
    }

    pub fn map_zeros(
        &mut self,
        range: Range<u64>,
        protection: u8,
        flags: u32,
        name: &[u8],
    ) -> sys::Result<()> {
        self.install(range, Area { protection, hidden: false }, flags, Mapping::zeros(name), None)
    }

    fn release_aliases(&mut self, range: &Range<u64>) {
        if !self.space.has_aliases {
            return;
        }
        self.space.presumed_still.remove(range.clone());
        for alias in
            self.space.parts(range).iter().filter_map(|(part, mapping)| mapping.alias_of(part))
        {
            // SAFETY: the alias served only the range that is going.
            let _ = unsafe { sys::unmap(&alias) };
            self.space.aliases.0.insert(alias);
        }
    }

    pub fn unmap(&mut self, range: &Range<u64>) -> sys::Result<()> {
        self.share_what_is_cut(range);
        self.machine.memory.raw_unmap(range)?;
        self.release_aliases(range);
        self.space.remove(range);
        self.log(Kind::Unmap(range.clone().into()));
        Ok(())
    }

    /// Like the kernel, changes what comes before the first hole, and then fails.
    pub fn protect(&mut self, range: &Range<u64>, protection: u8) -> sys::Result<()> {
        let mut next = range.start;
        for (part, mapping) in self.space.parts(range) {
            if part.start != next {
                break;
            }
            if let Some(alias) = mapping.alias_of(&part) {
                // SAFETY: our own accesses to an alias expect faults.
                unsafe { sys::protect(&alias, (protection & WRITE | READ).into()) }?;
            }
            self.machine.memory.raw_protect(&part, protection)?;
            self.log(Kind::Protect { range: part.clone().into(), protection });
            next = part.end;
        }
        if next == range.end { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    pub fn relocate(&mut self, range: &Range<u64>, to: u64) -> sys::Result<()> {
        let by = to.wrapping_sub(range.start);
        self.share_what_is_cut(range);
        self.machine.memory.raw_relocate(range, to)?;
        self.release_aliases(&(to..range.end.wrapping_add(by)));
        let (parts, was_presumed_still) =
            (self.space.parts(range), self.space.presumed_still.overlaps(range));
        self.space.remove(range);
        for (part, mapping) in parts {
            self.space
                .insert(part.start.wrapping_add(by)..part.end.wrapping_add(by), mapping.moved(by));
        }
        if was_presumed_still {
            self.space.presumed_still.insert(to..range.end.wrapping_add(by));
        }
        self.log(Kind::Move { range: range.clone().into(), to });
        Ok(())
    }

    /// Extends the mapping that is `range` into the vacant addresses up to `end`.
    pub fn extend(&mut self, range: &Range<u64>, end: u64) -> sys::Result<()> {
        self.share(range);
        let last = range.end - 1;
        let (mapping, area) = self
            .space
            .mappings
            .get(&last)
            .cloned()
            .zip(self.machine.memory.raw_area(last))
            .ok_or(Errno::EFAULT)?;
        let (tail, protection) = (range.end..end, area.1.protection);
        let Some(old) = mapping.alias_of(range) else {
            let is_zeros = mapping.backing == Backing::Zeros;
            let area = Area { protection, hidden: false };
            return if is_zeros {
                self.install(tail, area, 0, mapping, None)
            } else {
                Err(Errno::ENOMEM)
            };
        };
        let length = end - range.start;
        let alias = self.make_alias(range.start..end, |new| {
            let flags = u64::from(k::MREMAP_MAYMOVE | k::MREMAP_FIXED);
            // SAFETY: both ranges are aliases, and the old one is not used again.
            unsafe {
                sys::call(Sysno::mremap, [old.start, old.end - old.start, length, flags, new.start])
            }
        })?;
        self.space.aliases.0.insert(old);
        let backing =
            if mapping.is_live() { Backing::Live { alias } } else { Backing::Copied { alias } };
        let mapping = Mapping { backing, ..mapping };
        self.space.insert(range.clone(), mapping.clone());
        self.install(tail, Area { protection, hidden: true }, k::MAP_NORESERVE, mapping, None)
    }

    /// Finds room for an alias of `range`, has `map` fill it, and returns the distance to it.
    pub(super) fn make_alias(
        &mut self,
        range: Range<u64>,
        map: impl FnOnce(&Range<u64>) -> sys::Result,
    ) -> sys::Result {
        let length = range.end - range.start;
        let alignment = if length.is_multiple_of(2 << 20) { 2 << 20 } else { PAGE };
        let start =
            self.space.aliases.find(&(0..USER_END), length, alignment).ok_or(Errno::ENOMEM)?;
        map(&(start..start + length))?;
        self.space.aliases.0.remove(start..start + length);
        self.space.has_aliases = true;
        Ok(start.wrapping_sub(range.start))
    }

    /// Drops the guest's changes to a part of one mapping.
    pub fn discard(&mut self, part: &Range<u64>, mapping: &Mapping) -> sys::Result<()> {
        if let Some(alias) = mapping.alias_of(part) {
            // SAFETY: the alias is the guest's memory.
            let advised = unsafe { sys::advise(&alias, k::MADV_DONTNEED) };
            if mapping.is_live() || mapping.is_sole() {
                return advised.map(drop);
            }
        }
        let outcome = self.machine.memory.raw_discard(part);
        let done = if outcome.is_ok() { part.clone() } else { self.discardable_start_of(part) };
        if !done.is_empty() {
            self.log(Kind::Discard(done.clone().into()));
            if let Backing::Copied { .. } = mapping.backing {
                self.machine.memory.raw_set_hidden(&done, true)?;
            }
        }
        outcome
    }

    /// The kernel stops at the first locked page, and does not say where that is.
    fn discardable_start_of(&mut self, part: &Range<u64>) -> Range<u64> {
        let (mut good, mut bad) = (part.start, part.end);
        while bad - good > PAGE {
            let middle = page_of(good.midpoint(bad));
            match self.machine.memory.raw_discard(&(good..middle)) {
                Ok(()) => good = middle,
                Err(_) => bad = middle,
            }
        }
        part.start..good
    }

    pub fn change_on_fork(&mut self, part: Range<u64>, mapping: Mapping) {
        self.space.insert(part, mapping);
    }

    /// In a new child: does what the guest has asked `fork` to do.
    pub fn settle_after_fork(&mut self) {
        for (range, mapping) in self.space.parts(&(0..USER_END)) {
            if mapping.on_fork.drops {
                let _ = self.unmap(&range);
            } else if mapping.on_fork.wipes {
                let _ = self.discard(&range, &mapping);
            }
        }
    }

    /// The size that the main stack may grow to.
    pub fn stack_limit() -> u64 {
        page_of(kernel::limit(k::RLIMIT_STACK)[0].clamp(32 * PAGE, LARGEST_STACK))
    }

    /// The whole stack is mapped from the start, so it must follow its limit. The kernel extends
    /// that of a visited process itself.
    pub fn fit_stack(&mut self) {
        if self.is_visiting() {
            return;
        }
        let Range { start, end } = self.space.stack.clone();
        let rsp = self.machine.cpu.registers.general[RSP];
        let in_use = if (start..end).contains(&rsp) { page_of(rsp) - PAGE } else { start };
        let wanted = (end - Self::stack_limit()).min(in_use.max(start));
        let protection =
            self.machine.memory.raw_area(start).map_or(READ | WRITE, |(_, area)| area.protection);
        let changed = match wanted {
            _ if wanted > start => self.unmap(&(start..wanted)),
            _ if wanted < start && self.space.vacant.has(&(wanted..start)) => {
                self.map_zeros(wanted..start, protection, k::MAP_NORESERVE, b"[stack]")
            }
            _ => return,
        };
        if changed.is_ok() {
            self.space.stack.start = wanted;
        }
    }
}
