//! Maps files and shared memory, and chooses the [`Backing`] for each.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use object::elf::{ELFMAG, ET_DYN, ET_EXEC};
use pinball_engine::memory::{Area, EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use pinball_link::Contents;
use pinball_link::files::may_have_dirty_pages;

use super::alias::{Alias, Reservation, protection_for};
use super::change::{install, install_filled, install_hidden};
use super::guest::Guest;
use super::mapped_file::{MappedFile, Role, has_just_changed, is_read_only};
use super::mapping::{Backing, Mapping};
use super::snapshot::{self, Part};
use super::view::View;
use crate::host::files::{self, CWD};
use crate::host::hidden;

/// The flags that are about the guest's own pages, not the alias.
const NOT_FOR_ALIAS: u32 = k::MAP_FIXED_NOREPLACE | k::MAP_32BIT | k::MAP_POPULATE | k::MAP_LOCKED;

/// What the guest asks `mmap` for, other than private zeros.
pub struct Request {
    protection: u8,
    flags: u32,
    fd: i32,
    offset: u64,
    /// `None` for anonymous memory.
    status: Option<k::stat>,
    role: Role,
    /// The file's path, if that is known already.
    path: Option<Rc<[u8]>>,
}

impl Request {
    pub fn new(
        guest: &Guest,
        protection: u8,
        flags: u32,
        fd: i32,
        offset: u64,
    ) -> sys::Result<Self> {
        let status = (flags & k::MAP_ANONYMOUS == 0).then(|| files::status(fd)).transpose()?;
        let path = status.and_then(|status| guest.small_mappings.known_path(fd, &status));
        let role = match status.map(|status| status.st_mode & k::S_IFMT) {
            _ if path.is_some() => Role::Data,
            Some(k::S_IFREG) if flags & k::MAP_TYPE == k::MAP_PRIVATE && is_loadable(fd) => {
                Role::Library
            }
            Some(k::S_IFCHR) => Role::Device,
            _ => Role::Data,
        };
        Ok(Self { protection, flags, fd, offset, status, role, path })
    }

    /// A segment of the program that is about to run.
    pub fn of_program(protection: u8, fd: i32, offset: u64) -> sys::Result<Self> {
        let (flags, status) = (k::MAP_PRIVATE, Some(files::status(fd)?));
        Ok(Self { protection, flags, fd, offset, status, role: Role::Program, path: None })
    }

    pub fn is_code(&self) -> bool {
        matches!(self.role, Role::Program | Role::Library)
    }

    fn is_shared(&self) -> bool {
        self.flags & k::MAP_TYPE != k::MAP_PRIVATE
    }
}

/// Whether a file is an ELF program or library.
fn is_loadable(fd: i32) -> bool {
    let mut start = [0; 18];
    sys::read_at(fd, &mut start, 0).is_ok()
        && start.starts_with(&ELFMAG)
        && [ET_EXEC, ET_DYN].iter().any(|kind| start[16..] == kind.0.to_le_bytes())
}

pub fn map(guest: &mut Guest, range: Range<GuestAddr>, request: &Request) -> sys::Result<()> {
    let Request { protection, flags, fd, offset, status, role, ref path } = *request;
    let look_up = || status.map_or_else(|| b"/dev/zero (deleted)".into(), |_| files::path_of(fd));
    let name = path.clone().unwrap_or_else(|| look_up().into());
    let identity = status.as_ref().map_or((0, 0), files::identity);
    let mapping = Mapping::of_file(&name, identity, (range.start, offset), request.is_shared());
    let mut real = guest.pool.reserve_or_grow(&mut guest.map, range.length())?;
    real.map(
        range.length(),
        protection_for(protection),
        flags & !NOT_FOR_ALIAS,
        Some((fd, offset)),
    )?;
    let Some(status) = status else { return map_anonymous(guest, range, request, &mapping, real) };

    let may_write = mapping.is_shared && !files::is_read_only(fd)?;
    if may_write {
        guest.log.control.file_flags(identity).note_mapped_writable();
        guest.written_files.insert(identity);
        if guest.watch_list.has(identity) {
            snapshot::shadow_file(guest, identity, |_| true);
        }
    }
    let may_be_dirty = || may_have_dirty_pages(fd, status.st_ctime);
    if may_write
        || mapping.is_shared
            && (!files::is_regular(&status) || has_just_changed(&status) || may_be_dirty())
        || role != Role::Program && is_written_here(guest, &mapping)
    {
        let backing = Backing::Shadowed(real.into_alias(range.start));
        return install_hidden(guest, range, protection, mapping.with_backing(backing));
    }
    // Programs such as git map thousands of read-only files, and the question costs two calls.
    let is_worth_asking = role != Role::Data || !is_read_only(&status);
    let new_file = || MappedFile::new(&name, &status, role, is_worth_asking && may_be_dirty());
    let file = guest.watch_list.find_or_add(&status, role, new_file);
    let mut view = view_of(guest, file, Some((fd, &status, &name)), protection);
    if protection & WRITE != 0 && !mapping.is_shared && matches!(role, Role::Library | Role::Data) {
        view.probe_truncation(&guest.pool, fd, offset);
    }
    let view = Rc::new(view);
    let is_plain_data = role == Role::Data && !mapping.is_shared && files::is_regular(&status);
    let mapping =
        mapping.with_backing(Backing::Snapshot(real.into_alias(range.start), view.clone()));
    if is_plain_data {
        guest.small_mappings.note_file(fd, &status, name);
        if let Some(bytes) = read_ahead(guest, &range, request) {
            view.note_filled(offset, &bytes);
            snapshot::note_revealed(guest, &range, &view);
            return install_filled(guest, range, (protection, &bytes), mapping);
        }
    }
    install_snapshot(guest, range, protection, mapping)
}

/// The pages of a mapping that is likely to be used at once, if the file reaches them all.
fn read_ahead(guest: &mut Guest, range: &Range<GuestAddr>, request: &Request) -> Option<Vec<u8>> {
    if request.protection & READ == 0 || !guest.small_mappings.predicts_use(range) {
        return None;
    }
    let mut bytes = alloc::vec![0; range.length() as usize];
    let length = sys::read_at(request.fd, &mut bytes, request.offset).ok()?;
    (length.next_multiple_of(PAGE as usize) == bytes.len()).then_some(bytes)
}

fn map_anonymous(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    request: &Request,
    mapping: &Mapping,
    real: Reservation,
) -> sys::Result<()> {
    // An attached process must be able to detach at any time, and huge pages have rules of their own.
    let hidden = guest.map.is_adopted || request.flags & k::MAP_HUGETLB != 0;
    let alias = real.into_alias(range.start);
    let backing = if hidden { Backing::Shadowed(alias) } else { Backing::NotYetShared(alias) };
    let area = Area { protection: request.protection, hidden };
    install(guest, range, area, k::MAP_NORESERVE, mapping.with_backing(backing))
}

/// Whether this process can change a mapping's file with a plain store.
fn is_written_here(guest: &Guest, mapping: &Mapping) -> bool {
    guest.written_files.contains(&mapping.file) && {
        let mut all = guest.map.overlapping(&GuestAddr::USER);
        all.any(|(_, it)| it.file == mapping.file && it.is_shared && it.is_shadowed())
    }
}

/// A program or library becomes an object, if it is `opened`.
fn view_of(
    guest: &mut Guest,
    file: Rc<MappedFile>,
    opened: Option<(i32, &k::stat, &[u8])>,
    protection: u8,
) -> View {
    if file.role == Role::Library {
        guest.log.control.file_flags(file.identity).note_mapped_as_library();
    }
    let object = opened
        .filter(|_| matches!(file.role, Role::Program | Role::Library))
        .map(|opened| guest.objects.announce(&mut guest.log, opened, &file));
    View::new(file, object, protection & WRITE != 0)
}

/// Makes the guest's pages. As far as an object has a copy, they are a private mapping of that.
fn install_snapshot(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    mapping: Mapping,
) -> sys::Result<()> {
    install_hidden(guest, range.clone(), protection, mapping.clone())?;
    let part = Part::of(&mapping).ok_or(Errno::EINVAL)?;
    let (Some(object), Some(copy)) = (&part.view.object, part.view.copy) else { return Ok(()) };
    let offsets = overlap(&mapping.offsets_of(&range), &(0..copy.size.next_multiple_of(PAGE)));
    if offsets.is_empty() {
        return Ok(());
    }
    let copied = range.start.span(offsets.end - offsets.start);
    let (file, is_whole) = (&part.view.file, object.is_whole && !part.view.file.has_changed.get());
    let (area, at) = (Area { protection, hidden: !is_whole }, copy.position_of(offsets.start));
    guest.machine.memory.map(
        copied.clone(),
        area,
        k::MAP_PRIVATE,
        Some((hidden::control(), at)),
    )?;
    if protection & (EXECUTE | WRITE) == EXECUTE {
        guest.machine.memory.set_origin(copied.clone(), object.id.0 as u64, offsets.start);
    }
    if is_whole {
        snapshot::accept_from_copy(guest, &copied, &part);
    } else if file.role == Role::Program && !file.is_installed {
        // Only recorded processes are kept from writing to it, so it is copied before others can.
        let _ = snapshot::fill_copy(guest, &copied, &part);
    }
    Ok(())
}

/// Maps System V shared memory, which `attach` puts at the address that it is given.
pub fn map_segment(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    id: u64,
    attach: impl FnOnce(&mut Reservation) -> sys::Result,
) -> sys::Result<()> {
    let mut real = guest.pool.reserve_or_grow(&mut guest.map, range.length())?;
    attach(&mut real)?;
    let mapping = Mapping::of_file(b"/SYSV00000000 (deleted)", (0, id), (range.start, 0), true);
    let backing = Backing::Shadowed(real.into_alias(range.start));
    install_hidden(guest, range, protection, mapping.with_backing(backing))
}

/// Maps at `range` what the shared `mapping` has from `start` on.
pub fn map_second_view(
    guest: &mut Guest,
    start: GuestAddr,
    range: Range<GuestAddr>,
    protection: u8,
    mapping: &Mapping,
) -> sys::Result<()> {
    let (source, real) = (
        mapping.alias().ok_or(Errno::EINVAL)?,
        guest.pool.reserve_or_grow(&mut guest.map, range.length())?,
    );
    let flags = u64::from(k::MREMAP_MAYMOVE | k::MREMAP_FIXED);
    // SAFETY: the new range is reserved, and with no old length nothing is unmapped.
    unsafe {
        sys::call(Sysno::mremap, [source.of(start), 0, range.length(), flags, real.range().start])
    }?;
    let moved = mapping.moved(range.start.0.wrapping_sub(start.0));
    let backing = Backing::Shadowed(real.into_alias(range.start));
    install_hidden(guest, range, protection, moved.with_backing(backing))
}

/// A mapping of a file, or of shared memory, that a running process has.
pub struct Existing<'a> {
    pub range: Range<GuestAddr>,
    pub protection: u8,
    pub mapping: Mapping,
    pub contents: Contents,
    /// Its private pages that have been written, if it is a program or library.
    pub written: &'a [Range<u64>],
    /// Its file, if it is one of those.
    pub fd: Option<i32>,
}

/// Moves such a mapping aside to be an alias, and gives the guest pages of ours in its place.
///
/// # Safety
/// The mapping must be the guest's, and no thread may be using it.
pub unsafe fn adopt(guest: &mut Guest, existing: Existing) -> sys::Result<()> {
    let Existing { range, protection, mapping, contents, written, fd } = existing;
    let by_name = || files::status_at(CWD, &files::c_string(&mapping.name), 0);
    let status = fd.map_or_else(by_name, files::status).ok();
    let status = status.filter(|it| files::identity(it) == mapping.file);
    let real = guest.pool.reserve_or_grow(&mut guest.map, range.length())?;
    // SAFETY: the caller's promise, and the new range is reserved.
    let alias: Alias = unsafe {
        sys::move_pages(range.raw(), real.range().start)?;
        let alias = real.into_alias(range.start);
        let _ = alias.protect(&range, protection);
        alias
    };
    if contents == Contents::Shared || contents == Contents::CleanShared && status.is_none() {
        let backing = Backing::Shadowed(alias);
        return install_hidden(guest, range, protection, mapping.with_backing(backing));
    }
    let role = if fd.is_some() && status.is_some() { Role::Library } else { Role::Data };
    let file = match &status {
        Some(status) => guest.watch_list.find_or_add(status, role, || {
            let may_be_dirty = match fd {
                Some(fd) => may_have_dirty_pages(fd, status.st_ctime),
                None => contents != Contents::CleanShared,
            };
            MappedFile::new(&mapping.name, status, role, may_be_dirty)
        }),
        None => Rc::new(MappedFile::unreachable(mapping.file)),
    };
    let opened = fd.zip(status.as_ref()).map(|(fd, status)| (fd, status, &*mapping.name));
    let mut view = view_of(guest, file, opened, protection);
    (view.is_adopted, view.copy) = (true, view.copy.filter(|_| written.is_empty()));
    let backing = Backing::Snapshot(alias, Rc::new(view));
    install_snapshot(guest, range, protection, mapping.with_backing(backing))?;
    // A debugger needs the loader's data, whether the guest uses it or not.
    written.iter().for_each(|pages| _ = snapshot::reveal(guest, &GuestAddr::range(pages)));
    Ok(())
}
