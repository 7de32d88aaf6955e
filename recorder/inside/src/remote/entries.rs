//! The text of those entries of `/proc` in which the kernel would show the engine.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::O_RDONLY;
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys;
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use pinball_link::EMULATED_LIMITS;

use crate::host::card::Card;
use crate::host::files::{self, CWD};
use crate::host::limits::RaisedLimits;
use crate::memory::{Guest, Mapping};
use crate::state::descriptors::ProcEntry;
use crate::state::limits::Limits;
use crate::state::links::Link;
use crate::state::{AddressSpace, Appearance};

/// The column at which the kernel starts a mapping's name.
const NAME_COLUMN: usize = 73;

/// The text of an entry that only the process itself can make. `None` if the kernel's is right.
pub fn own_text(space: &mut AddressSpace, entry: ProcEntry) -> Option<Vec<u8>> {
    let AddressSpace { guest, appearance, process, .. } = space;
    match entry {
        ProcEntry::Maps => Some(maps(guest)),
        ProcEntry::DetailedMaps => {
            Some(detailed_maps(&maps(guest), &kernels(c"/proc/thread-self/smaps")?))
        }
        ProcEntry::AuxiliaryVector => Some(appearance.as_ref()?.auxiliary.clone()),
        ProcEntry::CommandLine => command_line(guest, appearance.as_ref()?),
        ProcEntry::Environment => read(guest, &appearance.as_ref()?.environment),
        ProcEntry::Limits => Some(limits(&kernels(c"/proc/thread-self/limits")?, &process.limits)),
        ProcEntry::Memory | ProcEntry::Stat | ProcEntry::Sizes | ProcEntry::Status => None,
    }
}

fn kernels(path: &core::ffi::CStr) -> Option<Vec<u8>> {
    let _raised = RaisedLimits::new();
    read_whole(files::open(CWD, path, O_RDONLY).ok()?.0).ok()
}

/// All of an entry, as the kernel has it.
pub fn read_whole(fd: i32) -> sys::Result<Vec<u8>> {
    let (mut text, mut chunk) = (Vec::new(), [0; PAGE as usize]);
    while let length @ 1.. = sys::read_at(fd, &mut chunk, text.len() as u64)? {
        text.extend_from_slice(&chunk[..length]);
    }
    Ok(text)
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// Corrects the kernel's `stat`, `statm` or `status` of a process that has `card`. A thread that
/// `is_ready` sleeps only to wait for the turn or a lane, where natively it would run.
pub fn correct(
    entry: ProcEntry,
    text: &[u8],
    card: &Card,
    link: Option<&Link>,
    is_ready: bool,
) -> Vec<u8> {
    let is_stopped = link.is_some_and(Link::is_stopped);
    let state = |shown: &str| match is_stopped {
        true => Some("t (tracing stop)"),
        false => (is_ready && shown.starts_with('S')).then_some("R (running)"),
    };
    let at_most = |field: &str, most: u64| field.parse().map_or(most, |it: u64| it.min(most));
    // A name in the text may hold any bytes, and comes before all that we change.
    let after_name = text.iter().rposition(|&byte| byte == b')').map_or(0, |at| at + 1);
    let change_fields = |change: &dyn Fn(usize, &str) -> Option<String>| {
        let fields = String::from_utf8_lossy(&text[after_name..]);
        let changed =
            fields.split(' ').enumerate().map(|(at, it)| change(at, it).unwrap_or(it.into()));
        [&text[..after_name], changed.collect::<Vec<_>>().join(" ").as_bytes()].concat()
    };
    let change_line = |line: &[u8]| {
        let (key, value) = str::from_utf8(line).ok()?.split_once(':')?;
        let kilobytes = value.trim().trim_end_matches(" kB");
        let value = match key {
            "State" => state(value.trim())?.into(),
            "TracerPid" => format!("{}", link?.tracer.get().pid),
            "VmPeak" | "VmSize" | "VmData" | "VmHWM" | "VmRSS" | "RssAnon" | "RssFile"
            | "RssShmem" => {
                format!("{:8} kB", at_most(kilobytes, card.size >> 10))
            }
            "SigIgn" => format!("{:016x}", card.ignored),
            "SigCgt" => format!("{:016x}", card.caught),
            _ => return None,
        };
        Some(format!("{key}:\t{value}\n").into_bytes())
    };
    match entry {
        ProcEntry::Stat => change_fields(&|at, field| match at {
            1 => Some(state(field)?[..1].into()),
            21 => Some(format!("{}", card.size)),
            22 => Some(format!("{}", at_most(field, card.size / PAGE))),
            31 => Some(format!("{}", card.ignored & 0x7fff_ffff)),
            32 => Some(format!("{}", card.caught & 0x7fff_ffff)),
            _ => None,
        }),
        ProcEntry::Sizes => change_fields(&|at, field| {
            (at < 6).then(|| format!("{}", at_most(field, card.size / PAGE)))
        }),
        _ => lines(text).flat_map(|line| change_line(line).unwrap_or(line.into())).collect(),
    }
}

/// The kernel has a line for each limit in order, after a heading, with the values at these columns.
fn limits(text: &[u8], limits: &Limits) -> Vec<u8> {
    const VALUES: Range<usize> = 26..68;
    let show = |value: u64| if value == u64::MAX { "unlimited".into() } else { format!("{value}") };
    let change = |(index, line): (u32, &[u8])| {
        let emulated = EMULATED_LIMITS.iter().find(|&&resource| resource + 1 == index);
        let mut line = line.to_vec();
        if let Some([soft, hard]) =
            emulated.and_then(|&it| limits.get(it)).filter(|_| line.len() > VALUES.end)
        {
            line.splice(VALUES, format!("{:21}{:21}", show(soft), show(hard)).bytes());
        }
        line
    };
    (0..).zip(lines(text)).flat_map(change).collect()
}

fn range_of(line: &[u8]) -> Option<Range<u64>> {
    let (start, end) =
        str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Follows each line of the guest's `maps` with its share of the kernel's figures for those addresses.
fn detailed_maps(maps: &[u8], kernels: &[u8]) -> Vec<u8> {
    let mut blocks: Vec<(Range<u64>, Vec<&str>)> = Vec::new();
    for line in lines(kernels) {
        match (range_of(line), blocks.last_mut()) {
            (Some(range), _) => blocks.push((range, Vec::new())),
            (None, Some((_, fields))) => fields.extend(str::from_utf8(line)),
            (None, None) => {}
        }
    }
    let kilobytes =
        |field: &str| field.strip_suffix(" kB\n")?.rsplit(' ').next()?.parse::<u64>().ok();
    let mut text = Vec::new();
    for (line, range) in lines(maps).filter_map(|line| Some((line, range_of(line)?))) {
        text.extend(line);
        let rest = &blocks[blocks.partition_point(|(it, _)| it.end <= range.start)..];
        let parts = &rest[..rest.partition_point(|(it, _)| it.start < range.end)];
        for (index, field) in parts.iter().take(1).flat_map(|(_, fields)| fields.iter().enumerate())
        {
            let share = |(whole, fields): &(Range<u64>, Vec<&str>)| {
                let (part, all) = (overlap(whole, &range), kilobytes(fields.get(index)?)?);
                Some(
                    u128::from(all) * u128::from(part.end - part.start)
                        / u128::from(whole.end - whole.start),
                )
            };
            match field.split_inclusive(':').next().filter(|key| !key.ends_with("PageSize:")) {
                Some(key) if kilobytes(field).is_some() => {
                    let sum: u128 = parts.iter().filter_map(share).sum();
                    text.extend(format!("{key:16}{sum:8} kB\n").bytes());
                }
                _ => text.extend(field.bytes()),
            }
        }
    }
    text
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
    fn a_mapping_gets_its_share_of_the_kernels_figures() {
        let block = |range: &str, size: u32| {
            format!(
                "{range} rw-p\nSize:           {size:8} kB\nKernelPageSize:        4 kB\nVmFlags: rd\n"
            )
        };
        let kernels =
            [block("1000-3000", 8), block("3000-7000", 16), block("9000-a000", 4)].concat();
        assert_eq!(
            detailed_maps(b"2000-4000 rw-p\n", kernels.as_bytes()),
            block("2000-4000", 8).as_bytes()
        );
    }

    #[test]
    fn sizes_are_the_guests_whatever_its_name() {
        let card = Card { size: 10 * PAGE, caught: 2, ..Card::default() };
        let stat = |size: u64, resident: u64| {
            format!("7 (a) b) S{} {size} {resident} 0\n", " 1".repeat(19))
        };
        assert_eq!(
            correct(ProcEntry::Stat, stat(1 << 33, 99).as_bytes(), &card, None, false),
            stat(10 * PAGE, 10).as_bytes()
        );
        assert_eq!(
            correct(ProcEntry::Sizes, b"999 5 2 1 0 900 0\n", &card, None, false),
            b"10 5 2 1 0 10 0\n"
        );
        let status = correct(
            ProcEntry::Status,
            b"Name:\t\xff\nVmSize:\t  999999 kB\nSigCgt:\tffff\n",
            &card,
            None,
            false,
        );
        assert_eq!(status, b"Name:\t\xff\nVmSize:\t      40 kB\nSigCgt:\t0000000000000002\n");
    }
}
