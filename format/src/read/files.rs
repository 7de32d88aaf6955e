//! Opening a pinball's files, none of which is trusted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::frame::{ID_BYTES, PREAMBLE_BYTES, Preamble};
use crate::limits::MAX_PROCESSES;
use crate::manifest::FileRecord;
use crate::name::FileName;
use crate::problem::{Code, Problem};
use crate::units::{show_count, show_size};

/// Opens a regular file, and gives its size. It follows no link and waits for no pipe.
pub fn open(dir: &Path, name: FileName) -> Result<(File, u64), Problem> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file: File = match rustix::fs::open(dir.join(name.to_string()), flags, Mode::empty()) {
        Ok(file) => file.into(),
        Err(Errno::LOOP) => return Err(Problem::new(Code::NotAFile, name, "is a symbolic link")),
        Err(error) => return Err(Problem::io(name, &error.into())),
    };
    let metadata = file.metadata().map_err(|error| Problem::io(name, &error))?;
    if !metadata.is_file() {
        return Err(Problem::new(Code::NotAFile, name, "is not a regular file"));
    }
    Ok((file, metadata.len()))
}

pub fn read_whole(dir: &Path, name: FileName, limit: u64) -> Result<Vec<u8>, Problem> {
    let (file, size) = open(dir, name)?;
    if size > limit {
        let what = format!("has {}, and the limit is {}", show_size(size), show_size(limit));
        return Err(Problem::new(Code::OverLimit, name, what));
    }
    let mut bytes = Vec::new();
    file.take(size).read_to_end(&mut bytes).map_err(|error| Problem::io(name, &error))?;
    Ok(bytes)
}

/// The files in `dir` that have the names of a pinball's, in order.
pub fn list(dir: &Path) -> io::Result<Vec<FileName>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir)? {
        names.extend(entry?.file_name().to_str().and_then(FileName::parse));
        if names.len() > 4 * MAX_PROCESSES {
            return Err(io::Error::other(format!("it has over {MAX_PROCESSES} processes")));
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// The id of the pinball that a framed file says it is from.
pub fn id_in(dir: &Path, name: FileName) -> Option<String> {
    let mut preamble = Preamble([0; PREAMBLE_BYTES]);
    open(dir, name).ok()?.0.read_exact(&mut preamble.0).ok()?;
    preamble.is_intact().then(|| String::from_utf8(preamble.0[ID_BYTES].to_vec()).ok())?
}

/// The id in the first framed file that has one.
pub fn id_in_frames(dir: &Path) -> Option<String> {
    list(dir).ok()?.into_iter().find_map(|name| id_in(dir, name))
}

/// Whether `dir` is a pinball, however damaged. Other programs have a `manifest.json` too.
pub fn holds_pinball(dir: &Path) -> bool {
    let mut start = Vec::new();
    let read =
        open(dir, FileName::Manifest).map(|(file, _)| file.take(256).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    let ours =
        read.is_ok() && start.contains("\"checksum\"") && start.contains("\"format_version\"");
    ours || id_in_frames(dir).is_some()
}

pub fn check_size(name: FileName, found: u64, record: &FileRecord) -> Result<(), Problem> {
    let code = match name {
        _ if found == record.bytes => return Ok(()),
        FileName::Address(_) if found == 0 => Code::EmptyAddressFile,
        _ if found < record.bytes => Code::Truncated,
        _ => Code::Extended,
    };
    let state =
        if found == 0 { "is empty".into() } else { format!("has {} bytes", show_count(found)) };
    let what = format!("{state}, but the manifest lists {} bytes", show_count(record.bytes));
    Err(Problem::new(code, name, what))
}

pub fn check_hash(name: FileName, found: blake3::Hash, record: &FileRecord) -> Result<(), Problem> {
    if found.to_hex().as_str() == record.blake3 {
        return Ok(());
    }
    Err(Problem::new(Code::ChecksumMismatch, name, "does not match its hash in the manifest"))
}
