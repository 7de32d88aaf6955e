//! Where the contents of the guest's mappings come from, and which of them have been used.
//!
//! The engine knows only the rights to each page. This follows the same events, and adds what a
//! debugger and the cutter of regions need to know.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::Memory;
use pinball_format::event::{ObjectId, Source};
use pinball_guest::{GuestAddr, GuestRange, overlap};
use pinball_protocol::{Content, Mapping, Touches};
use rangemap::{RangeMap, RangeSet};

/// Where a range's contents come from. `shift` is the offset there minus the address, which is the
/// same for every part of the range.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    /// `None` stands for the state at which tracking began.
    object: Option<ObjectId>,
    shift: u64,
}

impl Place {
    fn source_at(self, address: GuestAddr) -> Option<Source> {
        Some(Source { object: self.object?, offset: address.0.wrapping_add(self.shift) })
    }

    fn moved(self, by: u64) -> Self {
        Self { shift: self.shift.wrapping_sub(by), ..self }
    }
}

#[derive(Clone, PartialEq, Eq)]
struct Origin {
    place: Option<Place>,
    name: Rc<[u8]>,
}

impl Origin {
    /// What it holds when it has just been mapped; `None` for the zeros of anonymous memory.
    fn unwritten(&self) -> Option<Unwritten> {
        // The kernel calls anonymous shared memory `/dev/zero (deleted)`.
        let is_file = self.name.starts_with(b"/") && !self.name.starts_with(b"/dev/zero");
        self.place.map(Unwritten::Object).or(is_file.then_some(Unwritten::File))
    }
}

/// A [`Content`] that is the same for every part of its range.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unwritten {
    Object(Place),
    File,
    LeftOut,
}

#[derive(Default)]
struct Tracking {
    /// The hidden ranges.
    unused: RangeMap<GuestAddr, Place>,
    used: BTreeMap<Option<ObjectId>, RangeSet<u64>>,
}

#[derive(Default)]
pub struct Space {
    origins: RangeMap<GuestAddr, Origin>,
    /// The memory that the pinball may lack.
    unwritten: RangeMap<GuestAddr, Unwritten>,
    /// A range that lies outside `unwritten`. Most writes go to the same few buffers.
    written: Range<GuestAddr>,
    tracking: Option<Tracking>,
}

fn shift_range<V: Clone + Eq>(
    map: &mut RangeMap<GuestAddr, V>,
    range: &Range<GuestAddr>,
    to: GuestAddr,
    moved: impl Fn(&V, u64) -> V,
) {
    let by = to.0.wrapping_sub(range.start.0);
    let parts: Vec<_> = map
        .overlapping(range)
        .map(|(part, value)| (overlap(part, range), moved(value, by)))
        .collect();
    map.remove(range.clone());
    map.remove(to..range.end.wrapping_add(by));
    map.extend(
        parts
            .into_iter()
            .map(|(part, value)| (part.start.wrapping_add(by)..part.end.wrapping_add(by), value)),
    );
}

impl Space {
    /// Whether a new mapping of an object must be hidden.
    pub fn is_tracking(&self) -> bool {
        self.tracking.is_some()
    }

    pub fn map(&mut self, range: Range<GuestAddr>, source: Option<Source>, name: &[u8]) {
        self.unmap(&range);
        let place = source.map(|at| Place {
            object: Some(at.object),
            shift: at.offset.wrapping_sub(range.start.0),
        });
        if let (Some(tracking), Some(place)) = (&mut self.tracking, place) {
            tracking.unused.insert(range.clone(), place);
        }
        let origin = Origin { place, name: name.into() };
        self.unwritten.extend(origin.unwritten().map(|content| (range.clone(), content)));
        self.origins.insert(range, origin);
    }

    /// Takes note that an event has written `range`.
    #[inline]
    pub fn write(&mut self, range: Range<GuestAddr>) {
        if range.is_empty() || self.written.start <= range.start && range.end <= self.written.end {
            return;
        }
        self.unwritten.remove(range.clone());
        let pages = range.pages();
        self.written =
            if pages.is_empty() || self.unwritten.overlaps(&pages) { range } else { pages };
    }

    /// Takes note of the memory that a region lacks.
    pub fn leave_out(&mut self, ranges: Vec<Range<GuestAddr>>) {
        self.written = Range::default();
        let ranges = ranges.into_iter().filter(|range| !range.is_empty());
        self.unwritten.extend(ranges.map(|range| (range, Unwritten::LeftOut)));
    }

    /// The parts of `range` that the pinball may lack, in rising order.
    pub fn unwritten(&self, range: &Range<GuestAddr>) -> Vec<(Range<GuestAddr>, Content)> {
        let describe = |(part, unwritten): (&Range<GuestAddr>, &Unwritten)| {
            let part = overlap(part, range);
            let content = match *unwritten {
                Unwritten::Object(place) => Content::Object(place.source_at(part.start)?),
                Unwritten::File => Content::File,
                Unwritten::LeftOut => Content::LeftOut,
            };
            Some((part, content))
        };
        self.unwritten.overlapping(range).filter_map(describe).collect()
    }

    pub fn unmap(&mut self, range: &Range<GuestAddr>) {
        self.origins.remove(range.clone());
        self.unwritten.remove(range.clone());
        self.written = Range::default();
        if let Some(tracking) = &mut self.tracking {
            tracking.unused.remove(range.clone());
        }
    }

    pub fn relocate(&mut self, range: &Range<GuestAddr>, to: GuestAddr) {
        shift_range(&mut self.origins, range, to, |origin, by| Origin {
            place: origin.place.map(|place| place.moved(by)),
            name: origin.name.clone(),
        });
        self.written = Range::default();
        shift_range(&mut self.unwritten, range, to, |&unwritten, by| match unwritten {
            Unwritten::Object(place) => Unwritten::Object(place.moved(by)),
            other => other,
        });
        if let Some(tracking) = &mut self.tracking {
            shift_range(&mut tracking.unused, range, to, |place, by| place.moved(by));
        }
    }

    /// A discarded range shows its object again, whose pages may not have been used yet.
    pub fn discard(&mut self, range: &Range<GuestAddr>, memory: &mut Memory) {
        self.unwritten.remove(range.clone());
        self.written = Range::default();
        for (part, origin) in self.origins.overlapping(range) {
            let part = overlap(part, range);
            self.unwritten.extend(origin.unwritten().map(|content| (part.clone(), content)));
            let Some(tracking) = &mut self.tracking else { continue };
            let _ = memory.set_hidden(&part, origin.place.is_some());
            match origin.place {
                Some(place) => tracking.unused.insert(part, place),
                None => tracking.unused.remove(part),
            }
        }
    }

    pub fn mappings(&self, memory: &Memory) -> Vec<Mapping> {
        let mut mappings: Vec<Mapping> = Vec::new();
        for (range, origin) in self.origins.iter() {
            let first = mappings.len();
            for (part, area) in memory.areas(range) {
                match mappings[first..].last_mut() {
                    Some(last) if last.protection == area.protection => {
                        last.range.length += part.length()
                    }
                    _ => mappings.push(Mapping {
                        source: origin.place.and_then(|place| place.source_at(part.start)),
                        range: part.into(),
                        protection: area.protection,
                        name: origin.name.to_vec(),
                    }),
                }
            }
        }
        mappings
    }

    pub fn track(&mut self, memory: &mut Memory) {
        let mut tracking = Tracking::default();
        tracking.unused.extend(
            self.origins.iter().map(|(range, _)| (range.clone(), Place { object: None, shift: 0 })),
        );
        self.tracking = Some(tracking);
        // Hiding only ever joins mappings, so it cannot fail.
        let _ = memory.set_hidden(&GuestAddr::USER, true);
    }

    /// Reveals the page at `address`; or more, where the kernel has no mapping left for one page.
    pub fn touch(&mut self, address: GuestAddr, memory: &mut Memory) {
        let mut range = address.page();
        while memory.set_hidden(&range, false).is_err() && range != GuestAddr::USER {
            let size = range.length();
            range = range.start.saturating_sub(size)..(range.end + size).min(GuestAddr::USER_END);
        }
        let Some(Tracking { unused, used }) = &mut self.tracking else { return };
        for (part, place) in unused.overlapping(&range) {
            let part = overlap(part, &range);
            let start = part.start.0.wrapping_add(place.shift);
            used.entry(place.object).or_default().insert(start..start + part.length());
        }
        unused.remove(range);
    }

    pub fn touches(&self) -> Touches {
        let mut touches = Touches::default();
        for (object, ranges) in self.tracking.iter().flat_map(|tracking| &tracking.used) {
            let spans = ranges.iter().map(|range| range.clone().into());
            match *object {
                None => touches.pages.extend(spans),
                Some(object) => touches.objects.extend(spans.map(|span| (object, span))),
            }
        }
        touches
    }
}
