//! What the threads of an attached process share. Once it is made, only its atomics change.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use pinball_format::event::{self, Topic};
use pinball_guest::GuestAddr;
use pinball_link::{Restart, Stubs};

use crate::state::{Suspended, Task};

static ATTACHED: AtomicPtr<Attached> = AtomicPtr::new(core::ptr::null_mut());

pub struct Attached {
    pub stubs: Stubs,
    /// Where the kernel's mapping of the main stack started. Ours takes in its room to grow.
    pub stack_start: GuestAddr,
    /// The threads that are ready to detach.
    pub ready: AtomicU32,
    /// A futex that says that the process has been restored.
    pub is_restored: AtomicU32,
    /// For each thread that we found: how the call that it stands before is restarted, if any.
    interrupted: Vec<Option<Restart>>,
}

impl Attached {
    pub fn publish(stubs: Stubs, stack_start: GuestAddr, interrupted: Vec<Option<Restart>>) {
        let attached =
            Self { stubs, stack_start, ready: 0.into(), is_restored: 0.into(), interrupted };
        ATTACHED.store(Box::into_raw(Box::new(attached)), Release);
    }

    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or a box that is never freed.
        unsafe { ATTACHED.load(Acquire).as_ref() }
    }

    /// The call that a thread was found in.
    pub fn first_suspended(&self, id: event::Task) -> Option<Suspended> {
        let restart = (*self.interrupted.get(id.thread as usize).filter(|_| id.process == 0)?)?;
        Some(Suspended::new(restart))
    }

    /// The stub that stands in for the vDSO's function at an address.
    pub fn stub_for(&self, entry: GuestAddr) -> Option<GuestAddr> {
        self.stubs.redirects.iter().find(|(each, _)| *each == entry).map(|&(_, stub)| stub)
    }
}

/// Asks to detach before something that cannot be recorded. Returns false for a `vfork` child, which
/// has no memory of its own to be given back.
pub fn detach_before(task: &mut Task, what: &str) -> bool {
    let can = !task.space.process.borrows_memory;
    if can {
        let text = format!("the recording ended before {what}, which it cannot follow");
        task.guest().note(Topic::Native, text);
        task.thread.mailbox.request_detach();
    }
    can
}
