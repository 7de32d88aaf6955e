//! The guest's address space: what is mapped, with which rights, and access to it that cannot crash.
//!
//! The host's protection of a page can be tighter than the guest's. A *hidden* page allows nothing,
//! so that our caller learns of its first use. A writable page that holds translated code is
//! write-protected, so that we learn when the code changes. The contents of a hidden page that is
//! [shadowed](Shadows) lie elsewhere.
//!
//! Every change that can make a translation stale is queued in `stale_code`, which the dispatcher
//! empties before it enters translated code. Every access and every change first stops the [`Lanes`]
//! that it conflicts with.

mod copy;
mod shadows;

use alloc::collections::BTreeSet;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use linux_raw_sys::general as kernel;
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use rangemap::RangeMap;

pub use self::copy::copy_or_fault;
pub(crate) use self::copy::copy_routine;
pub(crate) use self::shadows::{Lookup, Span};
pub use self::shadows::{Shadow, Shadows};
use crate::lanes::Lanes;
use crate::layout::{Layout, low};
use crate::sys::{self, Errno};

/// The guest may read.
pub const READ: u8 = kernel::PROT_READ as u8;
/// The guest may write.
pub const WRITE: u8 = kernel::PROT_WRITE as u8;
/// The guest may execute.
pub const EXECUTE: u8 = kernel::PROT_EXEC as u8;

/// What holds for a run of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Area {
    /// The guest's rights.
    pub protection: u8,
    /// Any use stops the guest with [`Stop::Hidden`](crate::Stop::Hidden).
    pub hidden: bool,
}

impl Area {
    /// Executable pages stay readable, as on a CPU without protection keys.
    fn allows(self, right: u8) -> bool {
        if right == READ { self.protection != 0 } else { self.protection & right != 0 }
    }

    fn host_protection(self) -> u32 {
        match self {
            Self { hidden: true, .. } | Self { protection: 0, .. } => kernel::PROT_NONE,
            _ => u32::from(READ | self.protection & WRITE),
        }
    }
}

/// Where unchanged code comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin {
    pub file: u64,
    /// Stands for the file and its place: an address has the same code wherever it has this tag.
    pub tag: u64,
}

/// Why an access did not happen, and the first address at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denied {
    /// Nothing is mapped there.
    Unmapped(GuestAddr),
    /// The guest lacks the right.
    Forbidden(GuestAddr),
    /// The page is hidden.
    Hidden(GuestAddr),
    /// The page lies past the end of its file.
    PastEnd(GuestAddr),
}

/// The guest's mappings.
pub struct Memory {
    /// The ranges that others write.
    pub shadows: Shadows,
    /// The lanes that may be using it.
    pub lanes: Rc<Lanes>,
    layout: Layout,
    areas: RangeMap<GuestAddr, Area>,
    /// The start and end of the areas last found open to reading and writing. A search of `areas`
    /// costs a tenth of a system call.
    open: Cell<[(GuestAddr, GuestAddr); 2]>,
    write_protected: BTreeSet<GuestAddr>,
    /// Ranges that still hold exactly what their tag stands for.
    origins: RangeMap<GuestAddr, Origin>,
    /// Ranges whose translations may be stale.
    pub(crate) stale_code: Vec<Range<GuestAddr>>,
}

impl Memory {
    /// # Safety
    /// The process must keep nothing that Rust code relies on outside the layout's areas, since
    /// any other range can be mapped over, unmapped and written. The low area must be mapped, and
    /// there must be no other `Memory` for it.
    pub(crate) unsafe fn new(layout: Layout) -> Self {
        let (areas, origins) = (RangeMap::new(), RangeMap::new());
        let open = Cell::default();
        const {
            assert!(size_of::<Lookup>() as u64 <= low::SHADOW_LOOKUP.end - low::SHADOW_LOOKUP.start)
        };
        // SAFETY: the caller's promise. Zeros are a valid lookup, which translated code only reads.
        let lookup = unsafe { &mut *(layout.in_low(low::SHADOW_LOOKUP).start as *mut Lookup) };
        let lanes = Rc::new(Lanes::new(layout));
        Self {
            shadows: Shadows::new(lookup, Rc::clone(&lanes)),
            lanes,
            layout,
            areas,
            open,
            write_protected: BTreeSet::new(),
            origins,
            stale_code: Vec::new(),
        }
    }

    /// Whether `range` is whole pages that a guest could have.
    pub fn is_available(&self, range: &Range<GuestAddr>) -> bool {
        !range.is_empty()
            && range.end <= GuestAddr::USER_END
            && *range == range.pages()
            && self.layout.areas().iter().all(|ours| overlap(ours, &range.raw()).is_empty())
    }

    /// The area around an address.
    #[inline]
    pub fn area(&self, address: GuestAddr) -> Option<(&Range<GuestAddr>, &Area)> {
        self.areas.get_key_value(&address)
    }

    /// The mapped parts of `range`.
    pub fn areas(&self, range: &Range<GuestAddr>) -> Vec<(Range<GuestAddr>, Area)> {
        let found = self.areas.overlapping(range);
        found.map(|(each, area)| (overlap(each, range), *area)).collect()
    }

    /// Whether `range` has no hole.
    pub fn is_mapped(&self, range: &Range<GuestAddr>) -> bool {
        self.areas.gaps(range).next().is_none()
    }

    /// Maps a file, or zeros, over whatever the guest had there. `flags` are those of `mmap`.
    pub fn map(
        &mut self,
        range: Range<GuestAddr>,
        area: Area,
        flags: u32,
        file: Option<(i32, u64)>,
    ) -> sys::Result<()> {
        if !self.is_available(&range) {
            return Err(Errno::ENOMEM);
        }
        self.note_change(&range);
        // SAFETY: the range is the guest's, by the check above and the promise made to `new`.
        unsafe { sys::map_over(&range.raw(), area.host_protection(), flags, file) }?;
        self.insert(range, area);
        Ok(())
    }

    /// Takes note of a mapping that exists already, with just the host protection of `area`.
    ///
    /// # Safety
    /// The range must hold nothing that Rust code relies on, since it can then be written and unmapped.
    pub unsafe fn adopt(&mut self, range: Range<GuestAddr>, area: Area) {
        self.note_change(&range);
        self.insert(range, area);
    }

    fn insert(&mut self, range: Range<GuestAddr>, area: Area) {
        self.remove(&range);
        self.areas.insert(range, area);
    }

    /// Unmaps what the guest has in `range`.
    pub fn unmap(&mut self, range: &Range<GuestAddr>) -> sys::Result<()> {
        let parts = if self.is_available(range) {
            alloc::vec![range.clone()]
        } else {
            self.areas(range).into_iter().map(|(part, _)| part).collect()
        };
        for part in parts {
            self.note_change(&part);
            // SAFETY: the range is the guest's, as in `map`.
            unsafe { sys::unmap(&part.raw()) }?;
            self.remove(&part);
        }
        Ok(())
    }

    /// Takes note that `range` is gone, or about to be replaced.
    pub fn forget(&mut self, range: &Range<GuestAddr>) {
        self.note_change(range);
        self.remove(range);
    }

    fn remove(&mut self, range: &Range<GuestAddr>) {
        self.write_protected.extract_if(range.clone(), |_| true).for_each(drop);
        self.areas.remove(range.clone());
        self.shadows.release(range);
        self.open.take();
    }

    /// Must come before the change.
    fn note_change(&mut self, range: &Range<GuestAddr>) {
        self.lanes.stop_users(range, true);
        if self.areas.overlapping(range).any(|(_, area)| area.allows(EXECUTE)) {
            self.lanes.stop_all();
            self.stale_code.push(range.clone());
            self.origins.remove(range.clone());
        }
    }

    /// Changes the guest's rights to the mapped parts of `range`.
    pub fn protect(&mut self, range: &Range<GuestAddr>, protection: u8) -> sys::Result<()> {
        for (part, area) in self.areas(range) {
            if area.protection != protection {
                self.release_code(&part);
                self.shadows.unlist(&part);
                self.set(part, Area { protection, ..area })?;
            }
        }
        Ok(())
    }

    /// Hides or reveals the mapped parts of `range`. Translations of hidden code stay valid.
    pub fn set_hidden(&mut self, range: &Range<GuestAddr>, hidden: bool) -> sys::Result<()> {
        for (part, area) in self.areas(range) {
            if area.hidden != hidden {
                self.lanes.stop_users(&part, true);
                self.unprotect_code(&part);
                if hidden {
                    self.exchange_with_shadows(&part, true);
                }
                self.set(part.clone(), Area { hidden, ..area })?;
                if !hidden {
                    self.exchange_with_shadows(&part, false);
                }
            }
        }
        Ok(())
    }

    /// Moves the contents of shadowed pages that are not hidden into their shadow, or out of it.
    fn exchange_with_shadows(&self, range: &Range<GuestAddr>, inwards: bool) {
        for (part, shadow) in self.shadows.parts(range) {
            let (own, copy) = (part.start.0, part.start.0.wrapping_add(shadow.copy));
            let (to, from) = if inwards { (copy, own) } else { (own, copy) };
            let _ = self.opened(&part, sys::READ_WRITE, || {
                // SAFETY: both are the guest's memory. A long range must not be kept twice.
                unsafe {
                    let _ = copy_or_fault(to, from, part.length() as usize);
                    if inwards && part.length() > 2 * PAGE {
                        let _ = sys::advise(&part.raw(), kernel::MADV_DONTNEED);
                    }
                }
                Ok(())
            });
        }
    }

    /// The first part of `range` whose contents lie together, and the host's address of them.
    pub fn locate(&self, range: &Range<GuestAddr>) -> (Range<GuestAddr>, u64) {
        let Some((part, shadow)) = self.shadows.parts(range).next() else {
            return (range.clone(), range.start.0);
        };
        match self.area(range.start).filter(|_| part.start == range.start) {
            Some((run, area)) => {
                let distance = if area.hidden { shadow.copy } else { 0 };
                (overlap(run, &part), range.start.0.wrapping_add(distance))
            }
            None => (range.start..part.start, range.start.0),
        }
    }

    /// The shadow of a range that is hidden whole, unless it may hold code.
    #[inline]
    pub fn plain_shadow(&mut self, range: &Range<GuestAddr>) -> Option<&mut [u8]> {
        let is_plain = !self.shadows.runnable().contains(&range.start.page_start())
            && range.end <= range.start.page_end()
            && self.area(range.start)?.1.hidden;
        let copy = self.shadows.get(range.start).filter(|_| is_plain)?.copy;
        self.lanes.stop_users(range, true);
        let start = range.start.0.wrapping_add(copy) as *mut u8;
        // SAFETY: a shadow is ours and can be written, and no code that could use it is running.
        Some(unsafe { core::slice::from_raw_parts_mut(start, range.length() as usize) })
    }

    /// Lets translated code use the shadowed memory around an address.
    pub(crate) fn list_shadow(&mut self, address: GuestAddr) {
        if !self.shadows.is_listed(address)
            && let Some((range, area)) = self.areas.get_key_value(&address)
            && area.hidden
            && area.allows(READ)
        {
            self.shadows.list(address, range, area.allows(WRITE));
        }
    }

    /// Drops the translations of the shadowed pages of `range`, and hides their code again.
    pub fn stop_running(&mut self, range: &Range<GuestAddr>) {
        self.stale_code.extend(self.shadows.stop_running(range).into_iter().map(GuestAddr::page));
    }

    fn set(&mut self, range: Range<GuestAddr>, area: Area) -> sys::Result<()> {
        // SAFETY: the range is mapped for the guest, and our own accesses to it expect faults.
        unsafe { sys::protect(&range.raw(), area.host_protection()) }?;
        self.areas.insert(range, area);
        self.open.take();
        Ok(())
    }

    /// Moves a mapped range with its contents.
    pub fn relocate(&mut self, range: &Range<GuestAddr>, to: GuestAddr) -> sys::Result<()> {
        let target = to.span(range.length());
        if !self.is_available(range) || !self.is_available(&target) || !self.is_mapped(range) {
            return Err(Errno::EFAULT);
        }
        self.release_code(range);
        self.note_change(&target);
        let by = to.0.wrapping_sub(range.start.0);
        for (part, area) in self.areas(range) {
            let moved = part.start.wrapping_add(by).span(part.length());
            // SAFETY: both ranges are the guest's, by the check above.
            unsafe { sys::move_pages(part.raw(), moved.start.0) }?;
            let shadowed = self.shadows.take(&part);
            self.forget(&part);
            self.insert(moved, area);
            for (run, Shadow { real, copy }) in shadowed {
                let shadow = Shadow { real: real.wrapping_sub(by), copy: copy.wrapping_sub(by) };
                // SAFETY: the same memory stands behind the new addresses.
                unsafe {
                    self.shadows.insert(run.start.wrapping_add(by).span(run.length()), shadow)
                };
            }
        }
        Ok(())
    }

    /// Drops the changes made to the mapped parts of `range`.
    pub fn discard(&mut self, range: &Range<GuestAddr>) -> sys::Result<()> {
        self.release_code(range);
        for (part, _) in self.areas(range) {
            // SAFETY: the range is mapped for the guest.
            unsafe { sys::advise(&part.raw(), kernel::MADV_DONTNEED) }?;
        }
        Ok(())
    }

    /// Declares that `range` is read-only code from `offset` of a file. Files with the same name
    /// must have the same bytes.
    pub fn set_origin(&mut self, range: Range<GuestAddr>, file: u64, offset: u64) {
        let tag = file ^ offset.wrapping_sub(range.start.0);
        self.origins.insert(range, Origin { file, tag });
    }

    /// The origin of the code in `range`, if all of it has the same.
    pub(crate) fn origin(&self, range: &Range<GuestAddr>) -> Option<Origin> {
        let (whole, origin) = self.origins.get_key_value(&range.start)?;
        (range.end <= whole.end).then_some(*origin)
    }

    /// The file whose code is at an address.
    pub(crate) fn file_at(&self, address: GuestAddr) -> Option<u64> {
        self.origins.get(&address).map(|origin| origin.file)
    }

    /// Makes writes to a page of translated code fault, if the guest can write it.
    pub(crate) fn protect_code(&mut self, page: GuestAddr) {
        if self.is_writable(page)
            && self.shadows.get(page).is_none()
            && self.write_protected.insert(page)
        {
            // SAFETY: as in `set`.
            unsafe { sys::protect(&page.page().raw(), kernel::PROT_READ) }.expect(
                "too many mappings to write-protect a page of code; raise vm.max_map_count",
            );
        }
    }

    pub(crate) fn is_writable(&self, address: GuestAddr) -> bool {
        self.area(address).is_some_and(|(_, area)| area.allows(WRITE))
    }

    /// Lets the guest and the kernel write to `range` again. Returns whether any of it was
    /// write-protected for its code.
    #[inline]
    pub fn unprotect_code(&mut self, range: &Range<GuestAddr>) -> bool {
        if self.write_protected.is_empty() || range.is_empty() {
            return false;
        }
        let pages: Vec<GuestAddr> =
            self.write_protected.extract_if(range.pages(), |_| true).collect();
        for &page in &pages {
            self.lanes.stop_all();
            // SAFETY: this only gives back a right. It joins mappings, so it cannot fail.
            let _ = unsafe { sys::protect(&page.page().raw(), sys::READ_WRITE) };
            self.stale_code.push(page.page());
        }
        !pages.is_empty()
    }

    /// Drops the translations of `range`.
    pub fn release_code(&mut self, range: &Range<GuestAddr>) {
        self.unprotect_code(range);
        self.note_change(range);
    }

    /// Whether the guest could access all of `range` with `right` now.
    #[inline]
    pub fn check(&self, range: &Range<GuestAddr>, right: u8) -> Result<(), Denied> {
        self.lanes.stop_users(range, right == WRITE);
        let is_inside =
            |&(start, end): &(GuestAddr, GuestAddr)| start <= range.start && range.end <= end;
        if right != EXECUTE && self.open.get().iter().any(is_inside) {
            return Ok(());
        }
        self.search_and_check(range, right)
    }

    fn search_and_check(&self, range: &Range<GuestAddr>, right: u8) -> Result<(), Denied> {
        let mut next = range.start;
        while next < range.end {
            let (found, area) = self.area(next).ok_or(Denied::Unmapped(next))?;
            if !area.allows(right) {
                return Err(Denied::Forbidden(next));
            } else if area.hidden {
                return Err(Denied::Hidden(next));
            } else if right != EXECUTE && area.allows(WRITE) {
                self.open.set([(found.start, found.end), self.open.get()[0]]);
            }
            next = found.end;
        }
        Ok(())
    }

    /// Reads as the guest would.
    #[inline]
    pub fn read(&self, address: GuestAddr, buffer: &mut [u8]) -> Result<(), Denied> {
        self.check(&span(address, buffer.len())?, READ)?;
        copy_out(address, buffer)
    }

    /// Writes as the guest would.
    #[inline]
    pub fn write(&mut self, address: GuestAddr, bytes: &[u8]) -> Result<(), Denied> {
        let range = span(address, bytes.len())?;
        self.check(&range, WRITE)?;
        self.unprotect_code(&range);
        // SAFETY: the destination is the guest's.
        unsafe { copy_in(address, bytes) }
    }

    /// Reads mapped memory whatever its rights, hidden or not.
    pub fn peek(&self, address: GuestAddr, buffer: &mut [u8]) -> Result<(), Denied> {
        if self.read(address, buffer).is_ok() {
            return Ok(());
        }
        let mut rest = span(address, buffer.len())?;
        while !rest.is_empty() {
            let (part, host) = self.locate(&rest);
            let bytes = &mut buffer[(part.start - address) as usize..(part.end - address) as usize];
            match host == part.start.0 {
                true => self.opened(&part, kernel::PROT_READ, || copy_out(part.start, bytes)),
                false => copy_out(GuestAddr(host), bytes),
            }?;
            rest.start = part.end;
        }
        Ok(())
    }

    /// Writes mapped memory whatever its rights, hidden or not.
    #[inline]
    pub fn poke(&mut self, address: GuestAddr, bytes: &[u8]) -> Result<(), Denied> {
        if self.shadows.runnable().is_empty() && self.write(address, bytes).is_ok() {
            return Ok(());
        }
        let mut rest = span(address, bytes.len())?;
        self.release_code(&rest.pages());
        while !rest.is_empty() {
            let (part, host) = self.locate(&rest);
            let bytes = &bytes[(part.start - address) as usize..(part.end - address) as usize];
            // SAFETY: the destination is a shadow, or `opened` has checked that it is the guest's.
            let copy = || unsafe { copy_in(GuestAddr(host), bytes) };
            if host == part.start.0 { self.opened(&part, sys::READ_WRITE, copy) } else { copy() }?;
            rest.start = part.end;
        }
        Ok(())
    }

    /// Runs `access` while the host grants the `needed` rights to all of `range`.
    fn opened(
        &self,
        range: &Range<GuestAddr>,
        needed: u32,
        access: impl FnOnce() -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        if let Some(hole) = self.areas.gaps(range).next() {
            return Err(Denied::Unmapped(hole.start));
        }
        let mut closed = self.areas(&range.pages());
        closed.retain(|(_, area)| area.host_protection() & needed != needed);
        for (part, _) in &closed {
            self.lanes.stop_users(part, true);
            // SAFETY: this only adds rights. If it fails, the access reports a fault.
            let _ = unsafe { sys::protect(&part.raw(), needed) };
        }
        let result = access();
        for (part, area) in &closed {
            // SAFETY: this restores the earlier state.
            let _ = unsafe { sys::protect(&part.raw(), area.host_protection()) };
        }
        result
    }

    /// The page of code that holds `address`, and a little of the next page if that is code too;
    /// otherwise why not.
    pub(crate) fn fetch(&self, address: GuestAddr) -> Result<(&[u8], Result<(), Denied>), Denied> {
        self.lanes.stop_users(&address.page_start().span(PAGE + 16), false);
        let distance_of = |at: GuestAddr| match self.check(&span(at, 1)?, EXECUTE) {
            Err(Denied::Hidden(_)) if self.shadows.runnable().contains(&at.page_start()) => {
                Ok(self.shadows.get(at).map_or(0, |shadow| shadow.copy))
            }
            checked => checked.and_then(|()| copy_out(at, &mut [0])).map(|()| 0),
        };
        let (distance, page_end) = (distance_of(address)?, address.page_end());
        let next_page = distance_of(page_end)
            .and_then(|next| if next == distance { Ok(()) } else { Err(Denied::Hidden(page_end)) });
        let start = address.page_start().0.wrapping_add(distance);
        let length = PAGE + if next_page.is_ok() { 16 } else { 0 };
        // SAFETY: both pages can be read there, and the guest does not run while `self` is borrowed.
        let code = unsafe { core::slice::from_raw_parts(start as *const u8, length as usize) };
        Ok((code, next_page))
    }
}

#[inline]
fn span(address: GuestAddr, length: usize) -> Result<Range<GuestAddr>, Denied> {
    address.checked_span(length as u64).ok_or(Denied::Unmapped(address))
}

#[inline]
fn copy_out(address: GuestAddr, buffer: &mut [u8]) -> Result<(), Denied> {
    // SAFETY: `buffer` is ours to write.
    unsafe { copy_or_fault(sys::output(buffer), address.0, buffer.len()) }
        .map_err(|copied| Denied::PastEnd(address + copied as u64))
}

/// # Safety
/// The destination must be mapped for the guest.
#[inline]
unsafe fn copy_in(address: GuestAddr, bytes: &[u8]) -> Result<(), Denied> {
    // SAFETY: the caller's promise; Rust code holds no reference into guest memory meanwhile.
    unsafe { copy_or_fault(address.0, sys::input(bytes), bytes.len()) }
        .map_err(|copied| Denied::PastEnd(address + copied as u64))
}
