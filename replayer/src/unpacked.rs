//! An object's contents in a sealed file, which all sandboxes share. Threads that want it at the same
//! time each unpack some of its pieces.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError, RwLock};

use pinball_engine::layout::PAGE;
use pinball_format::PageStore;
use pinball_format::event::ObjectId;

use crate::Error;
use crate::sealed::{memory_file, seal};

pub(crate) struct Unpacked {
    /// No sandbox may have it before [`Self::complete`] has succeeded.
    pub file: File,
    /// In whole pages.
    pub size: u64,
    id: ObjectId,
    /// The offsets of the pieces that no thread has taken, the last first.
    pieces: Mutex<Vec<u64>>,
    /// A thread holds it for reading while it writes pieces.
    is_sealed: RwLock<bool>,
}

impl Unpacked {
    pub fn begin(pages: &PageStore, id: ObjectId, size: u64) -> Result<Self, Error> {
        let mut pieces = Vec::from_iter(pages.nonzero_pieces(id).map(|(offset, _)| offset));
        pieces.reverse();
        Ok(Self {
            file: memory_file("pinball-object").map_err(Error::sandbox)?,
            size: size.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX),
            id,
            pieces: pieces.into(),
            is_sealed: false.into(),
        })
    }

    pub fn complete(&self, pages: &PageStore) -> Result<(), Error> {
        let is_sealed = self.is_sealed.read().unwrap_or_else(PoisonError::into_inner);
        if *is_sealed {
            return Ok(());
        }
        self.write_pieces(pages)?;
        drop(is_sealed);
        let mut is_sealed = self.is_sealed.write().unwrap_or_else(PoisonError::into_inner);
        if !*is_sealed {
            // Another thread may have failed, and put its piece back.
            self.write_pieces(pages)?;
            self.file.set_len(self.size).and_then(|()| seal(&self.file)).map_err(Error::sandbox)?;
            *is_sealed = true;
        }
        Ok(())
    }

    fn write_pieces(&self, pages: &PageStore) -> Result<(), Error> {
        let pieces = || self.pieces.lock().unwrap_or_else(PoisonError::into_inner);
        let write = |offset| {
            let bytes = pages.read_piece(self.id, offset)?;
            self.file.write_all_at(&bytes, offset).map_err(Error::sandbox)
        };
        std::iter::from_fn(|| pieces().pop())
            .try_for_each(|offset| write(offset).inspect_err(|_| pieces().push(offset)))
    }
}
