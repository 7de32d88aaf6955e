//! Joins bzip2 blocks that were compressed apart into one stream. Blocks end on any bit.

use std::io::{self, Write};

/// bzip2's first pass may grow its input by a quarter, and a block holds 900,000 bytes.
pub const MAX_CHUNK: usize = 700_000;
pub const HEADER: &[u8] = b"BZh9";
const END_MARK: u64 = 0x1772_4538_5090;
const END_BITS: usize = 48 + 32;

/// One compressed block, without a stream's header and end.
pub struct Block {
    bytes: Vec<u8>,
    bits: usize,
    crc: u32,
}

/// `chunk` has from 1 to [`MAX_CHUNK`] bytes.
pub fn compress(chunk: &[u8]) -> io::Result<Block> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::best());
    encoder.write_all(chunk)?;
    let bytes = encoder.finish()?.split_off(HEADER.len());
    let tail = bytes.iter().fold(0u128, |tail, &byte| tail << 8 | u128::from(byte));
    let padding = (0..8)
        .find(|padding| (tail >> (padding + 32)) as u64 & ((1 << 48) - 1) == END_MARK)
        .ok_or_else(|| io::Error::other("a bzip2 stream has no end mark"))?;
    // The checksum of a stream of one block is that of the block.
    Ok(Block { bits: bytes.len() * 8 - padding - END_BITS, crc: (tail >> padding) as u32, bytes })
}

#[derive(Default)]
pub struct Joiner {
    /// Its low `pending_bits` are not yet written.
    pending: u64,
    pending_bits: usize,
    crc: u32,
}

impl Joiner {
    pub fn join(&mut self, block: &Block) -> Vec<u8> {
        let mut out = Vec::with_capacity(block.bytes.len());
        let (whole, rest) = (block.bits / 8, block.bits % 8);
        block.bytes[..whole].iter().for_each(|&byte| self.push(byte.into(), 8, &mut out));
        self.push(u64::from(block.bytes[whole]) >> (8 - rest), rest, &mut out);
        self.crc = self.crc.rotate_left(1) ^ block.crc;
        out
    }

    pub fn end(&mut self) -> Vec<u8> {
        let mut out = Vec::new();
        self.push(END_MARK, 48, &mut out);
        self.push(self.crc.into(), 32, &mut out);
        self.push(0, 7, &mut out);
        out
    }

    fn push(&mut self, value: u64, bits: usize, out: &mut Vec<u8>) {
        self.pending = self.pending << bits | value;
        self.pending_bits += bits;
        while self.pending_bits >= 8 {
            self.pending_bits -= 8;
            out.push((self.pending >> self.pending_bits) as u8);
        }
    }
}
