//! Writes regions files with the comments that PinPoints' scripts parse.

use std::io::{self, Write};

use super::region::{Counts, Marker, Markers, Region, Span, plain_field};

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
        let shares = format!("Weight = {weight:.7} Multiplier = {multiplier:.3}");
        write_comments(out, *id, region.slice, &bounds.span, &shares)?;
        writeln!(out, "{comment},{thread},{id},{span},{weight:.7},{multiplier:.3},simulation\n")?;
    }
    let last_id = regions.iter().map(|region| region.id).max().unwrap_or(0);
    for region @ Region { id, bounds, .. } in regions {
        let Some(warmup) = &bounds.warmup else { continue };
        let (thread, own_id, span) = (thread(region), last_id + id, span(warmup));
        write_comments(out, own_id, None, warmup, &format!("WarmupOf = {id}"))?;
        writeln!(out, "Warmup for regionid {id},{thread},{own_id},{span},0.0,0.0,warmup:{id}\n")?;
    }
    write_totals(out, regions.iter().map(|region| region.bounds.span.length), workload)
}

/// The three comments that Intel's `split.pc-csvfile.py` needs before each row.
fn write_comments(
    out: &mut impl Write,
    id: u64,
    slice: Option<usize>,
    Span { start, end, end_relative_count, length }: &Span,
    details: &str,
) -> io::Result<()> {
    let place = |Marker { address, image, offset, count }: &Marker| {
        let image = plain_field(image);
        format!("pc : {address:#x} image: {image} offset: {offset:#x} absolute_count: {count}")
    };
    let slice = slice.map(|slice| format!(" Slice = {slice}")).unwrap_or_default();
    writeln!(out, "# RegionId = {id}{slice} Length = {length} {details}")?;
    writeln!(out, "#Start: {}", place(start))?;
    writeln!(out, "#End: {} relative_count: {end_relative_count}", place(end))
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
