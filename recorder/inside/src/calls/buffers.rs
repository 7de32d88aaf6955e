//! Makes a call as its row describes it.
//!
//! The kernel writes straight to the guest's memory if no other thread can run meanwhile. Otherwise
//! it writes to scratch, which is copied once the turn is back: a write must come at a logged count.

use alloc::vec::Vec;

use linux_raw_sys::general::UIO_MAXIOV;
use pinball_engine::memory::WRITE;
use pinball_engine::sys::{self, Errno};

use super::{Call, Outcome, Reply};
use crate::raw_memory::RawMemory;
use crate::table::{Len, Output, Row};
use crate::task::Task;

/// A call that waits may always deliver less than it was asked for.
const MOST_SCRATCH: u64 = 64 << 20;

/// A start and a length, as in an `iovec`.
pub type Vector = [u64; 2];

/// Guest memory that the kernel may write.
#[derive(Default)]
pub struct Buffer {
    address: u64,
    /// How much of it the guest can write.
    pub capacity: u64,
    /// Empty if the kernel writes in place.
    scratch: Vec<u8>,
}

impl Buffer {
    /// The address for the kernel.
    pub fn pointer(&self) -> u64 {
        if self.scratch.capacity() == 0 { self.address } else { self.scratch.as_ptr() as u64 }
    }

    fn is_scratch(&self) -> bool {
        self.scratch.capacity() != 0
    }
}

/// The buffers behind an array of `iovec`, and the array for the kernel.
#[derive(Default)]
pub struct Scatter {
    buffers: Vec<Buffer>,
    pub vectors: Vec<Vector>,
}

impl Task {
    /// `keeps` if the kernel reads it too, or may leave parts of it alone.
    #[inline]
    pub(super) fn lend(&mut self, address: u64, size: u64, shares: bool, keeps: bool) -> Buffer {
        if address == 0 || size == 0 {
            return Buffer { address, ..Buffer::default() };
        }
        let (end, is_live) = self.recorder.extent(&(address..address.saturating_add(size)), WRITE);
        let (mut capacity, mut scratch) = (end - address, Vec::new());
        // A structure that does not fit makes the call fail, and the kernel must find that out itself.
        if (shares || is_live) && capacity != 0 && (capacity == size || !keeps) {
            capacity = capacity.min(MOST_SCRATCH);
            scratch.reserve_exact(capacity as usize);
            if keeps {
                scratch.resize(capacity as usize, 0);
                let _ = self.recorder.read(address, &mut scratch);
            }
        } else {
            self.recorder.machine.memory.raw_unprotect_code(&(address..end));
        }
        Buffer { address, capacity, scratch }
    }

    /// Logs that the kernel has written the first bytes of a buffer.
    #[inline]
    pub(super) fn collect(&mut self, buffer: &Buffer, written: u64) {
        let length = written.min(buffer.capacity);
        if length == 0 {
        } else if buffer.is_scratch() {
            // SAFETY: that much lies inside the allocation, and the kernel has filled it.
            let bytes =
                unsafe { core::slice::from_raw_parts(buffer.scratch.as_ptr(), length as usize) };
            // Another thread may have unmapped it meanwhile.
            let _ = self.recorder.write(buffer.address, bytes);
        } else {
            self.recorder.log_memory(buffer.address..buffer.address + length);
        }
    }

    pub(super) fn vectors(&mut self, address: u64, count: u64) -> sys::Result<Vec<Vector>> {
        if count > UIO_MAXIOV.into() {
            return Err(Errno::EINVAL);
        }
        (0..count).map(|index| self.recorder.get(address.wrapping_add(16 * index))).collect()
    }

    pub(super) fn scatter(
        &mut self,
        address: u64,
        count: u64,
        shares: bool,
    ) -> sys::Result<Scatter> {
        let mut scatter = Scatter::default();
        for [start, length] in self.vectors(address, count)? {
            let buffer = self.lend(start, length, shares, false);
            let is_short = buffer.is_scratch() && buffer.capacity < length;
            scatter
                .vectors
                .push([buffer.pointer(), if is_short { buffer.capacity } else { length }]);
            scatter.buffers.push(buffer);
            if is_short {
                break;
            }
        }
        Ok(scatter)
    }

    pub(super) fn collect_scattered(&mut self, scatter: &Scatter, mut written: u64) {
        for buffer in &scatter.buffers {
            self.collect(buffer, written);
            written = written.saturating_sub(buffer.capacity);
        }
    }

    #[inline]
    pub fn perform(&mut self, call: &Call) -> Reply {
        self.perform_with(call.row, call.arguments)
    }

    pub fn perform_with(&mut self, row: &Row, given: [u64; 6]) -> Reply {
        let (shares, mut arguments) = (self.must_share(row, given[0]), given);
        self.prepare_inputs(row, &mut arguments, false);
        let mut scatter = Scatter::default();
        if let Some(at) = row.gathers.map(usize::from) {
            scatter.vectors = self.gather(given[at], given[at + 1])?;
            arguments[at] = sys::input(&*scatter.vectors);
        }
        let mut buffers: [Buffer; 4] = Default::default();
        for (output, buffer) in row.outputs.iter().map_while(Option::as_ref).zip(&mut buffers) {
            let at = usize::from(output.argument);
            if let Len::Scattered = output.length {
                scatter = self.scatter(given[at], given[at + 1], shares)?;
                (arguments[at], arguments[at + 1]) =
                    (sys::input(&*scatter.vectors), scatter.vectors.len() as u64);
            } else {
                *buffer = self.lend_output(output, &given, &mut arguments, shares);
            }
        }
        let mask = row.mask.and_then(|at| self.recorder.get::<u64>(given[usize::from(at)]).ok());
        let spared = self.without_recall(mask);
        if let (Some(at), Some(spared)) = (row.mask, &spared) {
            arguments[usize::from(at)] = sys::input(spared);
        }

        // SAFETY: the row lists all that the call writes, and each of those has been lent.
        let mut outcome = unsafe { self.make(row.number, &arguments, shares) };
        if outcome.is(Errno::EFAULT) && self.prepare_retry(row, &mut arguments) {
            // SAFETY: as above.
            outcome = unsafe { self.make(row.number, &arguments, shares) };
        }
        if outcome.is(Errno::EINTR) && self.mailbox.has_signal() {
            self.temporary_mask = mask;
        }
        if outcome != Outcome::NotStarted {
            self.collect_outputs(row, &given, &buffers, &scatter, outcome);
        }
        Ok(outcome)
    }

    #[inline]
    fn lend_output(
        &mut self,
        output: &Output,
        given: &[u64; 6],
        arguments: &mut [u64; 6],
        shares: bool,
    ) -> Buffer {
        let at = usize::from(output.argument);
        let number = |at: u8| u64::from(given[usize::from(at)] as u32);
        let size = match output.length {
            Len::Fixed(size) => size.into(),
            Len::Returned(most, 1, extra) => given[usize::from(most)].saturating_add(extra.into()),
            Len::Counted(count, each, extra) | Len::Returned(count, each, extra) => {
                number(count) * u64::from(each) + u64::from(extra)
            }
            Len::Stated(at) => self.recorder.get::<u32>(given[usize::from(at)]).unwrap_or(0).into(),
            Len::DescriptorSet => number(0).div_ceil(64) * 8,
            Len::Scattered => 0,
        };
        let buffer =
            self.lend(given[at], size, shares, !matches!(output.length, Len::Returned(..)));
        arguments[at] = buffer.pointer();
        if let (Len::Returned(most, each, extra), true) = (output.length, buffer.is_scratch()) {
            arguments[usize::from(most)] =
                buffer.capacity.saturating_sub(extra.into()) / u64::from(each);
        }
        buffer
    }

    #[inline]
    fn collect_outputs(
        &mut self,
        row: &Row,
        given: &[u64; 6],
        buffers: &[Buffer],
        scatter: &Scatter,
        outcome: Outcome,
    ) {
        for (output, buffer) in row.outputs.iter().map_while(Option::as_ref).zip(buffers) {
            match (output.length, outcome.value()) {
                (Len::Scattered, Some(result)) => self.collect_scattered(scatter, result),
                (Len::Returned(_, each, extra), Some(result)) => {
                    self.collect(buffer, result * u64::from(each) + u64::from(extra))
                }
                (Len::Scattered | Len::Returned(..), None) => {}
                (Len::Stated(at), Some(_)) if !buffer.is_scratch() => {
                    let stated = self.recorder.get::<u32>(given[usize::from(at)]).unwrap_or(0);
                    self.collect(buffer, stated.into());
                }
                // A structure may be written up to a fault.
                (_, result) if result.is_some() || output.always || outcome.is(Errno::EFAULT) => {
                    self.collect(buffer, buffer.capacity)
                }
                _ => {}
            }
        }
    }
}
