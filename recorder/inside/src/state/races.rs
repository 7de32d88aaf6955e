//! Finds the places where a chaotic schedule should switch threads.
//!
//! Slices of random length end in the code that runs most, and miss a short window in code that runs
//! seldom. So the first runs of each instruction are sampled, to learn which use memory that another
//! thread writes. Before those, the thread often gives way.

use alloc::collections::BTreeMap;

use pinball_engine::{Instruction, Machine, Sampler};
use pinball_format::event::Task;
use pinball_guest::{Count, GuestAddr};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// How many runs of an instruction are sampled: until it is seen to share memory, and after that.
const PRIVATE_RUNS: u32 = 24;
const SHARING_RUNS: u32 = 4096;
/// Before an instruction that shares, a thread gives way with odds of one in `2 + runs / this`.
const EAGER_RUNS: u32 = 32;
/// Before any other, which may yet turn out to, the odds are one in this.
const BLIND_ODDS: u32 = 256;
/// After each so many samples, half of the code is left alone, so that a large program goes on.
const SAMPLES_BEFORE_THINNING: u64 = 1 << 16;
/// A sample costs as much as some thousand instructions, so these many pay for one.
const INSTRUCTIONS_PER_SAMPLE: u64 = 1 << 12;
/// The words of memory whose last users are known.
const MOST_WORDS: usize = 1 << 16;

#[derive(Default)]
struct Site {
    runs: u32,
    shares: bool,
}

/// The last thread and instruction to read a word, and to write it.
#[derive(Default)]
struct Users {
    reader: Option<(Task, GuestAddr)>,
    writer: Option<(Task, GuestAddr)>,
}

pub struct RaceFinder {
    random: ChaCha8Rng,
    sites: BTreeMap<GuestAddr, Site>,
    words: BTreeMap<GuestAddr, Users>,
    /// The samples since the last thinning, and the count at which that was.
    spent: (u64, Count),
}

impl RaceFinder {
    /// For a process that has made a thread. One seed in four does without, since the switches of
    /// a finder can keep a thread from ever running far alone.
    pub fn start(machine: &mut Machine, seed: u64) -> Option<Self> {
        let mut random = ChaCha8Rng::seed_from_u64(!seed);
        if seed.is_multiple_of(4) {
            return None;
        }
        machine.translator.sampler = Some(Sampler::new(random.next_u64()));
        machine.flush();
        let (sites, words) = Default::default();
        Some(Self { random, sites, words, spent: (0, machine.cpu.count) })
    }

    /// Learns from an instruction that `thread` is about to run. Returns whether it should give way first.
    pub fn sample(
        &mut self,
        machine: &mut Machine,
        thread: Task,
        instruction: &Instruction,
    ) -> bool {
        let pc = machine.cpu.registers.pc();
        for access in machine.cpu.accesses(instruction) {
            self.note_access(GuestAddr(access.address.0 & !7), (thread, pc), access.writes);
        }
        let site = self.sites.entry(pc).or_default();
        site.runs += 1;
        let (most_runs, odds) = match site.shares {
            true => (SHARING_RUNS, 2 + site.runs / EAGER_RUNS),
            false => (PRIVATE_RUNS, BLIND_ODDS),
        };
        let (count, (samples, since)) = (machine.cpu.count, &mut self.spent);
        let earned = since.budget_until(count).unwrap_or(0) / INSTRUCTIONS_PER_SAMPLE;
        *samples += 1;
        if let Some(sampler) = &mut machine.translator.sampler {
            if site.runs >= most_runs {
                sampler.drop_instruction(pc);
            }
            if *samples > SAMPLES_BEFORE_THINNING + earned {
                sampler.thin();
                self.spent = (0, count);
            }
        }
        self.random.next_u32().is_multiple_of(odds)
    }

    fn note_access(&mut self, word: GuestAddr, (thread, pc): (Task, GuestAddr), writes: bool) {
        if self.words.len() >= MOST_WORDS {
            self.words.clear();
        }
        let users = self.words.entry(word).or_default();
        let rivals = [users.writer, users.reader.filter(|_| writes)].into_iter().flatten();
        for (_, its_pc) in rivals.filter(|&(other, _)| other != thread) {
            [pc, its_pc].into_iter().for_each(|pc| self.sites.entry(pc).or_default().shares = true);
        }
        *if writes { &mut users.writer } else { &mut users.reader } = Some((thread, pc));
    }
}
