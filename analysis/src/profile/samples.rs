//! Where the time goes, by sampling a second replay.
//!
//! Following the calls slows short functions far more than long ones. So a plain replay runs beside
//! that one, and a timer samples its address and its count. The count then finds the sample's stack.

use std::iter::Peekable;
use std::sync::mpsc::{IntoIter, Receiver, Sender};

use pinball_format::event::Task;
use pinball_replayer::tool::Guest;
use pinball_replayer::{Count, Error, Listener, Observation, SAMPLE_MICROSECONDS};
use rustc_hash::FxHashMap;

use super::call_tree::CallTree;
use super::stacks::Stacks;
use super::view::Scope;
use crate::subject::Subject;

pub const SAMPLE_NANOSECONDS: u64 = 1000 * SAMPLE_MICROSECONDS;
/// A sample's count can be a block late. It is made early instead, since a search goes forwards.
const LATENESS: u64 = 32;
/// The sampled replay looks this often whether it is still wanted.
const STRIDE: u64 = 1 << 28;
/// Of a deeper stack, a sample keeps this many frames at either end.
const MOST_FRAMES: usize = 400;

#[derive(Clone, Copy)]
pub struct Sample {
    thread: u32,
    address: u64,
    count: u64,
    is_in_fault: bool,
}

struct Sampler {
    process: u32,
    thread: Option<u32>,
    out: Sender<Sample>,
    /// The last count that was known, and the samples since then.
    known: u64,
    uncounted: Vec<Sample>,
    is_unwanted: bool,
}

impl Sampler {
    /// Spreads the waiting samples evenly up to `count`, which is the last one's.
    fn send(&mut self, count: u64) {
        let step = count.saturating_sub(self.known) / self.uncounted.len().max(1) as u64;
        for sample in self.uncounted.drain(..) {
            self.known += step;
            if self.thread.is_none_or(|wanted| wanted == sample.thread) {
                let count = self.known.saturating_sub(LATENESS);
                self.is_unwanted |= self.out.send(Sample { count, ..sample }).is_err();
            }
        }
    }
}

impl Listener for Sampler {
    fn sample(&mut self, task: Task, sample: pinball_replayer::Sample) {
        let pinball_replayer::Sample { address, count, is_in_fault } = sample;
        if task.process == self.process {
            self.uncounted.push(Sample {
                thread: task.thread,
                address: address.0,
                count: 0,
                is_in_fault,
            });
            count.into_iter().for_each(|count| self.send(count.0));
        }
    }
}

/// Replays the scope with a timer, and sends each sample.
pub fn take(subject: &Subject, scope: Scope, out: Sender<Sample>) -> Result<(), Error> {
    let mut session = subject.open()?;
    session.run_to(Count(scope.start), &mut ())?;
    session.observe(Observation { samples: true, ..Observation::default() })?;
    let (process, thread, known) = (subject.index(), scope.thread, scope.start);
    let mut sampler =
        Sampler { process, thread, out, known, uncounted: Vec::new(), is_unwanted: false };
    while session.count().0 < scope.end && !session.is_over() && !sampler.is_unwanted {
        session
            .run_to(session.count().saturating_add(STRIDE).min(Count(scope.end)), &mut sampler)?;
    }
    sampler.send(scope.end);
    Ok(())
}

/// Samples with their stacks.
#[derive(Default)]
pub struct Samples {
    /// Nanoseconds by stacks of places.
    pub tree: CallTree,
    /// The thread and the node of each sample, in order.
    pub order: Vec<(u32, u32)>,
}

/// Gives each sample the stack that its thread had at its count.
pub struct Matcher {
    coming: Peekable<IntoIter<Sample>>,
    next: Option<Sample>,
    /// For each function, the callers' node of its latest sample.
    latest_callers: FxHashMap<usize, usize>,
    pub samples: Samples,
}

impl Matcher {
    pub fn new(samples: Receiver<Sample>) -> Self {
        let mut coming = samples.into_iter().peekable();
        let next = coming.next();
        Self { coming, next, latest_callers: Default::default(), samples: Samples::default() }
    }

    /// The stacks have been as they are up to `count`, and are about to change.
    #[inline]
    pub fn pass(&mut self, count: u64, stacks: &mut Stacks, guest: &Guest) {
        if self.next.is_some_and(|sample| sample.count < count) {
            self.match_due(count, stacks, guest);
        }
    }

    /// A sample waits for its function to be the innermost, but only until the next is due.
    #[cold]
    fn match_due(&mut self, count: u64, stacks: &mut Stacks, guest: &Guest) {
        while let Some(sample) = self.next.filter(|sample| sample.count < count) {
            let place = stacks.places.site(sample.address, guest);
            let function = stacks.places.function_of(place);
            let is_innermost = stacks.innermost(sample.thread) == Some(function);
            let deadline = self.coming.peek().map_or(u64::MAX, |following| following.count);
            if !is_innermost && count < deadline {
                return;
            }
            let known = self.latest_callers.get(&function).copied().filter(|_| !is_innermost);
            let callers = known.unwrap_or_else(|| self.callers(stacks, sample.thread));
            self.latest_callers.insert(function, callers);
            let mut node = self.samples.tree.callee(callers, place as usize);
            if sample.is_in_fault {
                node = self.samples.tree.callee(node, stacks.places.page_fault() as usize);
            }
            self.samples.tree.add(node, SAMPLE_NANOSECONDS);
            self.samples.order.push((sample.thread, node as u32));
            self.next = self.coming.next();
        }
    }

    fn callers(&mut self, stacks: &Stacks, thread: u32) -> usize {
        let mut sites = stacks.sites(thread);
        let inner = Vec::from_iter(sites.by_ref().take(MOST_FRAMES));
        let outermost_first = sites.rev().take(MOST_FRAMES).chain(inner.into_iter().rev());
        let tree = &mut self.samples.tree;
        outermost_first.fold(CallTree::ROOT, |node, place| tree.callee(node, place as usize))
    }
}
