//! One `mmap` of a file whose pages are a snapshot. It knows which of them the guest has written,
//! since a private page follows its file only until then.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::MAP_PRIVATE;
use pinball_engine::memory::copy_or_fault;
use pinball_engine::sys;
use pinball_format::event::ObjectId;
use pinball_guest::PAGE;
use pinball_link::copies::FileCopy;
use rangemap::RangeSet;

use super::alias::{Pool, Reservation, read_into};
use super::mapped_file::MappedFile;
use super::objects::Object;
use crate::host::hidden;

/// What the truncation probe holds. No file is expected to have it at the start of a page.
const MARK: [u8; 16] = *b"\xc3pinball\x9aprobe\x01\xf7";

pub struct View {
    pub file: Rc<MappedFile>,
    /// What a replay maps here, if it is not zeros.
    pub object: Option<Rc<Object>>,
    /// The guest's pages are a private mapping of this copy.
    pub copy: Option<FileCopy>,
    /// The alias is a running process's own mapping, with the pages that it had written before.
    pub is_adopted: bool,
    /// If it is false, the guest cannot have written to any page.
    pub was_writable: Cell<bool>,
    /// By offset in the file: the hash of each page as we last filled it from the alias.
    filled: RefCell<BTreeMap<u64, u64>>,
    /// The offsets of the pages that have been found to differ from that.
    written: RefCell<RangeSet<u64>>,
    /// A private page of ours at the start of the view, which we have written. The kernel drops it,
    /// as it would the guest's written pages, when the file is cut short of it.
    probe: Option<Reservation>,
}

/// A range map joins neighbours that are equal, and only the parts of one view are.
impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq(self, other)
    }
}

impl Eq for View {}

fn hash(page: &[u8]) -> u64 {
    ObjectId::of(page).0 as u64
}

impl View {
    pub fn new(file: Rc<MappedFile>, object: Option<Rc<Object>>, is_writable: bool) -> Self {
        let (copy, filled) = (object.as_ref().and_then(|it| it.copy), RefCell::default());
        let (was_writable, written) = (is_writable.into(), RefCell::default());
        Self { file, object, copy, is_adopted: false, was_writable, filled, written, probe: None }
    }

    /// Starts to look out for the file's being cut short of `offset`.
    pub fn probe_truncation(&mut self, pool: &Pool, fd: i32, offset: u64) {
        self.probe = pool.reserve(PAGE).ok().and_then(|mut page| {
            page.map(PAGE, sys::READ_WRITE, MAP_PRIVATE, Some((fd, offset))).ok()?;
            write_mark(&page).then_some(page)
        });
    }

    /// Whether the file has been cut short of the view since the last call, as `cp` does first.
    pub fn take_truncation(&self) -> bool {
        self.probe.as_ref().is_some_and(|page| {
            let mut found = [0; MARK.len()];
            read_into(page.range().start, &mut found);
            write_mark(page);
            found != MARK
        })
    }

    /// Notes that the guest's pages from `offset` on are to hold these bytes of the file. Returns
    /// whether they differ from what the pages were last filled with, or else from zeros.
    pub fn note_filled(&self, offset: u64, bytes: &[u8]) -> bool {
        if !bytes.is_empty() {
            self.written.borrow_mut().remove(offset..offset + bytes.len() as u64);
        }
        let (mut filled, mut differs) = (self.filled.borrow_mut(), false);
        for (offset, page) in (offset..).step_by(PAGE as usize).zip(bytes.chunks(PAGE as usize)) {
            let new = hash(page);
            differs |= match filled.insert(offset, new) {
                Some(old) => old != new,
                None => page.iter().any(|&byte| byte != 0),
            };
        }
        differs
    }

    pub fn is_filled(&self, offset: u64) -> bool {
        self.filled.borrow().contains_key(&offset)
    }

    /// The parts of a range of offsets in which no page has been found written.
    pub fn not_known_written(&self, offsets: &Range<u64>) -> Vec<Range<u64>> {
        self.written.borrow().gaps(offsets).collect()
    }

    /// Notes that the pages at these offsets are as they were mapped.
    pub fn note_discarded(&self, offsets: Range<u64>) {
        self.written.borrow_mut().remove(offsets.clone());
        self.filled.borrow_mut().extract_if(offsets, |_, _| true).for_each(drop);
    }

    /// Whether a revealed page, with these contents, is as we left it.
    pub fn is_unwritten(&self, offset: u64, page: &[u8]) -> bool {
        if !self.was_writable.get() || self.written.borrow().contains(&offset) {
            return !self.was_writable.get();
        }
        let is_same = match self.filled.borrow().get(&offset) {
            Some(&known) => known == hash(page),
            None => self.copy.is_some_and(|copy| {
                let (mut original, at) = ([0; PAGE as usize], copy.position_of(offset));
                sys::read_at(hidden::control(), &mut original, at).is_ok() && original == page
            }),
        };
        if !is_same {
            self.written.borrow_mut().insert(offset..offset + PAGE);
        }
        is_same
    }
}

fn write_mark(page: &Reservation) -> bool {
    // SAFETY: the page is ours, and private.
    unsafe { copy_or_fault(page.range().start, sys::input(&MARK), MARK.len()) }.is_ok()
}
