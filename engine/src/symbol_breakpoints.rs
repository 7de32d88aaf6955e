//! The breakpoints that count the runs of a symbol or an address.
//!
//! The symbol of an indirect function (IFUNC) names its resolver, whose result is the code that
//! calls really go to. So a breakpoint waits at the resolver, then at its caller, and then moves
//! to the code that was chosen.

use alloc::collections::{BTreeMap, BTreeSet};

use pinball_guest::registers::RAX;
use pinball_guest::{GuestAddr, Registers};

/// What is known of an indirect function, whose resolver returns the code that calls go to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resolver {
    NotRun,
    ReturningTo(GuestAddr),
    Chose(GuestAddr),
}

/// Where to set breakpoints in order to count the runs of some instructions.
#[derive(Default)]
pub struct SymbolBreakpoints {
    entries: BTreeSet<GuestAddr>,
    resolvers: BTreeMap<GuestAddr, Resolver>,
}

impl SymbolBreakpoints {
    /// Takes the addresses that are mapped now, each with whether it is a resolver's.
    pub fn replace(&mut self, found: impl IntoIterator<Item = (GuestAddr, bool)>) {
        let known = core::mem::take(self).resolvers;
        for (address, is_resolver) in found {
            if !is_resolver {
                self.entries.insert(address);
                continue;
            }
            let resolver = known.get(&address).copied().unwrap_or(Resolver::NotRun);
            self.resolvers.insert(address, resolver);
            if let Resolver::Chose(chosen) = resolver {
                self.entries.insert(chosen);
            }
        }
    }

    /// Whether a run of the instruction at `address` counts.
    pub fn is_entry(&self, address: GuestAddr) -> bool {
        self.entries.contains(&address)
    }

    /// Whether an indirect function has yet to be bound.
    pub fn has_unbound(&self) -> bool {
        self.resolvers.values().any(|resolver| !matches!(resolver, Resolver::Chose(_)))
    }

    /// Where the guest must stop.
    pub fn stops(&self) -> impl Iterator<Item = GuestAddr> {
        let waits = self.resolvers.iter().filter_map(|(&address, resolver)| match *resolver {
            Resolver::NotRun => Some(address),
            Resolver::ReturningTo(caller) => Some(caller),
            Resolver::Chose(_) => None,
        });
        self.entries.iter().copied().chain(waits)
    }

    /// Takes note of a stop, and returns whether [`Self::stops`] has changed. `read` gives the
    /// pointer at an address of the guest's memory.
    pub fn follow(
        &mut self,
        registers: &Registers,
        mut read: impl FnMut(GuestAddr) -> GuestAddr,
    ) -> bool {
        let mut has_changed = false;
        for (&address, resolver) in &mut self.resolvers {
            *resolver = match *resolver {
                Resolver::NotRun if address == registers.pc() => {
                    Resolver::ReturningTo(read(registers.sp()))
                }
                Resolver::ReturningTo(caller) if caller == registers.pc() => {
                    self.entries.insert(GuestAddr(registers.general[RAX]));
                    Resolver::Chose(GuestAddr(registers.general[RAX]))
                }
                _ => continue,
            };
            has_changed = true;
        }
        has_changed
    }
}
