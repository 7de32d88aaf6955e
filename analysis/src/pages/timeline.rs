//! Draws a timeline: a row of coloured stretches for each thread, and a chart for each counter.

use std::io::{self, Write};
use std::ops::Range;

use pinball_format::units::{show_count, show_size};

use super::html::text;
use crate::profile::{Counter, Timeline, Track};

const LEFT: f64 = 150.0;
const WIDTH: f64 = 1000.0;
const ROW: usize = 16;
const CHART: usize = 160;
const TICKS: u64 = 4;
/// The page shows the threads that have the most stretches.
const MOST_TRACKS: usize = 128;

const LEGEND: &str = "<p>Each thread by the process's count: <span class=\"key running\"></span> running, \
    <span class=\"key locked\"></span> waiting for a lock, <span class=\"key ready\"></span> ready to run, \
    <span class=\"key idle\"></span> idle or in a system call. Point at a stretch for its counts and its lock.</p>";

fn x(count: u64, counts: &Range<u64>) -> f64 {
    LEFT + WIDTH * (count - counts.start) as f64 / (counts.end - counts.start).max(1) as f64
}

pub fn write(out: &mut impl Write, timeline: &Timeline) -> io::Result<()> {
    let slices = timeline.tracks.iter().flat_map(|it| &it.slices).flat_map(|it| [it.start, it.end]);
    let moments = slices.chain(timeline.counters.iter().flat_map(|it| &it.values).map(|it| it.0));
    let counts = moments.clone().min().unwrap_or(0)..moments.max().unwrap_or(0);
    if !timeline.tracks.is_empty() {
        let mut tracks = Vec::from_iter(&timeline.tracks);
        tracks.sort_by_key(|it| std::cmp::Reverse(it.slices.len()));
        tracks.truncate(MOST_TRACKS);
        tracks.sort_by_key(|it| it.thread);
        writeln!(out, "<h2>Timeline</h2>\n{LEGEND}")?;
        begin(out, tracks.len() * ROW, &counts)?;
        tracks
            .iter()
            .enumerate()
            .try_for_each(|(row, it)| write_track(out, it, row * ROW, &counts))?;
        writeln!(out, "</svg>")?;
        if let more @ 1.. = timeline.tracks.len() - tracks.len() {
            writeln!(out, "<p>And {more} quieter threads, which --perfetto shows.</p>")?;
        }
    }
    timeline.counters.iter().try_for_each(|counter| write_counter(out, counter, &counts))
}

/// Opens a picture of this height, with the counts below it.
fn begin(out: &mut impl Write, height: usize, counts: &Range<u64>) -> io::Result<()> {
    writeln!(out, "<svg viewBox=\"0 -8 {} {}\" role=\"img\">", LEFT + WIDTH + 2.0, height + 30)?;
    for tick in 0..=TICKS {
        let count = counts.start + (counts.end - counts.start) / TICKS * tick;
        let (x, anchor) = (x(count, counts), if tick == TICKS { "end" } else { "middle" });
        writeln!(
            out,
            "<path class=\"grid\" d=\"M{x:.1} 0v{}\"/><text x=\"{x:.1}\" y=\"{}\" text-anchor=\"{anchor}\">{}</text>",
            height + 4,
            height + 17,
            show_count(count)
        )?;
    }
    Ok(())
}

fn label(out: &mut impl Write, y: usize, label: &str) -> io::Result<()> {
    writeln!(out, "<text x=\"{}\" y=\"{y}\" text-anchor=\"end\">{}</text>", LEFT - 6.0, text(label))
}

fn write_track(
    out: &mut impl Write,
    track: &Track,
    top: usize,
    counts: &Range<u64>,
) -> io::Result<()> {
    label(out, top + ROW - 4, &track.name)?;
    for slice in &track.slices {
        let (left, right) = (x(slice.start, counts), x(slice.end, counts));
        let [start, end] = [slice.start, slice.end].map(show_count);
        writeln!(
            out,
            "<rect class=\"{}\" x=\"{left:.2}\" y=\"{top}\" width=\"{:.2}\" height=\"{}\">\
             <title>{}: {start} to {end}</title></rect>",
            slice.category,
            right - left,
            ROW - 2,
            text(&slice.name)
        )?;
    }
    Ok(())
}

fn write_counter(out: &mut impl Write, counter: &Counter, counts: &Range<u64>) -> io::Result<()> {
    let peak = counter.values.iter().map(|&(count, bytes)| (bytes, std::cmp::Reverse(count))).max();
    let Some((peak @ 1.., at)) = peak else { return Ok(()) };
    let (name, at) = (counter.name, show_count(at.0));
    writeln!(out, "<h2>The {name} by count, with a peak of {} at {at}</h2>", show_size(peak))?;
    begin(out, CHART, counts)?;
    for (y, bytes) in [(0, peak), (CHART / 2, peak / 2), (CHART, 0)] {
        label(out, y + 4, &show_size(bytes))?;
        writeln!(out, "<path class=\"grid\" d=\"M{LEFT} {y}h{WIDTH}\"/>")?;
    }
    write!(out, "<path class=\"level\" d=\"M{LEFT} {CHART}")?;
    for &(count, bytes) in &counter.values {
        let y = CHART as f64 * (1.0 - bytes as f64 / peak as f64);
        write!(out, "H{:.1}V{y:.1}", x(count, counts))?;
    }
    writeln!(out, "V{CHART}Z\"/></svg>")
}
