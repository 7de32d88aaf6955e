//! Walks through a process segment by segment, and writes the script that runs it.
//!
//! One replay, the scout, runs a segment ahead to survey it. The other stands where the executable
//! will stand, and supplies memory and registers.

use std::ops::Range;
use std::sync::Arc;

use pinball_format::Process;
use pinball_guest::PAGE;
use pinball_replayer::{Count, Error, Halt, Recording, Session};

use crate::ExportError;
use crate::elf::Executable;
use crate::gaps::{Gap, Gaps};
use crate::layout::STOP;
use crate::memory::Memory;
use crate::patch::{self, Choice, JUMP_BYTES, STOP_COST, Stop};
use crate::script::{Operation, Script, ThreadState};
use crate::survey::{Survey, Surveyor, Writes};

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The count at which the warm-up ends.
    pub warmup_end: Count,
    /// Reset gem5's statistics there. Nothing else can then run the executable.
    pub gem5: bool,
}

/// How the executable's instructions differ from the recording's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The guest's own that it runs.
    pub run: u64,
    /// Those whose recorded results it copies instead.
    pub skipped: u64,
    /// About how many it adds to stop the guest, after it has loaded the memory.
    pub added: u64,
    pub stops: u64,
}

/// `progress` is told each count that is reached.
pub fn export(
    recording: &Arc<Recording>,
    process: &Process,
    options: Options,
    progress: &mut dyn FnMut(Count),
) -> Result<(Executable, Tally), ExportError> {
    let (mut count, end) = (Count(process.first_count), Count(process.instructions));
    let mut planner = Planner::new(Session::open(recording, process.index)?, count)?;
    let mut warmup_end = Some(options.warmup_end.min(end).max(count));
    warmup_end.into_iter().for_each(|count| _ = planner.gaps.add(count..count));
    let mut stopped_at = count;
    loop {
        let gap = planner.gaps.take_at(count);
        count = gap.counts.end.min(end);
        planner.tally.skipped += count - stopped_at;
        if warmup_end.take_if(|it| *it <= gap.counts.end).is_some() {
            planner.script.push(Operation::MarkBegin, &[]);
            if options.gem5 {
                planner.script.push(Operation::ResetGem5, &[]);
            }
        }
        if count >= end {
            break;
        }
        planner.cross(gap, stopped_at)?;
        (stopped_at, count) = planner.run_segment(count, end)?;
        progress(count);
    }
    planner.script.push(Operation::Exit, &[]);
    Ok((Executable::new(planner.script, &planner.memory.mappings())?, planner.tally))
}

struct Planner {
    session: Session,
    scout: Session,
    gaps: Gaps,
    memory: Memory,
    script: Script,
    /// What the executable's CPU holds when the script so far has run.
    state: ThreadState,
    tally: Tally,
}

impl Planner {
    fn new(mut session: Session, first_count: Count) -> Result<Self, Error> {
        let (gaps, scout) = (Gaps::find(session.fork()?, first_count)?, session.fork()?);
        let (memory, script, state, tally) = Default::default();
        Ok(Self { session, scout, gaps, memory, script, state, tally })
    }

    /// Goes from the last stop to the end of a gap, and notes what changes on the way.
    fn cross(&mut self, gap: Gap, stopped_at: Count) -> Result<(), Error> {
        let mut writes = Writes::default();
        if stopped_at < gap.counts.end {
            pinball_replayer::tool::run(&mut self.session, &mut writes, Some(gap.counts.end))?;
        }
        writes.0.into_iter().chain(gap.changed).for_each(|it| self.memory.mark_stale(it));
        Ok(())
    }

    /// Runs from `start` towards the next gap. Returns the count at which the guest stops, and the
    /// count up to which instructions are then skipped.
    fn run_segment(&mut self, start: Count, end: Count) -> Result<(Count, Count), Error> {
        let (mut survey, segment, end_address) = self.survey(start, end)?;
        let (stop, next) = match patch::choose(&survey, segment.clone(), end_address) {
            Choice::Last(stop) => (stop, segment.end),
            Choice::Earlier(stop) => (stop, stop.count),
            Choice::None => return Ok((start, segment.end)),
        };
        survey.pages.extend([stop.address, stop.address + JUMP_BYTES - 1].map(|it| it / PAGE));
        self.memory.refresh(&survey.pages, &mut self.session, &mut self.script)?;
        if self.install(&survey, &stop).is_none() {
            return Ok((start, segment.end));
        }
        let (first, last) = (self.state_at(start)?, self.state_at(stop.count)?);
        self.script.run(&self.state, &first, &last.registers);
        self.state = last;
        self.tally.run += stop.count - start;
        self.tally.added += stop.overhead() + STOP_COST;
        self.tally.stops += 1;
        Ok((stop.count, next))
    }

    /// Returns also the segment's counts, and the address at which it ends.
    fn survey(&mut self, start: Count, end: Count) -> Result<(Survey, Range<Count>, u64), Error> {
        loop {
            let segment = start..self.gaps.next_start().map_or(end, |next| next.min(end));
            if self.scout.count() > start {
                self.scout = self.session.fork()?;
            }
            run_to(&mut self.scout, start)?;
            let mut surveyor = Surveyor::new();
            let halt =
                pinball_replayer::tool::run(&mut self.scout, &mut surveyor, Some(segment.end))?;
            let survey = surveyor.finish();
            if survey.unportable.is_empty() {
                return Ok((survey, segment, halt.map_or(0, |it| it.registers.pc().0)));
            }
            survey.unportable.iter().for_each(|&count| _ = self.gaps.add(count..count + 1));
        }
    }

    /// Writes the patch and its stub, unless there is no room for that nearby.
    fn install(&mut self, survey: &Survey, stop: &Stop) -> Option<()> {
        let address = self.memory.stub_near(stop.address, &survey.pages)?;
        let (counter, jump) = (address + PAGE, patch::jump(stop.address, address)?);
        let stub = patch::stub(survey, stop, address, counter, STOP)?;
        if stop.passes > 0 {
            let words = [stop.passes + 1, 0].map(u64::to_le_bytes).concat();
            self.memory.overwrite(counter, &words, &mut self.script);
        }
        self.memory.overwrite(address, &stub, &mut self.script);
        self.memory.overwrite(stop.address, &jump, &mut self.script);
        Some(())
    }

    fn state_at(&mut self, count: Count) -> Result<ThreadState, Error> {
        let Halt { task, registers, .. } = run_to(&mut self.session, count)?;
        Ok(ThreadState { registers, vectors: self.session.vectors(task)?.into() })
    }
}

/// Runs without the tracing that a tool has left on.
fn run_to(session: &mut Session, count: Count) -> Result<Halt, Error> {
    if let Some(halt) = session.position().filter(|halt| halt.count == count) {
        return Ok(halt.clone());
    }
    session.observe(Default::default())?;
    session.run_to(count, &mut ())
}
