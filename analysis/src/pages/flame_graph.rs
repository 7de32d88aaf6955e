//! Flame graphs, with zoom and search, and a choice of the measure.

use std::io::{self, Write};

use super::html::text;
use crate::abbreviation::abbreviate;
use crate::profile::Graph;

const ROW_PIXELS: usize = 18;
/// A frame is drawn only if it has at least the graph's weight divided by this.
const FINEST: u64 = 5000;
const MAX_DEPTH: usize = 500;
/// The characters of a name that fit a frame of the page's whole width, and that fit a tooltip.
const FULL_WIDTH: f64 = 160.0;
const TITLE_WIDTH: usize = 300;

struct Frame {
    /// `None` for the whole run.
    number: Option<usize>,
    depth: usize,
    start: u64,
    total: u64,
}

/// Writes those graphs that have anything, as a part of a page. It shows the first.
pub fn write(out: &mut impl Write, graphs: &[Graph]) -> io::Result<()> {
    let graphs = Vec::from_iter(graphs.iter().filter(|it| !it.is_empty()).map(Graph::by_function));
    if graphs.is_empty() {
        return Ok(());
    }
    write!(
        out,
        "<h2>Call stacks</h2>\n<p><select id=\"measure\" aria-label=\"Measure\" autocomplete=\"off\">"
    )?;
    graphs.iter().try_for_each(|it| write!(out, "<option>{}</option>", it.measure.title()))?;
    writeln!(
        out,
        "</select> <input id=\"search\" type=\"search\" placeholder=\"Find a function\" \
         aria-label=\"Find a function\"> Callers stand above what they call, and inlined calls are \
         green. Click a frame to zoom in, and the top one to zoom out.</p>"
    )?;
    for (index, graph) in graphs.iter().enumerate() {
        let frames = lay_out(graph);
        let height = ROW_PIXELS * frames.iter().map(|frame| frame.depth + 1).max().unwrap_or(1);
        let hidden = if index > 0 { " hidden" } else { "" };
        writeln!(out, "<div class=\"flames\" style=\"height:{height}px\"{hidden}>")?;
        frames.iter().try_for_each(|frame| write_frame(out, graph, frame, frames[0].total))?;
        writeln!(out, "</div>")?;
    }
    writeln!(out, "<script>{}</script>", include_str!("flame_graph.js"))
}

/// The root comes first. Callees go by name, so that two runs can be compared.
fn lay_out(graph: &Graph) -> Vec<Frame> {
    let (nodes, totals) = (graph.tree.nodes(), graph.tree.totals());
    let mut callees = vec![Vec::new(); nodes.len()];
    for (index, node) in nodes.iter().enumerate().skip(1) {
        if totals[index] > totals[0] / FINEST {
            callees[node.parent].push(index);
        }
    }
    let mut frames = Vec::new();
    let mut pending = vec![(0, 0, 0_u64)];
    while let Some((node, depth, mut start)) = pending.pop() {
        frames.push(Frame { number: nodes[node].frame, depth, start, total: totals[node] });
        callees[node]
            .sort_by_key(|&callee| nodes[callee].frame.map(|it| &graph.frames[it].function));
        for &callee in callees[node].iter().filter(|_| depth < MAX_DEPTH) {
            pending.push((callee, depth + 1, start));
            start = start.saturating_add(totals[callee]);
        }
    }
    frames
}

fn write_frame(
    out: &mut impl Write,
    graph: &Graph,
    &Frame { number, depth, start, total }: &Frame,
    whole: u64,
) -> io::Result<()> {
    let caller = number.map(|number| &graph.frames[number]);
    let name = caller.map_or("all", |caller| &caller.function);
    let image = caller.map_or(String::new(), |caller| format!(" in {}", text(&caller.image)));
    let percent = |part: u64| 100.0 * part as f64 / whole.max(1) as f64;
    let (left, width, top) = (percent(start), percent(total), depth * ROW_PIXELS);
    let hash = name.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % 53);
    let hue = if caller.is_some_and(|it| it.inlined) { 90 + hash } else { hash };
    let shown = abbreviate(name, (FULL_WIDTH * width / 100.0).max(40.0) as usize);
    writeln!(
        out,
        "<div data-start=\"{start}\" data-size=\"{total}\" style=\"left:{left:.4}%;\
         width:{width:.4}%;top:{top}px;background:hsl({hue} 75% 70%)\" \
         title=\"{}{image}: {}, {width:.2}%\">{}</div>",
        text(&abbreviate(name, TITLE_WIDTH)),
        graph.measure.show(total),
        text(&shown)
    )
}
