//! Collects the parts of the source's page store that a region needs, and copies them.
//!
//! Besides what the region uses, every mapped ELF file keeps its symbols and debugging information.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use pinball_format::Writer;
use pinball_format::event::{ObjectId, Source};
use rangemap::RangeSet;

use super::SliceError;
use crate::Recording;

/// The symbols, unwind tables and debugging information of each object that has been looked at; `None` if it is not ELF.
pub type Tables = HashMap<ObjectId, Option<Vec<Range<u64>>>>;

pub struct Kept<'a> {
    recording: &'a Recording,
    tables: &'a mut Tables,
    fat: bool,
    parts: BTreeMap<ObjectId, RangeSet<u64>>,
}

impl<'a> Kept<'a> {
    pub fn new(recording: &'a Recording, tables: &'a mut Tables, fat: bool) -> Self {
        Self { recording, tables, fat, parts: BTreeMap::new() }
    }

    pub fn add(&mut self, object: ObjectId, offsets: Range<u64>) {
        self.parts.entry(object).or_default().extend(Some(offsets).filter(|it| !it.is_empty()));
    }

    /// Keeps what a mapping needs whether or not it is touched.
    pub fn add_mapping(&mut self, Source { object, offset }: Source, length: u64) {
        let recording = self.recording;
        let read = || recording.image(object).map(|bytes| pinball_symbols::tables(&bytes));
        let tables = self.tables.entry(object).or_insert_with(read).clone();
        match tables {
            Some(_) if self.fat => self.add(object, 0..u64::MAX),
            None if self.fat => self.add(object, offset..offset.saturating_add(length)),
            Some(tables) if !tables.is_empty() => {
                tables.into_iter().for_each(|table| self.add(object, table));
            }
            _ => self.add(object, 0..0),
        }
    }

    pub fn store(self, writer: &mut Writer) -> Result<(), SliceError> {
        let pages = self.recording.pinball().pages()?;
        let mut bytes = Vec::new();
        for (&object, parts) in &self.parts {
            // An object of which nothing is stored must still be known.
            let path = pages.object(object).map_or(&[][..], |it| &it.path);
            writer.describe_object(object, path, self.recording.object_size(object)?)?;
            for part in parts.iter() {
                for (offset, length) in pages.pieces_in(object, part.clone()) {
                    let (start, end) = (offset.max(part.start), part.end.min(offset + length));
                    bytes.resize((end - start) as usize, 0);
                    self.recording.read(object, start, &mut bytes)?;
                    writer.store_piece(object, start, &bytes)?;
                }
            }
        }
        Ok(())
    }
}
