//! Turns the calls of allocators and the kernel into the entries of a ledger.
//!
//! Only the outermost call counts. What an allocator does inside it, or by itself, is its own affair.

use std::ops::Range;

use pinball_format::event::PAGE;
use pinball_replayer::tool::{Guest, Probe, Syscall, Transfer, Wants};
use rustc_hash::FxHashMap;
use syscalls::x86_64::Sysno;

use super::leaks::Landmarks;
use super::ledger::{Allocation, Ledger};
use crate::allocators::{self, Role};
use crate::profile::places::{Place, Places};
use crate::profile::stacks::Stacks;
use crate::profile::view::{Scope, View};

/// `MAP_FIXED | MAP_ANONYMOUS`, with which the loader maps a library's zeroed variables.
const FIXED_ZEROS: u64 = 0x30;
const READ_ONLY: u64 = 1;

/// A call of an allocator that is in progress.
struct Request {
    probe: Probe,
    site: Option<usize>,
    /// The block that it resizes, which another thread may be given before it returns.
    old: Option<Allocation>,
}

pub struct Tracker {
    pub ledger: Ledger,
    pub landmarks: Landmarks,
    /// The allocator and the stack of each site.
    pub origins: Vec<(String, Vec<Place>)>,
    functions: Vec<(String, Role)>,
    thread: Option<u32>,
    /// A key is a number for the allocator, and then the stack. An allocator's own sites are `None`.
    sites: FxHashMap<Vec<Place>, Option<usize>>,
    key: Vec<Place>,
    requests: FxHashMap<u32, Request>,
    /// The program's break, once a call has shown it.
    data_end: Option<u64>,
}

fn pages(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX)
}

/// Whether the first caller outside the C library is an allocator's own code.
fn is_allocators(places: &Places, stack: &[Place]) -> bool {
    let mut callers = stack.iter().map(|&place| places.function(place));
    let caller = callers.find(|it| !it.image.starts_with("libc.so"));
    caller.is_some_and(|it| allocators::is_library(&it.image) || allocators::is_internal(&it.name))
}

impl Tracker {
    pub fn new(scope: Scope) -> Self {
        Self {
            ledger: Ledger::new(scope.start..scope.end),
            landmarks: Landmarks::default(),
            origins: Vec::new(),
            functions: allocators::functions(),
            thread: scope.thread,
            sites: Default::default(),
            key: Vec::new(),
            requests: Default::default(),
            data_end: None,
        }
    }

    /// The site of a function, or of a system call, whose number follows the functions'.
    fn site(
        &mut self,
        kind: usize,
        stack: impl Iterator<Item = Place>,
        places: &Places,
    ) -> Option<usize> {
        self.key.clear();
        self.key.extend([kind as Place].into_iter().chain(stack));
        self.sites.get(&self.key).copied().unwrap_or_else(|| {
            let name = match kind.checked_sub(self.functions.len()).and_then(Sysno::new) {
                Some(call) => call.name(),
                None => &self.functions[kind].0,
            };
            // mimalloc's `mi_strdup` and the like allocate for their caller.
            let is_public = |it: &&Place| places.function(**it).name.ends_with("dup");
            let stack = &self.key[1..];
            let is_own = is_allocators(places, stack) && stack.first().filter(is_public).is_none();
            let site = (!is_own).then_some(self.origins.len());
            self.origins.extend(site.map(|_| (name.into(), stack.into())));
            self.sites.insert(self.key.clone(), site);
            site
        })
    }

    fn reported(&self, site: Option<usize>, thread: u32) -> Option<usize> {
        site.filter(|_| self.thread.is_none_or(|wanted| wanted == thread))
    }

    fn unmap(&mut self, range: Range<u64>) -> bool {
        if range.is_empty() {
            return false;
        }
        self.landmarks.arenas.remove(range.clone());
        self.landmarks.dead.remove(range.clone());
        self.landmarks.sealed.remove(range.clone());
        self.ledger.unmap(range)
    }

    fn map(&mut self, (call, place): (&Syscall, Place), start: u64, size: u64, stacks: &Stacks) {
        let (places, range) = (&stacks.places, start..start.saturating_add(size));
        let is_wrapper = |&place: &Place| {
            let name = places.function(place).name.trim_start_matches('_').trim_end_matches("64");
            ["mmap", "mremap", "brk", "sbrk"].contains(&name)
        };
        if range.is_empty() {
            return;
        } else if self.requests.contains_key(&call.thread) {
            return self.landmarks.arenas.insert(range);
        } else if places.function(place).image.starts_with("ld-linux") {
            let is_zeroed = call.arguments[3] & FIXED_ZEROS == FIXED_ZEROS;
            return self.landmarks.zeroed.extend(is_zeroed.then_some(range));
        }
        let stack = stacks.trace(call.thread, Some(place)).skip_while(is_wrapper);
        match self.site(self.functions.len() + call.number as usize, stack, places) {
            None => self.landmarks.arenas.insert(range),
            site => {
                let site = self.reported(site, call.thread);
                self.ledger.allocate(start, Allocation { site, size, is_mapping: true });
            }
        }
    }
}

impl View for Tracker {
    fn wants(&self, wants: Wants) -> Wants {
        self.functions.iter().fold(wants, |wants, (name, role)| {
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
        let role = self.functions[probe.function].1;
        let old = role.old_block().and_then(|block| self.ledger.free(probe.arguments[block]));
        let site = match role {
            Role::Frees => None,
            _ => self.site(probe.function, stacks.trace(probe.thread, None), &stacks.places),
        };
        let site = self.reported(site, probe.thread);
        self.requests.insert(probe.thread, Request { probe: *probe, site, old });
    }

    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {
        let is_outermost =
            self.requests.get(&probe.thread).is_some_and(|it| it.probe.count == probe.count);
        let request = is_outermost.then(|| self.requests.remove(&probe.thread)).flatten();
        let Some(Request { site, old, .. }) = request else { return };
        let (role, arguments) = (self.functions[probe.function].1, probe.arguments);
        let product = |first: usize| arguments[first].saturating_mul(arguments[first + 1]);
        let (address, size) = match role {
            Role::Allocates(size) | Role::Resizes(_, size) => (result, arguments[size]),
            Role::AllocatesArray(first) | Role::ResizesArray(_, first) => (result, product(first)),
            Role::AllocatesThroughPointer if result as u32 == 0 => {
                let mut pointer = [0; 8];
                guest.read(arguments[0], &mut pointer);
                (u64::from_le_bytes(pointer), arguments[2])
            }
            Role::ResizesInPlace if result >= arguments[1] => (arguments[0], arguments[1]),
            Role::ResizesInPlace => (0, result),
            Role::AllocatesThroughPointer | Role::Frees => (0, 0),
        };
        if address != 0 {
            self.ledger.allocate(address, Allocation { site, size, is_mapping: false });
        } else if let Some((old, block)) = old.zip(role.old_block()).filter(|_| size != 0) {
            self.ledger.hold(arguments[block], old);
        }
        self.ledger.note(probe.count);
    }

    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks, _: &Guest) {
        let [first, second, third, ..] = call.arguments;
        let result = call.result.map(|result| u64::try_from(result).ok());
        match (Sysno::new(call.number as usize), result) {
            (Some(Sysno::mmap), Some(Some(address))) => {
                self.unmap(pages(address, second));
                self.map((call, place), address, second, stacks);
            }
            (Some(Sysno::munmap), Some(Some(0))) => _ = self.unmap(pages(first, second)),
            (Some(Sysno::mprotect), Some(Some(0))) if third == READ_ONLY && second > 0 => {
                return self.landmarks.sealed.insert(pages(first, second));
            }
            (Some(Sysno::mremap), Some(Some(address))) => {
                let was_known =
                    self.landmarks.arenas.contains(&first) | self.unmap(pages(first, second));
                self.unmap(pages(address, third));
                self.map((call, place), address, if was_known { third } else { 0 }, stacks);
            }
            (Some(Sysno::brk), Some(Some(end))) => {
                let old = self.data_end.replace(end).unwrap_or(end);
                self.unmap(end..old);
                self.map((call, place), old, end.saturating_sub(old), stacks);
            }
            (Some(Sysno::exit), None) => {
                let pointer = stacks.innermost_slot(call.thread).unwrap_or(0);
                let start = self.ledger.mapping_at(pointer).filter(|&start| start < pointer);
                self.landmarks.dead.extend(start.map(|start| start..pointer));
            }
            (Some(Sysno::execve | Sysno::execveat), None) => {
                self.ledger.clear();
                (self.requests, self.landmarks, self.data_end) = Default::default();
            }
            _ => return,
        }
        self.ledger.note(call.count);
    }
}
