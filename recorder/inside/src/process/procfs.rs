//! Makes `/proc/self` speak of the guest, not of the image that hosts it.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys;
use pinball_guest::{GuestAddr, GuestRange};
use pinball_link::Descriptors;

use crate::host::files::{self, CWD, Fd};
use crate::host::limits::RaisedLimits;
use crate::host::procfs::entry_of;
use crate::memory::{Guest, Mapping};
use crate::state::Appearance;

/// The position of the descriptor that a recorded process keeps for its program.
const PROGRAM_MARK: u64 = 0x7069_6e62;
/// The entries that [`substitute`] may replace.
pub const SUBSTITUTED: [&[u8]; 4] = [b"maps", b"auxv", b"cmdline", b"environ"];
/// The column at which the kernel starts a mapping's name.
const NAME_COLUMN: usize = 73;

pub fn is_image(hidden: &Descriptors, status: &k::stat) -> bool {
    files::status(hidden.image)
        .is_ok_and(|image| files::identity(&image) == files::identity(status))
}

/// Marks the descriptor that a process keeps for its program, so that others can find it. We only
/// ever read that at an offset.
pub fn mark_program(fd: i32) {
    let _ = files::advance(fd, 0).and_then(|at| files::advance(fd, PROGRAM_MARK.wrapping_sub(at)));
}

/// A path to the program of the recorded process whose link `exe` a path names. `None` if the path
/// leads to no image. Where we may not look at that process's descriptors, the link stays as it is.
pub fn program_behind(hidden: &Descriptors, directory: i32, exe: &[u8]) -> Option<CString> {
    let folder = exe.strip_suffix(b"exe")?;
    files::status_at(directory, &files::c_string(exe), 0).ok().filter(|it| is_image(hidden, it))?;
    if folder.ends_with(b"self/") {
        return Some(files::link_to(hidden.program));
    }
    let _raised = RaisedLimits::new();
    let inside = |name: String| files::c_string(&[folder, name.as_bytes()].concat());
    let is_marked = |fd: &i32| {
        let (mut text, wanted) = ([0; 32], format!("pos:\t{PROGRAM_MARK}\n"));
        let opened = files::open(directory, &inside(format!("fdinfo/{fd}")), k::O_RDONLY);
        opened.and_then(|it| sys::read_at(it.0, &mut text, 0)).is_ok()
            && text.starts_with(wanted.as_bytes())
    };
    // Most processes have it at the same number, or next to it.
    let near = (hidden.program - 8..hidden.program + 8).filter(|&fd| fd >= 0);
    let found = [hidden.program].into_iter().chain(near).chain(0..2048).find(is_marked);
    match found {
        Some(fd) => Some(inside(format!("fd/{fd}"))),
        // A process that is not dumpable cannot even read its own list.
        None => (!folder.iter().any(u8::is_ascii_digit)).then(|| files::link_to(hidden.program)),
    }
}

/// A file with what the guest should find where it has opened `fd`, if that is something else.
pub fn substitute(guest: &mut Guest, appearance: Option<&Appearance>, fd: i32) -> Option<Fd> {
    let _raised = RaisedLimits::new();
    let reopen = |fd| files::open(CWD, &files::link_to(fd), k::O_RDONLY).ok();
    let contents = match &entry_of(fd).filter(|entry| entry.is_own)?.name[..] {
        b"maps" => maps(guest),
        b"auxv" => appearance?.auxiliary.clone(),
        b"cmdline" => command_line(guest, appearance?)?,
        b"environ" => read(guest, &appearance?.environment)?,
        _ => return None,
    };
    let file = files::memory_file(c"proc", 0).ok()?;
    sys::write_all(file.0, &contents).ok().and_then(|()| reopen(file.0))
}

fn read(guest: &mut Guest, range: &Range<GuestAddr>) -> Option<Vec<u8>> {
    let mut bytes = alloc::vec![0; range.length() as usize];
    guest.read(range.start, &mut bytes).ok().map(|()| bytes)
}

/// A program that has overwritten the last zero of its arguments has set a title, which may run on
/// into its environment.
fn command_line(guest: &mut Guest, shown: &Appearance) -> Option<Vec<u8>> {
    let arguments = read(guest, &shown.arguments)?;
    if arguments.last().is_none_or(|&last| last == 0) {
        return Some(arguments);
    }
    let all = read(guest, &(shown.arguments.start..shown.environment.end))?;
    all.split_inclusive(|&byte| byte == 0).next().map(<[u8]>::to_vec)
}

fn maps(guest: &Guest) -> Vec<u8> {
    let lines = |(range, mapping)| {
        let areas = guest.machine.memory.areas(range);
        describe(mapping, areas.into_iter().map(|(part, area)| (part, area.protection)))
    };
    guest.map.overlapping(&GuestAddr::USER).flat_map(lines).collect()
}

/// The lines of `maps` for one mapping, given the protection of each of its parts in order.
fn describe(mapping: &Mapping, parts: impl Iterator<Item = (Range<GuestAddr>, u8)>) -> Vec<u8> {
    let (mut parts, mut text) = (parts.peekable(), Vec::new());
    while let Some((Range { start, mut end }, protection)) = parts.next() {
        // Parts that differ only in being hidden are one mapping to the guest.
        while let Some((next, _)) = parts.next_if(|(_, next)| *next == protection) {
            end = next.end;
        }
        let [r, w, x] = [(READ, 'r'), (WRITE, 'w'), (EXECUTE, 'x')]
            .map(|(right, letter)| if protection & right != 0 { letter } else { '-' });
        let ((device, inode), sharing) = (mapping.file, if mapping.is_shared { 's' } else { 'p' });
        let offset = if inode == 0 { 0 } else { mapping.offset_of(start) };
        let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xfff00);
        let line = format!(
            "{start:08x}-{end:08x} {r}{w}{x}{sharing} {offset:08x} {major:02x}:{minor:02x} {inode} "
        );
        let width = if mapping.name.is_empty() { 0 } else { NAME_COLUMN };
        text.extend(format!("{line:width$}").bytes());
        for &byte in mapping.name.iter() {
            if byte == b'\n' { text.extend(b"\\012") } else { text.push(byte) }
        }
        text.push(b'\n');
    }
    text
}

/// What `getdents` returned, without the [`files::entries`] whose names are among `hidden`. `None` if
/// they are malformed.
pub fn without_descriptors(listed: &[u8], name_at: usize, hidden: &[i32]) -> Option<Vec<u8>> {
    let mut kept = Vec::with_capacity(listed.len());
    for entry in files::entries(listed, name_at) {
        let (entry, name) = entry?;
        let number = name.and_then(|name| name.to_str().ok()?.parse().ok());
        if number.is_none_or(|number| !hidden.contains(&number)) {
            kept.extend_from_slice(entry);
        }
    }
    Some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_reads_as_the_kernels_would() {
        let at = |page: u64| GuestAddr(0x40_0000 + page * 4096);
        let mapping = Mapping::of_file(b"/a\nb", (0x0801, 77), (at(0), 0x2000), false);
        let parts = [(at(0)..at(1), READ), (at(1)..at(2), READ), (at(2)..at(3), READ | EXECUTE)];
        let text = String::from_utf8(describe(&mapping, parts.into_iter())).unwrap();
        let starts = [
            "00400000-00402000 r--p 00002000 08:01 77",
            "00402000-00403000 r-xp 00004000 08:01 77",
        ];
        assert_eq!(text, starts.map(|start| format!("{start:73}/a\\012b\n")).concat());
        let zeros = describe(&Mapping::zeros(b""), [(at(0)..at(1), 0)].into_iter());
        assert_eq!(zeros, b"00400000-00401000 ---p 00000000 00:00 0 \n");
    }

    #[test]
    fn our_descriptors_are_left_out_of_a_listing() {
        let entry = |name: &str| {
            let mut bytes = [&[0; 16][..], &[32, 0, 0], name.as_bytes()].concat();
            bytes.resize(32, 0);
            bytes
        };
        let listed = [".", "1016", "101", "1017"].map(entry).concat();
        let kept = without_descriptors(&listed, 19, &[1016, 1017, -1]);
        assert_eq!(kept, Some([".", "101"].map(entry).concat()));
        assert_eq!(without_descriptors(&listed[..50], 19, &[]), None);
    }
}
