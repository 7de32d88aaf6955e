//! Folded stacks, which `flamegraph.pl`, inferno and speedscope read.

use std::io::{self, Write};

use pinball_format::text::escape;

use crate::callers::Caller;
use crate::profile::Graph;

/// A line has a stack's functions, the outermost first, and its weight.
pub fn write(out: &mut impl Write, graph: &Graph) -> io::Result<()> {
    let graph = graph.by_function();
    // A semicolon would end the frame, and Rust has one in the name of each array.
    let name = |frame: &Caller| escape(&frame.function).replace(';', ":");
    let names = Vec::from_iter(graph.frames.iter().map(|frame| name(frame)));
    for (stack, weight) in graph.stacks() {
        let frames = Vec::from_iter(stack.iter().rev().map(|&frame| names[frame].as_str()));
        writeln!(
            out,
            "{} {weight}",
            if frames.is_empty() { "[other]".into() } else { frames.join(";") }
        )?;
    }
    Ok(())
}
