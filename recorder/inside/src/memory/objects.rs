//! Programs and libraries, which the supervisor stores as objects of the page store.
//!
//! The guest maps an object's [copy](pinball_link::copies), which never changes, and the supervisor
//! stores from the same copy. So the pinball has the bytes that the guest saw.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno};
use pinball_format::event::ObjectId;
use pinball_link::copies::FileCopy;
use pinball_link::{LARGE_PIECE, Message, PIECE, Places, WHOLE_FILE};

use super::mapped_file::{MappedFile, version_of};
use crate::host::hidden;
use crate::host::limits::RaisedLimits;
use crate::log::Log;

/// The most that one process has stored whole, in files of up to [`WHOLE_FILE`] bytes.
const WHOLE_FILES: u64 = 12 << 20;

pub struct Object {
    pub id: ObjectId,
    /// `None` if there was no room for one. The guest's pages are then logged as data.
    pub copy: Option<FileCopy>,
    /// All of it is in the copy and will be stored, so none of it needs hiding.
    pub is_whole: bool,
    /// Where it has the symbol at which the log begins, while that is being looked for.
    pub places: Places,
}

/// The objects that the supervisor has been given, and what it is to do with the next.
#[derive(Default)]
pub struct Objects {
    known: BTreeMap<ObjectId, Rc<Object>>,
    whole_bytes: u64,
    /// Large objects are stored whole too.
    pub stores_all: bool,
    /// This process will log nothing, so the supervisor needs no file.
    pub is_unlogged: bool,
    /// The log begins at a symbol that has not been reached.
    pub wants_places: bool,
}

impl Objects {
    /// Makes sure that the supervisor has the file that `fd` is open for.
    pub fn announce(
        &mut self,
        log: &mut Log,
        (fd, status, path): (i32, &k::stat, &[u8]),
        file: &MappedFile,
    ) -> Rc<Object> {
        // The copy of a file with dirty pages is compared with the file before use. That of a clean
        // one is not, so the two must not be taken for each other.
        let version = ObjectId(version_of(status).0 ^ u128::from(file.may_be_dirty));
        if let Some(known) = self.known.get(&version) {
            return Rc::clone(known);
        }
        let (size, raised) = (status.st_size as u64, RaisedLimits::new());
        let (control, key) = ((log.control, hidden::control()), version.0 as u64);
        let copy = FileCopy::find_or_make(control, key, size, raised.file_size());
        // Other processes may have a copy, whose bytes need not be those that we see.
        let id = if copy.is_some() { version } else { ObjectId(!version.0) };
        let is_small = size <= WHOLE_FILE && self.whole_bytes + size <= WHOLE_FILES;
        let to_fill = copy.filter(|_| is_small);
        // The supervisor compresses the first piece while the rest is copied.
        let has_begun = to_fill.is_some_and(|it| fill(it, log, fd, 0..LARGE_PIECE).is_ok());
        if !self.is_unlogged {
            let whole = is_small || self.stores_all;
            log.channel.tell(&Message::File { id, path, whole, copy }, Some(fd));
        }
        let is_whole =
            has_begun && to_fill.is_some_and(|it| fill(it, log, fd, LARGE_PIECE..size).is_ok());
        self.whole_bytes += if is_small { size } else { 0 };
        let places = if self.wants_places { log.channel.locate(fd, path) } else { Places::new() };
        log.control.has_places.fetch_or(!places.is_empty(), Relaxed);
        let object = Rc::new(Object { id, copy, is_whole, places });
        self.known.insert(version, Rc::clone(&object));
        object
    }
}

/// Copies those of the offsets that the file has. Reading them is cheaper than mapping them.
fn fill(copy: FileCopy, log: &Log, fd: i32, offsets: Range<u64>) -> sys::Result<()> {
    let (control, end) = ((log.control, hidden::control()), offsets.end.min(copy.size));
    if offsets.start >= end || copy.has(control.1, &(offsets.start..end)) {
        return Ok(());
    }
    let mut buffer = alloc::vec![0; PIECE.min(end - offsets.start) as usize];
    (offsets.start..end).step_by(PIECE as usize).try_for_each(|start| {
        let piece = start..end.min(start + PIECE);
        let bytes = &mut buffer[..(piece.end - start) as usize];
        match sys::read_at(fd, bytes, start)? == bytes.len() {
            true => copy.fill(control, &piece, sys::input(bytes)),
            false => Err(Errno::ENODATA),
        }
    })
}
