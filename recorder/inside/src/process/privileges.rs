//! Set-uid and set-gid bits, and file capabilities.
//!
//! The kernel grants nothing for them, since it executes our image. A program stays in the recording
//! if they change nothing, or if this process could make the change by itself.

use linux_raw_sys::general as k;
use pinball_engine::sys;

use crate::host::files;
use crate::host::ids::{self, Id};

const ST_NOSUID: u64 = 2;

/// The effective ids that a program runs with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Credentials {
    user: u32,
    group: u32,
}

impl Credentials {
    fn current() -> Self {
        Self { user: Id::EffectiveUser.get(), group: Id::EffectiveGroup.get() }
    }

    /// What the program at `fd` is to run with. `Ok(None)` if nothing changes.
    pub fn for_program(fd: i32) -> Result<Option<Self>, CannotGrant> {
        let Ok(status) = files::status(fd) else { return Ok(None) };
        let sets_user = status.st_mode & k::S_ISUID != 0;
        let sets_group = status.st_mode & (k::S_ISGID | k::S_IXGRP) == k::S_ISGID | k::S_IXGRP;
        let has_capabilities = files::has_attribute(fd, c"security.capability");
        if !(sets_user || sets_group || has_capabilities)
            || ids::has_no_new_privileges()
            || files::mount_flags(fd) & ST_NOSUID != 0
        {
            return Ok(None);
        }
        let now = Self::current();
        let user = if sets_user { status.st_uid } else { now.user };
        let group = if sets_group { status.st_gid } else { now.group };
        let is_allowed = |wanted, current, real: Id, capability| {
            wanted == current || wanted == real.get() || ids::has_capability(capability)
        };
        let can_grant = is_allowed(user, now.user, Id::User, k::CAP_SETUID)
            && is_allowed(group, now.group, Id::Group, k::CAP_SETGID)
            // Root has every capability that a file could give it.
            && (!has_capabilities || user == 0 && Id::User.get() == 0);
        if can_grant {
            Ok(Some(Self { user, group }).filter(|it| *it != now))
        } else {
            Err(CannotGrant)
        }
    }

    pub fn assume(self) -> sys::Result<()> {
        ids::set_effective(self.user, self.group)
    }
}

/// Only the kernel can give the program what it asks for.
pub struct CannotGrant;
