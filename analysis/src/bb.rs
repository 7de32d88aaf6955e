//! SimPoint's `.bb` files: a line for each slice, with the instructions that each block ran.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::InputError;

const MAX_LINE: u64 = 256 << 20;

/// The instructions that one block ran within a slice: its runs times its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCount {
    /// SimPoint itself wants numbers from 1; QEMU's start at 0.
    pub block: u64,
    pub instructions: u64,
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

/// Calls `each` for every slice of a file from Pin, valgrind, gem5 or QEMU, gzipped or not.
pub fn read(file: &Path, mut each: impl FnMut(&[BlockCount])) -> Result<(), InputError> {
    let unreadable = |error| InputError::unreadable(file, error);
    let mut source = open(file).map_err(unreadable)?;
    let (mut text, mut blocks) = (Vec::new(), Vec::new());
    for line in 1.. {
        text.clear();
        match source.by_ref().take(MAX_LINE).read_until(b'\n', &mut text).map_err(unreadable)? {
            0 => break,
            length if length as u64 == MAX_LINE => {
                let message = "the line is over the limit of 256 MiB; is this a .bb file?";
                return Err(InputError::at(file, line, message));
            }
            _ => {}
        }
        for part in encoding_rs::UTF_8.decode_with_bom_removal(&text).0.split('\r') {
            let Some(pairs) = pairs_of(part) else { continue };
            parse_pairs(pairs, &mut blocks).map_err(|why| InputError::at(file, line, why))?;
            each(&blocks);
        }
    }
    Ok(())
}

fn open(file: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut plain = BufReader::with_capacity(1 << 16, File::open(file)?);
    Ok(match plain.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(plain))),
        _ => Box::new(plain),
    })
}

/// What follows the `T` of a slice's line. A word that begins with T is not one.
fn pairs_of(line: &str) -> Option<&str> {
    let pairs = line.trim().strip_prefix(['T', 't'])?.trim_start();
    (pairs.is_empty() || pairs.starts_with(':')).then_some(pairs)
}

fn parse_pairs(pairs: &str, blocks: &mut Vec<BlockCount>) -> Result<(), String> {
    blocks.clear();
    for pair in pairs.split_ascii_whitespace() {
        blocks.push(parse_pair(pair).ok_or_else(|| {
            format!("'{pair:.40}' is not :BLOCK:COUNT; if the file was cut short, drop this line")
        })?);
    }
    Ok(())
}

fn parse_pair(pair: &str) -> Option<BlockCount> {
    let (block, instructions) = pair.strip_prefix(':')?.split_once(':')?;
    Some(BlockCount { block: block.parse().ok()?, instructions: instructions.parse().ok()? })
}
