//! What the threads of one process share.

use linux_raw_sys::general::SA_RESTART;
use pinball_engine::fault::Action;
use pinball_guest::Count;

use super::limits::Limits;
use super::seccomp::SharedFilters;
use crate::host::handler;
use crate::host::ids::Id;
use crate::host::signals::{self, DEFAULT, IGNORE, IGNORED_BY_DEFAULT, STOPPING, UNBLOCKABLE, bit};

#[derive(Clone)]
pub struct Process {
    /// Its number in the pinball.
    pub number: u32,
    /// Its count, while another process is current.
    pub count: Count,
    pub next_thread: u32,
    pub live_threads: u32,
    pub limits: Limits,
    pub filters: SharedFilters,
    /// It is a `vfork` child in its parent's memory.
    pub borrows_memory: bool,
    /// By signal number.
    actions: [Action; 65],
}

impl Process {
    pub fn new(number: u32, next_thread: u32, limits: Limits) -> Self {
        let (count, actions) = (Count::ZERO, [Action::default(); 65]);
        Self {
            number,
            count,
            next_thread,
            live_threads: 1,
            limits,
            filters: SharedFilters::default(),
            borrows_memory: false,
            actions,
        }
    }

    pub fn child(&self, number: u32, borrows_memory: bool) -> Self {
        Self { borrows_memory, actions: self.actions, ..Self::new(number, 1, self.limits) }
    }

    pub fn action(&self, signal: u32) -> Action {
        self.actions[signal as usize]
    }

    /// Sets the guest's action, and the real one that serves it.
    pub fn set_action(&mut self, signal: u32, action: Action) {
        self.actions[signal as usize] = action;
        handler::install(signal, &action);
    }

    /// The same for an action that the kernel has already. Unless we catch the signal, the real
    /// action is left alone, since setting it again would drop a pending signal.
    pub fn inherit_action(&mut self, signal: u32, action: Action) {
        self.actions[signal as usize] = action;
        if handler::is_caught(signal, &action) {
            handler::install(signal, &action);
        }
    }

    fn signals_where(&self, holds: impl Fn(Action) -> bool) -> u64 {
        signals::catchable().filter(|&signal| holds(self.action(signal))).map(bit).sum()
    }

    pub fn ignored(&self) -> u64 {
        self.signals_where(|action| action.handler == IGNORE)
    }

    /// The signals that have a handler with all of these `SA_` flags.
    pub fn handled_with(&self, flags: u32) -> u64 {
        self.signals_where(|it| it.handler > IGNORE && it.flags as u32 & flags == flags)
    }

    pub fn handled_without_restart(&self) -> u64 {
        self.handled_with(0) & !self.handled_with(SA_RESTART)
    }

    /// Whether the signal, if someone sends it, ends the process. The first of a namespace is immune.
    pub fn is_fatal(&self, signal: u32) -> bool {
        self.action(signal).handler == DEFAULT
            && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING | UNBLOCKABLE) == 0
            && Id::Process.get() != 1
    }
}
