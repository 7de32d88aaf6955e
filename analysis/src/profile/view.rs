//! What the views of a profile have in common.

use pinball_replayer::tool::{Block, Code, Guest, Probe, Syscall, Tool, Transfer, Wants};
use pinball_replayer::{Error, Session};

use super::stacks::Stacks;

/// A view of a run that needs its call stacks. It hears of each thing before they change.
#[allow(unused_variables)]
pub trait View {
    fn wants(&self, wants: Wants) -> Wants {
        wants
    }
    fn code(&mut self, id: usize, stacks: &Stacks) {}
    fn block(&mut self, block: &Block, stacks: &Stacks) {}
    fn call(&mut self, call: &Transfer) {}
    fn enter(&mut self, probe: &Probe, stacks: &Stacks) {}
    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {}
    fn syscall(&mut self, call: &Syscall, stacks: &Stacks) {}
    fn switch(&mut self, thread: u32, tid: u32, count: u64) {}
}

/// Replays to the end with a view. `progress` hears counts.
pub fn follow<'a>(
    session: &mut Session,
    view: &mut impl View,
    progress: &'a mut dyn FnMut(u64),
) -> Result<Stacks<'a>, Error> {
    let mut tool = Follower { stacks: Stacks::new(progress), view };
    session.run_tool(&mut tool, None)?;
    Ok(tool.stacks)
}

struct Follower<'a, 'v, V> {
    stacks: Stacks<'a>,
    view: &'v mut V,
}

impl<V: View> Tool for Follower<'_, '_, V> {
    fn wants(&self) -> Wants {
        self.view.wants(self.stacks.wants())
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        self.view.code(code.id, &self.stacks);
        self.stacks.code(code, guest);
    }

    #[inline(always)]
    fn block(&mut self, block: &Block) {
        self.view.block(block, &self.stacks);
        self.stacks.block(block);
    }

    #[inline]
    fn call(&mut self, call: &Transfer) {
        self.view.call(call);
        self.stacks.call(call);
    }

    #[inline]
    fn ret(&mut self, ret: &Transfer) {
        self.stacks.ret(ret);
    }

    fn enter(&mut self, probe: &Probe, _: &mut Guest) {
        self.view.enter(probe, &self.stacks);
    }

    fn leave(&mut self, probe: &Probe, result: u64, guest: &mut Guest) {
        self.view.leave(probe, result, guest);
    }

    fn syscall(&mut self, call: &Syscall, guest: &Guest) {
        self.view.syscall(call, &self.stacks);
        self.stacks.syscall(call, guest);
    }

    fn signal(&mut self, number: u8, count: u64) {
        self.stacks.signal(number, count);
    }

    fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.view.switch(thread, tid, count);
        self.stacks.switch(thread, tid, count);
    }
}
