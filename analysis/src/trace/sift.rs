//! SIFT, the trace format of the Sniper simulator, for one thread.
//!
//! Sniper decodes each instruction itself, and expects an address for each of its memory operands
//! in the order that Intel's decoder gives them. It also takes the code at an address to be the same
//! for ever, so code that replaces other code is given a free address above its own.

use std::io::{self, Write};

use flate2::write::ZlibEncoder;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind};
use rustc_hash::FxHashMap;

use super::one_thread::{Access, Encode};

const MAGIC: &[u8] = b"SIFT";
const OPTION_ZLIB: u64 = 1;
const OPTION_VARIABLE_CODE: u64 = 4;
const RECORD_CODE: u8 = 11;
const RECORD_END: u8 = 0xff;
const MOST_ADDRESSES: usize = 2;
/// What each replacement adds to the address of code.
const RELOCATION: u64 = 1 << 32;

// The bits above an instruction's number of addresses.
const IS_BRANCH: u8 = 1 << 2;
const TAKEN: u8 = 1 << 3;
const IS_PREDICATED: u8 = 1 << 4;
const EXECUTED: u8 = 1 << 5;

/// A file after its header, which is never compressed.
pub enum Body<'a> {
    Plain(&'a mut dyn Write),
    Zlib(ZlibEncoder<&'a mut dyn Write>),
}

impl<'a> Body<'a> {
    pub fn begin(out: &'a mut dyn Write, zlib: bool) -> io::Result<Self> {
        let options = OPTION_VARIABLE_CODE | if zlib { OPTION_ZLIB } else { 0 };
        out.write_all(&[MAGIC, &[0; 4], &options.to_le_bytes()].concat())?;
        Ok(match zlib {
            true => Self::Zlib(ZlibEncoder::new(out, flate2::Compression::fast())),
            false => Self::Plain(out),
        })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_all(&[0, RECORD_END, 0, 0, 0, 0])?;
        match self {
            Self::Plain(_) => Ok(()),
            Self::Zlib(encoder) => encoder.finish().map(drop),
        }
    }
}

impl Write for Body<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(out) => out.write(bytes),
            Self::Zlib(encoder) => encoder.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub struct Template {
    address: u64,
    length: u8,
    operands: u8,
    /// `movs` and `pop` name the operand that they write first.
    writes_first: bool,
    is_repeated: bool,
    /// Where a conditional branch goes if it is taken. Sniper counts no other kind as a branch.
    condition_target: Option<u64>,
}

#[derive(Default)]
pub struct Encoder {
    records: u64,
    /// Where the last instruction ended.
    next_address: u64,
    /// The address in the file of each instruction so far, by its own address and its bytes.
    placed: FxHashMap<(u64, Box<[u8]>), u64>,
    /// For each address that the file has used, how many replacements of its code there have been.
    replacements: FxHashMap<u64, u64>,
}

impl Encoder {
    /// Puts the code in the file unless it is there, and returns its address there.
    fn place(&mut self, own: u64, bytes: &[u8], out: &mut Vec<u8>) -> u64 {
        *self.placed.entry((own, bytes.into())).or_insert_with(|| {
            let mut address = own;
            while let Some(count) = self.replacements.get_mut(&address) {
                *count += 1;
                address += *count * RELOCATION;
            }
            self.replacements.insert(address, 0);
            out.extend([0, RECORD_CODE]);
            out.extend((8 + bytes.len() as u32).to_le_bytes());
            out.extend(address.to_le_bytes());
            out.extend(bytes);
            address
        })
    }

    #[inline]
    fn record(&mut self, it: &Template, accesses: &[Access], next: u64, out: &mut Vec<u8>) {
        // A `rep` with a count of 0, or a gather with an empty mask, has operands but no access.
        let is_skipped = accesses.is_empty() && it.operands != 0;
        let branch = it.condition_target.map(|target| if target == next { TAKEN } else { 0 });
        let flags = it.operands | branch.map_or(0, |taken| IS_BRANCH | taken);
        if it.address == self.next_address && !it.is_repeated && !is_skipped {
            out.push(it.length | flags << 4);
        } else {
            let predicate = if it.is_repeated || is_skipped { IS_PREDICATED } else { 0 };
            out.extend([it.length << 4, flags | predicate | if is_skipped { 0 } else { EXECUTED }]);
            out.extend(it.address.to_le_bytes());
        }
        for operand in 0..usize::from(it.operands) {
            let index = if it.writes_first { 1 - operand } else { operand };
            let access = accesses.get(index).or(accesses.first());
            out.extend(access.map_or(0, |access| access.address).to_le_bytes());
        }
        (self.next_address, self.records) = (it.address + u64::from(it.length), self.records + 1);
    }
}

impl Encode for Encoder {
    type Template = Template;

    fn template(
        &mut self,
        instruction: &Instruction,
        bytes: &[u8],
        factory: &mut InstructionInfoFactory,
        out: &mut Vec<u8>,
    ) -> Template {
        use Mnemonic::{Lea, Movsb, Movsd, Movsq, Movsw, Nop, Pop, Reservednop};
        let names_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
            && !matches!(instruction.mnemonic(), Lea | Nop | Reservednop);
        let used = factory.info(instruction).used_memory().len();
        let operands = used.max(names_memory.into()).min(MOST_ADDRESSES);
        let has_repeat_prefix = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Template {
            address: self.place(instruction.ip(), bytes, out),
            length: bytes.len() as u8,
            operands: operands as u8,
            writes_first: operands == 2
                && matches!(instruction.mnemonic(), Movsb | Movsw | Movsd | Movsq | Pop),
            is_repeated: instruction.is_string_instruction() && has_repeat_prefix,
            condition_target: (instruction.flow_control() == FlowControl::ConditionalBranch)
                .then(|| instruction.near_branch_target()),
        }
    }

    #[inline]
    fn append(&mut self, it: &Template, accesses: &[Access], next: u64, out: &mut Vec<u8>) {
        match it.is_repeated && !accesses.is_empty() {
            true => {
                accesses.chunks(it.operands.into()).for_each(|own| self.record(it, own, 0, out))
            }
            false => self.record(it, accesses, next, out),
        }
    }

    fn records(&self) -> u64 {
        self.records
    }
}
