//! An open pinball, whole or not.

mod scan;

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub(crate) use self::scan::Scan;
use crate::limits::MAX_ADDRESS_BYTES;
use crate::manifest::{Header, Manifest};
use crate::name::FileName;
use crate::problem::{Code, OpenError, Problem};
use crate::read::files::{self, Files};
use crate::read::framed::FramedFile;
use crate::read::{Checkpoints, EventReader, PageStore};
use crate::{address, pack, window};

/// An open pinball. Opening reads the manifest alone.
pub struct Pinball {
    path: PathBuf,
    pub(crate) files: Files,
    /// The manifest as it is on disk.
    pub(crate) stored: Manifest,
    streams: Vec<u32>,
    scan: OnceLock<Scan>,
    /// The manifest of an unfinished recording, filled in from its events.
    derived: OnceLock<Manifest>,
    pages: OnceLock<Result<PageStore, Problem>>,
}

impl Pinball {
    /// Opens a pinball's directory or its packed file, even if it is incomplete.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        Self::open_files(path, Files::at(path)?)
    }

    fn open_files(path: &Path, files: Files) -> Result<Self, OpenError> {
        let none = |reason: String| OpenError::NotAPinball { path: path.into(), reason };
        let names = files.list().map_err(|error| none(error.to_string()))?;
        let mut problem = match files.manifest() {
            Ok(manifest) if is_foreign(&files, &manifest, &names) => {
                Problem::new(Code::ForeignFile, FileName::Manifest, "is from another pinball")
            }
            Ok(manifest) if manifest.is_spool() => match window::snapshot(&files) {
                Ok(copy) => return Self::open_files(path, copy.unwrap_or(files)),
                Err(problem) => problem,
            },
            Ok(manifest) => return Ok(Self::with_manifest(path, files, manifest, &names)),
            Err(problem) => problem,
        };
        if problem.code == Code::MissingFile {
            problem = Problem::new(Code::NoManifest, FileName::Manifest, "is missing");
        }
        let numbered = |name: &FileName| matches!(name, FileName::Events(_));
        if names.iter().any(numbered) || files.are_pinball() {
            return Err(OpenError::Damaged { path: path.into(), problem });
        }
        Err(none("it has none of a pinball's files".into()))
    }

    /// What is left of a pinball whose manifest is of no use.
    pub(crate) fn salvage(path: &Path) -> Option<Self> {
        let files = Files::at(path).ok()?;
        let (id, names) = (files.id_in_frames()?, files.list().ok()?);
        Some(Self::with_manifest(path, files, Manifest { id, ..Manifest::default() }, &names))
    }

    fn with_manifest(path: &Path, files: Files, stored: Manifest, names: &[FileName]) -> Self {
        let stream = |name: &FileName| match *name {
            FileName::Events(stream) => Some(stream),
            _ => None,
        };
        let streams = if stored.is_finished() {
            stored.processes.iter().filter(|it| it.has_stream).map(|it| it.index).collect()
        } else {
            names.iter().filter_map(stream).collect()
        };
        let (scan, derived, pages) = Default::default();
        Self { path: path.into(), files, stored, streams, scan, derived, pages }
    }

    /// Its directory, or its packed file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What was known when it was begun. Unlike [`Self::manifest`], this never reads events.
    pub fn header(&self) -> &Header {
        &self.stored.header
    }

    /// Its manifest. If the recording never finished, the first call reads all events to find the
    /// processes and notes.
    pub fn manifest(&self) -> &Manifest {
        if self.stored.is_finished() {
            return &self.stored;
        }
        self.derived.get_or_init(|| {
            let Scan { summary, notes, .. } = self.scan();
            let processes = summary.processes(&self.stored, false);
            Manifest { processes, notes: notes.clone(), ..self.stored.clone() }
        })
    }

    pub(crate) fn scan(&self) -> &Scan {
        self.scan.get_or_init(|| Scan::of(self))
    }

    /// The processes that have a stream, in order.
    pub fn streams(&self) -> &[u32] {
        &self.streams
    }

    /// The size of its files as they are now.
    pub fn bytes(&self) -> u64 {
        let names = self.files.list().unwrap_or_default();
        names
            .into_iter()
            .flat_map(|name| self.files.open(name))
            .map(|it| it.size)
            .fold(0, u64::saturating_add)
    }

    /// Writes its files as one tar archive, in which they lie in `folder`.
    pub fn pack(&self, folder: &Path, out: impl Write) -> io::Result<()> {
        let mut names = self.files.list()?;
        names.retain(|&name| match self.stored.is_finished() {
            true => name == FileName::Manifest || self.stored.record_of(name).is_some(),
            false => name != FileName::NextManifest,
        });
        pack::write(&self.files, &names, folder, out)
    }

    /// Reads a stream from its start.
    pub fn events(&self, stream: u32) -> Result<EventReader, Problem> {
        let name = FileName::Events(stream);
        if self.streams.binary_search(&stream).is_err() {
            return Err(Problem::new(Code::MissingFile, name, "is not in this pinball"));
        }
        FramedFile::open(&self.files, name, &self.stored).map(EventReader::new)
    }

    /// The checkpoints of a stream, if it has any that can be read.
    pub fn checkpoints(&self, stream: u32) -> Option<Checkpoints> {
        let name = FileName::Checkpoints(stream);
        let is_ours = !self.stored.is_finished() || self.stored.record_of(name).is_some();
        is_ours
            .then(|| FramedFile::open(&self.files, name, &self.stored).ok())?
            .map(Checkpoints::index)
    }

    /// The page store. Of a damaged one, it has what comes before the damage.
    pub fn pages(&self) -> Result<&PageStore, Problem> {
        let index = || {
            let file = FramedFile::open(&self.files, FileName::Pages, &self.stored)?;
            Ok(PageStore::index(file, self.stored.is_finished()))
        };
        self.pages.get_or_init(index).as_ref().map_err(Problem::clone)
    }

    /// Every range that a process ever mapped or inherited, in order.
    pub fn address_ranges(&self, process: u32) -> Result<Vec<Range<u64>>, Problem> {
        if !self.stored.is_finished() {
            return Ok(self.scan().summary.address_ranges(process));
        }
        let name = FileName::Address(process);
        let record = self.stored.record_of(name);
        let record = record
            .ok_or_else(|| Problem::new(Code::MissingFile, name, "is not in this pinball"))?;
        let bytes = self.files.read_whole(name, MAX_ADDRESS_BYTES)?;
        files::check_size(name, bytes.len() as u64, record)?;
        files::check_hash(name, blake3::hash(&bytes), record)?;
        address::parse(&bytes)
            .ok_or_else(|| Problem::new(Code::Malformed, name, "is not a list of ascending ranges"))
    }
}

/// Whether the other files agree with each other, and not with the manifest, on whose they are.
fn is_foreign(files: &Files, manifest: &Manifest, names: &[FileName]) -> bool {
    let Some(id) = files.id_in(FileName::Pages).filter(|id| *id != manifest.id) else {
        return false;
    };
    let stream = names.iter().find(|name| matches!(name, FileName::Events(_)));
    stream.is_some_and(|&stream| files.id_in(stream) == Some(id))
}
