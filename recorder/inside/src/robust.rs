//! Robust mutexes. The kernel would mark a dead thread's mutexes at a moment of its own, so we walk
//! the guest's list ourselves. For a process that is killed, the kernel gets a list of our own with
//! the mutexes that other processes can see.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Release;

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use pinball_engine::layout::{PAGE, pages_of};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::places::ALIASES;

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::task::Task;

pub const HEAD_SIZE: u64 = 24;
const ALIASES_SIZE: u64 = ALIASES.end - ALIASES.start;
/// The lowest bit of a link marks a mutex with priority inheritance.
const INHERITS: u64 = 1;

impl Task {
    /// Reads a word without the guest's seeing it, so without logging.
    pub fn glance(&mut self, address: u64) -> Option<u64> {
        let word = address..address.checked_add(8)?;
        let real = self.recorder.space.live_alias(&word).map_or(address, |alias| alias.start);
        // SAFETY: the buffer is ours to write.
        kernel::filled(|bytes| unsafe {
            pinball_engine::memory::copy_or_fault(sys::output(bytes), real, 8)
        })
        .ok()
    }

    /// The futex word of each mutex on the guest's list, and of one that is about to be, with the bit
    /// [`INHERITS`].
    fn robust_words(&mut self) -> (Vec<u64>, Option<u64>) {
        let head = self.robust_list;
        let [Some(first), Some(offset), Some(pending)] =
            [0, 8, 16].map(|at| self.glance(head.wrapping_add(at)))
        else {
            return (Vec::new(), None);
        };
        let word_of = |link: u64| Some(link.wrapping_add(offset)).filter(|word| word & 2 == 0);
        let listed: Vec<u64> =
            core::iter::successors(Some(first), |link| self.glance(link & !INHERITS))
                .take_while(|link| link & !INHERITS != head)
                .take(ROBUST_LIST_LIMIT as usize)
                .filter_map(word_of)
                .collect();
        let pending = word_of(pending).filter(|word| pending != 0 && !listed.contains(word));
        (listed, pending)
    }

    /// Our link to a shared mutex. Its node lies at a fixed distance from its alias.
    fn link_to(&self, word: u64) -> Option<u64> {
        let mapping = self.recorder.space.mappings.get(&(word & !INHERITS))?;
        let alias =
            mapping.alias_of(&(word..word)).filter(|_| mapping.is_live() || mapping.is_sole());
        alias.map(|alias| alias.start + ALIASES_SIZE)
    }

    /// Tells the kernel of this thread's shared mutexes. One too many does no harm, since the kernel
    /// checks the owner. The node of a pending one is left alone: it may be on another thread's list.
    pub fn mirror_robust_list(&mut self) {
        let head = &self.mailbox.robust;
        let (listed, pending) = self.robust_words();
        let mut next = sys::input(head);
        for word in listed {
            if let Some(link) = self.link_to(word)
                && self.make_node(link & !INHERITS).is_ok()
            {
                // SAFETY: the node is in a page that `make_node` has mapped for the purpose.
                unsafe { ((link & !INHERITS) as *mut u64).write_unaligned(next) };
                next = link;
            }
        }
        let is_new = head[0].swap(next, Release) == 0;
        head[2].store(pending.and_then(|word| self.link_to(word)).unwrap_or(0), Release);
        if is_new {
            head[1].store(ALIASES_SIZE.wrapping_neg(), Release);
            let _ = kernel::plain(Sysno::set_robust_list, [sys::input(head), HEAD_SIZE]);
        }
    }

    /// Must come before this or another thread can fork: we do not see a thread take a mutex in
    /// sole memory.
    #[inline]
    pub fn mirror_sole_mutexes(&mut self) {
        if self.recorder.space.has_had_sole && self.robust_list != 0 {
            self.mirror_robust_list();
        }
    }

    fn make_node(&mut self, node: u64) -> sys::Result<()> {
        for page in pages_of(&(node..node + 8)).step_by(PAGE as usize) {
            if !self.recorder.space.robust_nodes.contains(&page) {
                // SAFETY: the room after the aliases is kept for nodes.
                unsafe { sys::map_over(&(page..page + PAGE), sys::READ_WRITE, sys::FRESH, None) }?;
                self.recorder.space.robust_nodes.insert(page..page + PAGE);
            }
        }
        Ok(())
    }

    /// Marks the private mutexes that this thread holds as it ends. The shared ones are the kernel's.
    pub fn abandon_robust_mutexes(&mut self) {
        if self.robust_list == 0 {
            return;
        }
        self.mirror_robust_list();
        let (listed, pending) = self.robust_words();
        for word in listed.into_iter().chain(pending).map(|link| link & !INHERITS) {
            let is_private =
                self.recorder.space.mappings.get(&word).is_some_and(|it| !it.is_live());
            if let (true, Ok(value)) = (is_private, self.recorder.get::<u32>(word)) {
                if value & FUTEX_TID_MASK == self.tid {
                    let _ = self.recorder.put(word, &(value & FUTEX_WAITERS | FUTEX_OWNER_DIED));
                }
                kernel::wake(word);
            }
        }
    }
}

pub fn set_robust_list(task: &mut Task, call: &Call) -> Reply {
    let [head, size, ..] = call.arguments;
    if size != HEAD_SIZE {
        return Err(Errno::EINVAL);
    }
    task.robust_list = head;
    Ok(Outcome::ZERO)
}

pub fn get_robust_list(task: &mut Task, call: &Call) -> Reply {
    let [tid, head, size, ..] = call.arguments;
    if tid as u32 != 0 && tid as u32 != task.tid {
        return Err(Errno::EPERM);
    }
    task.recorder.put(size, &HEAD_SIZE)?;
    task.recorder.put(head, &task.robust_list).map(|()| Outcome::ZERO)
}
