//! Makes `/proc/self` speak of the guest, not of the image that hosts it.

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};

use crate::calls::{Call, Outcome, Reply};
use crate::kernel::{self, Fd};
use crate::limits::Lifted;
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;
use crate::task::Task;

/// What `/proc/PID/exe` really says of a recorded process.
const IMAGE_PATH: &[u8] = b"/memfd:pinball-recorder (deleted)";
/// The column at which the kernel starts a mapping's name.
const NAME_COLUMN: usize = 73;

/// Where the guest's first stack holds what `/proc` shows.
#[derive(Default)]
pub struct Appearance {
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary: Vec<u8>,
}

/// If a descriptor is for an entry of a process's folder in `/proc`: whether it is this process's,
/// and its name.
pub fn entry_of(fd: i32) -> Option<(bool, Vec<u8>)> {
    let path = kernel::path_of(fd);
    let parts: Vec<_> = path.strip_prefix(b"/proc/")?.split(|&byte| byte == b'/').collect();
    let ([pid, name] | [pid, b"task", _, name]) = parts[..] else { return None };
    // In a new namespace, `/proc` may still number processes as the old one does.
    Some((pid == kernel::read_link(c"/proc/self"), name.to_vec()))
}

impl Recorder {
    fn maps(&self) -> Vec<u8> {
        let mut text = Vec::new();
        for (range, mapping) in self.space.mappings.iter() {
            let mut parts: Vec<(Range<u64>, u8)> = Vec::new();
            for (part, area) in self.machine.memory.raw_areas(range) {
                match parts.last_mut() {
                    Some((last, protection)) if *protection == area.protection => {
                        last.end = part.end
                    }
                    _ => parts.push((part, area.protection)),
                }
            }
            for (Range { start, end }, protection) in parts {
                let rights = [(READ, 'r'), (WRITE, 'w'), (EXECUTE, 'x')];
                let [r, w, x] = rights
                    .map(|(right, letter)| if protection & right != 0 { letter } else { '-' });
                let ((device, inode), sharing) =
                    (mapping.file, if mapping.is_shared { 's' } else { 'p' });
                let offset = if inode == 0 { 0 } else { mapping.offset_of(start) };
                let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xfff00);
                let line = format!(
                    "{start:08x}-{end:08x} {r}{w}{x}{sharing} {offset:08x} {major:02x}:{minor:02x} {inode} "
                );
                let width = if mapping.name.is_empty() { 0 } else { NAME_COLUMN };
                text.extend(
                    format!("{line:width$}")
                        .bytes()
                        .chain(mapping.name.iter().copied())
                        .chain(*b"\n"),
                );
            }
        }
        text
    }

    fn contents_of(&mut self, entry: &[u8]) -> Option<Vec<u8>> {
        let range = match entry {
            b"maps" => return Some(self.maps()),
            _ if self.is_visiting() => return None,
            b"auxv" => return Some(self.appearance.auxiliary.clone()),
            b"cmdline" => self.appearance.arguments.clone(),
            b"environ" => self.appearance.environment.clone(),
            _ => return None,
        };
        let mut bytes = alloc::vec![0; (range.end - range.start) as usize];
        self.read(range.start, &mut bytes).ok().map(|()| bytes)
    }
}

impl Task {
    pub fn is_image(&self, status: &k::stat) -> bool {
        kernel::status(self.process.descriptors.hidden.image)
            .is_ok_and(|image| kernel::identity(&image) == kernel::identity(status))
    }

    /// A file with what the guest should find where it has opened `fd`, if that is something else.
    fn substitute(&mut self, fd: i32, name: &[u8]) -> Option<Fd> {
        let _lifted = Lifted::new();
        let reopen = |fd| kernel::open(kernel::HERE, &kernel::link_to(fd), k::O_RDONLY).ok();
        if name == b"exe" {
            return self
                .is_image(&kernel::status(fd).ok()?)
                .then(|| reopen(self.process.descriptors.hidden.program))?;
        }
        let (_, entry) = entry_of(fd).filter(|(is_own, _)| *is_own)?;
        let (contents, file) =
            (self.recorder.contents_of(&entry)?, kernel::memory_file(c"proc").ok()?);
        sys::write_all(file.0, &contents).ok().and_then(|()| reopen(file.0))
    }
}

fn last_part(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

pub fn open(task: &mut Task, call: &Call) -> Reply {
    let (outcome, name) = (task.perform(call)?, last_part(&call.path));
    if let Outcome::Returned(fd @ 0..) = outcome
        && matches!(name, b"exe" | b"maps" | b"auxv" | b"cmdline" | b"environ")
        && let Some(substitute) = task.substitute(fd as i32, name)
    {
        let closes = kernel::plain(Sysno::fcntl, [fd as u64, k::F_GETFD.into()]) != Ok(0);
        let _ = kernel::plain(
            Sysno::dup3,
            [substitute.0 as u64, fd as u64, u64::from(closes) * u64::from(k::O_CLOEXEC)],
        );
    }
    Ok(outcome)
}

pub fn readlink(task: &mut Task, call: &Call) -> Reply {
    let [a, b, c, d, ..] = call.arguments;
    let (directory, buffer, size) =
        if call.row.number == Sysno::readlink { (kernel::HERE, b, c) } else { (a as i32, c, d) };
    if last_part(&call.path) == b"exe" && size as i32 > 0 {
        let (link, mut target) = (kernel::text(&call.path), [0u8; IMAGE_PATH.len() + 1]);
        let arguments =
            [directory as u64, sys::input(&*link), sys::output(&mut target), target.len() as u64];
        // SAFETY: the kernel writes inside `target`.
        if unsafe { sys::call(Sysno::readlinkat, arguments) }
            .is_ok_and(|got| &target[..got as usize] == IMAGE_PATH)
        {
            let mut path = kernel::path_of(task.process.descriptors.hidden.program);
            path.truncate(size as u32 as usize);
            return task
                .recorder
                .write(buffer, &path)
                .map(|()| Outcome::Returned(path.len() as i64));
        }
    }
    task.perform(call)
}

/// `stat`, `newfstatat` and `statx`, which may follow the link to the program.
pub fn stat(task: &mut Task, call: &Call) -> Reply {
    let (at, directory, flags) = match call.row.number {
        Sysno::stat => (0, kernel::HERE, 0),
        Sysno::statx => (1, call.arguments[0] as i32, call.arguments[2]),
        _ => (1, call.arguments[0] as i32, call.arguments[3]),
    };
    let found = || {
        kernel::status_at(
            directory,
            &kernel::text(&call.path),
            flags as u32 & k::AT_SYMLINK_NOFOLLOW,
        )
    };
    if last_part(&call.path) == b"exe" && found().is_ok_and(|status| task.is_image(&status)) {
        let (link, mut arguments) =
            (kernel::link_to(task.process.descriptors.hidden.program), call.arguments);
        arguments[at] = sys::input(&*link);
        return task.perform_with(call.row, arguments);
    }
    task.perform(call)
}

/// Leaves our descriptors out of `/proc/self/fd`.
pub fn getdents(task: &mut Task, call: &Call) -> Reply {
    let [fd, buffer, ..] = call.arguments;
    let name_at = if call.row.number == Sysno::getdents64 { 19 } else { 18 };
    let hidden = task.process.descriptors.all_hidden();
    loop {
        let outcome = task.perform(call)?;
        let Outcome::Returned(length @ 1..) = outcome else { return Ok(outcome) };
        let mut listed = alloc::vec![0; length as usize];
        task.recorder.read(buffer, &mut listed)?;
        let (mut kept, mut rest) = (Vec::with_capacity(listed.len()), &listed[..]);
        while let Some(&[low, high]) = rest.get(16..18) {
            let (entry, after) = rest
                .split_at_checked(u16::from_le_bytes([low, high]).max(24).into())
                .ok_or(Errno::EIO)?;
            let name = core::ffi::CStr::from_bytes_until_nul(&entry[name_at..]).ok();
            if name
                .and_then(|name| name.to_str().ok()?.parse().ok())
                .is_none_or(|number| !hidden.contains(&number))
            {
                kept.extend_from_slice(entry);
            }
            rest = after;
        }
        let is_descriptors = |(_, name): (bool, Vec<u8>)| name == b"fd" || name == b"fdinfo";
        if kept.len() == listed.len() || !entry_of(fd as i32).is_some_and(is_descriptors) {
            return Ok(outcome);
        } else if !kept.is_empty() {
            return task
                .recorder
                .write(buffer, &kept)
                .map(|()| Outcome::Returned(kept.len() as i64));
        }
    }
}
