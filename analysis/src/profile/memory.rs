//! Allocations, their peak and their leaks, by call stack.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use pinball_format::event::PAGE;
use pinball_replayer::tool::{Guest, Probe, Syscall, Transfer, Wants};
use pinball_replayer::{Error, Session};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::places::{Caller, Place};
use super::stacks::Stacks;
use super::view::{View, follow};

/// What an allocator's function does with its arguments.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The size is this argument.
    Allocates(usize),
    AllocatesArray,
    /// As `posix_memalign`.
    AllocatesThroughPointer,
    Resizes,
    ResizesArray,
    Frees,
}

const ALLOCATORS: &[(&str, Role)] = &[
    ("malloc", Role::Allocates(0)),
    ("calloc", Role::AllocatesArray),
    ("realloc", Role::Resizes),
    ("reallocarray", Role::ResizesArray),
    ("aligned_alloc", Role::Allocates(1)),
    ("memalign", Role::Allocates(1)),
    ("posix_memalign", Role::AllocatesThroughPointer),
    ("valloc", Role::Allocates(0)),
    ("pvalloc", Role::Allocates(0)),
    ("operator new", Role::Allocates(0)),
    ("operator new[]", Role::Allocates(0)),
    ("free", Role::Frees),
    ("operator delete", Role::Frees),
    ("operator delete[]", Role::Frees),
];

const MMAP: u64 = 9;
const MUNMAP: u64 = 11;
const MREMAP: u64 = 25;
const EXECS: [u64; 2] = [59, 322];

#[derive(Default, Serialize)]
pub struct Memory {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub peak_bytes: u64,
    /// Still allocated at the end, whether or not anything points to it.
    pub leaked_bytes: u64,
    /// Sorted by peak, the largest first.
    pub sites: Vec<Site>,
}

/// The allocations of one call stack.
#[derive(Default, Serialize)]
pub struct Site {
    pub allocator: &'static str,
    pub allocations: u64,
    pub allocated_bytes: u64,
    /// The most that this site held at one time.
    pub peak_bytes: u64,
    pub leaked_bytes: u64,
    pub leaked_blocks: u64,
    /// The call stack, starting at the allocator's caller.
    pub stack: Vec<Caller>,
}

#[derive(Clone, Copy)]
struct Allocation {
    site: usize,
    size: u64,
}

/// A call of an allocator that is in progress. Allocators that it calls in turn are not counted.
struct Request {
    probe: Probe,
    site: Option<usize>,
    /// The block that it resizes, which another thread may be given before it returns.
    old: Option<Allocation>,
}

#[derive(Default)]
struct Ledger {
    report: Memory,
    site_numbers: FxHashMap<Vec<Place>, usize>,
    key: Vec<Place>,
    blocks: FxHashMap<u64, Allocation>,
    mappings: BTreeMap<u64, Allocation>,
    requests: FxHashMap<u32, Request>,
}

/// Replays to the end. `progress` is told each count that is reached.
pub fn memory(session: &mut Session, progress: &mut dyn FnMut(u64)) -> Result<Memory, Error> {
    let mut ledger = Ledger::default();
    let (stacks, _) = follow(session, &mut ledger, progress)?;
    let mut report = ledger.report;
    for (key, site) in ledger.site_numbers {
        report.sites[site].stack = stacks.places.callers(&key[1..]);
    }
    report.sites.retain(|site| site.allocations > 0);
    report.sites.sort_by_key(|site| Reverse(site.peak_bytes));
    Ok(report)
}

impl Memory {
    fn allocate(&mut self, allocation @ Allocation { site, size }: Allocation) -> Allocation {
        let site = &mut self.sites[site];
        (site.allocations, self.allocations) = (site.allocations + 1, self.allocations + 1);
        site.allocated_bytes = site.allocated_bytes.saturating_add(size);
        self.allocated_bytes = self.allocated_bytes.saturating_add(size);
        self.hold(allocation)
    }

    fn hold(&mut self, allocation @ Allocation { site, size }: Allocation) -> Allocation {
        let site = &mut self.sites[site];
        site.leaked_blocks += 1;
        site.leaked_bytes = site.leaked_bytes.wrapping_add(size);
        self.leaked_bytes = self.leaked_bytes.wrapping_add(size);
        site.peak_bytes = site.peak_bytes.max(site.leaked_bytes);
        self.peak_bytes = self.peak_bytes.max(self.leaked_bytes);
        allocation
    }

    fn release(&mut self, Allocation { site, size }: Allocation) {
        let site = &mut self.sites[site];
        site.leaked_blocks -= 1;
        site.leaked_bytes = site.leaked_bytes.wrapping_sub(size);
        self.leaked_bytes = self.leaked_bytes.wrapping_sub(size);
    }
}

impl Ledger {
    /// `kind` is a number for the allocator.
    fn site(
        &mut self,
        (kind, allocator): (usize, &'static str),
        stack: impl Iterator<Item = Place>,
    ) -> usize {
        self.key.clear();
        self.key.extend([kind as Place].into_iter().chain(stack));
        self.site_numbers.get(&self.key).copied().unwrap_or_else(|| {
            self.site_numbers.insert(self.key.clone(), self.report.sites.len());
            self.report.sites.push(Site { allocator, ..Site::default() });
            self.report.sites.len() - 1
        })
    }

    fn keep(&mut self, address: u64, allocation: Allocation) {
        // An earlier block at this address must have been freed by a function without a probe.
        self.blocks.insert(address, allocation).into_iter().for_each(|it| self.report.release(it));
    }

    /// Says whether anything was mapped there.
    fn unmap(&mut self, start: u64, length: u64) -> bool {
        let end = start.saturating_add(length).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        let before = self.mappings.range(..end).rev();
        let hit = before.take_while(|(at, it)| at.saturating_add(it.size) > start);
        let hit: Vec<_> = hit.map(|(&at, &it)| (at, it)).collect();
        for &(at, mapping) in &hit {
            self.mappings.remove(&at);
            self.report.release(mapping);
            let rests: [Range<u64>; 2] = [at..start, end..at.saturating_add(mapping.size)];
            for rest in rests.into_iter().filter(|rest| !rest.is_empty()) {
                let held = self.report.hold(Allocation { size: rest.end - rest.start, ..mapping });
                self.mappings.insert(rest.start, held);
            }
        }
        !hit.is_empty()
    }

    fn map(&mut self, (call, place): (&Syscall, Place), address: u64, size: u64, stacks: &Stacks) {
        let name = if call.number == MMAP { "mmap" } else { "mremap" };
        let is_wrapper = |&place: &Place| {
            let function = &stacks.places.functions[stacks.places.function_of(place)];
            function.name.trim_start_matches('_').trim_end_matches("64") == name
        };
        let stack = stacks.trace(call.thread, Some(place)).skip_while(is_wrapper);
        let site = self.site((ALLOCATORS.len() + call.number as usize, name), stack);
        self.mappings.insert(address, self.report.allocate(Allocation { site, size }));
    }
}

/// The libraries that the dynamic loader maps are not the program's allocations.
fn is_loader(stacks: &Stacks, place: Place) -> bool {
    stacks.places.functions[stacks.places.function_of(place)].image.starts_with("ld-linux")
}

impl View for Ledger {
    fn wants(&self, wants: Wants) -> Wants {
        ALLOCATORS.iter().fold(wants, |wants, &(name, role)| {
            // A method called `free` is no allocator.
            let name = &format!("::{name}");
            match role {
                Role::AllocatesThroughPointer => wants.stops(name),
                _ => wants.probes(name),
            }
        })
    }

    /// A call from an outer frame shows that an exception has unwound the allocator's call.
    #[inline]
    fn call(&mut self, call: &Transfer) {
        if self.requests.get(&call.thread).is_some_and(|it| call.slot >= it.probe.slot) {
            self.requests.remove(&call.thread);
        }
    }

    fn enter(&mut self, probe: &Probe, stacks: &Stacks) {
        if self.requests.contains_key(&probe.thread) {
            return;
        }
        let (name, role) = ALLOCATORS[probe.function];
        let gives_back = matches!(role, Role::Frees | Role::Resizes | Role::ResizesArray);
        let old = gives_back.then(|| self.blocks.remove(&probe.arguments[0])).flatten();
        old.into_iter().for_each(|old| self.report.release(old));
        let stack = stacks.trace(probe.thread, None);
        let site = (role != Role::Frees).then(|| self.site((probe.function, name), stack));
        self.requests.insert(probe.thread, Request { probe: *probe, site, old });
    }

    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {
        let is_outermost =
            self.requests.get(&probe.thread).is_some_and(|it| it.probe.count == probe.count);
        let request = is_outermost.then(|| self.requests.remove(&probe.thread)).flatten();
        let Some(Request { site: Some(site), old, .. }) = request else { return };
        let [first, second, third, ..] = probe.arguments;
        let (address, size) = match ALLOCATORS[probe.function].1 {
            Role::Allocates(argument) => (result, probe.arguments[argument]),
            Role::AllocatesArray => (result, first.saturating_mul(second)),
            Role::AllocatesThroughPointer if result as u32 == 0 => {
                let mut pointer = [0; 8];
                guest.read(first, &mut pointer);
                (u64::from_le_bytes(pointer), third)
            }
            Role::Resizes => (result, second),
            Role::ResizesArray => (result, second.saturating_mul(third)),
            Role::AllocatesThroughPointer | Role::Frees => return,
        };
        if address != 0 {
            let allocation = self.report.allocate(Allocation { site, size });
            self.keep(address, allocation);
        } else if let Some(old) = old.filter(|_| size != 0) {
            let kept = self.report.hold(old);
            self.keep(first, kept);
        }
    }

    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks) {
        let [first, second, third, ..] = call.arguments;
        let is_own = || !self.requests.contains_key(&call.thread) && !is_loader(stacks, place);
        match (call.number, call.result) {
            (MMAP, Some(address @ 0..)) => {
                let is_own = is_own();
                self.unmap(address as u64, second);
                if is_own {
                    self.map((call, place), address as u64, second, stacks);
                }
            }
            (MUNMAP, Some(0)) => _ = self.unmap(first, second),
            (MREMAP, Some(address @ 0..)) => {
                let was_counted = self.unmap(first, second);
                self.unmap(address as u64, third);
                if was_counted {
                    self.map((call, place), address as u64, third, stacks);
                }
            }
            (number, None) if EXECS.contains(&number) => {
                self.unmap(0, u64::MAX);
                self.blocks.drain().for_each(|(_, block)| self.report.release(block));
                self.requests.clear();
            }
            _ => {}
        }
    }
}
