//! Where the threads' entries go: to a file for each in a directory, or all to one file.

use std::collections::hash_map::Entry;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use pinball_files::{OutputError, OutputFile};
use pinball_format::{Scratch, enclosing_pinball, parent_of};
use rustc_hash::FxHashMap;

use super::entry::{self, Type};

const PREFIX: &str = "drmemtrace.";
const ENDING: &str = ".trace.gz";

/// Whether a trace of this name is a directory, as DynamoRIO's own are.
pub fn names_directory(path: &Path) -> bool {
    let file_endings = ["trace", "gz", "xz", "bz2", "zst"];
    let has_file_ending =
        path.extension().is_some_and(|it| file_endings.iter().any(|end| it == *end));
    path.metadata().map_or(path != "-" && !has_file_ending, |existing| existing.is_dir())
}

pub trait Files {
    /// Appends entries of one thread. The first ones of a thread are its header.
    fn write(&mut self, thread: u64, entries: &[u8]) -> io::Result<()>;
    /// The thread has no more.
    fn close(&mut self, thread: u64) -> io::Result<()>;
    /// No thread has any more.
    fn finish(&mut self) -> io::Result<()>;
}

fn one_entry(push: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    push(&mut bytes);
    bytes
}

fn footer() -> Vec<u8> {
    one_entry(|out| entry::push(out, Type::Footer, 0, 0))
}

/// All threads in recorded order, for `-infile`.
pub struct Interleaved<'a> {
    out: &'a mut dyn Write,
    last: Option<u64>,
}

impl<'a> Interleaved<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, last: None }
    }
}

impl Files for Interleaved<'_> {
    fn write(&mut self, thread: u64, entries: &[u8]) -> io::Result<()> {
        match self.last.replace(thread) {
            None => self.out.write_all(&one_entry(entry::push_file_header))?,
            Some(last) if last == thread => {}
            Some(_) => {
                self.out.write_all(&one_entry(|out| entry::push(out, Type::Thread, 4, thread)))?
            }
        }
        self.out.write_all(entries)
    }

    fn close(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.out.write_all(&footer())
    }
}

/// A file for each thread, for `-indir`. The directory gets its name when all are whole.
pub struct Directory {
    path: PathBuf,
    scratch: Scratch,
    open: FxHashMap<u64, OutputFile>,
}

impl Directory {
    pub fn create(path: &Path) -> Result<Self, OutputError> {
        if let Some(pinball) = enclosing_pinball(path).or(enclosing_pinball(parent_of(path))) {
            return Err(OutputError::InsidePinball { path: path.join("*"), pinball });
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let scratch = earlier_files(&path).and_then(|_| Scratch::beside(&path));
        let scratch = scratch.map_err(|cause| OutputError::unwritable(&path, cause))?;
        Ok(Self { path, scratch, open: FxHashMap::default() })
    }

    pub fn commit(self) -> Result<(), OutputError> {
        earlier_files(&self.path)
            .and_then(|files| files.iter().try_for_each(fs::remove_file))
            .and_then(|()| fs::rename(self.scratch.path(), &self.path))
            .map_err(|cause| OutputError::unwritable(&self.path, cause))
    }
}

/// The files of an earlier trace in `dir`, which must hold nothing else.
fn earlier_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten());
    let is_ours = |name: &str| name.starts_with(PREFIX) && name.ends_with(ENDING);
    match entries.iter().all(|entry| entry.file_name().to_str().is_some_and(is_ours)) {
        true => Ok(entries.iter().map(fs::DirEntry::path).collect()),
        false => Err(io::ErrorKind::DirectoryNotEmpty.into()),
    }
}

/// The caller names the directory as the output that failed.
fn cause(error: OutputError) -> io::Error {
    match error {
        OutputError::Unwritable { cause, .. } => cause,
        other => io::Error::other(other),
    }
}

impl Files for Directory {
    fn write(&mut self, thread: u64, entries: &[u8]) -> io::Result<()> {
        let file = match self.open.entry(thread) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(free) => {
                let path = self.scratch.path().join(format!("{PREFIX}{thread}{ENDING}"));
                let file = free.insert(OutputFile::create(&path).map_err(cause)?);
                file.write_all(&one_entry(entry::push_file_header))?;
                file
            }
        };
        file.write_all(entries)
    }

    fn close(&mut self, thread: u64) -> io::Result<()> {
        let Some(file) = self.open.remove(&thread) else { return Ok(()) };
        file.fill(|out| out.write_all(&footer())).map_err(cause)
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}
