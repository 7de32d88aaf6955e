//! The cache's tables, for a thread that has just left translated code and may not hold the lock.
//!
//! What it needs of them was written before its code could be reached, and stays until all lanes have stopped.

use core::slice::from_raw_parts;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use pinball_guest::GuestAddr;

use super::metadata::{Exit, Fragment, Site};
use crate::emit::Host;
use crate::layout::low;

/// How many sites and fragments are whole.
static LENGTHS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub sites: &'a [Site],
    pub fragments: &'a [Fragment],
}

impl<'a> View<'a> {
    /// Must follow each change of the tables, before new code can run.
    pub(super) fn publish(self) {
        LENGTHS[0].store(self.sites.len(), Release);
        LENGTHS[1].store(self.fragments.len(), Release);
    }

    /// # Safety
    /// `area` must be the low area, and the cache must not be flushed while the result lives.
    pub unsafe fn published(area: u64) -> Self {
        let [sites, fragments] = LENGTHS.each_ref().map(|length| length.load(Acquire));
        // SAFETY: the caller's promise. Elements that are whole do not change.
        unsafe {
            Self {
                sites: from_raw_parts((area + low::SITES.start) as *const Site, sites),
                fragments: from_raw_parts((area + low::FRAGMENTS.start) as _, fragments),
            }
        }
    }

    /// # Safety
    /// As for [`Self::published`], and translated code must just have taken that exit.
    pub unsafe fn exit(area: u64, index: u32) -> Exit {
        // SAFETY: the caller's promise. Only a link changes an exit, in a field that we then ignore.
        unsafe { ((area + low::EXITS.start) as *const Exit).add(index as usize).read_volatile() }
    }

    pub fn fragment_at(self, host: Host) -> &'a Fragment {
        &self.fragments[self.fragments.partition_point(|fragment| fragment.host <= host) - 1]
    }

    /// The guest address and the site for a host instruction that can fault.
    pub fn site_at(self, host: Host) -> (GuestAddr, Site) {
        self.site_with_hints(host, &mut [0; 2])
    }

    /// The same, at once if `hints` are the indexes that the last search for that instruction has left.
    pub fn site_with_hints(self, host: Host, hints: &mut [u32; 2]) -> (GuestAddr, Site) {
        let site = *last_up_to(self.sites, &mut hints[0], |site| site.host <= host);
        let fragment = last_up_to(self.fragments, &mut hints[1], |fragment| fragment.host <= host);
        (fragment.pc.page_start() + u64::from(site.offset), site)
    }
}

/// The last element for which `is_before` holds. Its index is left in `hint`, and is tried first.
fn last_up_to<'a, T>(sorted: &'a [T], hint: &mut u32, is_before: impl Fn(&T) -> bool) -> &'a T {
    let [guess, next] =
        [0, 1].map(|step| sorted.get(*hint as usize + step).is_some_and(&is_before));
    if !guess || next {
        *hint = sorted.partition_point(is_before) as u32 - 1;
    }
    &sorted[*hint as usize]
}
