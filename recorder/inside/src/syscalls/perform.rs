//! Makes a call as a row describes it.

use alloc::vec::Vec;

use linux_raw_sys::general::O_DIRECT;
use linux_raw_sys::net::MSG_TRUNC;
use pinball_engine::fault::SignalInfo;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;

use super::arguments::{prepare, prepare_retry};
use super::reply::Reply;
use super::row::{Blocks, Call, Len, Output, Row};
use crate::host::files::{self, Fcntl};
use crate::host::outcome::Outcome;
use crate::host::signals::{self, ALWAYS_OPEN, bit};
use crate::host::{detach_signal, doorbell};
use crate::memory::Guest;
use crate::memory::buffers::{Buffer, Scatter, Use};
use crate::memory::inputs::Inputs;
use crate::memory::scratch::SECTOR;
use crate::state::Task;
use crate::state::descriptors::Target;

#[inline]
pub fn inputs<'a>(task: &'a mut Task) -> Inputs<'a> {
    Inputs {
        guest: &mut task.space.guest,
        copies: &mut task.thread.lent,
        pages: &mut task.thread.lent_pages,
    }
}

/// Whether other threads run during a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    No,
    /// Only if it takes long.
    IfSlow,
    Yes,
}

impl Overlap {
    /// For a call whose first argument is `fd`.
    #[inline]
    pub fn of(task: &Task, row: &Row, fd: i32) -> Self {
        let is_file =
            || matches!(task.thread.descriptors().target(fd), Target::File(_) | Target::Proc(..));
        match row.blocks {
            _ if task.space.guest.tasks == 1 => Self::No,
            Blocks::Never => Self::No,
            Blocks::Seldom => Self::IfSlow,
            Blocks::OnStreams if is_file() => Self::IfSlow,
            Blocks::OnStreams | Blocks::Perhaps => Self::Yes,
        }
    }

    /// For a call that is likely to block.
    pub fn blocking(task: &Task) -> Self {
        if task.space.guest.tasks == 1 { Self::No } else { Self::Yes }
    }

    pub fn is_possible(self) -> bool {
        self != Self::No
    }
}

/// Whether a receive may count bytes that it does not write.
pub fn may_discard(row: &Row, given: &[u64; 6]) -> bool {
    row.receive_flags.is_some_and(|at| given[usize::from(at)] as u32 & MSG_TRUNC != 0)
}

/// Makes a call, unless a signal is waiting.
///
/// # Safety
/// The call must write only to [`Buffer`]s that were lent for such a use, and to the caller's memory.
#[inline(always)]
pub unsafe fn make(
    task: &mut Task,
    number: Sysno,
    arguments: &[u64; 6],
    overlap: Overlap,
) -> Outcome {
    task.guest().note_arrival();
    // SAFETY: the caller's promise.
    unsafe {
        // Inlined, the usual case saves a return, which is slow after a system call.
        match overlap == Overlap::No && task.thread.held.is_empty() {
            true => task.thread.mailbox.call(number, arguments),
            false => make_unusual(task, number, arguments, overlap),
        }
    }
}

/// The same for a call that other threads may overlap, or that must find held signals pending.
///
/// # Safety
/// As for [`make`].
#[inline(never)]
unsafe fn make_unusual(
    task: &mut Task,
    number: Sysno,
    arguments: &[u64; 6],
    overlap: Overlap,
) -> Outcome {
    let mailbox = task.thread.mailbox;
    let held = if task.thread.held.is_empty() { Vec::new() } else { take_blocked_faults(task) };
    // SAFETY: the caller's promise, and the call does not use the heap.
    unsafe {
        let call = || match &*held {
            [] => mailbox.call(number, arguments),
            held => signals::while_pending(held, || mailbox.call(number, arguments)),
        };
        match overlap {
            Overlap::No => call(),
            Overlap::IfSlow => task.with_turn_lent(call),
            Overlap::Yes => task.without_turn(call),
        }
    }
}

/// The signals of faults that someone has sent and the guest blocks. We hold them, since they are
/// never blocked for real, but a call must find them pending.
#[cold]
fn take_blocked_faults(task: &mut Task) -> Vec<SignalInfo> {
    let ours = if detach_signal::is_expected() { bit(detach_signal::SIGNAL) } else { 0 };
    let blocked = task.thread.mask & ALWAYS_OPEN & !ours;
    task.thread.held.extract_if(.., |info| bit(info.signal) & blocked != 0).collect()
}

#[inline]
pub fn perform(task: &mut Task, call: &Call) -> Reply {
    perform_with(task, call.row, call.arguments)
}

/// `row` must list all that the call writes.
pub fn perform_with(task: &mut Task, row: &Row, given: [u64; 6]) -> Reply {
    let (overlap, mut arguments) = (Overlap::of(task, row, given[0] as i32), given);
    prepare(&mut inputs(task), row, &mut arguments, false);
    // For vectors that we cannot read, the kernel gets a null: it may have another error to give first.
    let mut scatter = Scatter::default();
    if let Some(at) = row.gathers.map(usize::from) {
        let gathered = inputs(task).gather(GuestAddr(given[at]), given[at + 1]);
        arguments[at] = gathered.as_ref().map_or(0, |vectors| sys::input(&**vectors));
        scatter.vectors = gathered.unwrap_or_default();
    }
    let (guest, mut buffers) = (task.guest(), <[Buffer; 4]>::default());
    for (&Output { argument, length, .. }, buffer) in row.outputs().zip(&mut buffers) {
        let (at, is_stream) =
            (usize::from(argument), matches!(length, Len::Returned(..) | Len::Scattered));
        let (address, how) = (
            GuestAddr(given[at]),
            Use {
                overlaps: overlap.is_possible(),
                is_sparse: !is_stream || may_discard(row, &given),
            },
        );
        if let Len::Scattered = length {
            let lent = Scatter::lend(guest, address, given[at + 1], how);
            arguments[at] = lent.as_ref().map_or(0, |lent| sys::input(&*lent.vectors));
            scatter = lent.unwrap_or_default();
        } else {
            let size = length.capacity(at, &given, |stated| guest.get(stated).unwrap_or(0));
            *buffer = Buffer::lend(guest, address, size, how)?;
            arguments[at] = buffer.pointer();
        }
    }
    if buffers.iter().any(Buffer::is_cut) {
        buffers.iter_mut().try_for_each(|buffer| buffer.expect_fault(guest))?;
    }
    let mask = row.mask.and_then(|at| guest.get::<u64>(GuestAddr(given[usize::from(at)])).ok());
    let spared = mask.and_then(doorbell::leave_out_of);
    if let (Some(at), Some(spared)) = (row.mask, &spared) {
        arguments[usize::from(at)] = sys::input(spared);
    }

    // SAFETY: the row lists all that the call writes, and each of those has been lent.
    let mut outcome = unsafe { make(task, row.number, &arguments, overlap) };
    // A call that has faulted while it delivered data has used that data up.
    let delivers =
        || row.outputs().any(|it| matches!(it.length, Len::Returned(..) | Len::Scattered));
    if outcome.is(Errno::EFAULT)
        && !(matches!(row.blocks, Blocks::OnStreams | Blocks::Perhaps) && delivers())
        && prepare_retry(&mut inputs(task), row, &given, &mut arguments)
    {
        // SAFETY: as above.
        outcome = unsafe { make(task, row.number, &arguments, overlap) };
    }
    if outcome.is(Errno::EINTR) && task.thread.mailbox.has_mail() {
        task.thread.temporary_mask = mask;
    }
    if outcome != Outcome::NotStarted {
        Lent { row, given: &given, buffers: &buffers, scatter: &scatter }
            .collect(task.guest(), outcome)?;
    }
    Ok(outcome)
}

/// The outputs of a call that has been made.
struct Lent<'a> {
    row: &'a Row,
    given: &'a [u64; 6],
    buffers: &'a [Buffer],
    scatter: &'a Scatter,
}

impl Lent<'_> {
    #[inline]
    fn collect(&self, guest: &mut Guest, outcome: Outcome) -> sys::Result<()> {
        // The kernel can fail after it has written a part of any output. It checks the stated length
        // of an address only when it has delivered the data.
        let has_stated = || self.row.outputs().any(|it| matches!(it.length, Len::Stated(_)));
        let is_partial = outcome.is(Errno::EFAULT)
            || outcome.is(Errno::EIO)
            || outcome.is(Errno::EINVAL) && has_stated();
        let mut sized = None;
        for (output, buffer) in self.row.outputs().zip(self.buffers) {
            match (output.length, outcome.value()) {
                (Len::Scattered, Some(result)) if !self.is_inexact(result) => {
                    // SAFETY: the result says how much was written.
                    unsafe { self.scatter.collect_start(guest, result) }?
                }
                (Len::Scattered, result) if result.is_some() || is_partial => {
                    // SAFETY: a call that may discard has sparse buffers.
                    unsafe { self.scatter.collect_start(guest, self.counted(result)) }?;
                    if !self.scatter.is_cut() {
                        self.scatter.collect_changes(guest)?
                    }
                }
                (Len::Returned(_, each, extra), result) if result.is_some() || is_partial => {
                    let length = result
                        .map_or(0, |_| self.counted(result) * u64::from(each) + u64::from(extra));
                    // SAFETY: as above.
                    unsafe { buffer.collect_start(guest, length) }?;
                    match result.is_none_or(|it| it < buffer.capacity() && self.is_inexact(it))
                        || may_discard(self.row, self.given)
                    {
                        true => buffer.collect_changes(guest)?,
                        false => buffer.collect_if_cut(guest)?,
                    }
                }
                (Len::Scattered | Len::Returned(..), _) => {}
                (Len::Stated(at), Some(_)) if buffer.capacity() != 0 => sized = Some((buffer, at)),
                (Len::Polled, result) if result.is_some() || outcome.is(Errno::EINTR) => {
                    buffer.collect_polled(guest)?
                }
                (Len::Fixed(_), Some(1..)) if !output.always => {
                    // SAFETY: the buffer is sparse.
                    unsafe { buffer.collect_start(guest, u64::MAX) }?
                }
                (_, result) if result.is_some() || output.always || is_partial => {
                    buffer.collect_changes(guest)?
                }
                _ => {}
            }
        }
        // Its length is another output, which the guest has by now.
        if let Some((buffer, at)) = sized {
            let stated: u32 = guest.get(GuestAddr(self.given[usize::from(at)]))?;
            // SAFETY: the buffer is sparse.
            unsafe { buffer.collect_start(guest, stated.into()) }?;
        }
        Ok(())
    }

    /// How much of a result was surely written.
    fn counted(&self, result: Option<u64>) -> u64 {
        result.filter(|_| !may_discard(self.row, self.given)).unwrap_or(0)
    }

    /// Whether more or less may have been written than a read's result says. At the end of a file,
    /// direct I/O fills the rest of the sector.
    fn is_inexact(&self, result: u64) -> bool {
        let is_aligned =
            self.given[1].is_multiple_of(SECTOR) && self.given[2].is_multiple_of(SECTOR);
        may_discard(self.row, self.given)
            || self.row.blocks == Blocks::OnStreams
                && !result.is_multiple_of(SECTOR)
                && is_aligned
                && files::fcntl(self.given[0] as i32, Fcntl::GetFl, 0)
                    .is_ok_and(|it| it & O_DIRECT != 0)
    }
}
