//! The guest's values of the resource limits that would bind the engine too. The real hard limits
//! are never lowered.

use linux_raw_sys::general::{CAP_SYS_RESOURCE, RLIMIT_AS, RLIMIT_DATA};
use pinball_engine::sys::{self, Errno};
use pinball_link::EMULATED_LIMITS;

use crate::host::ids;
use crate::host::limits::{self, ENFORCED_BY_KERNEL};

/// The soft and hard values of [`EMULATED_LIMITS`].
#[derive(Clone, Copy)]
pub struct Limits(pub [[u64; 2]; 4]);

fn index_of(resource: u32) -> Option<usize> {
    EMULATED_LIMITS.iter().position(|&each| each == resource)
}

impl Limits {
    /// `None` if the limit is the kernel's own.
    pub fn get(&self, resource: u32) -> Option<[u64; 2]> {
        index_of(resource).map(|at| self.0[at])
    }

    pub fn set(&mut self, resource: u32, [soft, hard]: [u64; 2]) -> sys::Result<()> {
        let at = index_of(resource).ok_or(Errno::EINVAL)?;
        let real_hard = limits::get(resource)[1].max(hard);
        if soft > hard {
            return Err(Errno::EINVAL);
        } else if hard > self.0[at][1] && !ids::has_capability(CAP_SYS_RESOURCE) {
            return Err(Errno::EPERM);
        }
        let real_soft = if ENFORCED_BY_KERNEL.contains(&resource) { soft } else { real_hard };
        limits::set(resource, [real_soft, real_hard])?;
        self.0[at] = [soft, hard];
        Ok(())
    }

    pub fn address_space(&self) -> u64 {
        self.get(RLIMIT_AS).map_or(u64::MAX, |[soft, _]| soft)
    }

    pub fn data(&self) -> u64 {
        self.get(RLIMIT_DATA).map_or(u64::MAX, |[soft, _]| soft)
    }

    /// Makes these the real limits, for a program that goes on without us.
    pub fn make_real(&self) {
        for (resource, limit) in EMULATED_LIMITS.into_iter().zip(self.0) {
            // They are no higher than the real ones, so it cannot fail.
            let _ = limits::set(resource, limit);
        }
    }
}
