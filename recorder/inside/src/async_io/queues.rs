//! The kernel's two queues of one ring, in mappings of our own.

use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{MAP_POPULATE, MAP_SHARED};
use linux_raw_sys::io_uring as k;
use pinball_engine::sys::{self, Sysno};
use pinball_guest::PAGE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::map::Map;

/// An `io_uring_sqe`. What its fields mean depends on the operation.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Submission {
    pub operation: u8,
    pub flags: u8,
    /// Also the flags of a send, a receive or an accept.
    pub priority: u16,
    pub fd: i32,
    /// Also a second address.
    pub offset: u64,
    pub address: u64,
    pub length: u32,
    pub operation_flags: u32,
    pub user_data: u64,
    /// A fixed buffer, or a group of provided ones.
    pub buffer: u16,
    pub personality: u16,
    /// A slot in the table of files plus 1, a second descriptor, or the length of an address.
    pub slot: u32,
    pub third_address: u64,
    pub attributes: u64,
}

/// An `io_uring_cqe`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    pub user_data: u64,
    pub result: i32,
    pub flags: u32,
}

/// An `io_uring_params`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Parameters {
    pub submissions: u32,
    pub completions: u32,
    pub flags: u32,
    poller: [u32; 2],
    pub features: u32,
    workers: [u32; 4],
    pub submitting: SubmittingOffsets,
    pub completing: CompletingOffsets,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SubmittingOffsets {
    pub head: u32,
    pub tail: u32,
    mask_and_size: [u32; 2],
    pub flags: u32,
    pub dropped: u32,
    pub array: u32,
    reserved: u32,
    /// With `IORING_SETUP_NO_MMAP`: where the guest has the entries.
    pub address: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CompletingOffsets {
    pub head: u32,
    pub tail: u32,
    mask_and_size: [u32; 2],
    pub overflow: u32,
    pub entries: u32,
    pub flags: u32,
    reserved: u32,
    /// With `IORING_SETUP_NO_MMAP`: where the guest has the rings.
    pub address: u64,
}

impl Parameters {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn submission_size(&self) -> u64 {
        (size_of::<Submission>() as u64) << u32::from(self.has(k::IORING_SETUP_SQE128))
    }

    pub fn completion_size(&self) -> u64 {
        (size_of::<Completion>() as u64) << u32::from(self.has(k::IORING_SETUP_CQE32))
    }

    /// Where the rings have the completion with this index.
    pub fn completion_at(&self, index: u32) -> u64 {
        u64::from(self.completing.entries)
            + u64::from(index % self.completions) * self.completion_size()
    }

    /// Where they have the number of the submission with this index, unless that is the index.
    pub fn number_at(&self, index: u32) -> Option<u32> {
        (!self.has(k::IORING_SETUP_NO_SQARRAY))
            .then(|| self.submitting.array + 4 * (index % self.submissions))
    }

    pub fn rings_size(&self) -> u64 {
        let numbers = self.number_at(self.submissions - 1).map_or(0, |last| u64::from(last) + 4);
        numbers
            .max(self.completion_at(self.completions - 1) + self.completion_size())
            .next_multiple_of(PAGE)
    }

    pub fn entries_size(&self) -> u64 {
        (u64::from(self.submissions) * self.submission_size()).next_multiple_of(PAGE)
    }
}

/// A mapping at an address that the kernel has chosen, as it insists on for a ring.
struct Mapped(Range<u64>);

impl Mapped {
    fn new(map: &mut Map, fd: i32, offset: u32, length: u64) -> sys::Result<Self> {
        let flags = u64::from(MAP_SHARED | MAP_POPULATE);
        // SAFETY: the kernel chooses free addresses, which the guest is then kept away from.
        let start = unsafe {
            sys::call(
                Sysno::mmap,
                [0, length, sys::READ_WRITE.into(), flags, fd as u64, offset.into()],
            )
        }?;
        map.reserve(start..start + length);
        Ok(Self(start..start + length))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: all references into it borrow from its owner.
        let _ = unsafe { sys::unmap(&self.0) };
    }
}

pub struct Queues {
    pub parameters: Parameters,
    rings: Mapped,
    entries: Mapped,
}

impl Queues {
    /// # Safety
    /// The kernel must have returned these parameters for the ring at `fd`.
    pub unsafe fn map(map: &mut Map, fd: i32, parameters: Parameters) -> sys::Result<Self> {
        let rings = Mapped::new(map, fd, k::IORING_OFF_SQ_RING, parameters.rings_size())?;
        let entries = Mapped::new(map, fd, k::IORING_OFF_SQES, parameters.entries_size())?;
        Ok(Self { parameters, rings, entries })
    }

    /// The word of the rings at one of the parameters' offsets.
    #[inline]
    pub fn word(&self, offset: u32) -> &AtomicU32 {
        assert!(
            offset.is_multiple_of(4) && self.rings.0.start + u64::from(offset) < self.rings.0.end
        );
        // SAFETY: it lies in our mapping, and is aligned.
        unsafe { AtomicU32::from_ptr((self.rings.0.start + u64::from(offset)) as *mut u32) }
    }

    /// With `None`, the kernel finds a number that is out of range.
    pub fn put_submission(&self, index: u32, submission: Option<&Submission>) {
        let slot = index % self.parameters.submissions;
        if let Some(at) = self.parameters.number_at(index) {
            self.word(at).store(submission.map_or(u32::MAX, |_| slot), Relaxed);
        }
        let place = self.entries.0.start + u64::from(slot) * self.parameters.submission_size();
        // SAFETY: the slot lies in our mapping, and the kernel reads it only when we enter.
        submission.inspect(|&&it| unsafe { (place as *mut Submission).write(it) });
    }

    /// The completion with an index below the tail, and the second half of a large one.
    pub fn completion(&self, index: u32) -> [Completion; 2] {
        let place =
            (self.rings.0.start + self.parameters.completion_at(index)) as *const Completion;
        let second = usize::from(self.parameters.has(k::IORING_SETUP_CQE32));
        // SAFETY: both lie in our mapping, and any bytes are valid.
        unsafe { [place.read_volatile(), place.add(second).read_volatile()] }
    }
}
