//! The breakpoints that count the runs of the symbol or address at which the log is to begin.

use alloc::collections::BTreeSet;
use core::ops::Range;

use pinball_engine::SymbolBreakpoints;
use pinball_guest::GuestAddr;

use crate::memory::{Guest, Mapping};

pub struct Search {
    breakpoints: SymbolBreakpoints,
    /// It is for a symbol, which any file that is mapped may have.
    is_for_symbol: bool,
}

impl Search {
    pub fn begin(guest: &mut Guest, address: Option<u64>) -> Self {
        let mut search = Self { breakpoints: Default::default(), is_for_symbol: address.is_none() };
        search.breakpoints.replace(address.map(|it| (GuestAddr(it), false)));
        guest.objects.wants_places = search.is_for_symbol;
        search.set_breakpoints(guest);
        search
    }

    pub fn end(self, guest: &mut Guest) {
        guest.objects.wants_places = false;
        guest.set_breakpoints(BTreeSet::new());
    }

    fn set_breakpoints(&self, guest: &mut Guest) {
        guest.set_breakpoints(self.breakpoints.stops().collect());
    }

    /// Moves the symbol's breakpoints to where its files are now mapped.
    pub fn follow_mappings(&mut self, guest: &mut Guest) {
        if core::mem::take(&mut guest.has_new_mappings) && self.is_for_symbol {
            let all = guest.map.overlapping(&GuestAddr::USER);
            self.breakpoints.replace(all.flat_map(|(range, mapping)| places_in(range, mapping)));
            self.set_breakpoints(guest);
        }
    }

    pub fn is_at_entry(&self, guest: &Guest) -> bool {
        self.breakpoints.is_entry(guest.machine.cpu.registers.pc())
    }

    /// If the symbol is an indirect function, learns from its resolver which code stands for it.
    pub fn follow_resolver(&mut self, guest: &mut Guest) {
        let read = |address| GuestAddr(guest.peek_word(address).unwrap_or(0));
        if self.breakpoints.follow(&guest.machine.cpu.registers, read) {
            self.set_breakpoints(guest);
        }
    }
}

/// The symbol's addresses in one mapping, each with whether it is that of a resolver.
fn places_in<'a>(
    range: &'a Range<GuestAddr>,
    mapping: &'a Mapping,
) -> impl Iterator<Item = (GuestAddr, bool)> + 'a {
    let object = mapping.view().and_then(|view| view.object.as_ref());
    let places = object.into_iter().flat_map(|object| &object.places);
    let mapped = places.filter(|(offset, _)| mapping.offsets_of(range).contains(offset));
    mapped.map(|&(offset, is_resolver)| (mapping.address_of(offset), is_resolver))
}
