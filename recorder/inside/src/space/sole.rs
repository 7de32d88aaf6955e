//! Lets anonymous shared memory run at full speed for as long as nothing shares it.
//!
//! Such a *sole* mapping is ordinary private memory, and its alias stays empty. Before anything else
//! can reach the real memory, the contents are copied there, and the mapping is live from then on.
//! It is always whole, as `mmap` made it, so no other mapping leads to the same memory.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::layout::PAGE;
use pinball_engine::memory::copy_or_fault;
use pinball_engine::memory::{READ, WRITE};
use pinball_engine::sys::{self, Errno};

use super::files::Page;
use super::{Backing, Mapping, Pagemap};
use crate::kernel;
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;

impl Recorder {
    /// Makes live, as a whole, each sole mapping that overlaps `range`.
    #[inline]
    pub fn share(&mut self, range: &Range<u64>) {
        if !self.space.has_had_sole {
            return;
        }
        let sole = self.space.mappings.overlapping(range).filter(|(_, it)| it.is_sole());
        let sole: Vec<_> = sole.map(|(whole, it)| (whole.clone(), it.clone())).collect();
        for (whole, mapping) in sole {
            self.make_live(whole, mapping)
                .expect("too many mappings to share anonymous memory; raise vm.max_map_count");
        }
    }

    /// Must come before `range` is unmapped or moved. With `mremap`, what is left of a mapping can
    /// show the rest again.
    pub(super) fn share_what_is_cut(&mut self, range: &Range<u64>) {
        for cut in [range.start, range.end] {
            if self.space.has_had_sole
                && self.space.mappings.get_key_value(&cut).is_some_and(|(it, _)| it.start < cut)
            {
                self.share(&(cut..cut + 1));
            }
        }
    }

    /// Must come before the kernel gets to read `range`. The call may still be doing so when another
    /// thread forks, and one that begins in an alias may go on into the next.
    #[inline]
    pub(super) fn share_with_kernel(&mut self, range: &Range<u64>) {
        let needs_aliases = |it: &Mapping| it.is_live() || it.is_sole() && self.tasks > 1;
        if self.space.has_had_sole
            && self.space.mappings.get(&range.start).is_some_and(needs_aliases)
        {
            self.share(range);
        }
    }

    #[cold]
    fn make_live(&mut self, range: Range<u64>, mapping: Mapping) -> sys::Result<()> {
        let Backing::Sole { alias } = mapping.backing else { unreachable!("it is sole") };
        self.fill_alias(&range, alias)?;
        self.machine.memory.raw_release_code(&range);
        self.machine.memory.raw_set_hidden(&range, true)?;
        self.space.insert(range, Mapping { backing: Backing::Live { alias }, ..mapping });
        Ok(())
    }

    /// Leaves out zeros, so that a large and sparse mapping stays sparse.
    fn fill_alias(&self, range: &Range<u64>, alias: u64) -> sys::Result<()> {
        let pagemap = Pagemap::open();
        for (part, area) in self.machine.memory.raw_areas(range) {
            let real = part.start.wrapping_add(alias)..part.end.wrapping_add(alias);
            // SAFETY: this only adds rights to an alias.
            unsafe { sys::protect(&real, sys::READ_WRITE) }?;
            for page in pagemap.written(part).into_iter().flat_map(|it| it.step_by(PAGE as usize)) {
                let copy: Page = kernel::filled(|bytes| self.machine.memory.raw_peek(page, bytes))
                    .map_err(|_| Errno::EFAULT)?;
                if copy.iter().any(|&word| word != 0) {
                    // SAFETY: the alias is the guest's memory, and nothing else reaches it yet.
                    unsafe {
                        copy_or_fault(page.wrapping_add(alias), sys::input(&copy), PAGE as usize)
                    }
                    .map_err(|_| Errno::EFAULT)?;
                }
            }
            // SAFETY: this restores the earlier state.
            unsafe { sys::protect(&real, (area.protection & WRITE | READ).into()) }?;
        }
        Ok(())
    }
}
