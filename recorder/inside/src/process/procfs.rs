//! Makes `/proc/self` speak of the guest, not of the image that hosts it.

use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;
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

/// What `/proc/PID/exe` really says of a recorded process.
pub const IMAGE_PATH: &[u8] = b"/memfd:pinball-recorder (deleted)";
/// The entries that [`substitute`] may replace.
pub const SUBSTITUTED: [&[u8]; 5] = [b"exe", b"maps", b"auxv", b"cmdline", b"environ"];
/// The column at which the kernel starts a mapping's name.
const NAME_COLUMN: usize = 73;

pub fn is_image(hidden: &Descriptors, status: &k::stat) -> bool {
    files::status(hidden.image)
        .is_ok_and(|image| files::identity(&image) == files::identity(status))
}

/// A file with what the guest should find where it has opened `fd`, if that is something else.
pub fn substitute(
    guest: &mut Guest,
    appearance: Option<&Appearance>,
    hidden: &Descriptors,
    (fd, name): (i32, &[u8]),
) -> Option<Fd> {
    let _raised = RaisedLimits::new();
    let reopen = |fd| files::open(CWD, &files::link_to(fd), k::O_RDONLY).ok();
    if name == b"exe" {
        return is_image(hidden, &files::status(fd).ok()?).then(|| reopen(hidden.program))?;
    }
    let contents = match &entry_of(fd).filter(|entry| entry.is_own)?.name[..] {
        b"maps" => maps(guest),
        b"auxv" => appearance?.auxiliary.clone(),
        b"cmdline" => read(guest, &appearance?.arguments)?,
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

/// What `getdents` returned, without the entries whose names are among `hidden`. Each entry has its
/// length at byte 16 and its name at `name_at`. `None` if the entries are malformed.
pub fn without_descriptors(mut listed: &[u8], name_at: usize, hidden: &[i32]) -> Option<Vec<u8>> {
    let mut kept = Vec::with_capacity(listed.len());
    while let Some(&[low, high]) = listed.get(16..18) {
        let (entry, rest) =
            listed.split_at_checked(u16::from_le_bytes([low, high]).max(24).into())?;
        let name = CStr::from_bytes_until_nul(&entry[name_at..]).ok();
        let number = name.and_then(|name| name.to_str().ok()?.parse().ok());
        if number.is_none_or(|number| !hidden.contains(&number)) {
            kept.extend_from_slice(entry);
        }
        listed = rest;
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
