//! Reading a pinball, whole or not.
//!
//! A pinball is a stranger's: every size is checked against a limit before anything is allocated,
//! and damage is a [`Problem`], never a panic.

mod checkpoints;
mod events;
pub(crate) mod files;
pub(crate) mod framed;
mod pages;
mod scan;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use self::checkpoints::{Checkpoint, Checkpoints, Restoration};
pub use self::events::{EventReader, Stretch};
use self::framed::FramedFile;
pub use self::pages::{ObjectInfo, PageStore};
pub(crate) use self::scan::Scan;
use crate::address;
use crate::limits::{MAX_ADDRESS_BYTES, MAX_MANIFEST_BYTES};
use crate::manifest::{Header, Manifest};
use crate::name::FileName;
use crate::problem::{Code, OpenError, Problem};

/// An open pinball. Opening reads the manifest alone.
pub struct Pinball {
    dir: PathBuf,
    /// The manifest as it is on disk.
    pub(crate) stored: Manifest,
    streams: Vec<u32>,
    scan: OnceLock<Scan>,
    /// The manifest of an unfinished recording, filled in from its events.
    derived: OnceLock<Manifest>,
    pages: OnceLock<Result<PageStore, Problem>>,
}

impl Pinball {
    /// Opens the pinball in `dir`, even if it is incomplete.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        let none = |reason: String| OpenError::NotAPinball { path: dir.into(), reason };
        let names = files::list(dir).map_err(|error| none(error.to_string()))?;
        let bytes = files::read_whole(dir, FileName::Manifest, MAX_MANIFEST_BYTES);
        let mut problem = match bytes.and_then(|bytes| Manifest::from_bytes(&bytes)) {
            Ok(manifest) if is_foreign(dir, &manifest, &names) => {
                Problem::new(Code::ForeignFile, FileName::Manifest, "is from another pinball")
            }
            Ok(manifest) => return Ok(Self::with_manifest(dir, manifest, &names)),
            Err(problem) => problem,
        };
        if problem.code == Code::MissingFile {
            problem = Problem::new(Code::NoManifest, FileName::Manifest, "is missing");
        }
        let numbered = |name: &FileName| matches!(name, FileName::Events(_));
        if names.iter().any(numbered) || files::holds_pinball(dir) {
            return Err(OpenError::Damaged { path: dir.into(), problem });
        }
        Err(none("it has none of a pinball's files".into()))
    }

    /// What is left of a pinball whose manifest is of no use.
    pub(crate) fn salvage(dir: &Path) -> Option<Self> {
        let manifest = Manifest { id: files::id_in_frames(dir)?, ..Manifest::default() };
        Some(Self::with_manifest(dir, manifest, &files::list(dir).ok()?))
    }

    fn with_manifest(dir: &Path, stored: Manifest, names: &[FileName]) -> Self {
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
        Self { dir: dir.into(), stored, streams, scan, derived, pages }
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.dir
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
        let size = |name: FileName| self.dir.join(name.to_string()).symlink_metadata();
        let names = files::list(&self.dir).unwrap_or_default();
        names.into_iter().flat_map(size).map(|file| file.len()).fold(0, u64::saturating_add)
    }

    /// Reads a stream from its start.
    pub fn events(&self, stream: u32) -> Result<EventReader, Problem> {
        let name = FileName::Events(stream);
        if self.streams.binary_search(&stream).is_err() {
            return Err(Problem::new(Code::MissingFile, name, "is not in this pinball"));
        }
        FramedFile::open(&self.dir, name, &self.stored).map(EventReader::new)
    }

    /// The checkpoints of a stream, if it has any that can be read.
    pub fn checkpoints(&self, stream: u32) -> Option<Checkpoints> {
        let name = FileName::Checkpoints(stream);
        let is_ours = !self.stored.is_finished() || self.stored.record_of(name).is_some();
        is_ours
            .then(|| FramedFile::open(&self.dir, name, &self.stored).ok())?
            .map(Checkpoints::index)
    }

    /// The page store. Of a damaged one, it has what comes before the damage.
    pub fn pages(&self) -> Result<&PageStore, Problem> {
        let index = || {
            let file = FramedFile::open(&self.dir, FileName::Pages, &self.stored)?;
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
        let bytes = files::read_whole(&self.dir, name, MAX_ADDRESS_BYTES)?;
        files::check_size(name, bytes.len() as u64, record)?;
        files::check_hash(name, blake3::hash(&bytes), record)?;
        address::parse(&bytes)
            .ok_or_else(|| Problem::new(Code::Malformed, name, "is not a list of ascending ranges"))
    }
}

/// Whether the other files agree with each other, and not with the manifest, on whose they are.
fn is_foreign(dir: &Path, manifest: &Manifest, names: &[FileName]) -> bool {
    let Some(id) = files::id_in(dir, FileName::Pages).filter(|id| *id != manifest.id) else {
        return false;
    };
    let stream = names.iter().find(|name| matches!(name, FileName::Events(_)));
    stream.is_some_and(|&stream| files::id_in(dir, stream) == Some(id))
}
