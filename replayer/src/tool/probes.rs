//! Where the probed functions lie, and which runs of them have yet to return.
//!
//! The names are looked up again whenever code is mapped, and the sandbox is told before it runs on.

use std::collections::{BTreeMap, BTreeSet};

use pinball_format::event::Registers;
use pinball_guest::GuestAddr;
use pinball_guest::registers::{R8, R9, RAX, RCX, RDI, RDX, RIP, RSI, RSP};

use super::Probe;
use crate::{Error, Session, Symbols};

const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, R8, R9];

/// A return at which the replay stops.
struct Awaited {
    probe: Probe,
    caller: u64,
    /// The indirect function's resolver that returns there, if it is not the function itself.
    resolver: Option<u64>,
}

#[derive(Default)]
pub struct Probes {
    /// Each name, and whether the replay stops there.
    functions: Vec<(String, bool)>,
    /// Of several names for one address, the first has it.
    entries: BTreeMap<u64, usize>,
    /// Those of them that lie inside a caller.
    inlined: BTreeSet<u64>,
    /// The function of each resolver, and the address that it chose.
    resolvers: BTreeMap<u64, (usize, Option<u64>)>,
    awaited: Vec<Awaited>,
    /// Breakpoints stay where returns have been awaited: each change costs a translation.
    callers: BTreeSet<u64>,
    is_stale: bool,
}

fn probe(function: usize, thread: u32, count: u64, registers: &Registers) -> Probe {
    let arguments = ARGUMENTS.map(|register| registers.0[register]);
    Probe { function, thread, count, arguments, slot: registers.0[RSP], is_inlined: false }
}

impl Probes {
    pub fn new(functions: Vec<(String, bool)>) -> Self {
        Self { functions, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    /// Finds the names in what is mapped now.
    pub fn look_up(&mut self, symbols: &Symbols) {
        let known = std::mem::take(&mut self.resolvers);
        (self.entries, self.inlined) = Default::default();
        for (function, (name, _)) in self.functions.iter().enumerate().rev() {
            for entry in symbols.find(name) {
                let mut address = Some(entry.address);
                if entry.is_resolver {
                    address = known.get(&entry.address).and_then(|&(_, chosen)| chosen);
                    self.resolvers.insert(entry.address, (function, address));
                }
                self.inlined.extend(address.filter(|_| entry.is_inlined));
                self.entries.extend(address.map(|address| (address, function)));
            }
        }
        self.callers = self.awaited.iter().map(|it| it.caller).collect();
        self.is_stale = true;
    }

    /// Tells the sandbox of any change.
    pub fn arm(&mut self, session: &mut Session) -> Result<(), Error> {
        if !std::mem::take(&mut self.is_stale) {
            return Ok(());
        }
        let (mut stops, probes): (Vec<u64>, Vec<u64>) =
            self.entries.keys().partition(|address| self.functions[self.entries[address]].1);
        stops.extend(self.resolvers.keys().chain(&self.callers));
        session.set_breakpoints(stops.into_iter().map(GuestAddr).collect(), 0)?;
        session.set_probes(probes.into_iter().map(GuestAddr).collect())
    }

    /// The run that begins with these registers, if a probed function lies there.
    pub fn entered(&self, thread: u32, count: u64, registers: &Registers) -> Option<Probe> {
        let (&function, is_inlined) =
            (self.entries.get(&registers.0[RIP])?, self.inlined.contains(&registers.0[RIP]));
        Some(Probe { is_inlined, ..probe(function, thread, count, registers) })
    }

    pub fn stops_at(&self, probe: &Probe) -> bool {
        self.functions[probe.function].1
    }

    /// At a breakpoint: the runs of stopping functions that have just returned, innermost first.
    pub fn returned(&mut self, thread: u32, registers: &Registers) -> Vec<Probe> {
        let (rip, slot) = (registers.0[RIP], registers.0[RSP].wrapping_sub(8));
        let is_back =
            |it: &mut Awaited| (it.caller, it.probe.thread, it.probe.slot) == (rip, thread, slot);
        let mut returned = Vec::new();
        for Awaited { probe, resolver, .. } in self.awaited.extract_if(.., is_back) {
            if let Some(resolver) = resolver {
                self.resolvers.insert(resolver, (probe.function, Some(registers.0[RAX])));
                self.entries.entry(registers.0[RAX]).or_insert(probe.function);
                self.is_stale = true;
            } else {
                returned.insert(0, probe);
            }
        }
        returned
    }

    /// At a breakpoint: awaits the return of a stopping function or a resolver that begins here.
    pub fn await_return(
        &mut self,
        session: &mut Session,
        (thread, count): (u32, u64),
        registers: &Registers,
    ) -> Result<(), Error> {
        let rip = registers.0[RIP];
        let (probe, resolver) = match self.resolvers.get(&rip) {
            Some(&(function, _)) => (Some(probe(function, thread, count, registers)), Some(rip)),
            None => (self.entered(thread, count, registers).filter(|it| self.stops_at(it)), None),
        };
        let Some(probe) = probe.filter(|it| !it.is_inlined) else { return Ok(()) };
        let mut caller = [0; 8];
        session.read_memory(GuestAddr(probe.slot), &mut caller)?;
        let caller = u64::from_le_bytes(caller);
        // An earlier run with this very slot has been unwound.
        let key = |it: &Probe| (it.thread, it.slot, it.function);
        self.awaited.retain(|it| key(&it.probe) != key(&probe));
        self.awaited.push(Awaited { probe, caller, resolver });
        self.is_stale |= self.callers.insert(caller);
        Ok(())
    }
}
