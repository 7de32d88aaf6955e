//! Opening a pinball's files, none of which is trusted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::archive::{self, Members};
use crate::frame::{ID_BYTES, PREAMBLE_BYTES, Preamble};
use crate::limits::{MAX_FILES, MAX_MANIFEST_BYTES, MAX_PROCESSES};
use crate::manifest::{FileRecord, Manifest};
use crate::name::FileName;
use crate::problem::{Code, OpenError, Problem};
use crate::units::{show_count, show_size};

/// No open waits for a pipe.
const READING: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

/// Where a pinball's files are.
pub enum Files {
    Directory(PathBuf),
    Archive(Arc<File>, Members),
}

/// One of them, as large as it was when it was opened.
pub struct Member {
    file: Arc<File>,
    start: u64,
    pub size: u64,
}

impl Member {
    pub fn read_exact_at(&self, into: &mut [u8], position: u64) -> io::Result<()> {
        match position.checked_add(into.len() as u64) {
            Some(end) if end <= self.size => self.file.read_exact_at(into, self.start + position),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    pub fn reader(&self) -> impl Read {
        Reader { member: self, position: 0 }
    }
}

/// Members of one archive share a descriptor, so each reader has a position of its own.
struct Reader<'a> {
    member: &'a Member,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = (self.member.size - self.position).min(into.len() as u64) as usize;
        self.member.read_exact_at(&mut into[..length], self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Files {
    /// The directory or the archive that a user has named.
    pub fn at(path: &Path) -> Result<Self, OpenError> {
        let none = |reason: String| OpenError::NotAPinball { path: path.into(), reason };
        if !path.is_file() {
            return Ok(Self::Directory(path.into()));
        }
        let opened = rustix::fs::open(path, READING, Mode::empty());
        let file = File::from(opened.map_err(|error| none(io::Error::from(error).to_string()))?);
        if !archive::is_archive(&file) {
            return Err(none(
                "it is a file, but no tar archive (unpack one that was zipped)".into(),
            ));
        }
        Self::in_archive(file, path)
            .map_err(|problem| OpenError::Damaged { path: path.into(), problem })
    }

    /// `path` is only for messages.
    pub fn in_archive(file: File, path: &Path) -> Result<Self, Problem> {
        let members = archive::index(&file, path)?;
        Ok(Self::Archive(file.into(), members))
    }

    /// Opens a regular file. It follows no link.
    pub fn open(&self, name: FileName) -> Result<Member, Problem> {
        match self {
            Self::Directory(dir) => {
                let (file, size) = open_in(dir, name)?;
                Ok(Member { file: file.into(), start: 0, size })
            }
            Self::Archive(file, members) => {
                let missing = || Problem::io(name, &io::ErrorKind::NotFound.into());
                let bytes = members.get(&name).ok_or_else(missing)?;
                Ok(Member {
                    file: Arc::clone(file),
                    start: bytes.start,
                    size: bytes.end - bytes.start,
                })
            }
        }
    }

    pub fn read_whole(&self, name: FileName, limit: u64) -> Result<Vec<u8>, Problem> {
        let member = self.open(name)?;
        if member.size > limit {
            let what =
                format!("has {}, and the limit is {}", show_size(member.size), show_size(limit));
            return Err(Problem::new(Code::OverLimit, name, what));
        }
        let mut bytes = vec![0; member.size as usize];
        member.read_exact_at(&mut bytes, 0).map_err(|error| Problem::io(name, &error))?;
        Ok(bytes)
    }

    pub fn manifest(&self) -> Result<Manifest, Problem> {
        Manifest::from_bytes(&self.read_whole(FileName::Manifest, MAX_MANIFEST_BYTES)?)
    }

    /// Those that have the names of a pinball's, in order.
    pub fn list(&self) -> io::Result<Vec<FileName>> {
        let dir = match self {
            Self::Directory(dir) => dir,
            Self::Archive(_, members) => return Ok(members.keys().copied().collect()),
        };
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            names.extend(entry?.file_name().to_str().and_then(FileName::parse));
            if names.len() > MAX_FILES {
                return Err(io::Error::other(format!("it has over {MAX_PROCESSES} processes")));
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    /// The id of the pinball that a framed file says it is from.
    pub fn id_in(&self, name: FileName) -> Option<String> {
        let mut preamble = Preamble([0; PREAMBLE_BYTES]);
        self.open(name).ok()?.read_exact_at(&mut preamble.0, 0).ok()?;
        preamble.is_intact().then(|| String::from_utf8(preamble.0[ID_BYTES].to_vec()).ok())?
    }

    /// The id in the first framed file that has one.
    pub fn id_in_frames(&self) -> Option<String> {
        self.list().ok()?.into_iter().find_map(|name| self.id_in(name))
    }

    /// Whether they are a pinball, however damaged. Other programs have a `manifest.json` too.
    pub fn are_pinball(&self) -> bool {
        let mut start = Vec::new();
        let _ =
            self.open(FileName::Manifest).map(|it| it.reader().take(256).read_to_end(&mut start));
        let start = String::from_utf8_lossy(&start);
        start.contains("\"checksum\"") && start.contains("\"format_version\"")
            || self.id_in_frames().is_some()
    }
}

/// Opens a regular file of a directory, and gives its size.
pub fn open_in(dir: &Path, name: FileName) -> Result<(File, u64), Problem> {
    let flags = READING | OFlags::NOFOLLOW;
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

/// Whether the directory `dir` is a pinball, however damaged.
pub fn holds_pinball(dir: &Path) -> bool {
    Files::Directory(dir.into()).are_pinball()
}

/// Whether `path` is a pinball that has been packed into one file.
pub fn is_packed(path: &Path) -> bool {
    path.is_file() && Files::at(path).is_ok_and(|files| files.are_pinball())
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
