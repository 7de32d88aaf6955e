//! What the views of a profile have in common.

use pinball_replayer::tool::{self, Code, Guest, Probe, Syscall, Tool, Transfer, Wants};
use pinball_replayer::{Count, Error, Session, Symbols, backtrace};

use super::places::{Place, Places};
use super::stacks::Stacks;

/// Instructions between two reports of progress.
const PROGRESS_INTERVAL: u64 = 1 << 24;
/// The frames that are unwound where a view starts.
const MOST_FRAMES: usize = 1000;

/// The part of a process that a view covers.
#[derive(Clone, Copy)]
pub struct Scope {
    /// The count at which the replay stands.
    pub start: u64,
    /// No more than the process's last count.
    pub end: u64,
    pub thread: Option<u32>,
}

/// A view of a run that needs its call stacks. It is told of each event before the stacks change.
#[allow(unused_variables)]
pub trait View {
    fn wants(&self, wants: Wants) -> Wants {
        wants
    }
    fn code(&mut self, code: &Code, places: &mut Places, guest: &Guest) {}
    fn ran(&mut self, id: usize, instructions: usize, times: u64) {}
    /// The stacks have been as they are up to `count`.
    fn pass(&mut self, count: u64, stacks: &mut Stacks, guest: &Guest) {}
    fn call(&mut self, call: &Transfer) {}
    fn enter(&mut self, probe: &Probe, stacks: &Stacks) {}
    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {}
    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks, guest: &Guest) {}
    fn switch(&mut self, thread: u32, tid: u32, count: u64) {}
    fn thread_ended(&mut self, thread: u32, name: &[u8]) {}
}

/// The state at the end of a view's replay.
pub struct Followed {
    pub stacks: Stacks,
    pub symbols: Symbols,
    pub end: u64,
}

/// Replays the scope with a view. `progress` is told each count that is reached.
pub fn follow(
    session: &mut Session,
    scope: Scope,
    view: &mut impl View,
    progress: &mut dyn FnMut(u64),
) -> Result<Followed, Error> {
    let (mut stacks, mut symbols) = (Stacks::new(scope.thread), session.symbols()?);
    let process = session.process();
    for live in session.threads()?.into_iter().filter(|it| it.task.process == process) {
        let frames = backtrace(session, &symbols, &live.registers, MOST_FRAMES)?;
        let calls = frames.iter().skip(1).take_while(|frame| frame.has_called).count();
        if calls > 0 {
            stacks.seed(live.task.thread, &frames[..=calls], &Guest::running(&symbols));
        }
    }
    let listed = session.recording().pinball().manifest().process(process);
    // The events at the last count end the process.
    let until = listed.filter(|it| scope.end < it.instructions).map(|_| Count(scope.end));
    let mut tool = Follower { stacks, view, thread: scope.thread, next_report: 0, progress };
    let halt = tool::run_with_symbols(session, &mut symbols, &mut tool, until)?;
    let end = halt.filter(|it| it.task.process == process).map_or(scope.end, |it| it.count.0);
    let mut stacks = tool.stacks;
    view.pass(u64::MAX, &mut stacks, &Guest::running(&symbols));
    stacks.run_to(end);
    Ok(Followed { stacks, symbols, end })
}

struct Follower<'a, V> {
    stacks: Stacks,
    view: &'a mut V,
    thread: Option<u32>,
    next_report: u64,
    progress: &'a mut dyn FnMut(u64),
}

impl<V: View> Tool for Follower<'_, V> {
    fn wants(&self) -> Wants {
        let wants = Wants::default().counts().calls();
        self.view.wants(self.thread.into_iter().fold(wants, Wants::counts_of))
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        self.stacks.places.look_for_binder(code, guest);
        self.view.code(code, &mut self.stacks.places, guest);
    }

    fn ran(&mut self, id: usize, instructions: usize, times: u64) {
        self.view.ran(id, instructions, times);
    }

    #[inline]
    fn call(&mut self, call: &Transfer, guest: &Guest) {
        self.view.pass(call.count, &mut self.stacks, guest);
        self.view.call(call);
        self.stacks.call(call, guest);
        if call.count >= self.next_report {
            self.next_report = call.count.saturating_add(PROGRESS_INTERVAL);
            (self.progress)(call.count);
        }
    }

    #[inline]
    fn ret(&mut self, ret: &Transfer, guest: &Guest) {
        self.view.pass(ret.count, &mut self.stacks, guest);
        self.stacks.ret(ret, guest);
    }

    #[inline]
    fn jump(&mut self, jump: &Transfer, guest: &Guest) {
        self.view.pass(jump.count, &mut self.stacks, guest);
        self.stacks.jump(jump, guest);
    }

    fn code_mapped(&mut self) {
        self.stacks.forget_addresses();
    }

    fn enter(&mut self, probe: &Probe, _: &mut Guest) {
        self.view.enter(probe, &self.stacks);
    }

    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {
        self.view.leave(probe, result, guest);
    }

    fn syscall(&mut self, call: &Syscall, guest: &Guest) {
        self.view.pass(call.count, &mut self.stacks, guest);
        let place = self.stacks.places.site(call.address, guest);
        self.view.syscall(call, place, &self.stacks, guest);
        self.stacks.syscall(call);
    }

    fn thread_ended(&mut self, thread: u32, name: &[u8]) {
        self.view.thread_ended(thread, name);
    }

    fn signal(&mut self, _: u8, _: u64) {
        self.stacks.signal();
    }

    fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.view.switch(thread, tid, count);
        self.stacks.switch(thread, count);
    }
}
