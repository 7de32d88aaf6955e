//! Takes over the mappings that a process has, and gives them back.

use alloc::format;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::layout::{PAGE, USER_END};
use pinball_engine::memory::{Area, EXECUTE, READ};
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::Topic;
use pinball_guest::GuestAddr;
use pinball_link::{Contents, Region};

use crate::kernel::{self, Fd};
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;
use crate::space::{Backing, Mapping, OnFork};

/// The kernel keeps this far between a stack and the mapping below it.
const STACK_GAP: u64 = 1 << 20;
/// It leaves a stack at least this much room, so that the limit can be raised.
const LEAST_STACK_ROOM: u64 = 128 << 20;
const JUMP: u8 = 0xe9;

fn describe(region: &Region) -> Mapping {
    let (file, offset) = region.file;
    let mapping = match region.contents {
        Contents::Anonymous | Contents::Stack | Contents::Clocks => Mapping::zeros(&region.name),
        contents => Mapping::of_file(
            &region.name,
            file,
            offset.wrapping_sub(region.range.start),
            matches!(contents, Contents::Settled | Contents::Shared),
        ),
    };
    mapping.with_on_fork(OnFork { drops: region.is_dropped, wipes: region.is_wiped })
}

impl Recorder {
    /// Logs every mapping. `next_file` gives that of each program or library in turn.
    pub(super) fn adopt_memory(
        &mut self,
        regions: &[Region],
        mut next_file: impl FnMut() -> Option<Fd>,
    ) {
        let mut previous_end = 0;
        for region in regions {
            let file = (region.contents == Contents::Program).then(&mut next_file).flatten();
            if let Err(errno) = self.adopt_region(region, file, previous_end) {
                let why = format!("the mapping at {:#x} ({errno})", region.range.start);
                self.note(Topic::Lost, why);
                self.stacks.occupied().for_each(|mailbox| mailbox.recall());
                self.adopt_in_place(region.range.clone(), region.protection, describe(region));
            }
            previous_end = region.range.end;
        }
        let end = kernel::plain(Sysno::brk, []).unwrap_or(0);
        self.space.heap = end..end;
    }

    fn adopt_region(&mut self, region: &Region, file: Option<Fd>, below: u64) -> sys::Result<()> {
        let (mut range, mut mapping) = (region.range.clone(), describe(region));
        let mut is_whole = true;
        match (region.contents, file) {
            (Contents::Anonymous | Contents::Clocks, _) => {}
            (Contents::Stack, _) => {
                self.visit.iter_mut().for_each(|visit| visit.stack_start = range.start);
                let room = Self::stack_limit().max(LEAST_STACK_ROOM);
                range.start =
                    range.end.saturating_sub(room).max(below + STACK_GAP).min(range.start);
                self.space.stack = range.clone();
            }
            (Contents::Vdso, _) => mapping.backing = self.store_vdso(&range),
            (Contents::Program, Some(file)) => {
                let known = self.announce(file.0, &kernel::status(file.0)?, &region.name);
                (mapping.backing, is_whole) = (Backing::Object(known.id), known.is_whole);
            }
            (contents, _) => {
                let is_live = contents == Contents::Shared;
                return self.move_to_alias(range, region.protection, mapping, is_live);
            }
        }
        self.adopt_in_place(range.clone(), region.protection, mapping.clone());
        for written in &region.written {
            self.log_pages(written.clone(), mapping.backing == Backing::Zeros);
        }
        if is_whole { Ok(()) } else { self.machine.memory.raw_set_hidden(&range, true) }
    }

    fn adopt_in_place(&mut self, range: Range<u64>, protection: u8, mapping: Mapping) {
        let area = Area { protection, hidden: false };
        // SAFETY: the range is one of the program's own mappings.
        unsafe { self.machine.memory.adopt(GuestAddr::range(&range), area) };
        self.note_mapping(range, protection, mapping);
    }

    /// In the log, each function starts with a jump to its stub. We stop there and make that jump.
    fn store_vdso(&mut self, range: &Range<u64>) -> Backing {
        let length = (range.end - range.start) as usize;
        // SAFETY: the vDSO is mapped and readable, and does not change.
        let mut bytes =
            unsafe { core::slice::from_raw_parts(range.start as *const u8, length) }.to_vec();
        let detours = self.visit.iter().flat_map(|visit| &visit.stubs.detours);
        for &(entry, stub) in detours.clone() {
            let [a, b, c, d] = (stub.wrapping_sub(entry + 5) as u32).to_le_bytes();
            bytes[(entry - range.start) as usize..][..5].copy_from_slice(&[JUMP, a, b, c, d]);
        }
        self.machine.set_breakpoints(detours.map(|&(entry, _)| GuestAddr(entry)).collect());
        Backing::Object(self.log.blob(&bytes))
    }

    /// Puts the real mappings in the place of their shadows, with the rights that the guest gave them.
    /// The engine cannot run after this.
    pub(super) fn give_back_memory(&mut self) {
        let stack_start = self.visit.as_ref().map_or(0, |visit| visit.stack_start);
        self.machine.memory.raw_unprotect_code(&(0..USER_END));
        for (mut range, mapping) in self.space.parts(&(0..USER_END)) {
            if let Backing::Copied { alias } = mapping.backing
                && !mapping.is_shared
            {
                self.keep_changes(&range, alias);
            }
            let alias = mapping.alias_of(&range);
            if range.contains(&stack_start) {
                range.start = stack_start;
            }
            // SAFETY: the alias is the guest's memory, and nothing of ours uses either range again.
            unsafe {
                alias.iter().for_each(|alias| _ = sys::move_pages(alias.clone(), range.start));
                for (part, Area { protection, hidden }) in self.machine.memory.raw_areas(&range) {
                    if hidden || alias.is_some() || protection & (EXECUTE | READ) != READ {
                        let _ = sys::protect(&part, protection.into());
                    }
                }
            }
        }
        let [low, high] = self.layout.areas();
        // SAFETY: no translated code runs any more. The advice changes nothing in this process, but
        // a thread that has left can fork before the last has.
        unsafe {
            let _ = sys::unmap(&low);
            let _ = sys::advise(&high, k::MADV_DONTFORK);
        }
    }

    /// The kernel must know where the heap ends when we have gone, so it moves the end itself.
    pub fn move_real_break(&mut self, wanted: u64) -> u64 {
        let old = self.space.heap.end.next_multiple_of(PAGE);
        let is_possible = wanted <= old
            || wanted < USER_END && self.space.vacant.has(&(old..wanted.next_multiple_of(PAGE)));
        // SAFETY: the kernel maps vacant addresses, or unmaps the guest's.
        let moved = unsafe { sys::call(Sysno::brk, [if is_possible { wanted } else { 0 }]) };
        self.space.heap.end = moved.unwrap_or(self.space.heap.end);
        let (new, protection) = (self.space.heap.end.next_multiple_of(PAGE), sys::READ_WRITE as u8);
        if new > old {
            self.adopt_in_place(old..new, protection, Mapping::zeros(b"[heap]"));
        } else if new < old {
            let _ = self.unmap(&(new..old));
        }
        self.space.heap.end
    }
}
