//! One mapping of the guest's, and what stands behind it.

use alloc::rc::Rc;
use core::ops::Range;

use pinball_format::event::{ObjectId, Source};
use pinball_guest::GuestAddr;
use pinball_link::Identity;

use super::alias::Alias;
use super::view::View;

#[derive(Clone, PartialEq, Eq)]
pub enum Backing {
    /// Private memory that started as zeros.
    Zeros,
    /// The vDSO of an attached process, which is stored under this name.
    Vdso(ObjectId),
    /// A file. A page is taken from it when it is first used, and again if the file changes.
    Snapshot(Alias, Rc<View>),
    /// Memory that others can write at any moment. The guest's pages stay hidden, and it uses a
    /// private shadow: a load first compares that with the alias, and a store goes to both.
    Shadowed(Alias),
    /// Anonymous shared memory that nothing else can reach yet. The guest's pages are ordinary
    /// private ones, and the alias is empty.
    NotYetShared(Alias),
}

/// What `fork` does with a mapping.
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
    /// The guest asked for `MAP_SHARED`.
    pub is_shared: bool,
    /// The guest asked for `MAP_GROWSDOWN`.
    pub grows_down: bool,
    pub on_fork: OnFork,
    /// The offset in the file minus the address, which is the same for every part of the mapping.
    shift: u64,
}

impl Mapping {
    pub fn zeros(name: &[u8]) -> Self {
        Self::of_file(name, (0, 0), (GuestAddr::NULL, 0), false)
    }

    /// A mapping that has `offset` of its file at `address`. Its backing is still to be chosen.
    pub fn of_file(
        name: &[u8],
        file: Identity,
        (address, offset): (GuestAddr, u64),
        is_shared: bool,
    ) -> Self {
        let (shift, on_fork) = (offset.wrapping_sub(address.0), OnFork::default());
        let (backing, name) = (Backing::Zeros, name.into());
        Self { backing, name, file, is_shared, grows_down: false, on_fork, shift }
    }

    pub fn growing_down(self, grows_down: bool) -> Self {
        Self { grows_down, ..self }
    }

    pub fn with_backing(&self, backing: Backing) -> Self {
        Self { backing, ..self.clone() }
    }

    pub fn offset_of(&self, address: GuestAddr) -> u64 {
        address.0.wrapping_add(self.shift)
    }

    pub fn offsets_of(&self, range: &Range<GuestAddr>) -> Range<u64> {
        self.offset_of(range.start)..self.offset_of(range.end)
    }

    pub fn address_of(&self, offset: u64) -> GuestAddr {
        GuestAddr(offset.wrapping_sub(self.shift))
    }

    #[inline]
    pub fn alias(&self) -> Option<Alias> {
        match self.backing {
            Backing::Snapshot(it, _) | Backing::Shadowed(it) | Backing::NotYetShared(it) => {
                Some(it)
            }
            Backing::Zeros | Backing::Vdso(_) => None,
        }
    }

    /// The memory that the kernel has behind a part of the mapping.
    pub fn real_memory(&self, part: &Range<GuestAddr>) -> Range<u64> {
        self.alias().map_or(part.start.0..part.end.0, |alias| alias.of_range(part))
    }

    pub fn view(&self) -> Option<&Rc<View>> {
        if let Backing::Snapshot(_, view) = &self.backing { Some(view) } else { None }
    }

    /// What a replay maps at an address, if it is not zeros.
    pub fn source_at(&self, address: GuestAddr) -> Option<Source> {
        let object = match &self.backing {
            Backing::Vdso(id) => *id,
            _ => self.view()?.object.as_ref()?.id,
        };
        Some(Source { object, offset: self.offset_of(address) })
    }

    #[inline]
    pub fn is_shadowed(&self) -> bool {
        matches!(self.backing, Backing::Shadowed(_))
    }

    pub fn is_not_yet_shared(&self) -> bool {
        matches!(self.backing, Backing::NotYetShared(_))
    }

    /// The same mapping, `by` bytes further on.
    pub fn moved(&self, by: u64) -> Self {
        let mut moved = self.clone();
        match &mut moved.backing {
            Backing::Zeros => return moved,
            Backing::Vdso(_) => {}
            Backing::Snapshot(it, _) | Backing::Shadowed(it) | Backing::NotYetShared(it) => {
                *it = it.moved(by)
            }
        }
        Self { shift: self.shift.wrapping_sub(by), ..moved }
    }
}
