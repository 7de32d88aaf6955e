//! Which file lies where in a process, as libraries come and go.
//!
//! A file is parsed once, when it is first needed, and is kept after it has been unmapped.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

use rangemap::RangeMap;

use crate::unwind::{Frame, ReadWord};
use crate::{Entry, Function, Image, Inlined, SourceLine};

/// A function of a file. It stays valid when the file is unmapped, or mapped again elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FunctionId {
    file: usize,
    function: usize,
}

/// What lies at an address.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub id: FunctionId,
    pub image: &'a Image,
    pub function: &'a Function,
    /// From the function's first instruction.
    pub offset: u64,
}

impl<'a> Location<'a> {
    /// The address as linked, which is the same in every run.
    pub fn linked_address(&self) -> u64 {
        self.function.address + self.offset
    }

    pub fn line(&self) -> Option<SourceLine<'a>> {
        self.image.line_at(self.linked_address())
    }

    pub fn inlined(&self) -> Vec<Inlined<'a>> {
        self.image.inlined_at(self.linked_address())
    }

    /// See [`Image::is_of`].
    pub fn is_of(&self, name: &str) -> bool {
        self.image.is_of(self.linked_address(), name)
    }
}

type Loader<'a, K> = Box<dyn Fn(&K) -> Option<Vec<u8>> + 'a>;

/// `K` tells files apart by their content, as a hash or an object's number does.
pub struct AddressSpace<'a, K> {
    load: Loader<'a, K>,
    numbers: HashMap<K, usize>,
    files: Vec<File<K>>,
    mappings: RangeMap<u64, Mapping>,
}

struct File<K> {
    key: K,
    path: String,
    image: OnceCell<Image>,
    /// A name is looked up again after each new mapping, and DWARF makes that slow.
    found: RefCell<HashMap<String, Vec<Entry>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapping {
    file: usize,
    /// Where offset 0 would lie. Unlike an offset, it stays right when a mapping is split.
    origin: u64,
}

impl<'a, K: Clone + Eq + Hash> AddressSpace<'a, K> {
    /// `load` gives a file's bytes. It is called at most once for each, when it is first needed.
    pub fn new(load: impl Fn(&K) -> Option<Vec<u8>> + 'a) -> Self {
        let (numbers, files, mappings) = Default::default();
        Self { load: Box::new(load), numbers, files, mappings }
    }

    /// Puts a file from `offset` on at `range`, in place of whatever was there. For an anonymous
    /// mapping, call [`AddressSpace::unmap`].
    pub fn map(&mut self, range: Range<u64>, key: K, path: &str, offset: u64) {
        let file = *self.numbers.entry(key.clone()).or_insert_with(|| {
            self.files.push(File {
                key,
                path: path.into(),
                image: OnceCell::new(),
                found: RefCell::default(),
            });
            self.files.len() - 1
        });
        let origin = range.start.wrapping_sub(offset);
        if !range.is_empty() {
            self.mappings.insert(range, Mapping { file, origin });
        }
    }

    /// After `execve`, unmap `0..u64::MAX`.
    pub fn unmap(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.mappings.remove(range);
        }
    }

    /// Follows `mremap`.
    pub fn remap(&mut self, from: Range<u64>, to: Range<u64>) {
        let moved = self.mappings.get(&from.start).map(|&Mapping { file, origin }| Mapping {
            file,
            origin: origin.wrapping_add(to.start.wrapping_sub(from.start)),
        });
        self.unmap(from);
        self.unmap(to.clone());
        self.mappings.extend(moved.filter(|_| !to.is_empty()).map(|mapping| (to, mapping)));
    }

    /// `None` outside the code of the files that are mapped now.
    pub fn locate(&self, address: u64) -> Option<Location<'_>> {
        let (file, linked) = self.linked(address)?;
        let function = self.image(file).function_at(linked)?;
        let entry = self.entry(FunctionId { file, function });
        Some(Location { offset: linked - entry.function.address, ..entry })
    }

    /// The global or static variable at an address, as `name` or `name+0x10`.
    pub fn variable_at(&self, address: u64) -> Option<String> {
        // Zeroed variables lie past the file's last mapping, so the file's start gives the bias.
        let before = 0..address.saturating_add(1);
        let mut below = self.mappings.overlapping(&before).rev().peekable();
        let file = below.peek()?.1.file;
        let (_, first) = below.take_while(|(_, mapping)| mapping.file == file).last()?;
        let image = self.image(file);
        image.variables.name_at(address.wrapping_sub(first.origin).wrapping_add(image.base()))
    }

    /// The frame that has called `frame`; `None` at the outermost, or where nothing says.
    ///
    /// `is_code` tells which addresses can run. A frame that is elsewhere has come by a bad call.
    pub fn caller(
        &self,
        frame: &Frame,
        is_code: impl Fn(u64) -> bool,
        read: ReadWord,
    ) -> Option<Frame> {
        let described = self.linked(frame.address()).and_then(|(file, linked)| {
            let table = &self.image(file).unwind;
            table.entry_at(linked).map(|_| (table, linked))
        });
        let is_stub =
            || self.locate(frame.pc).is_some_and(|it| it.offset == 0 || it.function.is_stub);
        let caller = match described {
            _ if !is_code(frame.address()) && frame.has_called => return None,
            Some((table, linked)) if is_code(frame.address()) => {
                return table.caller(linked, frame, read).filter(|caller| caller.pc != 0);
            }
            _ if !frame.has_called && (!is_code(frame.pc) || is_stub()) => {
                frame.caller_at_entry(read)
            }
            _ => frame.caller_by_frame_pointer(read),
        };
        caller.filter(|caller| is_code(caller.pc))
    }

    /// Where the functions that reach into `range` begin and end, in rising order.
    pub fn function_bounds(&self, range: Range<u64>) -> Vec<u64> {
        let mut bounds = Vec::new();
        for (mapped, &Mapping { file, origin }) in self.mappings.overlapping(&range) {
            let (image, mut address) = (self.image(file), mapped.start.max(range.start));
            while address < mapped.end.min(range.end) {
                let linked = image.address_of(address.wrapping_sub(origin));
                let Some((at, extent)) = linked.and_then(|at| Some((at, image.extent_at(at)?)))
                else {
                    address += 1;
                    continue;
                };
                bounds.push(address.saturating_sub(at - extent.start).max(mapped.start));
                address = address.saturating_add(extent.end - at).min(mapped.end);
                bounds.push(address);
            }
        }
        bounds.sort_unstable();
        bounds.dedup();
        bounds
    }

    /// The first instruction of a function that this space has located before.
    pub fn entry(&self, id: FunctionId) -> Location<'_> {
        let image = self.image(id.file);
        Location { id, image, function: &image.functions()[id.function], offset: 0 }
    }

    /// Where `name`, in any spelling of [`Image::find`], lies now. Loads every mapped file.
    pub fn find(&self, name: &str) -> Vec<Entry> {
        let mut files: Vec<_> = self.mappings.iter().map(|(_, mapping)| mapping.file).collect();
        files.sort_unstable();
        files.dedup();
        let mut found = Vec::new();
        for file in files {
            let mut known = self.files[file].found.borrow_mut();
            for &entry in &*known.entry(name.into()).or_insert_with(|| self.image(file).find(name))
            {
                let places = self.places(file, entry.address);
                found.extend(places.into_iter().map(|address| Entry { address, ..entry }));
            }
        }
        found.sort();
        found
    }

    /// Up to three functions, of any file that has been mapped, whose names are nearest to `name`.
    pub fn nearest(&self, name: &str) -> Vec<String> {
        let mut all =
            Vec::from_iter((0..self.files.len()).flat_map(|file| self.image(file).similar(name)));
        all.sort_by(|one, other| other.0.total_cmp(&one.0).then_with(|| one.1.cmp(&other.1)));
        all.dedup();
        all.into_iter().take(3).map(|(_, name)| name).collect()
    }

    /// The addresses at which a linked address lies.
    fn places(&self, file: usize, linked: u64) -> Vec<u64> {
        let image = self.image(file);
        let Some((offset, first)) = image.offset_of(linked).zip(image.first_address()) else {
            return Vec::new();
        };
        let own = self.mappings.iter().filter(|(_, mapping)| mapping.file == file);
        let mut places = Vec::from_iter(own.filter_map(|(range, mapping)| {
            Some(mapping.origin.wrapping_add(offset)).filter(|address| range.contains(address))
        }));
        // Segments may share a page of the file, which is then mapped once for each. The copy that
        // runs is the one at the linked distance from the first segment.
        let runs = |address: &u64| {
            self.linked(address.wrapping_sub(linked).wrapping_add(first)) == Some((file, first))
        };
        if places.iter().any(runs) {
            places.retain(runs);
        }
        places
    }

    fn linked(&self, address: u64) -> Option<(usize, u64)> {
        let &Mapping { file, origin } = self.mappings.get(&address)?;
        Some((file, self.image(file).address_of(address.wrapping_sub(origin))?))
    }

    fn image(&self, file: usize) -> &Image {
        let File { key, path, image, .. } = &self.files[file];
        image.get_or_init(|| {
            let parsed = (self.load)(key).and_then(|bytes| Image::parse(path, bytes).ok());
            parsed.unwrap_or_else(|| Image::opaque(path))
        })
    }
}
