//! The part of the control file that holds questions on their way, and the table of links. It is
//! mapped only once somebody asks something.

use alloc::vec::Vec;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use linux_raw_sys::general::MAP_SHARED;
use pinball_engine::sys::{self, Errno};
use pinball_guest::GuestAddr;
use pinball_link::{EXCHANGE, places};

use crate::host::limits::RaisedLimits;
use crate::host::{files, futex, hidden, procfs};
use crate::state::AddressSpace;
use crate::state::descriptors::ProcEntry;
use crate::state::links::Links;

/// The bytes that can go with one question or answer.
pub const CAPACITY: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Question {
    /// The answer is as many of the bytes as can be read. If it `is_forced`, rights do not matter.
    Read { address: GuestAddr, length: u64, is_forced: bool },
    /// The answer is how many of the bytes were written.
    Write { address: GuestAddr, is_forced: bool },
    /// The answer is the entry's text from an offset on.
    Entry { entry: ProcEntry, offset: u64 },
    /// The answer is the old value of an emulated limit.
    Limit { resource: u32, new: Option<[u64; 2]> },
    /// A request of `ptrace`, for a thread that is stopped.
    Trace { request: u32, address: u64, data: u64 },
}

/// Who is to answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Addressee {
    /// Any task in the address space of the process with this number.
    Space(u32),
    /// The thread with this link.
    Tracee(u32),
}

impl Addressee {
    /// The state of a slot that waits for it.
    fn state(self) -> u32 {
        const IS_TRACEE: u32 = 1 << 31;
        match self {
            Self::Space(number) => ASKED + number,
            Self::Tracee(index) => IS_TRACEE | index,
        }
    }
}

const FREE: u32 = 0;
/// The asker is using the slot, or the one who answers is.
const BUSY: u32 = 1;
const ANSWERED: u32 = 2;
const ASKED: u32 = 3;

/// One question. Its state says who may touch the rest.
#[repr(C)]
pub struct Slot {
    state: AtomicU32,
    /// The id of the thread that asks.
    asker: AtomicU32,
    /// The length of `bytes`, or an error as the kernel would return it.
    result: AtomicU64,
    question: UnsafeCell<MaybeUninit<Question>>,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

#[repr(C)]
pub struct Exchange {
    pub links: Links,
    slots: [Slot; 32],
}

const _: () = assert!((size_of::<Exchange>() as u64) < EXCHANGE.end - EXCHANGE.start);

static MAPPED: AtomicPtr<Exchange> = AtomicPtr::new(core::ptr::null_mut());

impl Exchange {
    pub fn open(space: &AddressSpace) -> sys::Result<&'static Self> {
        if MAPPED.load(Relaxed).is_null() {
            if RaisedLimits::new().file_size() < EXCHANGE.end {
                return Err(Errno::ENOMEM);
            }
            let (_raised, start) = (RaisedLimits::new(), space.layout.high + places::EXCHANGE);
            files::extend_to(hidden::control(), EXCHANGE.end - 1)?;
            let (pages, file) =
                (start..start + EXCHANGE.end - EXCHANGE.start, (hidden::control(), EXCHANGE.start));
            // SAFETY: the place is kept for this.
            unsafe { sys::map_over(&pages, sys::READ_WRITE, MAP_SHARED, Some(file)) }?;
            MAPPED.store(start as *mut Self, Relaxed);
        }
        // SAFETY: it stays mapped, and zeros are its first state.
        Ok(unsafe { &*MAPPED.load(Relaxed) })
    }

    /// The links, if there have ever been any.
    #[inline]
    pub fn links(space: &AddressSpace) -> Option<&'static Links> {
        let exists = space.guest.log.control.has_tracing.load(Acquire);
        exists.then(|| Self::open(space).ok())?.map(|exchange| &exchange.links)
    }

    /// Puts a question in a slot. `None` if none is free.
    pub fn post(
        &self,
        asker: u32,
        to: Addressee,
        question: Question,
        bytes: &[u8],
    ) -> Option<&Slot> {
        let is_abandoned = |slot: &&Slot| {
            let old = slot.asker.load(Relaxed);
            let state = slot.state.load(Relaxed);
            state >= ANSWERED && procfs::has_ended(old) && slot.change(state, BUSY)
        };
        let free = self.slots.iter().find(|slot| slot.change(FREE, BUSY));
        let slot = free.or_else(|| self.slots.iter().find(is_abandoned))?;
        slot.asker.store(asker, Relaxed);
        // SAFETY: we have made it busy.
        unsafe {
            slot.question.get().write(MaybeUninit::new(question));
            slot.store(Ok(bytes));
        }
        slot.state.store(to.state(), Release);
        Some(slot)
    }

    /// Answers one question, if there is any. Returns whether there was.
    pub fn answer_one(
        &self,
        me: Addressee,
        answer: impl FnOnce(Question, &[u8]) -> sys::Result<Vec<u8>>,
    ) -> bool {
        let is_mine =
            |slot: &&Slot| slot.state.load(Relaxed) == me.state() && slot.change(me.state(), BUSY);
        let Some(slot) = self.slots.iter().find(is_mine) else { return false };
        // SAFETY: we have made it busy, and the asker had written the question before.
        unsafe {
            let answered = answer((*slot.question.get()).assume_init(), slot.load().unwrap_or(&[]));
            slot.store(answered.as_deref().map_err(|errno| *errno));
        }
        slot.state.store(ANSWERED, Release);
        futex::wake_one(sys::input(&slot.state));
        true
    }
}

impl Slot {
    fn change(&self, from: u32, to: u32) -> bool {
        self.state.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
    }

    /// # Safety
    /// The caller must have made the slot busy.
    unsafe fn store(&self, contents: sys::Result<&[u8]>) {
        let kept = contents.map(|bytes| &bytes[..bytes.len().min(CAPACITY)]);
        if let Ok(bytes) = kept {
            // SAFETY: the caller's promise, and the bytes fit.
            unsafe { self.bytes.get().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
        }
        self.result.store(sys::join(kept.map(|it| it.len() as u64)) as u64, Relaxed);
    }

    /// # Safety
    /// Nobody else may use the slot while the result lives.
    unsafe fn load(&self) -> sys::Result<&[u8]> {
        let length = sys::split(self.result.load(Relaxed) as i64)? as usize;
        // SAFETY: the caller's promise.
        Ok(unsafe { core::slice::from_raw_parts(self.bytes.get().cast(), length.min(CAPACITY)) })
    }

    /// For the asker: the answer, which frees the slot. Until then, the futex to sleep on and its value.
    pub fn take_answer(&self) -> Result<sys::Result<Vec<u8>>, (&AtomicU32, u32)> {
        match self.state.load(Acquire) {
            ANSWERED => {
                // SAFETY: an answered slot is the asker's.
                let answer = unsafe { self.load() }.map(<[u8]>::to_vec);
                self.state.store(FREE, Release);
                Ok(answer)
            }
            other => Err((&self.state, other)),
        }
    }

    /// For the asker: takes the question back, unless it is being answered by one that `is_alive`.
    pub fn withdraw(&self, to: Addressee, is_alive: bool) -> bool {
        self.change(to.state(), FREE) || !is_alive && self.change(BUSY, FREE)
    }
}
