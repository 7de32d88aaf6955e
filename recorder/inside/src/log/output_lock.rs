//! The order of output. A writer holds its destination's lock from taking a sequence number until
//! its write has ended, so the numbers have the order of the writes, over all processes.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pinball_engine::sys::{self, Errno};
use pinball_link::Control;

use crate::host::mailbox::Mailbox;
use crate::host::{futex, procfs};

/// How often a waiting thread checks that the holder can still release the lock.
const PATIENCE_MS: u64 = 20;

/// Released when it is dropped.
pub struct OutputLock {
    word: &'static AtomicU32,
    tid: u32,
}

impl OutputLock {
    /// Takes the lock for the thread `tid`; `None` if a signal comes first. `block` must run the
    /// sleep that it is given, which does not use the heap, and return its result.
    pub fn take(
        word: &'static AtomicU32,
        tid: u32,
        mailbox: &Mailbox,
        mut block: impl FnMut(&dyn Fn() -> bool) -> bool,
    ) -> Option<Self> {
        let mut mine = tid;
        while let Err(held) = word.compare_exchange(0, mine, Acquire, Relaxed) {
            let (marked, holder) = (held | Control::WAITED_FOR, held & !Control::WAITED_FOR);
            if mailbox.has_mail() {
                return None;
            } else if word.compare_exchange(held, marked, Relaxed, Relaxed).is_ok() {
                mine |= Control::WAITED_FOR;
                let is_overdue = block(&|| {
                    !mailbox.has_mail()
                        && futex::wait(word, marked, Some(PATIENCE_MS)) == Err(Errno::ETIMEDOUT)
                });
                // A holder that is dead or stopped loses the lock. After an `execve` by another
                // thread, the dead holder's id can be our own.
                if is_overdue && (holder == tid || !procfs::can_run(holder)) {
                    let _ = word.compare_exchange(marked, 0, Relaxed, Relaxed);
                }
            }
        }
        Some(Self { word, tid })
    }
}

impl Drop for OutputLock {
    fn drop(&mut self) {
        let release = |held: u32| (held & !Control::WAITED_FOR == self.tid).then_some(0);
        let released = self.word.fetch_update(Release, Relaxed, release);
        if released.is_ok_and(|held| held & Control::WAITED_FOR != 0) {
            futex::wake_one(sys::input(self.word));
        }
    }
}
