//! A flame graph of instructions by call stack, with zoom and search.

use std::io::{self, Write};

use pinball_format::units::show_count;

use super::html::{self, text};
use crate::profile::{CallTree, Function};

const ROW_PIXELS: usize = 18;
/// A frame is drawn only if it has at least the run's instructions divided by this.
const FINEST: u64 = 20_000;
const MAX_DEPTH: usize = 500;

struct Frame {
    /// `None` for the whole run.
    function: Option<usize>,
    depth: usize,
    start: u64,
    total: u64,
}

/// `functions` are those that the tree's numbers refer to.
pub fn write(
    out: &mut impl Write,
    title: &str,
    tree: &CallTree,
    functions: &[Function],
) -> io::Result<()> {
    let frames = lay_out(tree, functions);
    let rows = frames.iter().map(|frame| frame.depth + 1).max().unwrap_or(1);
    let whole = frames[0].total;
    html::begin(out, title)?;
    writeln!(
        out,
        "<p>{} instructions. Callers stand above what they call. Click a frame to zoom in, and \
         the top one to zoom out. Frames under 1/{FINEST} of the run or deeper than {MAX_DEPTH} \
         calls count in their callers.</p>\n\
         <input id=\"search\" type=\"search\" placeholder=\"Find a function\" \
         aria-label=\"Find a function\">\n<div id=\"flames\" style=\"height:{}px\">",
        show_count(whole),
        rows * ROW_PIXELS
    )?;
    for frame in &frames {
        write_frame(out, frame, frame.function.map(|index| &functions[index]), whole)?;
    }
    writeln!(out, "</div>\n<script>{}</script>", include_str!("flame_graph.js"))?;
    html::end(out)
}

/// The root comes first. Callees go by name, so that two runs can be compared.
fn lay_out(tree: &CallTree, functions: &[Function]) -> Vec<Frame> {
    let (nodes, totals) = (tree.nodes(), tree.totals());
    let mut callees = vec![Vec::new(); nodes.len()];
    for (index, node) in nodes.iter().enumerate().skip(1) {
        if totals[index] > totals[0] / FINEST {
            callees[node.parent].push(index);
        }
    }
    let mut frames = Vec::new();
    let mut pending = vec![(0, 0, 0)];
    while let Some((node, depth, mut start)) = pending.pop() {
        frames.push(Frame { function: nodes[node].function, depth, start, total: totals[node] });
        callees[node].sort_by_key(|&callee| nodes[callee].function.map(|f| &functions[f].name));
        for &callee in callees[node].iter().filter(|_| depth < MAX_DEPTH) {
            pending.push((callee, depth + 1, start));
            start += totals[callee];
        }
    }
    frames
}

fn write_frame(
    out: &mut impl Write,
    &Frame { depth, start, total, .. }: &Frame,
    function: Option<&Function>,
    whole: u64,
) -> io::Result<()> {
    let name = function.map_or("all".into(), |function| text(&function.name));
    let image = function.map_or(String::new(), |function| format!(" in {}", text(&function.image)));
    let percent = |part: u64| 100.0 * part as f64 / whole.max(1) as f64;
    let (left, width, top) = (percent(start), percent(total), depth * ROW_PIXELS);
    let hue = name.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % 53);
    writeln!(
        out,
        "<div data-start=\"{start}\" data-size=\"{total}\" style=\"left:{left:.4}%;\
         width:{width:.4}%;top:{top}px;background:hsl({hue} 85% 68%)\" \
         title=\"{name}{image}: {} instructions, {width:.2}%\">{name}</div>",
        show_count(total)
    )
}
