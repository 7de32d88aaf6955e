//! Sampled time, and exact instructions and calls, by function and by source line.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::mpsc::channel;

use pinball_replayer::tool::{Code, Guest};
use pinball_replayer::{Error, Session};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::call_tree::CallTree;
use super::function::{Calls, Function, Line};
use super::graph::{Graph, Measure};
use super::places::{Place, Places};
use super::report::{Axis, Report, Slice, Table, Timeline, Track};
use super::samples::{self, Matcher, SAMPLE_NANOSECONDS, Samples};
use super::show;
use super::stacks::Stacks;
use super::view::{Scope, View, follow};
use crate::by_code::ByCode;
use crate::callers::{CallStack, Caller};
use crate::subject::Subject;

/// A run with fewer samples is ranked by its instructions.
const FEWEST_SAMPLES: u64 = 50;
/// In a graph, a stack with less than this part of the instructions counts in its caller.
const FINEST: u64 = 200_000;

#[derive(Serialize)]
pub struct Hotspots {
    pub instructions: u64,
    pub samples: u64,
    /// The worst first: see [`Self::is_ranked_by_time`].
    pub functions: Vec<Hotspot>,
    #[serde(skip)]
    places: Places,
    /// Instructions by stacks of functions.
    #[serde(skip)]
    tree: CallTree,
    #[serde(skip)]
    time: Samples,
}

#[derive(Serialize)]
pub struct Hotspot {
    pub name: String,
    pub image: String,
    #[serde(rename = "self")]
    pub own: u64,
    /// Its instructions and its callees'. Each counts once, however deep a recursion is.
    pub total: u64,
    pub calls: u64,
    /// Shares of all samples.
    pub self_time: f64,
    pub total_time: f64,
    pub lines: Vec<HotLine>,
}

#[derive(Serialize)]
pub struct HotLine {
    pub file: String,
    pub line: u32,
    #[serde(rename = "self")]
    pub own: u64,
    pub self_time: f64,
}

struct Counter {
    /// By a code's id: the place of each instruction.
    codes: ByCode<Box<[Place]>>,
    by_place: Vec<u64>,
    matcher: Matcher,
}

impl View for Counter {
    fn code(&mut self, code: &Code, places: &mut Places, guest: &Guest) {
        let own = code.instructions.iter().map(|it| places.line(it.ip(), guest));
        self.codes.insert(code.id, own.collect());
        self.by_place.resize(places.all.len(), 0);
    }

    fn ran(&mut self, id: usize, instructions: usize, times: u64) {
        for &place in &self.codes[id][..instructions] {
            self.by_place[place as usize] = self.by_place[place as usize].saturating_add(times);
        }
    }

    #[inline]
    fn pass(&mut self, count: u64, stacks: &mut Stacks, guest: &Guest) {
        self.matcher.pass(count, stacks, guest);
    }
}

/// Replays the scope, from where `session` stands. If `timed` is the session's process, a second
/// replay samples its time. `progress` is told each count that is reached.
pub fn hotspots(
    session: &mut Session,
    scope: Scope,
    timed: Option<&Subject>,
    progress: &mut dyn FnMut(u64),
) -> Result<Hotspots, Error> {
    std::thread::scope(|threads| {
        let (sender, receiver) = channel();
        // With no sampler the sender is dropped here, which ends the samples.
        let sampler = timed.map(move |it| threads.spawn(move || samples::take(it, scope, sender)));
        let matcher = Matcher::new(receiver);
        let mut counter = Counter { codes: ByCode::default(), by_place: Vec::new(), matcher };
        let mut stacks = follow(session, scope, &mut counter, progress)?.stacks;
        let sampled = sampler.map(|it| it.join().expect("the sampler does not panic"));
        sampled.transpose()?;
        stacks.finish();
        Ok(Hotspots::new(stacks, &counter.by_place, counter.matcher.samples))
    })
}

impl Hotspots {
    fn new(stacks: Stacks, by_place: &[u64], time: Samples) -> Self {
        let Stacks { mut places, tree, edges, .. } = stacks;
        for (place, &own) in places.all.iter().zip(by_place).filter(|(_, own)| **own > 0) {
            *places.functions[place.function as usize]
                .lines
                .entry(place.line.clone())
                .or_default() += own;
        }
        let mut calls = vec![0; places.functions.len()];
        for edge in edges.into_iter().filter(|edge| edge.calls > 0) {
            let (callee, count) = (edge.function as usize, edge.calls);
            calls[callee] += count;
            if let Some(site) = places.all.get(edge.site as usize) {
                let (from, instructions) = (site.line.clone(), edge.instructions);
                let caller = &mut places.functions[site.function as usize];
                caller.calls.push(Calls { from, callee, count, instructions });
            }
        }
        let (samples, functions) = (time.order.len() as u64, Vec::new());
        let mut report = Self { instructions: 0, samples, functions, places, tree, time };
        report.functions = report.rank(&calls);
        report.instructions = report.functions.iter().map(|function| function.own).sum();
        report
    }

    fn rank(&self, calls: &[u64]) -> Vec<Hotspot> {
        let (places, functions) = (&self.places, &self.places.functions);
        let share = |time: u64| time as f64 / (self.samples.max(1) * SAMPLE_NANOSECONDS) as f64;
        let totals = self.tree.totals_by(functions.len(), |function| function);
        let function_of = |place| places.function_of(place as Place);
        let total_times = self.time.tree.totals_by(functions.len(), function_of);
        let mut own_times = vec![0; functions.len()];
        let mut line_times = FxHashMap::<(usize, &Line), u64>::default();
        for (place, time) in
            self.time.tree.nodes().iter().filter_map(|it| Some((it.frame?, it.weight)))
        {
            own_times[function_of(place)] += time;
            *line_times.entry((function_of(place), &places.all[place].line)).or_default() += time;
        }
        let hotspot = |(index, function): (usize, &Function)| {
            let line = |(line, &own): (&Line, &u64)| HotLine {
                file: line.file.clone(),
                line: line.number,
                own,
                self_time: share(line_times.get(&(index, line)).copied().unwrap_or(0)),
            };
            Hotspot {
                name: function.name.clone(),
                image: function.image.clone(),
                own: function.lines.values().sum(),
                total: totals[index],
                calls: calls[index],
                self_time: share(own_times[index]),
                total_time: share(total_times[index]),
                lines: function.lines.iter().filter(|it| !it.0.file.is_empty()).map(line).collect(),
            }
        };
        let has_run = |index: usize| totals[index] > 0 || own_times[index] > 0;
        let listed = functions.iter().enumerate().filter(|(at, it)| !it.is_inlined && has_run(*at));
        let mut ranked: Vec<_> = listed.map(hotspot).collect();
        ranked.sort_by_key(|it| self.rank_of(it.self_time, it.own));
        ranked
    }

    /// Otherwise it is ranked by instructions.
    pub fn is_ranked_by_time(&self) -> bool {
        self.samples >= FEWEST_SAMPLES
    }

    /// Sorts the worst first.
    pub(super) fn rank_of(&self, time: f64, instructions: u64) -> impl Ord + use<> {
        Reverse((self.is_ranked_by_time().then_some(time.to_bits()), instructions))
    }

    /// Each function with its lines and its calls.
    pub fn call_graph(&self) -> &[Function] {
        &self.places.functions
    }

    fn time_graph(&self) -> Graph {
        let name = |place| self.places.call_stack(&[place as Place]);
        Graph::of_tree(Measure::Nanoseconds, &self.time.tree, 0, name)
    }

    fn instruction_graph(&self) -> Graph {
        Graph::of_tree(Measure::Instructions, &self.tree, self.instructions / FINEST, |function| {
            let Function { name, image, entry, is_inlined, .. } = &self.places.functions[function];
            let file = Some(entry.file.clone()).filter(|file| !file.is_empty());
            let (function, image, inlined) = (name.clone(), image.clone(), *is_inlined);
            let line = file.as_ref().map(|_| entry.number);
            CallStack(vec![Rc::new(Caller { function, image, file, line, inlined })])
        })
    }
}

impl Report for Hotspots {
    fn tables(&self) -> Vec<Table> {
        show::hotspots(self)
    }

    fn graphs(&self) -> Vec<Graph> {
        let mut graphs = vec![self.instruction_graph()];
        let position = usize::from(!self.is_ranked_by_time());
        graphs.splice(position..position, (self.samples > 0).then(|| self.time_graph()));
        graphs
    }

    /// A slice for each frame, as long as its thread's samples have it.
    fn timeline(&self) -> Timeline {
        // Each thread's slices, and which of them are open.
        let mut threads = BTreeMap::<u32, (Vec<Slice>, Vec<usize>)>::new();
        for (&(thread, node), start) in
            self.time.order.iter().zip((0..).step_by(SAMPLE_NANOSECONDS as usize))
        {
            let (slices, open) = threads.entry(thread).or_default();
            let places = Vec::from_iter(self.time.tree.stack(node as usize).map(|it| it as Place));
            let stack = self.places.call_stack(&places);
            for (depth, frame) in stack.0.iter().rev().enumerate() {
                let goes_on = |it: &Slice| it.end == start && it.name == frame.function;
                if !open.get(depth).is_some_and(|&index| goes_on(&slices[index])) {
                    open.truncate(depth);
                    open.push(slices.len());
                    let name = frame.function.clone();
                    slices.push(Slice { name, category: "function", start, end: start });
                }
                slices[open[depth]].end += SAMPLE_NANOSECONDS;
            }
        }
        let track =
            |(thread, (slices, _))| Track { thread, name: format!("thread {thread}"), slices };
        let tracks = threads.into_iter().map(track).collect();
        Timeline { axis: Axis::Nanoseconds, tracks, counters: Vec::new() }
    }
}
