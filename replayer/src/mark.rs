//! The marks that programs set for simulators: instructions that do nothing, with a tag in a register.

use std::fmt::{self, Display};

use pinball_guest::Count;
use pinball_guest::registers::{RAX, RBX};

use crate::tool::{Block, Code, Guest, Tool, Wants};
use crate::{Error, Halt, Listener, Session};

/// How many instructions are searched at a time.
const STRIDE: u64 = 1 << 26;

/// A mark in a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// `__SSC_MARK(tag)`
    Ssc(u32),
    /// Sniper's `SimRoiStart()`
    RoiStart,
    /// Sniper's `SimRoiEnd()`
    RoiEnd,
}

impl Mark {
    /// Reads what [`Display`] writes, in either case.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let tag = text.strip_prefix("@ssc:").map(|tag| match tag.strip_prefix("0x") {
            Some(hex) => u32::from_str_radix(hex, 16),
            None => tag.parse(),
        });
        match &*text {
            "@roi-start" => Some(Self::RoiStart),
            "@roi-end" => Some(Self::RoiEnd),
            _ => tag?.ok().map(Self::Ssc),
        }
    }

    /// Its instruction, the register that holds its tag, and the tag.
    fn form(self) -> (&'static [u8], usize, u32) {
        const FS_ADDR32_NOP: &[u8] = &[0x64, 0x67, 0x90];
        const XCHG_BX_BX: &[u8] = &[0x66, 0x87, 0xdb];
        match self {
            Self::Ssc(tag) => (FS_ADDR32_NOP, RBX, tag),
            Self::RoiStart => (XCHG_BX_BX, RAX, 1),
            Self::RoiEnd => (XCHG_BX_BX, RAX, 2),
        }
    }

    /// Replays to just after the `nth` run of this mark. If it runs less often, returns how often.
    pub(crate) fn run_past(
        self,
        nth: u64,
        session: &mut Session,
        listener: &mut dyn Listener,
    ) -> Result<Result<Halt, u64>, Error> {
        let (encoding, register, tag) = self.form();
        // A tool sees no registers, so a second replay goes ahead and finds where to look at them.
        let mut finder = Finder { encoding, positions: Vec::new(), found: Vec::new() };
        let (mut scout, mut hits) = (session.fork()?, 0);
        while !scout.is_over() {
            let until = scout.count().saturating_add(STRIDE);
            crate::tool::run(&mut scout, &mut finder, Some(until))?;
            for count in finder.found.drain(..) {
                let halt = session.run_to(count + 1, listener)?;
                hits += u64::from(halt.registers.0[register] as u32 == tag);
                if hits == nth {
                    return Ok(Ok(halt));
                }
            }
        }
        Ok(Err(hits))
    }
}

impl Display for Mark {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ssc(tag) => write!(out, "@ssc:{tag:#x}"),
            Self::RoiStart => write!(out, "@roi-start"),
            Self::RoiEnd => write!(out, "@roi-end"),
        }
    }
}

/// Finds the counts at which an instruction with certain bytes runs.
struct Finder {
    encoding: &'static [u8],
    /// For each code, the indexes of such instructions.
    positions: Vec<Vec<usize>>,
    found: Vec<Count>,
}

impl Tool for Finder {
    fn wants(&self) -> Wants {
        Wants::default().blocks()
    }

    fn code(&mut self, code: &Code, _: &Guest) {
        let matching =
            code.encodings().enumerate().filter(|(_, (_, bytes))| *bytes == self.encoding);
        let positions = matching.map(|(index, _)| index).collect();
        self.positions.resize_with(self.positions.len().max(code.id + 1), Vec::new);
        self.positions[code.id] = positions;
    }

    #[inline]
    fn block(&mut self, block: &Block) {
        for &index in self.positions[block.id].iter().filter(|&&it| it < block.instructions.len()) {
            self.found.push(Count(block.count + index as u64));
        }
    }
}
