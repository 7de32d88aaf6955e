//! Puts the image into a stopped process, by calls that its main thread is made to make.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use pinball_engine::layout::{HIGH_SIZE, Layout, high, pages_of};
use pinball_engine::sys::{FRESH, READ_WRITE};
use pinball_images::RECORDER;
use pinball_link::places::{ATTACHMENT, BLOCK, STACKS};

use super::obstacle::Obstacle;
use super::tracee::{Tracee, copy_descriptor};

/// What the engine reserves, but for the blocks of threads.
const RESERVED: u64 = 6 << 30;

/// Unless it is [kept](Self::keep), all that it has done is undone when it is dropped.
pub struct Injection<'a> {
    thread: &'a Tracee,
    mask: u64,
    /// A `syscall` instruction.
    instruction: u64,
    memory: &'a File,
    layout: Layout,
    descriptors: Vec<u64>,
    is_kept: bool,
}

impl<'a> Injection<'a> {
    pub fn begin(
        (thread, mask): (&'a Tracee, u64),
        instruction: u64,
        memory: &'a File,
        layout: Layout,
    ) -> Result<Self, Obstacle> {
        thread.set_mask(!0)?;
        Ok(Self {
            thread,
            mask,
            instruction,
            memory,
            layout,
            descriptors: Vec::new(),
            is_kept: false,
        })
    }

    fn call(&self, name: &'static str, number: i64, given: &[u64]) -> Result<u64, Obstacle> {
        let arguments = std::array::from_fn(|at| given.get(at).copied().unwrap_or(0));
        match self.thread.call(self.instruction, number, arguments)? {
            error @ -4095..0 => Err(Obstacle::Call(name, Errno::from_raw(-error as i32))),
            result => Ok(result as u64),
        }
    }

    /// Maps zeros at a distance from the start of the high area.
    fn map(&self, start: u64, length: u64) -> Result<u64, Obstacle> {
        let flags = FRESH | libc::MAP_FIXED_NOREPLACE as u32;
        let arguments = [self.layout.high + start, length, READ_WRITE.into(), flags.into(), !0];
        self.call("mmap", libc::SYS_mmap, &arguments).map_err(|obstacle| match obstacle {
            Obstacle::Call(_, Errno::ENOMEM) => Obstacle::NoAddressSpace,
            Obstacle::Call(_, Errno::EAGAIN) => Obstacle::LocksMemory,
            other => other,
        })
    }

    fn unmap(&self, start: u64, length: u64) -> Result<u64, Obstacle> {
        self.call("munmap", libc::SYS_munmap, &[start, length])
    }

    /// Loads the image and a block for each thread. Returns where threads start.
    pub fn load(&self, threads: usize) -> Result<u64, Obstacle> {
        let image = RECORDER.loaded_at(self.layout.high, "pinball_attach");
        let start = self.map(0, image.bytes.len() as u64)?;
        if self.is_resident(start)? {
            return Err(Obstacle::LocksMemory);
        }
        self.memory.write_all_at(&image.bytes, start)?;
        let Range { start, end } = pages_of(&image.code);
        let rights = (libc::PROT_READ | libc::PROT_EXEC) as u64;
        self.call("mprotect", libc::SYS_mprotect, &[start, end - start, rights])?;
        self.map(STACKS.start, threads as u64 * BLOCK)?;
        // The image has no way back, so we find out here what it could fail at.
        self.unmap(self.map(high::SHADOW_STACK.start, RESERVED)?, RESERVED)?;
        let asked = [libc::PR_GET_TID_ADDRESS as u64, self.scratch()];
        self.call("prctl", libc::SYS_prctl, &asked)
            .map_err(|_| Obstacle::Lacks("a kernel with CONFIG_CHECKPOINT_RESTORE"))?;
        Ok(image.entry)
    }

    /// Whether a new page of ours is in memory before its first use. The answer overwrites it.
    fn is_resident(&self, page: u64) -> Result<bool, Obstacle> {
        self.call("mincore", libc::SYS_mincore, &[page, 1, page])?;
        let mut answer = [0];
        self.memory.read_exact_at(&mut answer, page)?;
        Ok(answer[0] & 1 != 0)
    }

    /// The far end of the first stack.
    fn scratch(&self) -> u64 {
        self.layout.high + STACKS.start
    }

    /// Makes a socket pair. Returns the number of its end, and our own end.
    pub fn connect(&mut self) -> Result<(i32, OwnedFd), Obstacle> {
        let kind = (libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC) as u64;
        let arguments = [libc::AF_UNIX as u64, kind, 0, self.scratch()];
        self.call("socketpair", libc::SYS_socketpair, &arguments)?;
        let mut pair = [[0; 4]; 2];
        self.memory.read_exact_at(pair.as_flattened_mut(), self.scratch())?;
        let [theirs, ours] = pair.map(i32::from_le_bytes);
        self.descriptors = vec![theirs as u64, ours as u64];
        let copy = copy_descriptor(self.thread.tid, ours)?;
        self.call("close", libc::SYS_close, &[ours as u64])?;
        self.descriptors.pop();
        Ok((theirs, copy))
    }

    pub fn store(&self, attachment: &[u8]) -> Result<(), Obstacle> {
        let start = self.map(ATTACHMENT, attachment.len() as u64)?;
        Ok(self.memory.write_all_at(attachment, start)?)
    }

    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Injection<'_> {
    fn drop(&mut self) {
        if self.is_kept {
            return;
        }
        // These fail only if the process has ended.
        self.descriptors.iter().for_each(|&fd| _ = self.call("close", libc::SYS_close, &[fd]));
        let _ = self.unmap(self.layout.high, HIGH_SIZE);
        let _ = self.thread.settle();
        let _ = self.thread.set_mask(self.mask);
    }
}
