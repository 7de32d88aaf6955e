//! Each thread's call stack, followed through calls, returns, jumps and signals.
//!
//! A frame's *slot* is the stack address that holds its return address. The frame ends when a `ret`
//! reads that slot, when another call overwrites it, or when a jump lands inside one of its callers.
//! So tail calls, `longjmp` and exceptions need no unwinder.

use pinball_replayer::tool::{Guest, Syscall, Transfer};
use rustc_hash::FxHashMap;

use super::call_tree::CallTree;
use super::places::{Place, Places, Spot};
use super::recent::{Call, Link, Recent};

/// The slot of a frame that no call made.
const NO_SLOT: u64 = u64::MAX;
const NOWHERE: Place = Place::MAX;
const SIGRETURN: u64 = 15;
const EXECS: [u64; 2] = [59, 322];
const EXIT: u64 = 60;
/// Reports show this many callers.
const MOST_CALLERS: usize = 24;

#[derive(Clone, Copy)]
struct Frame {
    link: Link,
    slot: u64,
    /// Its thread's instructions when it began.
    start: u64,
    is_handler: bool,
}

/// All calls from one place to one function.
#[derive(Clone, Copy)]
pub struct Edge {
    pub site: Place,
    pub function: u32,
    pub calls: u64,
    pub instructions: u64,
}

#[derive(Default)]
struct Thread {
    frames: Vec<Frame>,
    instructions: u64,
    /// Its next jump is to a signal's handler.
    is_signalled: bool,
}

#[derive(Default)]
pub struct Stacks {
    pub places: Places,
    pub tree: CallTree,
    pub edges: Vec<Edge>,
    edge_numbers: FxHashMap<(Place, u32), u32>,
    /// The node and the edge for a call from a node and a place to a function.
    links: FxHashMap<(u32, Place, u32), (u32, u32)>,
    /// A cache of that for recent calls, keyed by their addresses.
    recent: Recent,
    current: Thread,
    number: u32,
    waiting: FxHashMap<u32, Thread>,
    /// The count up to which instructions have been given to a stack.
    count: u64,
}

impl Stacks {
    /// A thread's callers, after the place `first` if there is one, without the linker's stubs.
    pub fn trace(&self, thread: u32, first: Option<Place>) -> impl Iterator<Item = Place> {
        let thread = self.waiting.get(&thread).unwrap_or(&self.current);
        let sites = thread.frames.iter().rev().map(|frame| frame.link.site);
        let is_shown = |&place: &Place| {
            place != NOWHERE && !self.places.is_linkage[self.places.function_of(place)]
        };
        first.into_iter().chain(sites).filter(is_shown).take(MOST_CALLERS)
    }

    /// Ends every frame at the last count, so that unfinished calls' instructions are counted.
    pub fn finish(&mut self, count: u64) {
        self.run_to(count);
        self.unwind_to(0);
        for thread in std::mem::take(&mut self.waiting).into_values() {
            self.current = thread;
            self.unwind_to(0);
        }
    }

    #[inline]
    pub fn call(&mut self, call: &Transfer, guest: &Guest) {
        self.run_to(call.count);
        self.unwind_through(call.slot);
        let key = (self.top_node(), call.from, call.to);
        let link = self.recent.get(key).unwrap_or_else(|| self.link_call(key, guest));
        self.enter(link, call.slot, true);
    }

    #[inline(never)]
    fn link_call(&mut self, key @ (parent, from, to): Call, guest: &Guest) -> Link {
        let (site, callee) = (self.places.at(from, guest), self.places.at(to, guest));
        let link = self.link(parent, site.place, callee.function);
        self.recent.put(key, link);
        link
    }

    pub fn forget_addresses(&mut self) {
        self.places.forget_addresses();
        self.recent.forget();
    }

    #[inline]
    pub fn ret(&mut self, ret: &Transfer, guest: &Guest) {
        self.run_to(ret.count);
        if !self.unwind_through(ret.slot) {
            let frames = &self.current.frames;
            match frames.iter().rposition(|it| it.slot != NO_SLOT || it.is_handler) {
                // A region begins inside calls that it has not seen, and returns to their callers.
                None => self.unwind_to(0),
                // The code that makes `rt_sigreturn` takes the handler's place.
                Some(depth) if frames[depth].is_handler => {
                    let (site, restorer) = (frames[depth].link.site, self.places.at(ret.to, guest));
                    self.unwind_to(depth);
                    return self.push_handler(restorer, site);
                }
                Some(_) => {}
            }
        }
        self.arrive(ret, guest);
    }

    #[inline]
    pub fn jump(&mut self, jump: &Transfer, guest: &Guest) {
        self.run_to(jump.count);
        if std::mem::take(&mut self.current.is_signalled) {
            let (site, handler) =
                (self.places.at(jump.from, guest), self.places.at(jump.to, guest));
            self.push_handler(handler, site.place);
        } else {
            self.arrive(jump, guest);
        }
    }

    pub fn syscall(&mut self, call: &Syscall) {
        self.run_to(call.count + 1);
        let depth = match (call.number, call.result) {
            (SIGRETURN, _) => self.current.frames.iter().rposition(|frame| frame.is_handler),
            (number, None) if number == EXIT || EXECS.contains(&number) => Some(0),
            _ => None,
        };
        depth.into_iter().for_each(|depth| self.unwind_to(depth));
    }

    pub fn signal(&mut self) {
        self.current.is_signalled = true;
    }

    pub fn switch(&mut self, thread: u32, count: u64) {
        self.run_to(count);
        let left = std::mem::take(&mut self.current);
        if !left.frames.is_empty() {
            self.waiting.insert(self.number, left);
        }
        (self.number, self.current) = (thread, self.waiting.remove(&thread).unwrap_or_default());
    }

    /// Adds the instructions up to `count` to the current stack.
    #[inline]
    fn run_to(&mut self, count: u64) {
        let ran = count.saturating_sub(std::mem::replace(&mut self.count, count));
        if let Some(top) = self.current.frames.last() {
            self.tree.add(top.link.node as usize, ran);
            self.current.instructions += ran;
        }
    }

    #[inline]
    fn unwind_to(&mut self, depth: usize) {
        let Thread { frames, instructions, .. } = &mut self.current;
        while frames.len() > depth
            && let Some(frame) = frames.pop()
        {
            self.edges[frame.link.edge as usize].instructions += *instructions - frame.start;
        }
    }

    /// Ends the frames that lie at or below a slot, and says whether there were any.
    #[inline]
    fn unwind_through(&mut self, slot: u64) -> bool {
        let frames = &self.current.frames;
        let depth = frames.iter().rposition(|it| it.slot > slot).map_or(0, |last| last + 1);
        let has_any = depth < frames.len();
        self.unwind_to(depth);
        has_any
    }

    #[inline]
    fn top_node(&self) -> u32 {
        self.current.frames.last().map_or(CallTree::ROOT as u32, |top| top.link.node)
    }

    fn push(&mut self, function: u32, site: Place, slot: u64, is_call: bool) {
        let link = self.link(self.top_node(), site, function);
        self.enter(link, slot, is_call);
    }

    #[inline(always)]
    fn enter(&mut self, link: Link, slot: u64, is_call: bool) {
        self.edges[link.edge as usize].calls += u64::from(is_call);
        let (start, is_handler) = (self.current.instructions, false);
        self.current.frames.push(Frame { link, slot, start, is_handler });
    }

    #[inline]
    fn link(&mut self, parent: u32, site: Place, function: u32) -> Link {
        let &mut (node, edge) = self.links.entry((parent, site, function)).or_insert_with(|| {
            let edge = self.edge_numbers.entry((site, function)).or_insert_with(|| {
                self.edges.push(Edge { site, function, calls: 0, instructions: 0 });
                self.edges.len() as u32 - 1
            });
            (self.tree.callee(parent as usize, function as usize) as u32, *edge)
        });
        Link { function, site, node, edge }
    }

    /// A handler may run on another stack, whose slots say nothing about this one's.
    #[cold]
    fn push_handler(&mut self, handler: Spot, site: Place) {
        self.push(handler.function, site, NO_SLOT, true);
        self.current.frames.last_mut().into_iter().for_each(|top| top.is_handler = true);
    }

    #[inline(always)]
    fn arrive(&mut self, transfer: &Transfer, guest: &Guest) {
        let to = self.places.at(transfer.to, guest);
        if self.current.frames.last().is_none_or(|top| top.link.function != to.function) {
            self.change_function(transfer.from, to, guest);
        }
    }

    /// Control has passed to another function with no call.
    fn change_function(&mut self, from: u64, Spot { function, is_entry, .. }: Spot, guest: &Guest) {
        let frames = &self.current.frames;
        let Some(&top) = frames.last() else {
            return self.push(function, NOWHERE, NO_SLOT, is_entry);
        };
        let within_reach = |it: &(usize, &Frame)| !is_entry || it.1.slot == top.slot;
        let mut reachable = frames.iter().enumerate().rev().take_while(within_reach);
        let found = reachable.find(|(_, it)| it.link.function == function);
        let (depth, site) = match found {
            Some((depth, _)) if !is_entry => return self.unwind_to(depth + 1),
            // A cycle of tail calls must not deepen the stack for ever.
            Some((depth, first)) => (depth, first.link.site),
            None if self.places.is_linkage[top.link.function as usize] => {
                if self.places.binders.contains(&top.link.function) {
                    self.places.is_linkage[function as usize] = true;
                }
                (frames.len() - 1, top.link.site)
            }
            None => (frames.len(), self.places.at(from, guest).place),
        };
        self.unwind_to(depth);
        self.push(function, site, top.slot, is_entry);
    }
}
