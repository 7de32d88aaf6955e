//! Reading the page store: an index of its pieces, whose bodies are unpacked when they are asked for.
//!
//! The index ends at the first frame that is damaged or passes a limit.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::framed::{FIRST_FRAME, Frame, FramedFile};
use crate::event::{ObjectId, Source};
use crate::frame::Entry;
use crate::limits::{
    MAX_PATH_BYTES, MAX_PIECE_BYTES, MAX_RATIO, MAX_STORE_ENTRIES, most_piece_bytes,
};
use crate::name::FileName;
use crate::problem::{Code, Problem};
use crate::wire;

/// The file that an object was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectInfo {
    /// Its path when it was recorded; only for people to read.
    pub path: Vec<u8>,
    /// Its whole size, of which a part may be stored.
    pub size: u64,
}

#[derive(Clone, Copy)]
struct Piece {
    length: u32,
    /// The position of the frame with its bytes; `None` for zeros.
    frame: Option<u64>,
}

/// What a store may unpack to however small it is. The format lets a real program's gigabytes of one
/// value take next to no room, and a replay holds them twice: in the store and in the guest.
fn affordable_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram.saturating_mul(machine.mem_unit.into()) / 2
}

/// The files and runs of pages that events refer to.
pub struct PageStore {
    file: FramedFile,
    files: BTreeMap<ObjectId, ObjectInfo>,
    files_in_order: Vec<ObjectId>,
    pieces: BTreeMap<(ObjectId, u64), Piece>,
    /// The length of the body of each `Piece` frame, by its position.
    bodies: HashMap<u64, u32>,
    /// The sum of the pieces' lengths.
    piece_bytes: u64,
    damage: Option<Problem>,
    finished: bool,
    /// Small reads tend to follow each other through one piece.
    last_body: Mutex<Option<(u64, Arc<Vec<u8>>)>>,
}

impl PageStore {
    /// Indexes the frames up to the first bad one.
    pub(crate) fn index(file: FramedFile, finished: bool) -> Self {
        let mut store = Self {
            file,
            files: BTreeMap::new(),
            files_in_order: Vec::new(),
            pieces: BTreeMap::new(),
            bodies: HashMap::new(),
            piece_bytes: 0,
            damage: None,
            finished,
            last_body: Mutex::new(None),
        };
        store.damage = store.index_frames().err();
        store
    }

    fn index_frames(&mut self) -> Result<(), Problem> {
        let (mut position, affordable) = (FIRST_FRAME, affordable_bytes());
        while let Some(frame) = self.file.next(position)? {
            if self.files.len() + self.pieces.len() >= MAX_STORE_ENTRIES {
                let what = format!("passes the limit of {MAX_STORE_ENTRIES} entries");
                return Err(self.file.problem(Code::OverLimit, position, what));
            }
            self.add(&frame).map_err(|what| self.file.problem(Code::Malformed, position, what))?;
            if self.piece_bytes > most_piece_bytes(frame.end()).max(affordable) {
                let what = format!(
                    "makes the file unpack to over {MAX_RATIO} times its size, and to over half of \
                     this machine's memory"
                );
                return Err(self.file.problem(Code::OverLimit, position, what));
            }
            position = frame.end();
        }
        Ok(())
    }

    fn add(&mut self, frame: &Frame) -> Result<(), &'static str> {
        match wire::decode(&frame.label).map_err(|_| "has a garbled label")?.0 {
            Entry::File { path, .. } if path.len() > MAX_PATH_BYTES => Err("has too long a path"),
            Entry::File { object, size, path } => {
                self.files_in_order.push(object);
                let earlier = self.files.insert(object, ObjectInfo { path: path.to_vec(), size });
                earlier.map_or(Ok(()), |_| Err("describes an object again"))
            }
            Entry::Piece(at) => {
                let length = frame.head.raw_length as u32;
                self.bodies.insert(frame.position, length);
                self.add_piece(at, Piece { length, frame: Some(frame.position) })
            }
            Entry::Repeat { at, frame } => {
                let length = *self.bodies.get(&frame).ok_or("repeats a piece that is not there")?;
                self.add_piece(at, Piece { length, frame: Some(frame) })
            }
            Entry::Zeros { at, length } => self.add_piece(at, Piece { length, frame: None }),
        }
    }

    fn add_piece(&mut self, at: Source, piece: Piece) -> Result<(), &'static str> {
        let end = at.offset.checked_add(piece.length.into());
        let fits = (1..=MAX_PIECE_BYTES).contains(&(piece.length as usize));
        let end = end.filter(|_| fits).ok_or("has a piece of an impossible size")?;
        if self.overlapping(at.object, at.offset..end).next().is_some() {
            return Err("has a piece that overlaps another");
        }
        self.piece_bytes += u64::from(piece.length);
        self.pieces.insert((at.object, at.offset), piece);
        Ok(())
    }

    /// The pieces that reach into `range`, in order, each with the range that it covers.
    fn overlapping(
        &self,
        id: ObjectId,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Piece)> {
        let before = self.pieces.range((id, 0)..(id, range.start)).next_back();
        let within = self.pieces.range((id, range.start)..(id, range.end));
        (before.into_iter().chain(within))
            .map(|(&(_, offset), &piece)| (offset..offset + u64::from(piece.length), piece))
            .filter(move |(covered, _)| covered.end > range.start)
    }

    /// What kept the index from reaching the end of the file.
    pub fn damage(&self) -> Option<&Problem> {
        self.damage.as_ref()
    }

    /// Whether the object is described, or has a piece.
    pub fn contains(&self, id: ObjectId) -> bool {
        self.files.contains_key(&id) || self.pieces(id).next().is_some()
    }

    /// The file that an object was; `None` for a run of pages.
    pub fn object(&self, id: ObjectId) -> Option<&ObjectInfo> {
        self.files.get(&id)
    }

    pub(crate) fn any_object(&self) -> Option<ObjectId> {
        self.files.keys().chain(self.pieces.keys().map(|(id, _)| id)).next().copied()
    }

    /// All objects that were files.
    pub fn objects(&self) -> impl Iterator<Item = (ObjectId, &ObjectInfo)> {
        self.files.iter().map(|(&id, info)| (id, info))
    }

    /// The same, in the order in which they were stored.
    pub fn files_in_order(&self) -> &[ObjectId] {
        &self.files_in_order
    }

    /// The offset and length of each stored piece of an object, in order.
    pub fn pieces(&self, id: ObjectId) -> impl Iterator<Item = (u64, u64)> {
        self.pieces_in(id, 0..u64::MAX)
    }

    /// As [`Self::pieces`], for those that reach into `range`.
    pub fn pieces_in(&self, id: ObjectId, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        self.overlapping(id, range.start..range.end.max(range.start))
            .map(|(covered, piece)| (covered.start, piece.length.into()))
    }

    /// Whether every one of these bytes is stored.
    pub fn covers(&self, id: ObjectId, offset: u64, length: u64) -> bool {
        offset.checked_add(length).is_some_and(|end| self.first_gap(id, offset..end).is_none())
    }

    /// The first offset in `range` that is not stored.
    pub fn first_gap(&self, id: ObjectId, range: Range<u64>) -> Option<u64> {
        let mut reached = range.start;
        for (offset, length) in self.pieces_in(id, range.clone()) {
            if offset > reached {
                break;
            }
            reached = offset + length;
        }
        (reached < range.end).then_some(reached)
    }

    /// As [`Self::pieces`], without those that are stored as zeros.
    pub fn nonzero_pieces(&self, id: ObjectId) -> impl Iterator<Item = (u64, u64)> {
        let nonzero = self.overlapping(id, 0..u64::MAX).filter(|(_, piece)| piece.frame.is_some());
        nonzero.map(|(covered, piece)| (covered.start, piece.length.into()))
    }

    /// The piece that starts at `offset`.
    pub fn read_piece(&self, id: ObjectId, offset: u64) -> Result<Vec<u8>, Problem> {
        match self.pieces.get(&(id, offset)) {
            Some(&Piece { frame: Some(position), .. }) => self.body(position),
            Some(&Piece { frame: None, length }) => Ok(vec![0; length as usize]),
            None => Err(self.damage.clone().unwrap_or_else(|| {
                let what = format!("has no piece at {offset:#x} of object {:032x}", id.0);
                Problem::new(Code::PagesMismatch, FileName::Pages, what)
            })),
        }
    }

    /// Fills `into` from an object, with zeros where nothing was stored.
    pub fn read(&self, id: ObjectId, offset: u64, into: &mut [u8]) -> Result<(), Problem> {
        // A hole may be what the damage took. Not so when the recorder was cut off: it writes
        // pages before the events that use them.
        if let Some(damage) = self.damage.as_ref().filter(|_| self.finished)
            && !self.covers(id, offset, into.len() as u64)
        {
            return Err(damage.clone());
        }
        into.fill(0);
        let end = offset.saturating_add(into.len() as u64);
        for (covered, piece) in self.overlapping(id, offset..end) {
            let Some(position) = piece.frame else { continue };
            let body = self.cached_body(position)?;
            let (start, stop) = (covered.start.max(offset), covered.end.min(end));
            let part = &body[(start - covered.start) as usize..(stop - covered.start) as usize];
            into[(start - offset) as usize..][..part.len()].copy_from_slice(part);
        }
        Ok(())
    }

    fn body(&self, position: u64) -> Result<Vec<u8>, Problem> {
        let mut raw = Vec::new();
        self.file.body(&self.file.frame(position)?, &mut Vec::new(), &mut raw)?;
        if self.bodies.get(&position) != Some(&(raw.len() as u32)) {
            return Err(self.file.problem(Code::ChecksumMismatch, position, "has just changed"));
        }
        Ok(raw)
    }

    fn cached_body(&self, position: u64) -> Result<Arc<Vec<u8>>, Problem> {
        let last = || self.last_body.lock().expect("nothing panics under this lock");
        if let Some((_, body)) = last().clone().filter(|&(cached, _)| cached == position) {
            return Ok(body);
        }
        let body = Arc::new(self.body(position)?);
        *last() = Some((position, body.clone()));
        Ok(body)
    }

    /// Unpacks every body, to see that it can be.
    pub(crate) fn check_bodies(&self) -> Result<(), Problem> {
        let (mut scratch, mut raw) = (Vec::new(), Vec::new());
        let mut position = FIRST_FRAME;
        while let Some(frame) = self.file.next(position)? {
            self.file.body(&frame, &mut scratch, &mut raw)?;
            position = frame.end();
        }
        self.damage.clone().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compression::Compression;
    use crate::frame::{Body, Preamble};
    use crate::manifest::Manifest;

    /// A store of one real piece, and then so many MiB in entries without a body.
    fn index_of(count: u64, entry: impl Fn(Source) -> Entry<'static>) -> PageStore {
        let manifest = Manifest { id: "0".repeat(32), ..Manifest::default() };
        let preamble = Preamble::new(&manifest.id, FileName::Pages);
        let mut bytes = preamble.0.to_vec();
        let mut add = |entry: Entry, stored: &[u8]| {
            let mut label = Vec::new();
            wire::encode(&entry, &mut label);
            let body = Body { compression: Compression::None, stored, raw_length: stored.len() };
            preamble.seal(bytes.len() as u64, &label, &body, &mut bytes);
            bytes.extend(body.stored);
        };
        let at = |index: u64| Source { object: ObjectId(1), offset: index << 20 };
        add(Entry::Piece(at(0)), &vec![1; MAX_PIECE_BYTES]);
        (1..=count).for_each(|index| add(entry(at(index)), &[]));
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("pages"), bytes).unwrap();
        let files = crate::read::files::Files::Directory(dir.path().into());
        PageStore::index(FramedFile::open(&files, FileName::Pages, &manifest).unwrap(), true)
    }

    #[test]
    fn zeros_and_repeats_count_towards_the_limit_on_expansion() {
        let count = 20_000.max(affordable_bytes() >> 20);
        let zeros = index_of(count, |at| Entry::Zeros { at, length: MAX_PIECE_BYTES as u32 });
        let repeats = index_of(count, |at| Entry::Repeat { at, frame: FIRST_FRAME });
        for store in [zeros, repeats] {
            assert_eq!(store.damage().map(|problem| problem.code), Some(Code::OverLimit));
        }
    }

    #[test]
    fn a_store_that_the_machine_can_hold_opens_however_small_it_is() {
        let count = (affordable_bytes() >> 20) - 1;
        assert!(index_of(count, |at| Entry::Repeat { at, frame: FIRST_FRAME }).damage().is_none());
    }
}
