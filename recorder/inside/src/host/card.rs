//! A few facts that a recorded process keeps where others can read them without disturbing it.
//!
//! The image lies at the same address in every process, so `process_vm_readv` finds them. That call
//! also has the kernel judge whether we may look into the process at all.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Errno, Sysno};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Card {
    /// It is the same in all processes of one recording, and 0 while the rest is not yet true.
    pub recording: u64,
    /// The process that owns the address space: its number in the pinball, and its id.
    pub number: u64,
    pub pid: u64,
    /// The bytes that the guest has mapped.
    pub size: u64,
    /// The signals that it has handlers for, and those that it ignores.
    pub caught: u64,
    pub ignored: u64,
}

static OWN: [AtomicU64; size_of::<Card>() / 8] = [const { AtomicU64::new(0) }; _];

impl Card {
    pub fn own() -> Self {
        zerocopy::transmute!(OWN.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Makes it this address space's.
    #[inline]
    pub fn publish(self) {
        let words: [u64; OWN.len()] = zerocopy::transmute!(self);
        OWN.iter().zip(words).rev().for_each(|(place, word)| place.store(word, Relaxed));
    }

    /// That of the thread `tid`. `None` if it shows none of this recording.
    pub fn of(tid: u32) -> sys::Result<Option<Self>> {
        let mut card = Self::default();
        match read_into(tid, sys::input(&OWN), card.as_mut_bytes()) {
            Ok(_) | Err(Errno::EFAULT) => {
                Ok(Some(card)
                    .filter(|it| it.recording != 0 && it.recording == Self::own().recording))
            }
            Err(errno) => Err(errno),
        }
    }
}

fn read_into(tid: u32, address: u64, buffer: &mut [u8]) -> sys::Result {
    let (length, start) = (buffer.len() as u64, sys::output(buffer));
    let (here, there) = ([start, length], [address, length]);
    // SAFETY: the kernel writes inside `buffer`.
    unsafe {
        sys::call(
            Sysno::process_vm_readv,
            [tid.into(), sys::input(&here), 1, sys::input(&there), 1, 0],
        )
    }
}

/// Another process's bytes, if the kernel can read all of them. It cannot read hidden ones.
pub fn read_memory(tid: u32, address: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = alloc::vec![0; length as usize];
    (read_into(tid, address, &mut bytes) == Ok(length)).then_some(bytes)
}
