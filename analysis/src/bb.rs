//! SimPoint's `.bb` files: a line for each slice, with the instructions that each block ran.

use std::io::{self, Write};
use std::path::Path;

use pinball_files::{InputError, Limits, Lines};
use pinball_format::units::show_count;

/// A slice takes 250 bytes while it is clustered. With slices of 30M this is 60T instructions.
pub const MOST_SLICES: usize = 2_000_000;
/// Pin writes a line for each block as well as for each slice.
const LIMITS: Limits =
    Limits { line_bytes: 32 << 20, lines: 20_000_000, bytes: u64::MAX, expansion: 10_000 };
/// SimPoint 3.2 refuses a line of 1 MiB.
const MOST_LINE_BYTES: usize = 1_000_000;

/// The instructions that one block ran within a slice: its runs times its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCount {
    /// SimPoint itself wants numbers from 1; QEMU's start at 0.
    pub block: u64,
    pub instructions: u64,
}

#[derive(Debug, thiserror::Error)]
enum BbError {
    #[error("'{0:.40}' is not :BLOCK:COUNT; if the file was cut short, write it again")]
    NotAPair(String),
    #[error(
        "it has no line end and is a short slice, so the file seems cut short; write it again \
         or, if it is whole, end its last line"
    )]
    Cut,
    #[error("it is over the limit of {} slices; use larger ones", show_count(MOST_SLICES as u64))]
    TooManySlices,
}

impl BlockCount {
    pub(crate) fn new(block: u32, instructions: u64) -> Self {
        Self { block: block.into(), instructions }
    }

    /// The length of `:BLOCK:COUNT `.
    fn text_bytes(&self) -> usize {
        let digits = |number: u64| number.max(1).ilog10() as usize + 1;
        digits(self.block) + digits(self.instructions) + 3
    }
}

/// Shortens a slice whose line SimPoint would refuse. The blocks that ran least are counted with
/// the block before them, which first ran at nearly the same time, so the slice keeps its length.
pub fn fit_line(blocks: &mut Vec<BlockCount>) {
    let mut threshold = 1;
    while blocks.iter().map(BlockCount::text_bytes).sum::<usize>() > MOST_LINE_BYTES {
        threshold *= 2;
        blocks.dedup_by(|next, kept| {
            let merges = next.instructions < threshold && kept.instructions < threshold;
            kept.instructions += if merges { next.instructions } else { 0 };
            merges
        });
    }
}

/// Writes the line of one slice. Blocks that did not run are left out.
pub fn write_slice(out: &mut impl Write, blocks: &[BlockCount]) -> io::Result<()> {
    let (mut line, mut digits) = (b"T".to_vec(), itoa::Buffer::new());
    for count in blocks.iter().filter(|count| count.instructions > 0) {
        for number in [count.block, count.instructions] {
            line.push(b':');
            line.extend_from_slice(digits.format(number).as_bytes());
        }
        line.push(b' ');
    }
    line.push(b'\n');
    out.write_all(&line)
}

/// Calls `each` for every slice of a file from `bbv`, Pin, valgrind, gem5 or QEMU.
pub fn read(file: &Path, mut each: impl FnMut(&[BlockCount])) -> Result<(), InputError> {
    let unreadable = |error| InputError::whole(file, error);
    let mut lines = Lines::open(file, LIMITS).map_err(unreadable)?;
    let (mut blocks, mut slices, mut shortest) = (Vec::new(), 0, u128::MAX);
    while lines.advance().map_err(unreadable)? {
        let Some(pairs) = pairs_of(lines.line()) else { continue };
        let wrong = |error| InputError::at(file, lines.number(), error);
        parse_pairs(pairs, &mut blocks).map_err(wrong)?;
        let length: u128 = blocks.iter().map(|count| u128::from(count.instructions)).sum();
        slices += 1;
        // An editor may drop the last line end, and a slice of full length has lost nothing else.
        if !lines.is_terminated() && length < shortest {
            return Err(wrong(BbError::Cut));
        } else if slices > MOST_SLICES {
            return Err(InputError::whole(file, BbError::TooManySlices));
        } else if length > 0 {
            shortest = shortest.min(length);
        }
        each(&blocks);
    }
    Ok(())
}

/// What follows the `T` of a slice's line. A word that begins with T is not one.
fn pairs_of(line: &str) -> Option<&str> {
    let pairs = line.trim().strip_prefix(['T', 't'])?.trim_start();
    (pairs.is_empty() || pairs.starts_with(':')).then_some(pairs)
}

fn parse_pairs(pairs: &str, blocks: &mut Vec<BlockCount>) -> Result<(), BbError> {
    blocks.clear();
    for pair in pairs.split_ascii_whitespace() {
        blocks.push(parse_pair(pair).ok_or_else(|| BbError::NotAPair(pair.into()))?);
    }
    Ok(())
}

fn parse_pair(pair: &str) -> Option<BlockCount> {
    let (block, instructions) = pair.strip_prefix(':')?.split_once(':')?;
    Some(BlockCount { block: block.parse().ok()?, instructions: instructions.parse().ok()? })
}
