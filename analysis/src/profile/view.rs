//! What the views of a profile have in common.

use pinball_replayer::tool::{self, Code, Guest, Probe, Syscall, Tool, Transfer, Wants};
use pinball_replayer::{Error, Session};

use super::places::{Place, Places};
use super::stacks::Stacks;

/// Instructions between two reports of progress.
const PROGRESS_INTERVAL: u64 = 1 << 24;

/// A view of a run that needs its call stacks. It is told of each event before the stacks change.
#[allow(unused_variables)]
pub trait View {
    fn wants(&self, wants: Wants) -> Wants {
        wants
    }
    fn code(&mut self, code: &Code, places: &mut Places, guest: &Guest) {}
    fn ran(&mut self, id: usize, instructions: usize, times: u64) {}
    fn call(&mut self, call: &Transfer) {}
    fn enter(&mut self, probe: &Probe, stacks: &Stacks) {}
    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {}
    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks) {}
    fn switch(&mut self, thread: u32, tid: u32, count: u64) {}
}

/// Replays to the end with a view, and returns the stacks as they are then with the last count.
/// `progress` is told each count that is reached.
pub fn follow(
    session: &mut Session,
    view: &mut impl View,
    progress: &mut dyn FnMut(u64),
) -> Result<(Stacks, u64), Error> {
    let mut tool = Follower { stacks: Stacks::default(), view, next_report: 0, progress };
    let end = tool::run(session, &mut tool, None)?;
    let listed = session.recording().pinball().manifest().process(session.process());
    let own_count = end.filter(|halt| halt.task.process == session.process()).map(|it| it.count.0);
    Ok((tool.stacks, own_count.or(listed.map(|it| it.instructions)).unwrap_or(0)))
}

struct Follower<'a, V> {
    stacks: Stacks,
    view: &'a mut V,
    next_report: u64,
    progress: &'a mut dyn FnMut(u64),
}

impl<V: View> Tool for Follower<'_, V> {
    fn wants(&self) -> Wants {
        self.view.wants(Wants::default().counts().calls())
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
        self.view.call(call);
        self.stacks.call(call, guest);
        if call.count >= self.next_report {
            self.next_report = call.count.saturating_add(PROGRESS_INTERVAL);
            (self.progress)(call.count);
        }
    }

    #[inline]
    fn ret(&mut self, ret: &Transfer, guest: &Guest) {
        self.stacks.ret(ret, guest);
    }

    #[inline]
    fn jump(&mut self, jump: &Transfer, guest: &Guest) {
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
        let place = self.stacks.places.at(call.address, guest).place;
        self.view.syscall(call, place, &self.stacks);
        self.stacks.syscall(call);
    }

    fn signal(&mut self, _: u8, _: u64) {
        self.stacks.signal();
    }

    fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.view.switch(thread, tid, count);
        self.stacks.switch(thread, count);
    }
}
