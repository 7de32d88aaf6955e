//! Each thread's call stack, followed through calls, returns, jumps and signals.
//!
//! A frame ends when a `ret` reads its slot, when another call overwrites that, or when a jump lands
//! inside one of its callers. So tail calls, `longjmp` and exceptions need no unwinder. A transfer
//! whose stack pointer fits none of the frames has switched to a coroutine: the frames are then
//! *suspended*, until another transfer fits them.

use std::collections::BTreeMap;

use pinball_replayer::tool::{Guest, Syscall, Transfer};
use rustc_hash::FxHashMap;

use super::call_tree::CallTree;
use super::frames::{Frame, Frames, NO_SLOT};
use super::places::{Place, Places, Spot};
use super::recent::{Call, Link, Recent};

const NOWHERE: Place = Place::MAX;
const SIGRETURN: u64 = 15;
const EXECS: [u64; 2] = [59, 322];
const EXIT: u64 = 60;
/// Reports show this many callers.
const MOST_CALLERS: usize = 24;
/// How many suspended stacks below a stack pointer are tried. Some may be of finished coroutines.
const MOST_CANDIDATES: usize = 4;
/// Inlined calls can multiply the stacks of a recursion, so a larger tree gets no more of them.
const MOST_NODES_WITH_INLINING: usize = 1 << 20;

/// All calls from one place to one function.
#[derive(Clone, Copy)]
pub struct Edge {
    pub site: Place,
    pub function: u32,
    pub calls: u64,
    pub instructions: u64,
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
    current: Frames,
    thread: u32,
    /// The current thread's next jump is to a signal's handler.
    is_signalled: bool,
    waiting: FxHashMap<u32, (Frames, bool)>,
    /// By their innermost slots. Any thread may resume them.
    suspended: BTreeMap<u64, Frames>,
    /// The one thread whose instructions and calls count, and whether another is running.
    counted_thread: Option<u32>,
    is_uncounted: bool,
    /// The count up to which instructions have been given to a stack.
    count: u64,
}

impl Stacks {
    pub fn new(counted_thread: Option<u32>) -> Self {
        Self { counted_thread, ..Self::default() }
    }

    /// Gives a thread the frames that an unwinder has found, before any thread runs.
    pub fn seed(&mut self, thread: u32, unwound: &[pinball_replayer::Frame], guest: &Guest) {
        for (depth, frame) in unwound.iter().enumerate().rev() {
            let (site, slot) = unwound.get(depth + 1).map_or((NOWHERE, NO_SLOT), |caller| {
                (self.places.site(caller.address(), guest), caller.stack_pointer().wrapping_sub(8))
            });
            let function = self.places.at(frame.address(), guest).function;
            self.push(function, site, slot, false);
        }
        self.waiting.insert(thread, (std::mem::take(&mut self.current), false));
    }

    fn frames(&self, thread: u32) -> &[Frame] {
        match self.waiting.get(&thread) {
            Some((frames, _)) => &frames.all,
            None if thread == self.thread => &self.current.all,
            None => &[],
        }
    }

    /// The function that a thread is in.
    pub fn innermost(&self, thread: u32) -> Option<usize> {
        self.frames(thread).last().map(|top| top.link.function as usize)
    }

    /// About where a thread's stack pointer is.
    pub fn innermost_slot(&self, thread: u32) -> Option<u64> {
        self.frames(thread).last().map(|top| top.slot).filter(|&slot| slot != NO_SLOT)
    }

    /// Where each of a thread's frames was called, the innermost first, without the linker's stubs.
    pub fn sites(&self, thread: u32) -> impl DoubleEndedIterator<Item = Place> {
        let sites = self.frames(thread).iter().rev().map(|frame| frame.link.site);
        sites.filter(|&site| {
            site != NOWHERE && !self.places.is_linkage[self.places.function_of(site)]
        })
    }

    /// As many of those as reports show, after the place `first` if there is one.
    pub fn trace(&self, thread: u32, first: Option<Place>) -> impl Iterator<Item = Place> {
        first.into_iter().chain(self.sites(thread)).take(MOST_CALLERS)
    }

    /// Ends every frame, so that the instructions of unfinished calls are counted.
    pub fn finish(&mut self) {
        self.unwind_to(0);
        let waiting = std::mem::take(&mut self.waiting).into_values().map(|(frames, _)| frames);
        waiting.for_each(|frames| self.discard(frames));
        self.discard_suspended();
    }

    fn discard(&mut self, frames: Frames) {
        let kept = std::mem::replace(&mut self.current, frames);
        self.unwind_to(0);
        self.current = kept;
    }

    fn discard_suspended(&mut self) {
        std::mem::take(&mut self.suspended).into_values().for_each(|frames| self.discard(frames));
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
        let (site, callee) = (self.places.site(from, guest), self.places.at(to, guest));
        let link = self.link(parent, site, callee.function);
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
        if self.current.all.last().is_some_and(|top| top.slot == ret.slot) {
            self.unwind_through(ret.slot);
            // A call can be its function's last instruction, and then runs on into the next.
            self.arrive(ret.to.wrapping_sub(1), ret.to, guest);
        } else {
            self.return_without_call(ret, guest);
        }
    }

    #[cold]
    fn return_without_call(&mut self, ret: &Transfer, guest: &Guest) {
        let frames = &self.current.all;
        match frames.iter().rposition(|it| it.slot != NO_SLOT || it.is_handler) {
            // The code that makes `rt_sigreturn` takes the handler's place.
            Some(depth) if frames[depth].is_handler => {
                let (site, restorer) = (frames[depth].link.site, self.places.at(ret.to, guest));
                self.unwind_to(depth);
                return self.push_handler(restorer, site);
            }
            // The outermost function that is known returns to its caller.
            None => self.unwind_to(0),
            Some(_) => {}
        }
        self.land(ret, ret.slot.wrapping_add(8), guest);
    }

    #[inline]
    pub fn jump(&mut self, jump: &Transfer, guest: &Guest) {
        self.run_to(jump.count);
        if std::mem::take(&mut self.is_signalled) {
            let (site, handler) =
                (self.places.site(jump.from, guest), self.places.at(jump.to, guest));
            return self.push_handler(handler, site);
        }
        match jump.stack_pointer {
            Some(pointer) if self.current.innermost_slot() != Some(pointer) => {
                self.land(jump, pointer, guest);
            }
            _ => self.arrive(jump.from, jump.to, guest),
        }
    }

    /// Control arrives with a stack pointer that neither a return nor a tail call would give.
    #[inline(never)]
    fn land(&mut self, transfer: &Transfer, pointer: u64, guest: &Guest) {
        let Spot { function, is_entry } = self.places.at(transfer.to, guest);
        let below = self.suspended.range(..pointer).rev().take(MOST_CANDIDATES);
        let stacks =
            [(None, &self.current)].into_iter().chain(below.map(|(&at, it)| (Some(at), it)));
        let fitting = stacks.filter(|_| !is_entry).filter_map(|(suspended, frames)| {
            let (distance, depth) = frames.resumption(function, pointer)?;
            Some((distance, suspended, depth))
        });
        match fitting.min() {
            Some((_, suspended, depth)) => {
                if let Some(resumed) = suspended.and_then(|slot| self.suspended.remove(&slot)) {
                    self.switch_stack(resumed);
                }
                return self.unwind_to(depth + 1);
            }
            None if self.current.holds(pointer, is_entry) => {
                self.unwind_through(pointer.saturating_sub(1))
            }
            None => self.switch_stack(Frames::default()),
        }
        self.arrive(transfer.from, transfer.to, guest);
    }

    fn switch_stack(&mut self, to: Frames) {
        let left = std::mem::replace(&mut self.current, to);
        let finished = match left.innermost_slot() {
            Some(slot) => self.suspended.insert(slot, left),
            None => Some(left),
        };
        finished.into_iter().for_each(|frames| self.discard(frames));
    }

    pub fn syscall(&mut self, call: &Syscall) {
        self.run_to(call.count + 1);
        let depth = match (call.number, call.result) {
            (SIGRETURN, _) => self.current.all.iter().rposition(|frame| frame.is_handler),
            (EXIT, None) => Some(0),
            (number, None) if EXECS.contains(&number) => return self.finish(),
            _ => None,
        };
        depth.into_iter().for_each(|depth| self.unwind_to(depth));
    }

    pub fn signal(&mut self) {
        self.is_signalled = true;
    }

    pub fn switch(&mut self, thread: u32, count: u64) {
        self.run_to(count);
        let left = std::mem::take(&mut self.current);
        if !left.all.is_empty() {
            self.waiting.insert(self.thread, (left, self.is_signalled));
        }
        (self.current, self.is_signalled) = self.waiting.remove(&thread).unwrap_or_default();
        (self.thread, self.is_uncounted) =
            (thread, self.counted_thread.is_some_and(|it| it != thread));
    }

    /// Adds the instructions up to `count` to the current stack.
    #[inline]
    pub fn run_to(&mut self, count: u64) {
        let ran = count.saturating_sub(std::mem::replace(&mut self.count, count));
        if let Some(top) = self.current.all.last().filter(|_| !self.is_uncounted) {
            self.tree.add(top.link.node as usize, ran);
            self.current.instructions += ran;
        }
    }

    #[inline]
    fn unwind_to(&mut self, depth: usize) {
        let Frames { all, instructions } = &mut self.current;
        while all.len() > depth
            && let Some(frame) = all.pop()
        {
            self.edges[frame.link.edge as usize].instructions += *instructions - frame.start;
        }
    }

    /// Ends the frames that lie at or below a slot.
    #[inline]
    fn unwind_through(&mut self, slot: u64) {
        let frames = &self.current.all;
        let depth = frames.iter().rposition(|it| it.slot > slot).map_or(0, |last| last + 1);
        self.unwind_to(depth);
    }

    #[inline]
    fn top_node(&self) -> u32 {
        self.current.all.last().map_or(CallTree::ROOT as u32, |top| top.link.node)
    }

    fn push(&mut self, function: u32, site: Place, slot: u64, is_call: bool) {
        let link = self.link(self.top_node(), site, function);
        self.enter(link, slot, is_call);
    }

    #[inline(always)]
    fn enter(&mut self, link: Link, slot: u64, is_call: bool) {
        self.edges[link.edge as usize].calls += u64::from(is_call && !self.is_uncounted);
        let (start, is_handler) = (self.current.instructions, false);
        self.current.all.push(Frame { link, slot, start, is_handler });
    }

    #[inline]
    fn link(&mut self, parent: u32, site: Place, function: u32) -> Link {
        let &mut (node, edge) = self.links.entry((parent, site, function)).or_insert_with(|| {
            let edge = self.edge_numbers.entry((site, function)).or_insert_with(|| {
                self.edges.push(Edge { site, function, calls: 0, instructions: 0 });
                self.edges.len() as u32 - 1
            });
            let has_room = self.tree.nodes().len() < MOST_NODES_WITH_INLINING;
            let inlined = if has_room { self.places.inlined(site) } else { Vec::new() };
            let path = inlined.into_iter().chain([function]);
            (
                path.fold(parent, |node, it| self.tree.callee(node as usize, it as usize) as u32),
                *edge,
            )
        });
        Link { function, site, node, edge }
    }

    /// A handler may run on another stack, whose slots say nothing about this one's.
    #[cold]
    fn push_handler(&mut self, handler: Spot, site: Place) {
        self.push(handler.function, site, NO_SLOT, true);
        self.current.all.last_mut().into_iter().for_each(|top| top.is_handler = true);
    }

    #[inline(always)]
    fn arrive(&mut self, from: u64, to: u64, guest: &Guest) {
        let to = self.places.at(to, guest);
        if self.current.all.last().is_none_or(|top| top.link.function != to.function) {
            self.change_function(from, to, guest);
        }
    }

    /// Control has passed to another function with no call.
    fn change_function(&mut self, from: u64, Spot { function, is_entry }: Spot, guest: &Guest) {
        let frames = &self.current.all;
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
            None => (frames.len(), self.places.site(from, guest)),
        };
        self.unwind_to(depth);
        self.push(function, site, top.slot, is_entry);
    }
}
