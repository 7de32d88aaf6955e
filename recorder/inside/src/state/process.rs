//! What the threads of one process share.

use linux_raw_sys::general::SA_RESTART;
use pinball_engine::fault::Action;
use pinball_guest::Count;

use super::limits::Limits;
use super::links::Party;
use super::seccomp::SharedFilters;
use crate::host::handler;
use crate::host::ids::is_init;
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
    /// It lives in its parent's memory, as a `vfork` child does.
    pub borrows_memory: bool,
    /// The recorded thread that made it.
    pub parent: Option<Party>,
    /// The number of the process whose signal actions it shares, or else its own.
    pub actions_owner: u32,
    /// The signals that it has handlers for, and those that it ignores.
    pub caught: u64,
    pub ignored: u64,
    /// Some thread of it is traced, or its real actions are still those for such a process.
    is_traced: bool,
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
            parent: None,
            actions_owner: number,
            caught: 0,
            ignored: 0,
            is_traced: false,
            actions,
        }
    }

    pub fn child(&self, number: u32, parent: Party, borrows_memory: bool) -> Self {
        let Self { actions, caught, ignored, is_traced, limits, .. } = *self;
        let new = Self::new(number, 1, limits);
        Self { borrows_memory, parent: Some(parent), actions, caught, ignored, is_traced, ..new }
    }

    pub fn action(&self, signal: u32) -> Action {
        self.actions[signal as usize]
    }

    /// Sets the guest's action, and the real one that serves it.
    pub fn set_action(&mut self, signal: u32, action: Action) {
        self.note_action(signal, action);
        handler::install(signal, &action, self.is_traced);
    }

    /// Sets the guest's action only.
    pub fn note_action(&mut self, signal: u32, action: Action) {
        self.actions[signal as usize] = action;
        let with = |set: u64, holds: bool| set & !bit(signal) | if holds { bit(signal) } else { 0 };
        self.caught = with(self.caught, action.handler > IGNORE);
        self.ignored = with(self.ignored, action.handler == IGNORE);
    }

    pub fn is_traced(&self) -> bool {
        self.is_traced
    }

    /// A tracer must learn of every signal, so this changes the real actions.
    pub fn set_traced(&mut self, is_traced: bool) {
        if core::mem::replace(&mut self.is_traced, is_traced) != is_traced {
            signals::catchable().for_each(|it| handler::install(it, &self.action(it), is_traced));
        }
    }

    /// The same for an action that the kernel has already. Unless we catch the signal, the real
    /// action is left alone, since setting it again would drop a pending signal.
    pub fn inherit_action(&mut self, signal: u32, action: Action) {
        self.note_action(signal, action);
        if handler::is_caught(signal, &action) {
            handler::install(signal, &action, false);
        }
    }

    fn signals_where(&self, holds: impl Fn(Action) -> bool) -> u64 {
        signals::catchable().filter(|&signal| holds(self.action(signal))).map(bit).sum()
    }

    /// The signals that have a handler with all of these `SA_` flags.
    pub fn handled_with(&self, flags: u32) -> u64 {
        self.signals_where(|it| it.handler > IGNORE && it.flags as u32 & flags == flags)
    }

    pub fn handled_without_restart(&self) -> u64 {
        self.handled_with(0) & !self.handled_with(SA_RESTART)
    }

    /// The signals that the kernel drops as they are sent, unless the thread blocks them.
    pub fn discarded(&self) -> u64 {
        if self.is_traced() { 0 } else { self.ignored | IGNORED_BY_DEFAULT & !self.caught }
    }

    /// Whether the signal, if someone sends it, ends the process. The first of a namespace is immune.
    pub fn is_fatal(&self, signal: u32) -> bool {
        self.action(signal).handler == DEFAULT
            && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING | UNBLOCKABLE) == 0
            && !is_init()
    }
}
