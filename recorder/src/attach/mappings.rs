//! The mappings of a process, and which of their pages it has written.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use pinball_engine::layout::{Layout, USER_END};
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::pagemap::written_pages;
use pinball_link::files::may_have_dirty_pages;
use pinball_link::{Contents, Region};

use super::obstacle::Obstacle;
use super::process::Process;

/// The room that the heap is left, if there is that much.
const HEAP_ROOM: u64 = 1 << 30;

/// What has no place in a recording, by a word of `VmFlags`.
const REFUSED_FLAGS: [(&str, &str); 6] = [
    ("um", "userfaultfd"),
    ("uw", "userfaultfd"),
    ("ui", "userfaultfd"),
    ("sl", "sealed memory"),
    ("io", "a device's memory"),
    ("pf", "a device's memory"),
];
/// The same, by the start of a mapping's name.
const REFUSED_NAMES: [(&str, &str); 4] = [
    ("anon_inode:[io_uring]", "io_uring"),
    ("/[aio]", "kernel AIO"),
    ("anon_inode:[perf_event]", "perf_event_open"),
    ("/secretmem", "memfd_secret"),
];

/// A mapping as `smaps` lists it.
struct Listed {
    region: Region,
    flags: String,
    has_written_pages: bool,
    has_key: bool,
}

impl Listed {
    /// From the first line of its entry.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut parts = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(parts.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), rights, offset) = (field()?.split_once('-')?, field()?, field()?);
        let ((major, minor), inode) = (field()?.split_once(':')?, field()?.parse().ok()?);
        let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
        let name = parts.next().unwrap_or_default().trim_ascii_start();
        let contents = match name {
            b"[stack]" => Contents::Stack,
            b"[vdso]" => Contents::Vdso,
            _ if name.starts_with(b"[vvar") => Contents::Clocks,
            _ if rights.ends_with('s') => Contents::Shared,
            _ if inode != 0 => Contents::Data,
            _ => Contents::Anonymous,
        };
        let letters = [('r', READ), ('w', WRITE), ('x', EXECUTE)].into_iter();
        let region = Region {
            range: hex(start)?..hex(end)?,
            protection: letters.filter(|it| rights.contains(it.0)).map(|it| it.1).sum(),
            name: name.into(),
            file: ((device, inode), hex(offset)?),
            contents,
            written: Vec::new(),
            is_dropped: false,
            is_wiped: false,
        };
        Some(Self { region, flags: String::new(), has_written_pages: false, has_key: false })
    }

    fn add_detail(&mut self, line: &str) {
        let Some((key, value)) = line.split_once(':') else { return };
        let is_zero = value.split_whitespace().next() == Some("0");
        match key {
            "Anonymous" | "Swap" => self.has_written_pages |= !is_zero,
            "ProtectionKey" => self.has_key = !is_zero,
            "VmFlags" => {
                self.flags = value.into();
                (self.region.is_dropped, self.region.is_wiped) = (self.has("dc"), self.has("wf"));
            }
            _ => {}
        }
    }

    fn has(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|each| each == flag)
    }

    fn check(&self) -> Result<(), Obstacle> {
        let Region { name, contents, range, .. } = &self.region;
        let by_name = REFUSED_NAMES.iter().find(|(start, _)| name.starts_with(start.as_bytes()));
        let what = match by_name.or_else(|| REFUSED_FLAGS.iter().find(|(flag, _)| self.has(flag))) {
            _ if matches!(contents, Contents::Vdso | Contents::Clocks) => return Ok(()),
            Some((_, what)) => what,
            None if self.has_key => "protection keys",
            None => return Ok(()),
        };
        Err(Obstacle::Uses(format!("{what} (at {:#x})", range.start)))
    }
}

pub struct Mappings {
    process: Process,
    listed: Vec<Listed>,
}

impl Mappings {
    /// Refuses what cannot be recorded.
    pub fn read(process: Process) -> Result<Self, Obstacle> {
        let mut listed = Vec::<Listed>::new();
        for line in fs::read(process.path("smaps"))?.split(|&byte| byte == b'\n') {
            match (Listed::parse(line), listed.last_mut()) {
                (Some(next), _) => listed.push(next),
                (None, Some(last)) => last.add_detail(&String::from_utf8_lossy(line)),
                (None, None) => return Err(Obstacle::Gone),
            }
        }
        listed.retain(|it| it.region.name != b"[vsyscall]");
        listed.iter().try_for_each(Listed::check)?;
        match listed.last().map(|last| last.region.range.end) {
            Some(end) if end > USER_END => Err(Obstacle::Uses("addresses above 47 bits".into())),
            Some(end) if end <= 1 << 32 => Err(Obstacle::Is32Bit),
            _ => Ok(Self { process, listed }),
        }
    }

    pub fn vdso(&self) -> Result<Range<u64>, Obstacle> {
        let found = self.listed.iter().find(|it| it.region.contents == Contents::Vdso);
        found.map(|it| it.region.range.clone()).ok_or(Obstacle::Lacks("a vDSO in that process"))
    }

    pub fn layout(&self) -> Result<Layout, Obstacle> {
        let leaving = |room: u64| {
            let used =
                self.listed.iter().map(|Listed { region: Region { range, name, .. }, .. }| {
                    range.start..range.end + if name == b"[heap]" { room } else { 0 }
                });
            Layout::avoiding(&used.collect::<Vec<_>>())
        };
        leaving(HEAP_ROOM).or_else(|| leaving(0)).ok_or(Obstacle::NoRoom)
    }

    /// The process must be stopped.
    pub fn into_regions(self) -> Result<Vec<Region>, Obstacle> {
        let pagemap = File::open(self.process.path("pagemap"))?;
        let regions = self.listed.iter().map(|it| &it.region);
        let with_code: HashSet<_> =
            regions.filter(|it| it.protection & EXECUTE != 0).map(|it| it.file.0).collect();
        let complete = |mut listed: Listed| {
            let (may_write, region) = (listed.has("mw"), &mut listed.region);
            let found = (region.file.0.1 != 0).then(|| find_file(self.process, region)).flatten();
            if let Some((path, status)) = found {
                region.contents = match region.contents {
                    Contents::Data if with_code.contains(&region.file.0) && is_elf(&path) => {
                        Contents::Program
                    }
                    Contents::Shared if !may_write && is_clean(&path, &status) => {
                        Contents::CleanShared
                    }
                    other => other,
                };
                region.file.0 = (status.dev(), status.ino());
            }
            let is_logged = matches!(
                region.contents,
                Contents::Anonymous | Contents::Stack | Contents::Program
            );
            if is_logged && listed.has_written_pages {
                region.written =
                    written_pages(&region.range, |buffer, at| pagemap.read_exact_at(buffer, at))?;
            }
            Ok(listed.region)
        };
        self.listed.into_iter().map(complete).collect()
    }
}

/// The regular file of a mapping. Only root can reach one that has been deleted or replaced.
pub fn find_file(process: Process, region: &Region) -> Option<(PathBuf, Metadata)> {
    let Range { start, end } = region.range;
    let mut by_name = process.path("root").into_os_string();
    by_name.push(OsStr::from_bytes(&region.name));
    let is_same = |status: &Metadata| status.ino() == region.file.0.1;
    let exact = process.path(&format!("map_files/{start:x}-{end:x}"));
    let found = fs::metadata(&exact).ok().map(|status| (exact, status)).or_else(|| {
        let mut paths = [by_name.into(), process.path("exe")].into_iter();
        paths.find_map(|path| fs::metadata(&path).ok().filter(is_same).map(|it| (path, it)))
    });
    found.filter(|(_, status)| status.is_file())
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0)).is_ok()
        && magic == object::elf::ELFMAG
}

fn is_clean(path: &Path, status: &Metadata) -> bool {
    File::open(path)
        .is_ok_and(|file| !may_have_dirty_pages(file.as_raw_fd(), status.ctime() as u64))
}
