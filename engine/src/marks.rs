//! The instructions that a symbol or an address stands for, as a run binds indirect functions.

use alloc::collections::{BTreeMap, BTreeSet};

use crate::registers::{RAX, RSP, Registers};

/// What is known of an indirect function, whose resolver returns the code that calls go to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resolver {
    NotRun,
    ReturningTo(u64),
    Chose(u64),
}

/// Where to set breakpoints in order to count the runs of some instructions.
#[derive(Default)]
pub struct Marks {
    entries: BTreeSet<u64>,
    resolvers: BTreeMap<u64, Resolver>,
}

impl Marks {
    /// Takes the addresses that are mapped now, each with whether it is a resolver's.
    pub fn replace(&mut self, found: impl IntoIterator<Item = (u64, bool)>) {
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
    pub fn is_entry(&self, address: u64) -> bool {
        self.entries.contains(&address)
    }

    /// Whether an indirect function has yet to be bound.
    pub fn has_unbound(&self) -> bool {
        self.resolvers.values().any(|resolver| !matches!(resolver, Resolver::Chose(_)))
    }

    /// Where the guest must stop.
    pub fn stops(&self) -> impl Iterator<Item = u64> {
        let waits = self.resolvers.iter().filter_map(|(&address, resolver)| match *resolver {
            Resolver::NotRun => Some(address),
            Resolver::ReturningTo(caller) => Some(caller),
            Resolver::Chose(_) => None,
        });
        self.entries.iter().copied().chain(waits)
    }

    /// Takes note of a stop, and returns whether [`Self::stops`] has changed. `read` gives a word of
    /// the guest's memory.
    pub fn follow(&mut self, registers: &Registers, mut read: impl FnMut(u64) -> u64) -> bool {
        let mut has_changed = false;
        for (&address, resolver) in &mut self.resolvers {
            *resolver = match *resolver {
                Resolver::NotRun if address == registers.rip => {
                    Resolver::ReturningTo(read(registers.general[RSP]))
                }
                Resolver::ReturningTo(caller) if caller == registers.rip => {
                    self.entries.insert(registers.general[RAX]);
                    Resolver::Chose(registers.general[RAX])
                }
                _ => continue,
            };
            has_changed = true;
        }
        has_changed
    }
}
