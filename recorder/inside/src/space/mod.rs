//! The guest's mappings: where they go, and what stands behind them.
//!
//! We choose every address. Memory whose contents a replay could not know is hidden until it is
//! used: see [`Backing`].

mod access;
mod change;
mod files;
mod live;
mod pagemap;
mod shared_code;
mod sole;

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::ops::Range;

use pinball_engine::layout::{Layout, PAGE, USER_END, overlap};
use pinball_format::event::ObjectId;
use pinball_link::Identity;
use rangemap::{RangeMap, RangeSet};

pub use self::files::Request;
pub use self::pagemap::Pagemap;
use self::shared_code::SharedCode;

/// Programs and libraries go here while there is room: near the code cache, and with return
/// addresses that fit 32 bits.
pub const CODE_ZONE: Range<u64> = 0x1000_0000..0x7000_0000;
/// For `MAP_32BIT`.
const LOW_ZONE: Range<u64> = 0x1_0000..0x7fff_0000;
/// The main stack's end. All other mappings go below it, and below the room that it may need.
pub const STACK_TOP: u64 = 0x7efe_0000_0000;
pub const LARGEST_STACK: u64 = 32 << 30;
const GENERAL_ZONE: Range<u64> = 1 << 32..STACK_TOP - 2 * LARGEST_STACK;
pub const HEAP_START: u64 = 0x5555_6000_0000;

/// What stands behind a range. `alias` is the distance to our own, real mapping of the same thing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// Private memory that started as zeros.
    Zeros,
    /// A program or library. A hidden part has not been stored yet.
    Object(ObjectId),
    /// A data file. A part is copied from the alias, and logged, when it is first used.
    Copied { alias: u64 },
    /// Memory that others can change. The guest's pages are a hidden shadow, which each instruction
    /// that uses them brings up to date from the alias, and writes through to it.
    Live { alias: u64 },
    /// Anonymous shared memory that nothing else can reach yet. The guest's pages are private, and
    /// the alias is empty.
    Sole { alias: u64 },
}

/// What `fork` does with a range.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct OnFork {
    pub drops: bool,
    pub wipes: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Mapping {
    pub backing: Backing,
    pub name: Rc<[u8]>,
    pub file: Identity,
    /// The offset in the file minus the address: the same for every part of the range.
    shift: u64,
    pub is_shared: bool,
    pub on_fork: OnFork,
}

impl Mapping {
    pub fn zeros(name: &[u8]) -> Self {
        Self {
            backing: Backing::Zeros,
            name: name.into(),
            file: (0, 0),
            shift: 0,
            is_shared: false,
            on_fork: OnFork::default(),
        }
    }

    /// `shift` is the offset in the file minus the address.
    pub fn of_file(name: &[u8], file: Identity, shift: u64, is_shared: bool) -> Self {
        Self { file, shift, is_shared, ..Self::zeros(name) }
    }

    pub fn with_on_fork(self, on_fork: OnFork) -> Self {
        Self { on_fork, ..self }
    }

    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_add(self.shift)
    }

    /// Our own mapping of a part of the range.
    pub fn alias_of(&self, part: &Range<u64>) -> Option<Range<u64>> {
        let (Backing::Copied { alias } | Backing::Live { alias } | Backing::Sole { alias }) =
            self.backing
        else {
            return None;
        };
        Some(part.start.wrapping_add(alias)..part.end.wrapping_add(alias))
    }

    pub fn is_live(&self) -> bool {
        matches!(self.backing, Backing::Live { .. })
    }

    pub fn is_sole(&self) -> bool {
        matches!(self.backing, Backing::Sole { .. })
    }

    /// The same mapping, `by` bytes further on.
    fn moved(&self, by: u64) -> Self {
        let backing = match self.backing {
            Backing::Zeros => return self.clone(),
            Backing::Copied { alias } => Backing::Copied { alias: alias.wrapping_sub(by) },
            Backing::Live { alias } => Backing::Live { alias: alias.wrapping_sub(by) },
            Backing::Sole { alias } => Backing::Sole { alias: alias.wrapping_sub(by) },
            object => object,
        };
        Self { backing, shift: self.shift.wrapping_sub(by), ..self.clone() }
    }
}

/// Free addresses, handed out from the top down.
pub struct Vacancies(RangeSet<u64>);

impl Vacancies {
    fn find(&self, zone: &Range<u64>, length: u64, alignment: u64) -> Option<u64> {
        self.0.overlapping(zone).rev().find_map(|hole| {
            let hole = overlap(hole, zone);
            Some(hole.end.checked_sub(length)? & !(alignment - 1))
                .filter(|&start| start >= hole.start)
        })
    }

    pub fn has(&self, range: &Range<u64>) -> bool {
        self.0.get(&range.start).is_some_and(|hole| hole.end >= range.end)
    }
}

/// What is known of a file that has been mapped.
#[derive(Clone, Copy)]
pub struct KnownFile {
    pub id: ObjectId,
    pub is_whole: bool,
}

pub struct Space {
    pub mappings: RangeMap<u64, Mapping>,
    pub vacant: Vacancies,
    /// What the kernel put into the process for the image: its stack and the vDSO.
    reserved: RangeSet<u64>,
    aliases: Vacancies,
    /// The last search found no hole of this size above this address.
    shortcut: (u64, u64),
    pub heap: Range<u64>,
    pub stack: Range<u64>,
    files: BTreeMap<ObjectId, KnownFile>,
    whole_bytes: u64,
    /// How often a part of a data file was first used that did not follow a used part.
    scattered_touches: u32,
    /// Shared mappings that we took for unchanging, and how far we have come in checking that.
    presumed_still: RangeSet<u64>,
    next_check: u64,
    /// When a tick last looked for changes, by the time stamp counter.
    pub last_look: u64,
    /// Whether there has ever been an alias.
    has_aliases: bool,
    pub has_had_sole: bool,
    pub shared_code: SharedCode,
    pub robust_nodes: RangeSet<u64>,
}

impl Space {
    pub fn new(
        layout: Layout,
        aliases: Range<u64>,
        kernels: impl Iterator<Item = Range<u64>>,
    ) -> Self {
        let reserved: RangeSet<u64> = kernels.chain(layout.areas()).collect();
        Self {
            mappings: RangeMap::new(),
            vacant: Vacancies(reserved.gaps(&(0..USER_END)).collect()),
            reserved,
            aliases: Vacancies([aliases].into_iter().collect()),
            shortcut: (u64::MAX, 0),
            heap: HEAP_START..HEAP_START,
            stack: STACK_TOP..STACK_TOP,
            files: BTreeMap::new(),
            whole_bytes: 0,
            scattered_touches: 0,
            presumed_still: RangeSet::new(),
            next_check: 0,
            last_look: 0,
            has_aliases: false,
            has_had_sole: false,
            shared_code: SharedCode::default(),
            robust_nodes: RangeSet::new(),
        }
    }

    pub fn has_copies(&self) -> bool {
        self.has_aliases
    }

    pub fn is_reserved(&self, range: &Range<u64>) -> bool {
        self.reserved.overlaps(range)
    }

    pub fn total_bytes(&self) -> u64 {
        self.mappings.iter().map(|(range, _)| range.end - range.start).sum()
    }

    /// The mapped parts of a range.
    pub fn parts(&self, range: &Range<u64>) -> alloc::vec::Vec<(Range<u64>, Mapping)> {
        self.mappings
            .overlapping(range)
            .map(|(each, mapping)| (overlap(each, range), mapping.clone()))
            .collect()
    }

    /// Our own mapping of `part`, if it starts in live memory.
    pub fn live_alias(&self, part: &Range<u64>) -> Option<Range<u64>> {
        self.mappings.get(&part.start).filter(|mapping| mapping.is_live())?.alias_of(part)
    }

    /// Whether the real memory of `range` is in several pieces.
    #[inline]
    pub fn is_torn(&self, range: &Range<u64>) -> bool {
        let distance = |(_, it): (_, &Mapping)| match it.backing {
            Backing::Live { alias } => alias,
            _ => 0,
        };
        self.has_aliases && !range.is_empty() && {
            let mut distances = self.mappings.overlapping(range).map(distance);
            distances.next().is_some_and(|first| distances.any(|other| other != first))
        }
    }

    pub fn place_code(&mut self, length: u64, alignment: u64) -> Option<u64> {
        self.vacant
            .find(&CODE_ZONE, length, alignment)
            .or_else(|| self.vacant.find(&GENERAL_ZONE, length, alignment))
    }

    pub fn place_low(&self, length: u64) -> Option<u64> {
        self.vacant.find(&LOW_ZONE, length, PAGE)
    }

    pub fn place(&mut self, length: u64) -> Option<u64> {
        // Large pages need the alignment, and the kernel gives it too.
        let alignment = if length.is_multiple_of(2 << 20) { 2 << 20 } else { PAGE };
        let top = if length >= self.shortcut.0 { self.shortcut.1 } else { GENERAL_ZONE.end };
        let start = self.vacant.find(&(GENERAL_ZONE.start..top), length, alignment)?;
        self.shortcut = (length, start + length);
        Some(start)
    }

    fn insert(&mut self, range: Range<u64>, mapping: Mapping) {
        self.vacant.0.remove(range.clone());
        self.mappings.insert(range, mapping);
    }

    fn remove(&mut self, range: &Range<u64>) {
        self.mappings.remove(range.clone());
        self.presumed_still.remove(range.clone());
        self.vacant.0.extend(self.reserved.gaps(range));
        if let Some(hole) =
            self.vacant.0.get(&range.start).filter(|hole| hole.end - hole.start >= self.shortcut.0)
        {
            self.shortcut.1 = self.shortcut.1.max(hole.end.min(GENERAL_ZONE.end));
        }
    }
}
