//! The step `check`: the regions against the whole run, on a cache and a branch predictor.

use std::sync::Arc;

use iced_x86::FlowControl;
use pinball_replayer::tool::{Block, Tool, Wants};
use pinball_replayer::{Recording, Session};

use super::steps::why;
use super::{Run, Step, Subject, Why};
use crate::models::{Cache, Misses, Predictor, estimate};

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
    let (cache, predictor) = Default::default();
    let misses = vec![Misses::default(); ends.len()];
    let mut models = Models { cache, predictor, branch: None, ends, stretch: 0, misses, progress };
    let mut session = Session::open(recording, process).map_err(why)?;
    session.run_tool(&mut models, None).map_err(why)?;
    Ok(models.misses)
}

/// A conditional branch, whose outcome the thread's next block shows.
struct Branch {
    thread: u32,
    address: u64,
    target: u64,
}

struct Models<'a> {
    cache: Cache,
    predictor: Predictor,
    branch: Option<Branch>,
    ends: &'a [u64],
    stretch: usize,
    misses: Vec<Misses>,
    progress: &'a dyn Fn(usize),
}

impl Tool for Models<'_> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    /// A block belongs to the stretch in which it begins.
    #[inline]
    fn block(&mut self, block: &Block) {
        while block.count >= self.ends[self.stretch] && self.stretch + 1 < self.ends.len() {
            self.stretch += 1;
            (self.progress)(self.stretch);
        }
        let (misses, instructions) = (&mut self.misses[self.stretch], block.instructions);
        misses.instructions += instructions.len() as u64;
        for access in block.accesses() {
            misses.cache += self.cache.access(access.address, access.size.into());
        }
        if let Some(branch) = self.branch.take().filter(|branch| branch.thread == block.thread) {
            let taken = instructions[0].ip() == branch.target;
            misses.branch += u64::from(self.predictor.mispredicts(branch.address, taken));
        }
        let last = &instructions[instructions.len() - 1];
        if last.flow_control() == FlowControl::ConditionalBranch {
            let (thread, address, target) = (block.thread, last.ip(), last.near_branch_target());
            self.branch = Some(Branch { thread, address, target });
        }
    }
}
