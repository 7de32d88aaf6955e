//! Replays a stretch in a copy of the session, in order to find the last trap in it.

use pinball_format::event::{Registers, Task};
use pinball_guest::Count;

use super::timeline::{Position, Timeline};
use super::traps::{Client, SLICE, Stop, Traps};
use crate::{Error, Goal, Listener, Reason, Session};

/// A trap that a scan has passed.
#[derive(Clone, Copy)]
pub struct Hit {
    pub at: Position,
    pub thread: u32,
    pub stop: Stop,
}

/// Keeps the last hit. Breakpoints are probes here, which do not halt the sandbox.
pub struct Scan<'a> {
    process: u32,
    timeline: &'a Timeline,
    pub last: Option<Hit>,
}

impl<'a> Scan<'a> {
    /// Replays `session` up to `end`. `None` if the client interrupts it.
    pub fn run(
        mut session: Session,
        end: Count,
        traps: &Traps,
        timeline: &'a Timeline,
        client: &mut dyn Client,
    ) -> Result<Option<Self>, Error> {
        Traps { breakpoints: Vec::new(), ..traps.clone() }.arm(&mut session)?;
        session.set_probes(traps.breakpoints.clone())?;
        let (process, mut count) = (session.process(), session.count());
        let mut scan = Self { process, timeline, last: None };
        let mut goal = Goal { syscalls: traps.syscalls.is_some(), ..Goal::default() };
        while count < end && !session.is_over() {
            if client.is_interrupted() {
                return Ok(None);
            }
            goal.count = Some((process, end.min(count.saturating_add(SLICE))));
            let halt = session.run(goal, &mut scan)?;
            goal.passes_breakpoint = matches!(halt.reason, Reason::Syscall(_));
            if halt.task.process != process {
                continue;
            }
            count = halt.count;
            match halt.reason {
                Reason::Watch(address) => {
                    scan.hit(halt.task, count.saturating_sub(1), Stop::Watch(address))
                }
                Reason::Syscall(number) if traps.catches(number) => {
                    let (at, stop) = ((&halt).into(), Stop::SyscallEntry(number));
                    scan.last = Some(Hit { at, thread: halt.task.thread, stop });
                }
                Reason::Syscall(_) if traps.breakpoints.contains(&halt.registers.pc()) => {
                    scan.hit(halt.task, count, Stop::Breakpoint);
                }
                _ => {}
            }
        }
        Ok(Some(scan))
    }

    fn hit(&mut self, task: Task, count: Count, stop: Stop) {
        if task.process == self.process {
            let at = self.timeline.before_instruction(count);
            self.last = Some(Hit { at, thread: task.thread, stop });
        }
    }
}

impl Listener for Scan<'_> {
    fn probe(&mut self, task: Task, count: Count, _: &Registers) -> Result<(), Error> {
        self.hit(task, count, Stop::Breakpoint);
        Ok(())
    }
}
