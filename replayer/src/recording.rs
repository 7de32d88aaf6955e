//! An open pinball, and what all replays of it share: unpacked objects and saved translations.
//!
//! Each shared file is sealed before a sandbox gets it, so that none can change it for another.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pinball_engine::layout::Layout;
use pinball_engine::{Estimates, cpuid};
use pinball_format::event::{ObjectId, Topic};
use pinball_format::{Code, Pinball, Problem, check_needed_files};
use pinball_guest::Count;

use crate::Error;
use crate::stream::StreamIndex;
use crate::translations::Translations;
use crate::unpacked::Unpacked;

/// A list of this many pieces fits one message, and has room for two million ranges.
const MOST_LEFT_OUT_PIECES: usize = 36;

/// The object in which a region lists the memory that it lacks at its start. No event names it.
pub(crate) fn left_out_object() -> ObjectId {
    ObjectId::of(b"left out")
}

/// A pinball that this machine can replay.
pub struct Recording {
    pinball: Pinball,
    pub(crate) partial: bool,
    pub(crate) layout: Layout,
    pub(crate) image: File,
    /// The recording CPU's tables for `rcpps` and `rsqrtps`, if they are needed and not this CPU's.
    pub(crate) foreign_estimates: Vec<u8>,
    objects: Mutex<HashMap<ObjectId, Arc<Unpacked>>>,
    pub(crate) translations: Translations,
    indices: Mutex<HashMap<u32, Arc<StreamIndex>>>,
}

impl Recording {
    /// Opens a pinball. Unless `partial`, it must be complete and its files intact; if `partial`,
    /// a replay ends quietly where the good frames do.
    pub fn open(dir: &Path, partial: bool) -> Result<Arc<Self>, Error> {
        let pinball = Pinball::open(dir)?;
        if !partial
            && let Some(problem) = pinball
                .manifest()
                .shortcomings()
                .into_iter()
                .chain(check_needed_files(&pinball))
                .next()
        {
            return Err(problem.into());
        }
        if pinball.manifest().processes.first().is_none_or(|first| first.forked) {
            let what = "is missing, so there is no start to replay from";
            return Err(
                Problem::new(Code::MissingFile, pinball_format::FileName::Events(0), what).into()
            );
        }
        if !partial && let Some(damage) = pinball.pages()?.damage() {
            return Err(damage.clone().into());
        }
        let missing = cpuid::missing_to_replay(pinball.header().cpu.required());
        if !missing.is_empty() {
            return Err(Error::MissingFeatures(missing));
        }
        let foreign_estimates = foreign_estimates(&pinball)?;
        let mut used = Vec::new();
        for process in &pinball.manifest().processes {
            match pinball.address_ranges(process.index) {
                Ok(ranges) => used.extend(ranges),
                Err(_) if partial => {}
                Err(problem) => return Err(problem.into()),
            }
        }
        used.sort_unstable_by_key(|range| (range.start, range.end));
        used.dedup();
        let layout = Layout::avoiding(&used).ok_or(Error::NoRoom)?;
        let image = pinball_images::REPLAYER.placed_at(layout.high).map_err(Error::CannotStart)?;
        // Each program, library and sandbox takes a descriptor. If this fails, they say so.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        let translations = Translations::new(pinball.manifest(), layout);
        let (objects, indices) = Default::default();
        Ok(Arc::new(Self {
            pinball,
            partial,
            layout,
            image,
            foreign_estimates,
            objects,
            translations,
            indices,
        }))
    }

    /// The pinball.
    pub fn pinball(&self) -> &Pinball {
        &self.pinball
    }

    /// The process that the others descend from.
    pub fn first_process(&self) -> u32 {
        self.pinball.manifest().processes.first().map_or(0, |process| process.index)
    }

    /// What the user should hear before a replay of format 1 on a CPU of another vendor.
    pub fn vendor_warning(&self) -> Option<String> {
        let (recorded, here) = (&self.pinball.header().cpu.vendor, cpuid::vendor());
        let notes =
            self.pinball.manifest().notes.iter().filter(|note| note.topic == Topic::VendorSpecific);
        let names: Vec<_> = notes.map(|note| note.text.as_str()).collect();
        (*recorded != here && !names.is_empty()).then(|| {
            format!(
                "the program ran {} on {recorded}, and results differ on {here}; if the replay diverges, replay on {recorded}",
                names.join(", ")
            )
        })
    }

    /// In rising order, the counts of a process that a seek from its start reaches at once.
    pub fn checkpoints(&self, process: u32) -> Result<Vec<Count>, Error> {
        let listed = self.pinball.manifest().process(process).filter(|it| it.has_stream);
        let Some(first) = listed.map(|it| Count(it.first_count)) else { return Ok(Vec::new()) };
        let index = self.index(process)?;
        let worthwhile = index.stored().filter(|it| it.is_worth_it_from(first));
        let mut counts = Vec::from_iter(worthwhile.map(|it| it.first_count()));
        counts.reverse();
        Ok(counts)
    }

    /// The index of a stream, which is read once.
    pub(crate) fn index(&self, stream: u32) -> Result<Arc<StreamIndex>, Error> {
        let mut indices = self.indices.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Arc::clone(match indices.entry(stream) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(StreamIndex::read(&self.pinball, stream)?.into()),
        }))
    }

    /// An object's contents, unpacked once for all sandboxes.
    pub(crate) fn object(&self, id: ObjectId) -> Result<Arc<Unpacked>, Error> {
        let pages = self.pinball.pages()?;
        let mut objects = self.objects.lock().unwrap_or_else(PoisonError::into_inner);
        let object = Arc::clone(match objects.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if !pages.contains(id) => return Err(self.not_stored(id)),
            Entry::Vacant(new) => {
                new.insert(Unpacked::begin(pages, id, self.object_size(id)?)?.into())
            }
        });
        drop(objects);
        object.complete(pages).map(|()| object)
    }

    /// Unpacks the programs and libraries in the order of their first use, while `goes_on` holds. A
    /// failure is left for the replay to find.
    pub(crate) fn unpack_ahead(&self, goes_on: impl Fn() -> bool) {
        let files = self.pinball.pages().map_or(&[][..], |pages| pages.files_in_order());
        let _ =
            files.iter().take_while(|_| goes_on()).try_for_each(|&id| self.object(id).map(drop));
    }

    /// As `PageStore::read`. A file is unpacked once, so scattered reads of it are cheap.
    pub(crate) fn read(&self, id: ObjectId, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        let pages = self.pinball.pages()?;
        if pages.object(id).is_none() || pages.damage().is_some() {
            return Ok(pages.read(id, offset, into)?);
        }
        let Unpacked { file, size, .. } = &*self.object(id)?;
        let stored = size.saturating_sub(offset).min(into.len() as u64) as usize;
        into[stored..].fill(0);
        file.read_exact_at(&mut into[..stored], offset).map_err(Error::sandbox)
    }

    /// The size of an object's file, or else the end of its last piece.
    pub(crate) fn object_size(&self, id: ObjectId) -> Result<u64, Error> {
        let pages = self.pinball.pages()?;
        let stored = pages.pieces(id).last().map_or(0, |(offset, length)| offset + length);
        Ok(pages.object(id).map_or(0, |object| object.size).max(stored))
    }

    /// The encoded list of the memory that a region lacks; empty for any other pinball.
    pub(crate) fn left_out(&self) -> Vec<u8> {
        let Ok(pages) = self.pinball.pages() else { return Vec::new() };
        let pieces = pages.pieces(left_out_object()).take(MOST_LEFT_OUT_PIECES);
        pieces
            .flat_map(|(offset, _)| pages.read_piece(left_out_object(), offset))
            .flatten()
            .collect()
    }

    pub(crate) fn not_stored(&self, id: ObjectId) -> Error {
        let lacks = format!("lacks pages of the object {:032x}, which an event needs", id.0);
        Problem::new(Code::PagesMismatch, pinball_format::FileName::Pages, lacks).into()
    }
}

fn foreign_estimates(pinball: &Pinball) -> Result<Vec<u8>, Problem> {
    let Some(bytes) = pinball.header().cpu.estimate_bytes() else { return Ok(Vec::new()) };
    let recorded = Estimates::from_bytes(&bytes).ok_or_else(|| {
        let what = "has tables of estimates that are not of the right size";
        Problem::new(Code::Malformed, pinball_format::FileName::Manifest, what)
    })?;
    Ok(if Estimates::fit_host() && recorded == Estimates::of_host() { Vec::new() } else { bytes })
}
