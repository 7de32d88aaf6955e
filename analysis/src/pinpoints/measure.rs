//! The step `check`: the regions against the whole run, on a cache and a branch predictor.

use std::sync::Arc;

use iced_x86::FlowControl;
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};
use pinball_replayer::{Recording, Session};

use super::steps::why;
use super::{Run, Step, Subject, Why};
use crate::models::{Cache, Misses, Predictor, estimate};
use crate::trace::keep;

impl Run<'_> {
    pub fn check(&mut self) -> Result<(), Why> {
        let Subject { recording, process } = self.subject();
        let bounds = self.slice_bounds();
        let progress = |done| self.host.progress(Step::Check, done as u64, bounds.len() as u64);
        let slices = measure(recording, process.index, &bounds[1..], &progress)?;
        let regions = self.for_each_region(Step::Check, |region, recording| {
            let ends = [region.start, region.start + region.length];
            Ok((region.weight, measure(recording, process.index, &ends, &|_| {})?[1]))
        })?;
        self.directory.state.check = estimate(&slices, &regions, self.settings.seed);
        Ok(())
    }
}

/// The misses in each stretch of a pinball up to one of `ends`, on models that start empty.
fn measure(
    recording: &Arc<Recording>,
    process: u32,
    ends: &[u64],
    progress: &dyn Fn(usize),
) -> Result<Vec<Misses>, Why> {
    let (cache, predictor, codes, branch, now, misses, decided) = Default::default();
    let end = ends.first().copied().unwrap_or(u64::MAX);
    let outcomes = [(0, false); BATCH];
    let mut models = Models {
        cache,
        predictor,
        codes,
        branch,
        outcomes,
        decided,
        now,
        end,
        ends,
        misses,
        progress,
    };
    Session::open(recording, process)
        .and_then(|mut it| it.run_tool(&mut models, None))
        .map_err(why)?;
    while models.misses.len() < ends.len() {
        models.end_stretch();
    }
    Ok(models.misses)
}

/// Outcomes of branches go to the predictor in batches of this many.
const BATCH: usize = 1 << 10;

/// A conditional branch, whose outcome the thread's next block shows. The default is none.
#[derive(Clone, Copy, Default)]
struct Branch {
    address: u64,
    target: u64,
}

/// What a block needs of its code, which is too large to read each time.
#[derive(Clone, Copy, Default)]
struct Outline {
    start: u64,
    length: usize,
    branch: Branch,
}

struct Models<'a> {
    cache: Cache,
    predictor: Predictor,
    codes: Vec<Outline>,
    branch: Branch,
    outcomes: [(u64, bool); BATCH],
    decided: usize,
    /// The present stretch, and where it ends.
    now: Misses,
    end: u64,
    ends: &'a [u64],
    misses: Vec<Misses>,
    progress: &'a dyn Fn(usize),
}

impl Models<'_> {
    #[cold]
    fn predict(&mut self) {
        let outcomes = &self.outcomes[..std::mem::take(&mut self.decided)];
        self.now.branch += self.predictor.misses(outcomes.iter().copied());
    }

    #[cold]
    fn end_stretch(&mut self) {
        self.predict();
        let cache = self.cache.take_misses();
        self.misses.push(Misses { cache, ..std::mem::take(&mut self.now) });
        self.end = self.ends.get(self.misses.len()).copied().unwrap_or(u64::MAX);
        (self.progress)(self.misses.len());
    }
}

impl Tool for Models<'_> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, &Code { id, instructions, .. }: &Code, _: &Guest) {
        let last = instructions.last();
        let branch = last
            .filter(|last| last.flow_control() == FlowControl::ConditionalBranch)
            .map(|last| Branch { address: last.ip(), target: last.near_branch_target() })
            .unwrap_or_default();
        let (start, length) = (instructions[0].ip(), instructions.len());
        keep(&mut self.codes, id, Outline { start, length, branch });
    }

    /// A block belongs to the stretch in which it begins.
    #[inline(always)]
    fn block(&mut self, block: &Block) {
        while block.count >= self.end && self.misses.len() + 1 < self.ends.len() {
            self.end_stretch();
        }
        let Outline { start, length, branch } = self.codes[block.id];
        let own = if block.instructions.len() == length { branch } else { Branch::default() };
        let Branch { address, target } = std::mem::replace(&mut self.branch, own);
        self.outcomes[self.decided % BATCH] = (address, start == target);
        self.decided += usize::from(address != 0);
        if self.decided == BATCH {
            self.predict();
        }
        self.now.instructions += block.instructions.len() as u64;
        block.accesses().for_each(|access| self.cache.access(access.address, access.size));
    }

    fn switch(&mut self, _: u32, _: u32, _: u64) {
        self.branch = Branch::default();
    }
}
