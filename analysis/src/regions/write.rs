//! Writes regions files with the comments that PinPoints' scripts parse.

use std::io::{self, Write};

use super::{Counts, Marker, Markers, Region, Span};

/// The run that the regions stand for.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub instructions: u64,
    pub slices: usize,
}

pub fn write_by_count(
    out: &mut impl Write,
    regions: &[Region<Counts>],
    workload: Workload,
) -> io::Result<()> {
    writeln!(
        out,
        "# comment,thread-id,region-id,simulation-region-start-icount,\
         simulation-region-end-icount,region-weight\n"
    )?;
    for region in regions {
        let (Region { id, weight, .. }, Counts { start, length }) = (region, region.bounds);
        let slice = region.slice.map(|slice| format!(" Slice = {slice}")).unwrap_or_default();
        writeln!(
            out,
            "# Region = {id}{slice} Icount = {start} Length = {length} Weight = {weight:.7}"
        )?;
        let (comment, thread) = (comment(region), thread(region));
        writeln!(out, "{comment},{thread},{id},{start},{},{weight:.7}\n", start + length)?;
    }
    write_totals(out, regions.iter().map(|region| region.bounds.length), workload)
}

pub fn write_by_address(
    out: &mut impl Write,
    regions: &[Region<Markers>],
    workload: Workload,
) -> io::Result<()> {
    writeln!(
        out,
        "# comment,thread-id,region-id,start-pc,start-image-name,start-image-offset,\
         start-pc-count,end-pc,end-image-name,end-image-offset,end-pc-count,\
         end-pc-relative-count,region-length,region-weight,region-multiplier,region-type\n"
    )?;
    for region @ Region { id, weight, bounds, .. } in regions {
        let (comment, thread, span) = (comment(region), thread(region), span(&bounds.span));
        let multiplier = bounds.multiplier;
        writeln!(out, "{comment},{thread},{id},{span},{weight:.7},{multiplier:.3},simulation")?;
    }
    let last_id = regions.iter().map(|region| region.id).max().unwrap_or(0);
    for region @ Region { id, bounds, .. } in regions {
        let Some(warmup) = &bounds.warmup else { continue };
        let (thread, own_id, span) = (thread(region), last_id + id, span(warmup));
        writeln!(out, "Warmup for regionid {id},{thread},{own_id},{span},0.0,0.0,warmup:{id}")?;
    }
    writeln!(out)?;
    write_totals(out, regions.iter().map(|region| region.bounds.span.length), workload)
}

fn comment<B>(region: &Region<B>) -> String {
    let cluster = region.id.saturating_sub(1);
    match region.slice {
        Some(slice) => format!("cluster {cluster} from slice {slice}"),
        None => format!("cluster {cluster}"),
    }
}

fn thread<B>(region: &Region<B>) -> String {
    region.thread.map_or("global".into(), |thread| thread.to_string())
}

fn span(span: &Span) -> String {
    let marker = |Marker { address, image, offset, count }: &Marker| {
        format!("{address:#x},{},{offset:#x},{count}", plain_field(image))
    };
    let Span { start, end, end_relative_count, length } = span;
    format!("{},{},{end_relative_count},{length}", marker(start), marker(end))
}

/// The format has no quoting, so what would split a field or start a formula becomes `_`.
pub(super) fn plain_field(name: &str) -> String {
    let plain = |(index, character): (usize, char)| {
        let is_formula = index == 0 && "=+-@".contains(character);
        let splits = character.is_control() || ",;\"".contains(character);
        if is_formula || splits { '_' } else { character }
    };
    name.char_indices().map(plain).collect()
}

fn write_totals(
    out: &mut impl Write,
    lengths: impl ExactSizeIterator<Item = u64>,
    workload: Workload,
) -> io::Result<()> {
    let count = lengths.len();
    writeln!(out, "# Total instructions in {count} regions = {}", lengths.sum::<u64>())?;
    writeln!(out, "# Total instructions in workload = {}", workload.instructions)?;
    writeln!(out, "# Total slices in workload = {}", workload.slices)
}
