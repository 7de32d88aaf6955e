//! Exact instructions and calls, by function and by source line.

use std::cmp::Reverse;

use pinball_replayer::tool::{Code, Guest};
use pinball_replayer::{Error, Session};
use serde::Serialize;

use super::call_tree::CallTree;
use super::function::{Calls, Function};
use super::places::{Place, Places};
use super::stacks::Stacks;
use super::view::{View, follow};
use crate::by_code::ByCode;

#[derive(Serialize)]
pub struct Hotspots {
    pub instructions: u64,
    /// Sorted by their own instructions, the most first.
    pub functions: Vec<Hotspot>,
    #[serde(skip)]
    pub tree: CallTree,
    /// The functions that the tree's numbers refer to.
    #[serde(skip)]
    pub graph: Vec<Function>,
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
    pub lines: Vec<HotLine>,
}

#[derive(Serialize)]
pub struct HotLine {
    pub file: String,
    pub line: u32,
    #[serde(rename = "self")]
    pub own: u64,
}

#[derive(Default)]
struct Counter {
    /// By a code's id: the place of each instruction.
    codes: ByCode<Box<[Place]>>,
    by_place: Vec<u64>,
}

impl View for Counter {
    fn code(&mut self, code: &Code, places: &mut Places, guest: &Guest) {
        let own = code.instructions.iter().map(|it| places.look_up(it.ip(), guest).place);
        self.codes.insert(code.id, own.collect());
        self.by_place.resize(places.lines.len(), 0);
    }

    fn ran(&mut self, id: usize, instructions: usize, times: u64) {
        for &place in &self.codes[id][..instructions] {
            self.by_place[place as usize] = self.by_place[place as usize].saturating_add(times);
        }
    }
}

/// Replays to the end. `progress` is told each count that is reached.
pub fn hotspots(session: &mut Session, progress: &mut dyn FnMut(u64)) -> Result<Hotspots, Error> {
    let mut counter = Counter::default();
    let (mut stacks, end) = follow(session, &mut counter, progress)?;
    stacks.finish(end);
    let Stacks { places, tree, edges, .. } = stacks;
    let mut graph = places.functions;
    for ((function, line), &own) in places.lines.iter().zip(&counter.by_place) {
        graph[*function as usize].lines.extend((own > 0).then(|| (line.clone(), own)));
    }
    let mut calls = vec![0; graph.len()];
    for edge in edges {
        let (callee, count, instructions) = (edge.function as usize, edge.calls, edge.instructions);
        calls[callee] += count;
        if let Some((caller, from)) = places.lines.get(edge.site as usize).filter(|_| count > 0) {
            graph[*caller as usize].calls.push(Calls {
                from: from.clone(),
                callee,
                count,
                instructions,
            });
        }
    }
    let figures = totals(&tree, graph.len()).into_iter().zip(calls);
    let mut functions: Vec<_> = graph.iter().zip(figures).map(hotspot).collect();
    functions.retain(|function| function.total > 0);
    functions.sort_by_key(|function| Reverse(function.own));
    let instructions = functions.iter().map(|function| function.own).sum();
    Ok(Hotspots { instructions, functions, tree, graph })
}

fn hotspot((function, (total, calls)): (&Function, (u64, u64))) -> Hotspot {
    let known = function.lines.iter().filter(|(line, _)| !line.file.is_empty());
    let lines = known.map(|(it, &own)| HotLine { file: it.file.clone(), line: it.number, own });
    let (name, image) = (function.name.clone(), function.image.clone());
    Hotspot {
        name,
        image,
        own: function.lines.values().sum(),
        total,
        calls,
        lines: lines.collect(),
    }
}

/// Each function's instructions with its callees'. Only outermost calls count, because of recursion.
fn totals(tree: &CallTree, functions: usize) -> Vec<u64> {
    let (nodes, under) = (tree.nodes(), tree.totals());
    let mut callees = vec![Vec::new(); nodes.len()];
    nodes.iter().enumerate().skip(1).for_each(|(index, node)| callees[node.parent].push(index));
    let (mut totals, mut depths) = (vec![0; functions], vec![0_u32; functions]);
    let mut path = vec![CallTree::ROOT];
    while let Some(&node) = path.last() {
        if let Some(callee) = callees[node].pop() {
            nodes[callee].function.into_iter().for_each(|function| depths[function] += 1);
            path.push(callee);
            continue;
        }
        path.pop();
        if let Some(function) = nodes[node].function {
            depths[function] -= 1;
            totals[function] += if depths[function] == 0 { under[node] } else { 0 };
        }
    }
    totals
}
