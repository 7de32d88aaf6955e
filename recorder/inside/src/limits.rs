//! Resource limits that would bind the engine too. The real hard limits are never lowered.

use linux_raw_sys::general::{RLIMIT_AS, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_STACK};
use pinball_engine::sys::{Errno, Sysno};
use pinball_link::EMULATED_LIMITS;

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::task::Task;

/// The kernel enforces their soft limits, and we lift those around our own calls.
const ENFORCED_BY_KERNEL: [u32; 2] = [RLIMIT_FSIZE, RLIMIT_NOFILE];

/// The guest's soft and hard values of [`EMULATED_LIMITS`].
#[derive(Clone, Copy)]
pub struct Limits(pub [[u64; 2]; 4]);

/// While it lives, the soft limits are as high as they can be.
pub struct Lifted([[u64; 2]; 2]);

impl Lifted {
    pub fn new() -> Self {
        Self(ENFORCED_BY_KERNEL.map(|resource| {
            let [soft, hard] = kernel::limit(resource);
            if soft != hard {
                let _ = kernel::set_limit(resource, [hard, hard]);
            }
            [soft, hard]
        }))
    }
}

impl Drop for Lifted {
    fn drop(&mut self) {
        for (resource, [soft, hard]) in ENFORCED_BY_KERNEL.into_iter().zip(self.0) {
            if soft != hard {
                let _ = kernel::set_limit(resource, [soft, hard]);
            }
        }
    }
}

impl Limits {
    fn soft(&self, resource: u32) -> u64 {
        EMULATED_LIMITS
            .iter()
            .position(|&each| each == resource)
            .map_or(u64::MAX, |at| self.0[at][0])
    }

    pub fn address_space(&self) -> u64 {
        self.soft(RLIMIT_AS)
    }

    pub fn data(&self) -> u64 {
        self.soft(RLIMIT_DATA)
    }

    /// For a program that runs without us.
    pub fn make_real(&self) {
        EMULATED_LIMITS
            .into_iter()
            .zip(self.0)
            .for_each(|(resource, limit)| _ = kernel::set_limit(resource, limit));
    }

    fn set(&mut self, at: usize, [soft, hard]: [u64; 2]) -> Result<(), Errno> {
        let resource = EMULATED_LIMITS[at];
        let real_hard = kernel::limit(resource)[1].max(hard);
        if soft > hard {
            return Err(Errno::EINVAL);
        } else if hard > self.0[at][1] && kernel::plain(Sysno::geteuid, []) != Ok(0) {
            return Err(Errno::EPERM);
        }
        kernel::set_limit(
            resource,
            [if ENFORCED_BY_KERNEL.contains(&resource) { soft } else { real_hard }, real_hard],
        )?;
        self.0[at] = [soft, hard];
        Ok(())
    }
}

/// `getrlimit`, `setrlimit` and `prlimit64`.
pub fn limit(task: &mut Task, call: &Call) -> Reply {
    let [first, second, third, fourth, ..] = call.arguments;
    let (pid, resource, new, old) = match call.row.number {
        Sysno::getrlimit => (0, first, 0, second),
        Sysno::setrlimit => (0, first, second, 0),
        _ => (first as u32, second, third, fourth),
    };
    let is_own = pid == 0 || pid == kernel::process_id();
    let Some(at) = EMULATED_LIMITS.iter().position(|&each| is_own && each == resource as u32)
    else {
        let outcome = task.perform(call)?;
        let is_set = outcome == Outcome::ZERO && is_own && new != 0;
        // A running process's stack is the kernel's own, which grows by itself.
        if is_set && resource as u32 == RLIMIT_STACK && !task.recorder.is_visiting() {
            task.recorder.fit_stack();
        }
        return Ok(outcome);
    };
    let previous = task.process.limits.0[at];
    if new != 0 {
        let limit = task.recorder.get(new)?;
        task.process.limits.set(at, limit)?;
    }
    task.recorder.put_unless_null(old, &previous)
}
