//! Who traces whom. All recorded processes share one table, with a link for each traced thread.
//!
//! A tracer reads a link's state to learn of stops and exits, and sets its wishes. The tracee alone
//! changes the state, except that the tracer marks a stop as seen and frees the link of an exit.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use linux_raw_sys::general::SIGCHLD;
use pinball_engine::sys::{self, Errno};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::host::{doorbell, futex, procfs, signals};

/// The threads that can be traced at one time.
const MOST_LINKS: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, TryFromBytes)]
#[repr(u32)]
pub enum State {
    Free,
    /// It is being filled in.
    Claimed,
    /// The thread does not know of it yet.
    Attaching,
    Running,
    /// The thread is executing a program, and looks for the link afterwards.
    Executing,
    /// The thread has stopped with the link's status.
    Stopped,
    /// The tracer has waited for that stop.
    Seen,
    /// After `PTRACE_LISTEN`.
    Listening,
    /// The main thread has exited before the others.
    Zombie,
    /// The thread has ended with the link's status.
    Exited,
}

/// A thread of a recorded process.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Party {
    /// Its process's number in the pinball.
    pub number: u32,
    pub pid: u32,
    pub tid: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct SharedParty([AtomicU32; 3]);

impl SharedParty {
    pub fn get(&self) -> Party {
        let [number, pid, tid] = self.0.each_ref().map(|word| word.load(Relaxed));
        Party { number, pid, tid }
    }

    pub fn set(&self, Party { number, pid, tid }: Party) {
        self.0.iter().zip([number, pid, tid]).for_each(|(place, word)| place.store(word, Relaxed));
    }
}

/// The bits of [`Link::wishes`].
pub mod wish {
    /// The low byte is the signal of a stop of the whole process, which the thread is to join.
    pub const GROUP_STOP: u32 = 0xff;
    /// A `SIGSTOP`, which we cannot catch.
    pub const STOP_SIGNAL: u32 = 0x100;
    pub const INTERRUPT: u32 = 0x200;
    /// A `SIGCONT` has been sent to its process.
    pub const CONTINUED: u32 = 0x800;
    /// The tracer has gone.
    pub const DETACH: u32 = 0x400;
}

#[derive(Default)]
#[repr(C)]
pub struct Link {
    state: AtomicU32,
    pub tracer: SharedParty,
    /// The ids are those that the tracer knows it by.
    pub tracee: SharedParty,
    /// As `wait4` gives it.
    pub status: AtomicU32,
    /// The `PTRACE_O_` flags.
    pub options: AtomicU32,
    /// The request that it was last resumed with.
    pub resumed_by: AtomicU32,
    pub wishes: AtomicU32,
    pub is_seized: AtomicBool,
}

impl Link {
    pub fn state(&self) -> State {
        zerocopy::try_transmute!(self.state.load(Acquire)).unwrap_or(State::Free)
    }

    pub fn set_state(&self, state: State) {
        self.state.store(state as u32, Release);
    }

    /// Returns whether it was in the state `from`.
    pub fn change_state(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from as u32, to as u32, AcqRel, Relaxed).is_ok()
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state(), State::Stopped | State::Seen)
    }

    pub fn has_option(&self, option: u32) -> bool {
        self.options.load(Relaxed) & option != 0
    }

    /// Adds a wish, and has the thread look at it.
    pub fn wish(&self, bits: u32) {
        self.wishes.fetch_or(bits, Release);
        self.ring();
    }

    pub fn ring(&self) {
        let Party { pid, tid, .. } = self.tracee.get();
        if !matches!(self.state(), State::Free | State::Zombie | State::Exited) {
            doorbell::ring(pid, Some(tid));
        }
    }

    /// Clears some wishes, and returns those of them that were set.
    pub fn take_wishes(&self, bits: u32) -> u32 {
        if self.wishes.load(Relaxed) & bits == 0 {
            0
        } else {
            self.wishes.fetch_and(!bits, Acquire) & bits
        }
    }
}

#[repr(C)]
pub struct Links {
    /// A futex that rises with each stop and exit.
    pub changes: AtomicU32,
    /// No link at or beyond this index has been used.
    used: AtomicU32,
    links: [Link; MOST_LINKS],
}

impl Links {
    /// Those that are in use, and filled in.
    pub fn all(&self) -> impl Iterator<Item = &Link> + Clone {
        let used = self.links.iter().take(self.used.load(Acquire) as usize);
        used.filter(|link| !matches!(link.state(), State::Free | State::Claimed))
    }

    pub fn of_tracer(&self, number: u32) -> impl Iterator<Item = &Link> + Clone {
        self.all().filter(move |link| link.tracer.get().number == number)
    }

    /// Those of a process's threads that have not ended.
    pub fn of_process(&self, number: u32) -> impl Iterator<Item = &Link> {
        let is_known = |link: &&Link| !matches!(link.state(), State::Attaching | State::Exited);
        self.all().filter(is_known).filter(move |link| link.tracee.get().number == number)
    }

    pub fn of_thread(&self, tid: u32) -> Option<&Link> {
        let is_live = |link: &Link| {
            link.state() != State::Exited && !procfs::has_ended(link.tracer.get().tid)
        };
        self.all().find(|link| link.tracee.get().tid == tid && is_live(link))
    }

    pub fn index_of(&self, link: &Link) -> u32 {
        ((sys::input(link) - sys::input(&self.links)) / size_of::<Link>() as u64) as u32
    }

    /// A link in the state [`State::Claimed`].
    pub fn claim(&self, tracer: Party, options: u32, is_seized: bool) -> sys::Result<&Link> {
        let is_orphan = |link: &Link| {
            procfs::has_ended(link.tracer.get().tid)
                && procfs::has_ended(link.tracee.get().tid)
                && link.change_state(link.state(), State::Claimed)
        };
        let free = self.links.iter().find(|link| link.change_state(State::Free, State::Claimed));
        let link = free.or_else(|| self.all().find(|link| is_orphan(link))).ok_or(Errno::ENOMEM)?;
        self.used.fetch_max(self.index_of(link) + 1, Release);
        link.tracer.set(tracer);
        link.options.store(options, Relaxed);
        link.is_seized.store(is_seized, Relaxed);
        [&link.resumed_by, &link.wishes].into_iter().for_each(|word| word.store(0, Relaxed));
        Ok(link)
    }

    /// Gives a link its new state, and tells the tracer.
    pub fn report(&self, link: &Link, state: State, status: u32) {
        let tracer = link.tracer.get().pid;
        link.status.store(status, Relaxed);
        link.set_state(state);
        self.changes.fetch_add(1, Release);
        futex::wake_all(sys::input(&self.changes));
        signals::send(tracer, SIGCHLD);
    }
}
