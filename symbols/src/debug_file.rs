//! Finds the files of this machine that hold a program's debugging information, where gdb does.
//!
//! The names come from a stranger's program, and the machine may have another version by now. So a
//! file is used only if its build id or its checksum is the one that the program gives.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::{Object, ObjectSection};

use crate::{Elf, MOST_IMAGE_BYTES};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
/// MiniDebugInfo holds only symbols; one that unpacks to more is taken for damaged.
const MOST_MINI_BYTES: u64 = 256 << 20;

/// A separate file of debugging information.
pub struct DebugFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl DebugFile {
    /// The one for the ELF file `program`, which lay at `path` when it was recorded.
    pub fn find(path: &Path, program: &[u8]) -> Option<Self> {
        let elf = Elf::parse(program).ok()?;
        let id = elf.build_id().ok().flatten();
        id.and_then(installed).or_else(|| linked(path, &elf)).or_else(|| downloaded(id?))
    }

    /// As [`Self::find`], by the program's `.gnu_debuglink` alone.
    pub fn linked(path: &Path, program: &[u8]) -> Option<Self> {
        linked(path, &Elf::parse(program).ok()?)
    }

    /// The file of `dwz` that holds what `elf`, which lies at `path`, shares with other programs.
    pub(crate) fn supplement(path: &Path, elf: &Elf) -> Option<Self> {
        let (name, id) = elf.gnu_debugaltlink().ok()??;
        let named = path.with_file_name(OsStr::from_bytes(name));
        with_id(named, id).or_else(|| installed(id)).or_else(|| downloaded(id))
    }

    fn read(path: PathBuf) -> Option<Self> {
        path.metadata()
            .ok()
            .filter(|it| it.is_file() && (1..=MOST_IMAGE_BYTES).contains(&it.len()))?;
        Some(Self { bytes: std::fs::read(&path).ok()?, path })
    }
}

/// The name that a program's `.gnu_debuglink` gives, if it is a plain file name.
pub fn link_name(program: &[u8]) -> Option<&OsStr> {
    let (name, _) = Elf::parse(program).ok()?.gnu_debuglink().ok()??;
    Path::new(OsStr::from_bytes(name)).file_name().filter(|file| file.as_bytes() == name)
}

fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn with_id(path: PathBuf, id: &[u8]) -> Option<DebugFile> {
    DebugFile::read(path)
        .filter(|file| Elf::parse(&*file.bytes).is_ok_and(|it| it.build_id() == Ok(Some(id))))
}

fn installed(id: &[u8]) -> Option<DebugFile> {
    let (first, rest) = id.split_at_checked(1)?;
    with_id(format!("{SYSTEM_DIRECTORY}/.build-id/{}/{}.debug", hex(first), hex(rest)).into(), id)
}

fn linked(path: &Path, elf: &Elf) -> Option<DebugFile> {
    let (name, (_, checksum)) = (link_name(elf.data())?, elf.gnu_debuglink().ok()??);
    let own = path.parent()?;
    let mirrored = Path::new(SYSTEM_DIRECTORY).join(own.strip_prefix("/").unwrap_or(own));
    let mut files = [own.into(), own.join(".debug"), mirrored]
        .into_iter()
        .filter_map(|dir| DebugFile::read(dir.join(name)));
    files.find(|file| crc32fast::hash(&file.bytes) == checksum)
}

/// Asks debuginfod's own client, but only if the user has named a server.
fn downloaded(id: &[u8]) -> Option<DebugFile> {
    std::env::var_os("DEBUGINFOD_URLS").filter(|urls| !urls.is_empty())?;
    let mut client = Command::new("debuginfod-find");
    let found = client.args(["debuginfo", &hex(id)]).stderr(Stdio::null()).output().ok()?;
    with_id(OsStr::from_bytes(found.stdout.trim_ascii_end()).into(), id)
}

/// The small ELF file of symbols that Fedora and others pack into a stripped one.
pub(crate) fn mini_debug_info(elf: &Elf) -> Option<Vec<u8>> {
    let (packed, mut bytes) = (elf.section_by_name(".gnu_debugdata")?.data().ok()?, Vec::new());
    let stream = liblzma::stream::Stream::new_stream_decoder(MOST_MINI_BYTES, 0).ok()?;
    let decoder = liblzma::bufread::XzDecoder::new_stream(packed, stream);
    decoder.take(MOST_MINI_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}
