//! What a `futex` call is for. The kernel sees only a word, so the caller's name must tell a lock
//! from a condition.

use serde::Serialize;

pub const FUTEX: u64 = 202;

/// The operation's bits, without the flags.
const OPERATION: u64 = 0x7f;
const PRIVATE: u64 = 0x80;
const WAIT: u64 = 0;
const WAITS: [u64; 5] = [WAIT, 6, 9, 11, 13];
const WAKES: [u64; 7] = [1, 3, 4, 5, 7, 10, 12];
const PRIORITY_LOCKS: [u64; 2] = [6, 13];
/// What a mutex of glibc holds while it has waiters.
const CONTENDED: u32 = 2;
/// The frames that are searched for a name.
const MOST_FRAMES: usize = 16;

/// Parts of the names of the functions that sleep, in glibc, musl, libgomp, C++, Rust and Abseil.
const SLEEPERS: [(&str, Awaited); 21] = [
    ("lll_lock_wait", Awaited::Lock),
    ("mutex_lock", Awaited::Lock),
    ("mutex_timedlock", Awaited::Lock),
    ("mutex_clocklock", Awaited::Lock),
    ("pthread_rwlock_", Awaited::Lock),
    ("pthread_once", Awaited::Lock),
    ("cxa_guard_acquire", Awaited::Lock),
    ("GOMP_critical", Awaited::Lock),
    ("Mutex::Lock", Awaited::Lock),
    ("::lock_contended", Awaited::Lock),
    ("::read_contended", Awaited::Lock),
    ("::write_contended", Awaited::Lock),
    ("::lock_slow", Awaited::Lock),
    ("::lock_exclusive_slow", Awaited::Lock),
    ("::lock_shared_slow", Awaited::Lock),
    ("pthread_join", Awaited::Thread),
    ("pthread_clockjoin", Awaited::Thread),
    ("pthread_timedjoin", Awaited::Thread),
    ("pthread_cond_", Awaited::Condition),
    ("Condvar::", Awaited::Condition),
    ("CondVar::", Awaited::Condition),
];

/// What a sleeping thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Awaited {
    /// Something that another thread holds.
    Lock,
    /// The end of a thread.
    Thread,
    /// A condition variable, a semaphore, a barrier, a queue or any other event.
    Condition,
}

/// A `futex` call, by its arguments.
#[derive(Clone, Copy)]
pub struct Futex(pub [u64; 6]);

impl Futex {
    pub fn address(self) -> u64 {
        self.0[0]
    }

    /// The word's value for which a wait sleeps.
    pub fn expected(self) -> u32 {
        self.0[2] as u32
    }

    pub fn has_timeout(self) -> bool {
        self.0[3] != 0
    }

    pub fn waits(self) -> bool {
        WAITS.contains(&(self.0[1] & OPERATION))
    }

    /// Whether it waits for the kernel to clear this thread's id, as `pthread_join` does.
    pub fn joins(self, tid: u32) -> bool {
        self.expected() == tid && self.0[1] & PRIVATE == 0 && !self.takes_priority_lock()
    }

    pub fn wakes(self) -> bool {
        WAKES.contains(&(self.0[1] & OPERATION))
    }

    /// It takes a priority-inheriting lock, which needs no sleep if that is free.
    pub fn takes_priority_lock(self) -> bool {
        PRIORITY_LOCKS.contains(&(self.0[1] & OPERATION))
    }

    /// `functions` are the waiting thread's, the innermost first.
    pub fn awaited<'a>(self, functions: impl Iterator<Item = &'a str>) -> Awaited {
        let mut functions = functions.take(MOST_FRAMES).peekable();
        let is_nameless = functions.peek().is_none_or(|name| name.contains("+0x"));
        let looks_like_mutex = self.0[1] & OPERATION == WAIT && self.expected() == CONTENDED;
        if self.takes_priority_lock() || is_nameless && looks_like_mutex {
            return Awaited::Lock;
        }
        let known = |name: &str| SLEEPERS.iter().find(|(part, _)| name.contains(part));
        functions.find_map(known).map_or(Awaited::Condition, |&(_, awaited)| awaited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_is_known_without_its_name() {
        let wait = |operation| Futex([0x1000, operation, 4242, 0, 0, 0]);
        assert!(wait(0x109).joins(4242) && !wait(0x109).joins(4243));
        assert!(!wait(0x189).joins(4242) && !wait(6).joins(4242));
    }
}
