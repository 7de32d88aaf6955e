//! Each thread's call stack, followed through calls, returns, jumps and signals.
//!
//! A frame ends when the slot of its return address is returned through or reused, or when a jump
//! lands inside a function further down. So tail calls, `longjmp` and exceptions need no unwinder.

use pinball_replayer::tool::{Block, Code, Guest, Syscall, Tool, Transfer, Wants};
use rustc_hash::FxHashMap;

use super::CallTree;
use super::places::{Origin, Part, Place, Places};
use crate::trace::keep;

/// The slot of a frame that no call made.
const NO_SLOT: u64 = u64::MAX;
const NOWHERE: Place = Place::MAX;
const SIGRETURN: u64 = 15;
const EXECS: [u64; 2] = [59, 322];
const EXIT: u64 = 60;
/// Reports show this many callers.
const MOST_CALLERS: usize = 24;
/// Instructions between two reports of progress.
const PROGRESS_INTERVAL: u64 = 1 << 24;

#[derive(Clone, Copy)]
struct Frame {
    function: u32,
    /// Where it was called from.
    site: Place,
    node: u32,
    edge: u32,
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

/// How a thread comes to its next block, if not by a jump or a return.
#[derive(Clone, Copy, Default, PartialEq)]
enum Arrival {
    #[default]
    Plain,
    Call(u64),
    Signal,
    /// The next block is a system call, after which only this many frames are left.
    Unwinding(usize),
}

#[derive(Default)]
struct Thread {
    frames: Vec<Frame>,
    instructions: u64,
    arrival: Arrival,
    /// Its last instruction.
    place: Option<Place>,
}

pub struct Stacks<'a> {
    pub places: Places,
    pub tree: CallTree,
    pub edges: Vec<Edge>,
    /// By a code's id.
    pub origins: Vec<Origin>,
    edge_numbers: FxHashMap<(Place, u32), u32>,
    /// The node and the edge for a call from a node and a place to a function.
    links: FxHashMap<(u32, Place, u32), (u32, u32)>,
    current: Thread,
    number: u32,
    waiting: FxHashMap<u32, Thread>,
    next_report: u64,
    progress: &'a mut dyn FnMut(u64),
}

impl<'a> Stacks<'a> {
    pub fn new(progress: &'a mut dyn FnMut(u64)) -> Self {
        let (places, tree, edges, origins, edge_numbers, links, current, waiting) =
            Default::default();
        let (number, next_report) = (0, 0);
        Self {
            places,
            tree,
            edges,
            origins,
            edge_numbers,
            links,
            current,
            number,
            waiting,
            next_report,
            progress,
        }
    }

    /// A thread's last instruction and then its callers, without the linker's stubs.
    pub fn trace(&self, thread: u32) -> impl Iterator<Item = Place> {
        let thread = self.waiting.get(&thread).unwrap_or(&self.current);
        let sites = thread.frames.iter().rev().map(|frame| frame.site);
        let is_shown = |&place: &Place| {
            place != NOWHERE && !self.places.is_linkage[self.places.function_of(place)]
        };
        thread.place.into_iter().chain(sites).filter(is_shown).take(MOST_CALLERS)
    }

    /// Ends every frame, so that the edges are whole.
    pub fn finish(&mut self) {
        self.unwind_to(0);
        for thread in std::mem::take(&mut self.waiting).into_values() {
            self.current = thread;
            self.unwind_to(0);
        }
    }

    #[inline]
    fn unwind_to(&mut self, depth: usize) {
        let Thread { frames, instructions, .. } = &mut self.current;
        while frames.len() > depth
            && let Some(frame) = frames.pop()
        {
            self.edges[frame.edge as usize].instructions += *instructions - frame.start;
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
    fn push(&mut self, function: u32, site: Place, slot: u64, is_call: bool) {
        let parent = self.current.frames.last().map_or(CallTree::ROOT as u32, |top| top.node);
        let (node, edge) = *self.links.entry((parent, site, function)).or_insert_with(|| {
            let edge = self.edge_numbers.entry((site, function)).or_insert_with(|| {
                self.edges.push(Edge { site, function, calls: 0, instructions: 0 });
                self.edges.len() as u32 - 1
            });
            (self.tree.callee(parent as usize, function as usize) as u32, *edge)
        });
        self.edges[edge as usize].calls += u64::from(is_call);
        let (start, is_handler) =
            (self.current.instructions, self.current.arrival == Arrival::Signal);
        self.current.frames.push(Frame { function, site, node, edge, slot, start, is_handler });
    }

    /// Control has passed to another function with no call.
    fn jump(&mut self, Part { function, is_entry, .. }: Part) {
        let Thread { frames, place, .. } = &self.current;
        let Some(&top) = frames.last() else {
            return self.push(function, NOWHERE, NO_SLOT, is_entry);
        };
        let within_reach = |it: &(usize, &Frame)| !is_entry || it.1.slot == top.slot;
        let mut reachable = frames.iter().enumerate().rev().take_while(within_reach);
        let mut site = place.unwrap_or(NOWHERE);
        match reachable.find(|(_, it)| it.function == function).map(|(depth, it)| (depth, it.site))
        {
            Some((depth, _)) if !is_entry => return self.unwind_to(depth + 1),
            // A cycle of tail calls must not deepen the stack for ever.
            Some((depth, first_site)) => {
                site = first_site;
                self.unwind_to(depth);
            }
            None if self.places.is_linkage[top.function as usize] => {
                self.places.is_linkage[function as usize] |=
                    self.places.binders.contains(&top.function);
                site = top.site;
                self.unwind_to(frames.len() - 1);
            }
            None => {}
        }
        self.push(function, site, top.slot, is_entry);
    }

    /// Follows a block that changes the stack, or is cut short.
    #[inline(never)]
    fn cross(&mut self, block: &Block) {
        let (mut done, mut parts) = (0, 0..);
        while done < block.instructions.len()
            && let Some(index) = parts.next()
        {
            let origin = &self.origins[block.id];
            let part = origin.parts[index];
            let end = block.instructions.len().min(part.end as usize);
            let place = origin.places[end - 1];
            self.arrive(part);
            let node = self.current.frames.last().map_or(0, |top| top.node);
            self.tree.add(node as usize, (end - done) as u64);
            self.current.instructions += (end - done) as u64;
            (self.current.place, done) = (Some(place), end);
        }
        if let Arrival::Unwinding(depth) = self.current.arrival {
            self.unwind_to(depth);
            self.current.arrival = Arrival::Plain;
        }
    }

    #[inline]
    fn arrive(&mut self, part: Part) {
        let site = self.current.place.unwrap_or(NOWHERE);
        match self.current.arrival {
            Arrival::Call(slot) => self.push(part.function, site, slot, true),
            // A handler may run on another stack, whose slots say nothing about this one's.
            Arrival::Signal => self.push(part.function, site, NO_SLOT, true),
            Arrival::Plain | Arrival::Unwinding(_) => {
                if self.current.frames.last().is_none_or(|top| top.function != part.function) {
                    self.jump(part);
                }
                return;
            }
        }
        self.current.arrival = Arrival::Plain;
    }
}

impl Tool for Stacks<'_> {
    fn wants(&self) -> Wants {
        Wants::default().blocks().calls()
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        keep(&mut self.origins, code.id, self.places.origin(code, guest));
    }

    #[inline(always)]
    fn block(&mut self, block: &Block) {
        let (origin, current) = (&self.origins[block.id], &mut self.current);
        // Nearly every block runs whole, in the function of the block before it.
        if let (Arrival::Plain, Some(top)) = (current.arrival, current.frames.last())
            && origin.whole == (top.function, block.instructions.len() as u32)
        {
            self.tree.add(top.node as usize, origin.whole.1.into());
            current.instructions += u64::from(origin.whole.1);
            current.place = Some(origin.last);
        } else {
            self.cross(block);
        }
        if block.count >= self.next_report {
            self.next_report = block.count + PROGRESS_INTERVAL;
            (self.progress)(block.count);
        }
    }

    #[inline]
    fn call(&mut self, call: &Transfer) {
        self.unwind_through(call.slot);
        self.current.arrival = Arrival::Call(call.slot);
    }

    #[inline]
    fn ret(&mut self, ret: &Transfer) {
        if self.unwind_through(ret.slot) {
            return;
        }
        let frames = &self.current.frames;
        match frames.iter().rposition(|it| it.slot != NO_SLOT || it.is_handler) {
            // A region begins inside calls that it has not seen, and returns to their callers.
            None => self.unwind_to(0),
            // The code that makes `rt_sigreturn` takes the handler's place.
            Some(depth) if frames[depth].is_handler => {
                self.current.place = Some(frames[depth].site);
                self.current.arrival = Arrival::Signal;
                self.unwind_to(depth);
            }
            Some(_) => {}
        }
    }

    fn syscall(&mut self, call: &Syscall, _: &Guest) {
        let handler = || self.current.frames.iter().rposition(|frame| frame.is_handler);
        let depth = match (call.number, call.result) {
            (SIGRETURN, _) => handler(),
            (number, None) if number == EXIT || EXECS.contains(&number) => Some(0),
            _ => None,
        };
        self.current.arrival = depth.map_or(self.current.arrival, Arrival::Unwinding);
    }

    fn signal(&mut self, _: u8, _: u64) {
        self.current.arrival = Arrival::Signal;
    }

    fn switch(&mut self, thread: u32, _: u32, _: u64) {
        let left = std::mem::take(&mut self.current);
        if !left.frames.is_empty() {
            self.waiting.insert(self.number, left);
        }
        (self.number, self.current) = (thread, self.waiting.remove(&thread).unwrap_or_default());
    }
}
