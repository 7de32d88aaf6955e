//! One measure by named call stack: what a flame graph, pprof and folded stacks are made from.

use std::rc::Rc;

use pinball_format::units::{show_count, show_size};
use rustc_hash::FxHashMap;

use super::call_tree::CallTree;
use crate::callers::{CallStack, Caller};

/// Deeper frames count in their callers, since most formats repeat each stack in full.
const MOST_DEPTH: usize = 1000;

/// What the weights of a graph are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Nanoseconds,
    Instructions,
    AllocatedBytes,
    Allocations,
    LeakedBytes,
    ReachableBytes,
    /// The instructions that other threads ran during waits for locks.
    Waiting,
    Waits,
}

impl Measure {
    pub fn title(self) -> &'static str {
        match self {
            Self::Nanoseconds => "Time",
            Self::Instructions => "Instructions",
            Self::AllocatedBytes => "Bytes allocated",
            Self::Allocations => "Allocations",
            Self::LeakedBytes => "Bytes lost",
            Self::ReachableBytes => "Bytes still reachable at the end",
            Self::Waiting => "Waiting for locks",
            Self::Waits => "Waits for locks",
        }
    }

    pub fn show(self, weight: u64) -> String {
        match self {
            Self::Nanoseconds => format!("{:.1} ms", weight as f64 / 1e6),
            Self::Instructions | Self::Waiting => format!("{} instructions", show_count(weight)),
            Self::AllocatedBytes | Self::LeakedBytes | Self::ReachableBytes => show_size(weight),
            Self::Allocations | Self::Waits => format!("{} times", show_count(weight)),
        }
    }
}

pub struct Graph {
    pub measure: Measure,
    pub tree: CallTree,
    /// What the tree's numbers refer to.
    pub frames: Vec<Rc<Caller>>,
    numbers: FxHashMap<Rc<Caller>, usize>,
}

impl Graph {
    fn new(measure: Measure) -> Self {
        Self { measure, tree: CallTree::default(), frames: Vec::new(), numbers: Default::default() }
    }

    pub fn of_stacks<'a>(
        measure: Measure,
        stacks: impl Iterator<Item = (&'a CallStack, u64)>,
    ) -> Self {
        let mut graph = Self::new(measure);
        for (stack, weight) in stacks.filter(|&(_, weight)| weight > 0) {
            let numbers = graph.number(stack);
            let node = graph.descend(CallTree::ROOT, &numbers);
            graph.tree.add(node, weight);
        }
        graph
    }

    /// `name` gives the frames that each of the tree's numbers stands for. A stack that weighs less
    /// than `least`, with all that it calls, counts in its caller.
    pub fn of_tree(
        measure: Measure,
        tree: &CallTree,
        least: u64,
        name: impl Fn(usize) -> CallStack,
    ) -> Self {
        let (mut graph, totals) = (Self::new(measure), tree.totals());
        let mut named = FxHashMap::default();
        // For each of the tree's nodes: the graph's, and its depth.
        let mut images: Vec<(usize, usize)> = Vec::with_capacity(totals.len());
        for (node, total) in tree.nodes().iter().zip(totals) {
            let (mut image, mut depth) = images.get(node.parent).copied().unwrap_or_default();
            if let Some(frame) = node.frame.filter(|_| total >= least.max(1) && depth < MOST_DEPTH)
            {
                let numbers = named.entry(frame).or_insert_with(|| graph.number(&name(frame)));
                (image, depth) = (graph.descend(image, numbers), depth + numbers.len());
            }
            graph.tree.add(image, node.weight);
            images.push((image, depth));
        }
        graph
    }

    /// The same, with all lines of a function as one frame.
    pub fn by_function(&self) -> Self {
        Self::of_tree(self.measure, &self.tree, 0, |frame| {
            let caller = Caller { file: None, line: None, ..Caller::clone(&self.frames[frame]) };
            CallStack(vec![Rc::new(caller)])
        })
    }

    /// Each stack that has a weight of its own, as numbers of frames with the innermost first.
    pub fn stacks(&self) -> impl Iterator<Item = (Vec<usize>, u64)> {
        let nodes = self.tree.nodes().iter().enumerate().filter(|(_, node)| node.weight > 0);
        nodes.map(|(index, node)| (self.tree.stack(index).collect(), node.weight))
    }

    pub fn is_empty(&self) -> bool {
        self.tree.nodes().iter().all(|node| node.weight == 0)
    }

    fn number(&mut self, stack: &CallStack) -> Vec<usize> {
        let number = |frame: &Rc<Caller>| {
            *self.numbers.entry(Rc::clone(frame)).or_insert_with(|| {
                self.frames.push(Rc::clone(frame));
                self.frames.len() - 1
            })
        };
        stack.0.iter().map(number).collect()
    }

    fn descend(&mut self, node: usize, frames: &[usize]) -> usize {
        frames.iter().rfold(node, |node, &frame| self.tree.callee(node, frame))
    }
}
