//! Reads a spool, which may still be growing, or may have been cut off anywhere.

use std::collections::BTreeMap;
use std::fs::File;

use super::PageStore;
use super::files::{self, Files};
use super::framed::{FIRST_FRAME, FramedFile};
use crate::checkpoint::Part;
use crate::manifest::Manifest;
use crate::name::FileName;
use crate::problem::Problem;
use crate::spool::{Label, Lineage, SegmentId};
use crate::wire;

/// While it lives, the recorder deletes nothing.
pub struct SpoolReader<'a> {
    files: &'a Files,
    pub manifest: Manifest,
    /// The last segment of each stream.
    last: BTreeMap<u32, u32>,
    _lock: Option<File>,
}

/// The frames of a segment, up to the first that is not whole.
pub struct Segment {
    pub id: SegmentId,
    pub lineage: Lineage,
    pub command: Vec<u8>,
    pub frames: Vec<Frame>,
    file: FramedFile,
}

pub struct Frame {
    pub label: Label,
    position: u64,
}

impl<'a> SpoolReader<'a> {
    /// `None` unless the files are a spool.
    pub fn open(files: &'a Files) -> Result<Option<Self>, Problem> {
        let lock = match files {
            Files::Directory(dir) => {
                files::open_in(dir, FileName::Pages).ok().map(|(file, _)| file)
            }
            Files::Archive(..) => None,
        };
        // Some network file systems cannot lock.
        let _ = lock.as_ref().map(File::lock_shared);
        let mut this =
            Self { files, manifest: files.manifest()?, last: BTreeMap::new(), _lock: lock };
        this.refresh()?;
        Ok(this.manifest.is_spool().then_some(this))
    }

    /// Takes in what has been added since it was opened.
    pub fn refresh(&mut self) -> Result<(), Problem> {
        for name in self.files.list().map_err(|error| Problem::io(FileName::Manifest, &error))? {
            if let FileName::Segment(stream, number) = name {
                self.last.insert(stream, number);
            }
        }
        self.files.manifest().map(|manifest| self.manifest = manifest)
    }

    /// Each stream with its last segment, parents first.
    pub fn last_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.last.iter().map(|(&stream, &number)| (stream, number))
    }

    /// The segments that lead up to `last` without a gap, from the first that a replay can start
    /// from; with `is_least`, from the latest such.
    pub fn run_up_to(&self, (stream, last): SegmentId, is_least: bool) -> Vec<Segment> {
        let mut run = Vec::new();
        for number in (0..=last).rev() {
            match self.segment((stream, number)) {
                Some(segment) => run.push(segment),
                // It has only just been begun.
                None if number == last && !is_least => continue,
                None => break,
            }
            if is_least && run.last().is_some_and(Segment::is_start) {
                break;
            }
        }
        run.into_iter().rev().skip_while(|it| !it.is_start()).collect()
    }

    fn segment(&self, id: SegmentId) -> Option<Segment> {
        let file =
            FramedFile::open(self.files, FileName::Segment(id.0, id.1), &self.manifest).ok()?;
        let (mut frames, mut position) = (Vec::new(), FIRST_FRAME);
        while let Ok(Some(frame)) = file.next(position)
            && let Ok((label, _)) = wire::decode(&frame.label)
        {
            frames.push(Frame { label, position });
            position = frame.end();
        }
        let Label::Head(lineage) = frames.first()?.label else { return None };
        let segment = Segment { id, lineage, command: Vec::new(), frames, file };
        Some(Segment { command: segment.body(&segment.frames[0]).ok()?, ..segment })
    }

    /// The files of programs and libraries, each a page store with one object.
    pub fn objects(&self) -> impl Iterator<Item = PageStore> {
        let names = self.files.list().unwrap_or_default().into_iter();
        let names = names.filter(|name| matches!(name, FileName::Object(_)));
        let opened = names.flat_map(|name| FramedFile::open(self.files, name, &self.manifest));
        opened.map(|file| PageStore::index(file, false))
    }
}

impl Segment {
    /// Whether a replay can start from it.
    pub fn is_start(&self) -> bool {
        self.id.1 == 0 || self.checkpoint().any(|(part, _)| matches!(part, Part::End { .. }))
    }

    pub fn checkpoint(&self) -> impl Iterator<Item = (&Part, &Frame)> {
        self.frames.iter().filter_map(|frame| match &frame.label {
            Label::Checkpoint(part) => Some((part, frame)),
            _ => None,
        })
    }

    pub fn body(&self, frame: &Frame) -> Result<Vec<u8>, Problem> {
        let mut body = Vec::new();
        self.file.body(&self.file.frame(frame.position)?, &mut Vec::new(), &mut body).map(|()| body)
    }
}
