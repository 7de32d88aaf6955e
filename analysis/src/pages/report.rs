//! The report of `pinball pinpoints`.

use std::io::{self, Write};

use pinball_format::units::show_count;

use super::html::{self, begin_table, text, write_numbers};
use crate::estimate::{Comparison, Estimate};
use crate::summary::{Phase, Summary, show_seconds};

/// A longer run is drawn with several slices to a column.
const COLUMNS: usize = 1000;
const LANE_PIXELS: usize = 18;

pub struct Report<'a> {
    /// The recorded command line.
    pub command: &'a str,
    pub summary: &'a Summary,
    /// Where the slices begin, and where the last one ends.
    pub bounds: &'a [u64],
    pub slice_size: u64,
    /// The cluster of each slice; empty if the clustering did not run.
    pub labels: &'a [usize],
    /// Whether there are traces, and a script that simulates them.
    pub has_traces: bool,
}

impl Report<'_> {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        html::begin(out, &format!("Regions of {}", self.command))?;
        self.write_overview(out)?;
        if !self.labels.is_empty() {
            self.write_timeline(out)?;
            self.write_regions(out)?;
        }
        if let Some(estimate) = &self.summary.check {
            write_estimate(out, estimate)?;
        }
        if self.has_traces {
            writeln!(
                out,
                "<h2>Simulate</h2>\n<p>In this directory:</p>\n\
                 <pre>./simulate.sh PATH/TO/champsim\npinball combine .</pre>"
            )?;
        }
        write_phases(out, &self.summary.phases)?;
        html::end(out)
    }

    fn write_overview(&self, out: &mut impl Write) -> io::Result<()> {
        let Summary { exit, instructions, regions, warnings, .. } = self.summary;
        let ending = exit.map_or("has no recorded end".into(), |exit| exit.to_string());
        let kept: u64 = regions.iter().map(|region| region.length).sum();
        writeln!(
            out,
            "<p>The program ran {} instructions and {ending}. Slices of {}: {}. Regions: {}, \
             with {:.2}% of the instructions.</p>",
            show_count(*instructions),
            show_count(self.slice_size),
            show_count(self.labels.len() as u64),
            regions.len(),
            100.0 * kept as f64 / (*instructions).max(1) as f64
        )?;
        warnings.iter().try_for_each(|note| writeln!(out, "<p class=\"note\">{}</p>", text(note)))
    }

    /// A lane for each cluster, filled where the run is in it.
    fn write_timeline(&self, out: &mut impl Write) -> io::Result<()> {
        let lanes = self.labels.iter().max().map_or(0, |last| last + 1);
        let height = lanes * LANE_PIXELS;
        writeln!(
            out,
            "<h2>Phase timeline</h2>\n<p>Each row is a cluster of slices that run the same code. \
             A ring marks the region that stands for it.</p>\n\
             <svg height=\"{}\" role=\"img\" aria-label=\"The cluster of each slice\">",
            height + 20
        )?;
        for lane in 0..lanes {
            self.write_lane(out, lane)?;
        }
        for region in &self.summary.regions {
            let Some((slice, lane)) = self.place(region.start) else { continue };
            let (x, y) = (self.x(slice as f64 + 0.5), lane * LANE_PIXELS + 8);
            writeln!(
                out,
                "<circle cx=\"{x:.3}%\" cy=\"{y}\" r=\"5\" fill=\"#fff\" stroke=\"#000\" \
                 stroke-width=\"2\"><title>{}: slice {slice}</title></circle>",
                text(&region.path)
            )?;
        }
        writeln!(
            out,
            "<text x=\"{:.3}%\" y=\"{y}\">start</text>\
             <text x=\"100%\" y=\"{y}\" text-anchor=\"end\">{} instructions</text></svg>",
            self.x(0.0),
            show_count(self.summary.instructions),
            y = height + 15
        )
    }

    fn write_lane(&self, out: &mut impl Write, lane: usize) -> io::Result<()> {
        let top = lane * LANE_PIXELS;
        writeln!(out, "<text y=\"{}\">{}</text><g fill=\"{}\">", top + 12, lane + 1, colour(lane))?;
        let per_column = self.labels.len().div_ceil(COLUMNS);
        let members = |column: &[usize]| column.iter().filter(|&&label| label == lane).count();
        let columns: Vec<_> =
            self.labels.chunks(per_column).map(|c| (members(c), c.len())).collect();
        let mut first = 0;
        for run in columns.chunk_by(|a, b| a == b) {
            let (members, slices) = run[0];
            let (left, right) = (self.x(first as f64), self.x((first + run.len() * slices) as f64));
            first += run.len() * slices;
            let share = members as f64 / slices as f64;
            let opacity = if members == 0 { 0.07 } else { 0.3 + 0.7 * share };
            writeln!(
                out,
                "<rect x=\"{left:.3}%\" y=\"{top}\" width=\"{:.3}%\" height=\"16\" \
                 opacity=\"{opacity:.2}\"/>",
                right - left
            )?;
        }
        writeln!(out, "</g>")
    }

    /// Where a slice begins, in percent of the width. The lanes' numbers stand to the left.
    fn x(&self, slice: f64) -> f64 {
        3.0 + 96.5 * slice / self.labels.len() as f64
    }

    /// The slice at a count, and its cluster.
    fn place(&self, count: u64) -> Option<(usize, usize)> {
        let slice = self.bounds.partition_point(|&start| start <= count).checked_sub(1)?;
        Some((slice, *self.labels.get(slice)?))
    }

    fn write_regions(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "<h2>Regions</h2>")?;
        begin_table(out, "Region", &["Slice", "Start", "Length", "Warm-up", "Weight", ""])?;
        for region in &self.summary.regions {
            let (slice, lane) = self.place(region.start).unwrap_or_default();
            let counts = [slice as u64, region.start, region.length, region.warmup];
            write!(out, "<tr><td>{}</td>", text(&region.path))?;
            write_numbers(out, &counts.map(show_count))?;
            write_numbers(out, &[format!("{:.4}", region.weight)])?;
            let (width, colour) = (region.weight * 16.0, colour(lane));
            writeln!(
                out,
                "<td><span class=\"bar\" style=\"width:{width:.2}rem;background:{colour}\">\
                 </span></td></tr>"
            )?;
        }
        writeln!(out, "</table>")
    }
}

fn write_estimate(out: &mut impl Write, estimate: &Estimate) -> io::Result<()> {
    writeln!(
        out,
        "<h2>Error</h2>\n<p>Misses per thousand instructions, after warm-up, in two models that \
         the clustering did not see. The last column is the mean error of as many slices drawn \
         at random.</p>"
    )?;
    begin_table(out, "Model", &["Whole run", "Weighted regions", "Error", "Random slices"])?;
    let models = [("Data cache, 32 KiB", estimate.cache), ("Branch predictor", estimate.branch)];
    for (name, Comparison { whole, regions, error, random_error, .. }) in models {
        let percent = |share: f64| format!("{:.2}%", share * 100.0);
        write!(out, "<tr><td>{name}</td>")?;
        write_numbers(out, &[whole, regions].map(|rate| format!("{rate:.4}")))?;
        write_numbers(out, &[error, random_error].map(|e| e.map_or("no misses".into(), percent)))?;
        writeln!(out, "</tr>")?;
    }
    writeln!(out, "</table>")
}

fn write_phases(out: &mut impl Write, phases: &[Phase]) -> io::Result<()> {
    writeln!(out, "<h2>Phases</h2>\n<table>")?;
    for phase in phases {
        let status = phase.status.name();
        let (name, reason) = (text(&phase.name), text(phase.reason.as_deref().unwrap_or("")));
        write!(out, "<tr><td>{name}</td><td class=\"{status}\">{status}</td>")?;
        write_numbers(out, &[show_seconds(phase.seconds)])?;
        writeln!(out, "<td>{reason}</td></tr>")?;
    }
    writeln!(out, "</table>")
}

/// Steps by the golden angle, so that neighbours differ however many there are.
fn colour(cluster: usize) -> String {
    format!("hsl({} 65% 45%)", (210 + cluster * 137) % 360)
}
