//! Tools that watch a segment or a gap: which instructions run how often, and which memory is used.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use pinball_guest::{Count, PAGE};
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};
use rustc_hash::FxHashMap;

/// Data accesses are noted in units of this many bytes.
const GRAIN: u64 = 8;
/// How many recently used pages are remembered, to spare most accesses a hash.
const RECENT_PAGES: usize = 256;

/// One instruction that a segment runs.
#[derive(Clone)]
pub struct Site {
    pub instruction: Instruction,
    pub bytes: Vec<u8>,
    pub runs: u64,
    /// The count before its last run.
    pub last_count: Count,
    /// Whether it was ever reached other than from the instruction before it.
    pub is_target: bool,
}

/// What a segment does.
#[derive(Default)]
pub struct Survey {
    /// By address.
    pub sites: BTreeMap<u64, Site>,
    /// The numbers of the pages that it reads, writes or runs.
    pub pages: BTreeSet<u64>,
    /// The counts of instructions that depend on the machine, and so belong in gaps.
    pub unportable: Vec<Count>,
    /// For each page that is used as data, one bit for each grain.
    data: FxHashMap<u64, Grains>,
}

type Grains = [u64; (PAGE / GRAIN / 64) as usize];

impl Survey {
    /// Whether the segment may read or write any of these few bytes.
    pub fn uses_as_data(&self, mut bytes: Range<u64>) -> bool {
        bytes.any(|address| {
            let grain = (address % PAGE / GRAIN) as usize;
            self.data
                .get(&(address / PAGE))
                .is_some_and(|it| it[grain / 64] >> (grain % 64) & 1 != 0)
        })
    }

    fn add_runs(&mut self, code: &KnownCode, completed: usize, runs: Runs) {
        let mut bytes = &code.bytes[..];
        for (index, &instruction) in code.instructions.iter().take(completed).enumerate() {
            let bytes = bytes.split_off(..instruction.len()).unwrap_or_default().to_vec();
            let site = self.sites.entry(instruction.ip()).or_insert(Site {
                instruction,
                bytes,
                runs: 0,
                last_count: Count::ZERO,
                is_target: false,
            });
            site.runs += runs.times;
            site.last_count = site.last_count.max(runs.last_count + index as u64);
            site.is_target |= runs.is_target && index == 0;
            self.pages.extend([instruction.ip(), instruction.next_ip() - 1].map(|it| it / PAGE));
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Runs {
    times: u64,
    last_count: Count,
    is_target: bool,
}

#[derive(Default)]
struct KnownCode {
    instructions: Vec<Instruction>,
    bytes: Vec<u8>,
    has_unportable: bool,
    /// Those that ran all of it.
    runs: Runs,
}

/// What these store differs between machines and from the engine, and simulators lack some.
fn is_unportable(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Xsave
            | Xsave64
            | Xsavec
            | Xsavec64
            | Xsaveopt
            | Xsaveopt64
            | Xrstor
            | Xrstor64
            | Fxsave
            | Fxsave64
            | Fnstenv
            | Fnsave
    )
}

/// Whether to come to the next instruction means that this one did not jump.
fn may_fall_through(instruction: &Instruction) -> bool {
    match instruction.flow_control() {
        FlowControl::Next => true,
        FlowControl::ConditionalBranch => instruction.near_branch_target() != instruction.next_ip(),
        _ => false,
    }
}

/// Makes a [`Survey`].
pub struct Surveyor {
    survey: Survey,
    codes: Vec<KnownCode>,
    /// Where the last instruction falls through to.
    falls_to: Option<u64>,
    /// Pages and the grains that were used since each came here.
    recent: Vec<(u64, Grains)>,
}

impl Surveyor {
    pub fn new() -> Self {
        let recent = vec![(0, Grains::default()); RECENT_PAGES];
        Self { survey: Survey::default(), codes: Vec::new(), falls_to: None, recent }
    }

    pub fn finish(mut self) -> Survey {
        (0..self.codes.len()).for_each(|id| self.retire_code(id));
        (0..RECENT_PAGES).for_each(|slot| self.retire_page(slot, 0));
        self.survey.pages.extend(self.survey.data.keys());
        self.survey
    }

    fn retire_code(&mut self, id: usize) {
        let code = std::mem::take(&mut self.codes[id]);
        if code.runs.times > 0 {
            self.survey.add_runs(&code, code.instructions.len(), code.runs);
        }
    }

    #[cold]
    fn retire_page(&mut self, slot: usize, successor: u64) {
        let (page, used) =
            std::mem::replace(&mut self.recent[slot], (successor, Grains::default()));
        if used != Grains::default() {
            let all = self.survey.data.entry(page).or_default();
            all.iter_mut().zip(used).for_each(|(all, used)| *all |= used);
        }
    }

    #[inline]
    fn use_grain(&mut self, grain: u64) {
        let (page, index) = (grain / (PAGE / GRAIN), (grain % (PAGE / GRAIN)) as usize);
        let slot = page as usize % RECENT_PAGES;
        if self.recent[slot].0 != page {
            self.retire_page(slot, page);
        }
        self.recent[slot].1[index / 64] |= 1 << (index % 64);
    }
}

impl Tool for Surveyor {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, code: &Code, _: &Guest) {
        self.codes.resize_with(self.codes.len().max(code.id + 1), KnownCode::default);
        self.retire_code(code.id);
        self.codes[code.id] = KnownCode {
            instructions: code.instructions.to_vec(),
            bytes: code.bytes.to_vec(),
            has_unportable: code.instructions.iter().any(is_unportable),
            runs: Runs::default(),
        };
    }

    #[inline]
    fn block(&mut self, block: &Block) {
        let (instructions, code) = (block.instructions, &mut self.codes[block.id]);
        let falls_to =
            instructions.last().filter(|it| may_fall_through(it)).map(Instruction::next_ip);
        let is_target =
            std::mem::replace(&mut self.falls_to, falls_to) != Some(instructions[0].ip());
        if instructions.len() == code.instructions.len() {
            let is_target = is_target || code.runs.is_target;
            code.runs =
                Runs { times: code.runs.times + 1, last_count: Count(block.count), is_target };
        } else {
            let runs = Runs { times: 1, last_count: Count(block.count), is_target };
            self.survey.add_runs(code, instructions.len(), runs);
        }
        if code.has_unportable {
            let found = (block.count..).zip(instructions).filter(|(_, it)| is_unportable(it));
            self.survey.unportable.extend(found.map(|(count, _)| Count(count)));
        }
        block.accesses().for_each(|access| {
            let last = access.address.saturating_add(u64::from(access.size.max(1)) - 1);
            (access.address / GRAIN..last / GRAIN + 1).for_each(|grain| self.use_grain(grain));
        });
    }
}

/// Collects the bytes that the instructions of a gap write.
#[derive(Default)]
pub struct Writes(pub Vec<Range<u64>>);

impl Tool for Writes {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn block(&mut self, block: &Block) {
        for write in block.accesses().filter(|it| it.is_write) {
            let end = write.address.saturating_add(write.size.into());
            match self.0.last_mut() {
                Some(last) if last.end == write.address => last.end = end,
                _ => self.0.push(write.address..end),
            }
        }
    }
}
