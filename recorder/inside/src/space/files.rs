//! Mappings of files and of shared memory, and the storing of what the guest uses of them.

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::layout::{PAGE, USER_END, overlap, page_of, pages_of};
use pinball_engine::memory::copy_or_fault;
use pinball_engine::memory::{Area, EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{Kind, ObjectId, Source};
use pinball_link::{Identity, Logged, PIECE, RECENT_SECONDS};

use super::{Backing, KnownFile, Mapping};
use crate::kernel::{self, bytes_of};
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;

/// A process's first programs and libraries are stored whole, up to these sizes each and in all.
const WHOLE_FILE: u64 = 8 << 20;
const WHOLE_FILES: u64 = 12 << 20;
const SECOND: i128 = 1_000_000_000;
const RECENT: i128 = RECENT_SECONDS as i128 * SECOND;
/// Within this time it can change without its time stamp doing so.
const STAMP_RESOLUTION: i128 = SECOND / 50;
/// The most that is copied of a data file at once.
const LONGEST_RUN: u64 = 256 << 10;
/// Each time a data file has been touched in this many scattered places, twice as much is copied
/// at once. That keeps the kernel's mappings well under `vm.max_map_count`.
const TOUCHES_PER_DOUBLING: u32 = 2048;
const PAGES_CHECKED_PER_TICK: usize = 32;

pub(super) type Page = [u64; PAGE as usize / 8];

/// What the guest asks `mmap` for, other than private zeros.
pub struct Request {
    pub protection: u8,
    pub flags: u32,
    pub fd: i32,
    pub offset: u64,
    status: Option<k::stat>,
    pub is_program: bool,
}

impl Request {
    pub fn new(protection: u8, flags: u32, fd: i32, offset: u64) -> sys::Result<Self> {
        let status = (flags & k::MAP_ANONYMOUS == 0).then(|| kernel::status(fd)).transpose()?;
        let mut magic = [0; 4];
        let is_program = flags & k::MAP_TYPE == k::MAP_PRIVATE
            && status.is_some_and(|status| kernel::is_regular(&status))
            && sys::read_at(fd, &mut magic, 0).is_ok_and(|_| magic == *b"\x7fELF");
        Ok(Self { protection, flags, fd, offset, status, is_program })
    }
}

fn age(status: &k::stat) -> i128 {
    kernel::now() - (i128::from(status.st_ctime) * SECOND + i128::from(status.st_ctime_nsec))
}

/// A name for the file as it is now.
pub fn version_of(status: &k::stat) -> ObjectId {
    let facts = [
        status.st_dev,
        status.st_ino,
        status.st_size as u64,
        status.st_ctime,
        status.st_ctime_nsec,
    ];
    ObjectId::of(bytes_of(&facts))
}

impl Recorder {
    pub fn map_request(&mut self, range: Range<u64>, request: &Request) -> sys::Result<()> {
        let name = request
            .status
            .map_or_else(|| b"/dev/zero (deleted)".into(), |_| kernel::path_of(request.fd));
        let mapping = Mapping::of_file(
            &name,
            request.status.as_ref().map_or((0, 0), kernel::identity),
            request.offset.wrapping_sub(range.start),
            request.flags & k::MAP_TYPE != k::MAP_PRIVATE,
        );
        match request.status.filter(|_| request.is_program) {
            Some(status) => self.map_program(range, request, &status, mapping),
            None => self.map_data(range, request, mapping),
        }
    }

    fn map_program(
        &mut self,
        range: Range<u64>,
        request: &Request,
        status: &k::stat,
        mapping: Mapping,
    ) -> sys::Result<()> {
        let KnownFile { id, is_whole } = self.announce(request.fd, status, &mapping.name);
        self.search_file(id, request.fd, &mapping.name);
        let (area, shift) =
            (Area { protection: request.protection, hidden: !is_whole }, mapping.shift);
        self.install(
            range.clone(),
            area,
            0,
            Mapping { backing: Backing::Object(id), ..mapping },
            Some(request.fd),
        )?;
        if request.protection & (EXECUTE | WRITE) == EXECUTE {
            self.machine.memory.raw_set_origin(range, id.0 as u64 ^ shift);
        }
        Ok(())
    }

    /// Makes sure that the supervisor has a program or library.
    pub fn announce(&mut self, fd: i32, status: &k::stat, path: &[u8]) -> KnownFile {
        let version = version_of(status);
        if let Some(known) = self.space.files.get(&version) {
            return *known;
        }
        let (size, age) = (status.st_size as u64, age(status));
        let is_small = size <= WHOLE_FILE && self.space.whole_bytes + size <= WHOLE_FILES;
        let is_whole = is_small || age < RECENT || self.settings.whole_files;
        self.space.whole_bytes += if is_whole { size } else { 0 };
        let is_reliable = age.abs() > STAMP_RESOLUTION;
        let id = if is_reliable { version } else { ObjectId(version.0 ^ kernel::now() as u128) };
        if self.settings.logged != Logged::Nothing {
            self.log.file(fd, id, path, is_whole, age < RECENT);
        }
        let known = KnownFile { id, is_whole };
        if is_reliable {
            self.space.files.insert(version, known);
        }
        known
    }

    /// The key by which processes of one program share translations.
    pub fn program_key(&self, fd: i32) -> u64 {
        kernel::status(fd).map_or(0, |status| version_of(&status).0 as u64 ^ self.layout.low)
    }

    fn map_data(
        &mut self,
        range: Range<u64>,
        request: &Request,
        mapping: Mapping,
    ) -> sys::Result<()> {
        let access = || {
            kernel::plain(Sysno::fcntl, [request.fd as u64, k::F_GETFL.into()])
                .map_or(0, |flags| flags as u32 & k::O_ACCMODE)
        };
        let is_writable = request.status.is_none() || access() != k::O_RDONLY;
        let is_settled = request
            .status
            .is_some_and(|status| kernel::is_regular(&status) && age(&status) >= RECENT);
        let is_written_here = self.space.has_aliases
            && self
                .space
                .mappings
                .iter()
                .any(|(_, other)| other.file == mapping.file && other.is_live());
        let is_live = mapping.is_shared && (is_writable || !is_settled) || is_written_here;
        let flags = request.flags
            & !(k::MAP_FIXED_NOREPLACE | k::MAP_32BIT | k::MAP_POPULATE | k::MAP_LOCKED);
        let protection = u32::from(request.protection & WRITE | READ);
        // SAFETY: `make_alias` passes a vacant range.
        let alias = self.make_alias(range.clone(), |at| unsafe {
            sys::map_over(at, protection, flags, Some((request.fd, request.offset)))
        })?;
        // A visit must be able to leave at any time, and large pages have rules of their own.
        let is_sole =
            request.status.is_none() && flags & k::MAP_HUGETLB == 0 && !self.is_visiting();
        self.space.has_had_sole |= is_sole;
        let (file, is_shared) = (mapping.file, mapping.is_shared);
        let backing = match is_live {
            true if is_sole => Backing::Sole { alias },
            true => Backing::Live { alias },
            false => Backing::Copied { alias },
        };
        let area = Area { protection: request.protection, hidden: !is_sole };
        self.install(range.clone(), area, k::MAP_NORESERVE, Mapping { backing, ..mapping }, None)?;
        if is_shared && is_writable {
            self.enliven(file);
        } else if is_shared && !is_live {
            self.space.presumed_still.insert(range);
        }
        Ok(())
    }

    /// Maps System V shared memory, which `attach` puts at the address that it is given.
    pub fn map_segment(
        &mut self,
        range: Range<u64>,
        protection: u8,
        id: u64,
        attach: impl FnOnce(u64) -> sys::Result,
    ) -> sys::Result<()> {
        let alias = self.make_alias(range.clone(), |at| attach(at.start))?;
        let (backing, shift) = (Backing::Live { alias }, range.start.wrapping_neg());
        let mapping = Mapping {
            backing,
            file: (0, id),
            shift,
            is_shared: true,
            ..Mapping::zeros(b"/SYSV00000000 (deleted)")
        };
        self.install(range, Area { protection, hidden: true }, k::MAP_NORESERVE, mapping, None)
    }

    /// Maps at `range` what the shared `mapping` has from `start` on.
    pub fn map_second_view(
        &mut self,
        start: u64,
        range: Range<u64>,
        protection: u8,
        mapping: &Mapping,
    ) -> sys::Result<()> {
        let source = mapping.alias_of(&(start..start)).ok_or(sys::Errno::EINVAL)?.start;
        let flags = u64::from(k::MREMAP_MAYMOVE | k::MREMAP_FIXED);
        // SAFETY: `make_alias` passes a vacant range, and with no old length nothing is unmapped.
        let alias = self.make_alias(range.clone(), |at| unsafe {
            sys::call(Sysno::mremap, [source, 0, at.end - at.start, flags, at.start])
        })?;
        let view = Mapping {
            backing: Backing::Live { alias },
            ..mapping.moved(range.start.wrapping_sub(start))
        };
        self.install(range, Area { protection, hidden: true }, k::MAP_NORESERVE, view, None)
    }

    /// Reveals the hidden parts of `range` that are not live. Returns whether there were any.
    pub fn reveal(&mut self, range: &Range<u64>) -> bool {
        let mut revealed = false;
        for (part, _) in self
            .machine
            .memory
            .raw_areas(&pages_of(range))
            .into_iter()
            .filter(|(_, area)| area.hidden)
        {
            for (part, mapping) in self.space.parts(&part) {
                revealed |= match mapping.backing {
                    Backing::Object(id) => self.reveal_object(&part, &mapping, id),
                    Backing::Copied { alias } => self.reveal_copy(&part, alias),
                    Backing::Zeros | Backing::Live { .. } | Backing::Sole { .. } => false,
                };
            }
        }
        revealed
    }

    /// For a system call that follows a pointer that we know nothing of.
    pub fn reveal_all_objects(&mut self) -> bool {
        let objects = self
            .space
            .parts(&(0..USER_END))
            .into_iter()
            .filter(|(_, it)| matches!(it.backing, Backing::Object(_)));
        objects.fold(false, |revealed, (range, _)| self.reveal(&range) | revealed)
    }

    /// The hidden run of one mapping that holds an address.
    fn hidden_around(&self, address: u64) -> Option<Range<u64>> {
        let (area, _) = self.machine.memory.raw_area(address).filter(|(_, area)| area.hidden)?;
        Some(overlap(&area, self.space.mappings.get_key_value(&address)?.0))
    }

    fn reveal_object(&mut self, part: &Range<u64>, mapping: &Mapping, id: ObjectId) -> bool {
        let Some(hidden) = self.hidden_around(part.start) else { return true };
        let first = mapping.offset_of(part.start) / PIECE * PIECE;
        let end = mapping.offset_of(part.end).next_multiple_of(PIECE);
        (first..end).step_by(PIECE as usize).for_each(|offset| self.log.need(id, offset));
        let start = part.start.saturating_sub(mapping.offset_of(part.start) - first);
        self.machine
            .memory
            .raw_set_hidden(&overlap(&(start..end.wrapping_sub(mapping.shift)), &hidden), false)
            .is_ok()
    }

    /// Copies more than is asked for when the guest reads on from a used part, or all over the file.
    fn reveal_copy(&mut self, part: &Range<u64>, alias: u64) -> bool {
        let Some(hidden) = self.hidden_around(part.start) else { return true };
        let mapping_start =
            self.space.mappings.get_key_value(&part.start).map_or(0, |(range, _)| range.start);
        let before = self
            .machine
            .memory
            .raw_area(part.start.wrapping_sub(1))
            .filter(|(_, area)| !area.hidden);
        let run = before.map_or(0, |(used, _)| part.start - used.start.max(mapping_start));
        self.space.scattered_touches += u32::from(run == 0);
        let grain = PAGE << (self.space.scattered_touches / TOUCHES_PER_DOUBLING).min(16);
        let wanted = part.start & !(grain - 1)
            ..part.end.max(part.start + run.min(LONGEST_RUN)).next_multiple_of(grain);
        let wanted = overlap(&wanted, &hidden);
        for start in wanted.clone().step_by(LONGEST_RUN as usize) {
            let length = (wanted.end - start).min(LONGEST_RUN);
            let bytes = read_alias(start.wrapping_add(alias), length);
            let copied = start..start + page_of(bytes.len() as u64);
            if copied.is_empty() || self.machine.memory.raw_set_hidden(&copied, false).is_err() {
                return start > part.start;
            }
            let bytes = &bytes[..(copied.end - start) as usize];
            if bytes.iter().any(|&byte| byte != 0) {
                let _ = self.machine.memory.raw_poke(start, bytes);
                let source = Source { object: self.log.blob(bytes), offset: 0 };
                self.log_early(Kind::Load { range: copied.clone().into(), source });
            }
            // SAFETY: the guest has its copy, and what it changes goes back in `keep_changes`.
            let _ = unsafe {
                sys::advise(
                    &(start.wrapping_add(alias)..copied.end.wrapping_add(alias)),
                    k::MADV_DONTNEED,
                )
            };
            if copied.end < start + length {
                return copied.end > part.start;
            }
        }
        true
    }

    /// Makes the copied mappings of a file live, since it is about to change.
    pub fn enliven(&mut self, file: Identity) {
        for (range, mapping) in self.space.parts(&(0..USER_END)) {
            let (Backing::Copied { alias }, true) = (mapping.backing, mapping.file == file) else {
                continue;
            };
            if !mapping.is_shared {
                self.keep_changes(&range, alias);
            }
            let _ = self.machine.memory.raw_set_hidden(&range, true);
            self.machine.flush();
            self.space.presumed_still.remove(range.clone());
            self.space.insert(range, Mapping { backing: Backing::Live { alias }, ..mapping });
        }
    }

    /// Writes the pages that the guest has changed in a private, copied mapping to its alias.
    pub fn keep_changes(&self, range: &Range<u64>, alias: u64) {
        for (part, area) in
            self.machine.memory.raw_areas(range).into_iter().filter(|(_, area)| !area.hidden)
        {
            let aliased = part.start.wrapping_add(alias)..part.end.wrapping_add(alias);
            let pages = part.step_by(PAGE as usize);
            let mut changed =
                pages.filter_map(|page| Some((page, self.changed_copy(page, alias)?))).peekable();
            if changed.peek().is_none() {
                continue;
            }
            // SAFETY: the alias is private, and stands for the guest's memory from here on.
            unsafe {
                let _ = sys::protect(&aliased, sys::READ_WRITE);
                for (page, bytes) in changed {
                    let _ =
                        copy_or_fault(page.wrapping_add(alias), sys::input(&bytes), PAGE as usize);
                }
                let _ = sys::protect(&aliased, (area.protection & WRITE | READ).into());
            }
        }
    }

    /// The guest's copy of a page, if it differs from the file.
    fn changed_copy(&self, page: u64, alias: u64) -> Option<Page> {
        let copy = kernel::filled(|bytes| self.machine.memory.raw_peek(page, bytes)).ok()?;
        (!alias_holds(page.wrapping_add(alias), &copy)).then_some(copy)
    }

    /// Checks a few more pages of the shared files that we took for unchanging.
    pub fn look_for_changed_files(&mut self) {
        for _ in 0..PAGES_CHECKED_PER_TICK {
            let (still, next) = (&self.space.presumed_still, self.space.next_check);
            let ahead = next..USER_END;
            let Some(page) = still
                .overlapping(&ahead)
                .chain(still.iter())
                .next()
                .map(|it| if it.contains(&next) { next } else { it.start })
            else {
                return;
            };
            let hidden = self.hidden_around(page);
            self.space.next_check = hidden.as_ref().map_or(page + PAGE, |hidden| hidden.end);
            if let (None, Some(&Mapping { backing: Backing::Copied { alias }, file, .. })) =
                (hidden, self.space.mappings.get(&page))
                && self.changed_copy(page, alias).is_some()
            {
                self.enliven(file);
            }
        }
    }
}

/// Whether a page of an alias lies inside its file, and has these contents.
pub(super) fn alias_holds(address: u64, page: &Page) -> bool {
    let mut real = MaybeUninit::<Page>::uninit();
    // SAFETY: `real` is ours to write, and whole if the copy succeeds.
    unsafe {
        copy_or_fault(sys::output(&mut real), address, PAGE as usize).is_ok()
            && real.assume_init_ref().iter().zip(page).fold(0, |bits, (a, b)| bits | a ^ b) == 0
    }
}

/// As much as can be read: a file may end before its mapping does.
pub fn read_alias(address: u64, length: u64) -> Vec<u8> {
    let mut bytes = alloc::vec![0; length as usize];
    // SAFETY: the vector is ours to write.
    let copied = unsafe { copy_or_fault(sys::output(&mut *bytes), address, bytes.len()) };
    if let Err(length) = copied {
        bytes.truncate(length);
    }
    bytes
}
