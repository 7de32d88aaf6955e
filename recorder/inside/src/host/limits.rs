//! The real resource limits.

use linux_raw_sys::general::{RLIMIT_FSIZE, RLIMIT_NOFILE};
use pinball_engine::sys::{self, Result, Sysno};

/// The kernel enforces the guest's soft values of these, so they must be raised for our own calls.
pub const ENFORCED_BY_KERNEL: [u32; 2] = [RLIMIT_FSIZE, RLIMIT_NOFILE];

/// The soft and the hard limit.
pub fn get(resource: u32) -> [u64; 2] {
    let mut limit = [0; 2];
    // SAFETY: the kernel writes two words.
    let _ = unsafe { sys::call(Sysno::getrlimit, [resource.into(), sys::output(&mut limit)]) };
    limit
}

pub fn set(resource: u32, limit: [u64; 2]) -> Result<()> {
    // SAFETY: the kernel only reads.
    unsafe { sys::call(Sysno::setrlimit, [resource.into(), sys::input(&limit)]) }.map(drop)
}

/// While it lives, the soft limits of [`ENFORCED_BY_KERNEL`] equal the hard ones.
pub struct RaisedLimits([[u64; 2]; 2]);

impl RaisedLimits {
    pub fn new() -> Self {
        Self(ENFORCED_BY_KERNEL.map(|resource| {
            let [soft, hard] = get(resource);
            if soft != hard {
                let _ = set(resource, [hard, hard]);
            }
            [soft, hard]
        }))
    }

    /// The size that a file can now be given.
    pub fn file_size(&self) -> u64 {
        self.0[0][1]
    }
}

impl Drop for RaisedLimits {
    fn drop(&mut self) {
        for (resource, [soft, hard]) in ENFORCED_BY_KERNEL.into_iter().zip(self.0) {
            if soft != hard {
                let _ = set(resource, [soft, hard]);
            }
        }
    }
}
