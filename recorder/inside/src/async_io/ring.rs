//! One ring: the guest's side of it, the kernel's, and the operations in flight.
//!
//! Both sides use the same indices, so the kernel's waits, overflow and readiness need no help. An
//! operation that we must follow gets a *token* in place of its user data.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::io_uring as k;
use linux_raw_sys::io_uring::io_uring_op::IORING_OP_ASYNC_CANCEL;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::Topic;
use pinball_guest::{GuestAddr, GuestRange};
use pinball_link::Identity;
use zerocopy::IntoBytes;

use super::operations::{DRAIN, LINKS, Resources, SELECTS_BUFFER, SKIPS_SUCCESS, Translation};
pub use super::queues::Parameters;
use super::queues::{Completion, Queues, Submission};
use super::request::{Descriptors, Refusal, Request};
use crate::memory::buffers::Scatter;
use crate::memory::{Guest, Mapping, change};

/// The high bits of every token. An operation whose own user data has them gets a token too.
const TOKEN: u64 = 0xb1d7_3a95_0000_0000;
const SERIAL: u64 = 0xffff_ffff;
/// No kernel has an operation with this number, so it fails with `EINVAL`, and so does its chain.
const INVALID: u8 = u8::MAX;

struct Pending {
    user_data: u64,
    request: Request,
    /// The group that the kernel takes its buffer from.
    group: Option<u16>,
    /// The error that it is to fail with, in place of `EINVAL`.
    error: Option<Errno>,
    /// How many operations we have cancelled for it ourselves.
    cancelled: i32,
}

/// A submission's token if it has one, and otherwise what it has lent until the call returns.
#[derive(Default)]
struct Batched(Option<u64>, #[expect(dead_code, reason = "it is only kept alive")] Request);

/// Where the guest has mapped the parts of a ring.
#[derive(Clone, Copy, Default)]
struct Views {
    submitting: Option<GuestAddr>,
    completing: Option<GuestAddr>,
    entries: Option<GuestAddr>,
}

pub struct Ring {
    queues: Queues,
    identity: Identity,
    /// Each descriptor for it holds one of these.
    handle: Weak<()>,
    views: Views,
    /// The guest has given the memory, which is there for as long as the ring is open.
    has_own_memory: bool,
    /// False in the child of a `fork`, until it uses the ring.
    is_active: bool,
    /// The index of the next submission.
    submitted: u32,
    /// The words that the kernel writes, as the guest has last been shown them.
    shown: [u32; 5],
    pending: BTreeMap<u64, Pending>,
    /// The submissions of the call in progress.
    batch: Vec<Batched>,
    serial: u32,
    pub(super) resources: Resources,
}

impl Ring {
    /// `given` are the parameters that the guest is told. Returns the handle for its descriptor too.
    ///
    /// # Safety
    /// The kernel must have returned `real` for the ring at `fd`.
    pub unsafe fn new(
        guest: &mut Guest,
        (fd, identity): (i32, Identity),
        real: Parameters,
        given: &Parameters,
    ) -> sys::Result<(Self, Rc<()>)> {
        let handle = Rc::new(());
        let mut ring = Self {
            // SAFETY: the caller's promise.
            queues: unsafe { Queues::map(&mut guest.map, fd, real) }?,
            identity,
            handle: Rc::downgrade(&handle),
            views: Views::default(),
            has_own_memory: given.has(k::IORING_SETUP_NO_MMAP),
            is_active: true,
            submitted: 0,
            shown: [0; 5],
            pending: BTreeMap::new(),
            batch: Vec::new(),
            serial: 0,
            resources: Resources::default(),
        };
        if ring.has_own_memory {
            let (rings, entries) =
                (GuestAddr(given.completing.address), GuestAddr(given.submitting.address));
            ring.views =
                Views { submitting: Some(rings), completing: None, entries: Some(entries) };
            ring.write_header(guest, rings)?;
        }
        guest.has_async_io = true;
        Ok((ring, handle))
    }

    pub fn has_handle(&self, handle: &Rc<()>) -> bool {
        self.handle.as_ptr() == Rc::as_ptr(handle)
    }

    /// The offsets of the words in `shown`. The tail of the completions comes last.
    fn kernels_words(&self) -> [u32; 5] {
        let Parameters { submitting, completing, .. } = &self.queues.parameters;
        [
            submitting.head,
            submitting.flags,
            submitting.dropped,
            completing.overflow,
            completing.tail,
        ]
    }

    fn write_header(&self, guest: &mut Guest, view: GuestAddr) -> sys::Result<()> {
        let offsets = (0..self.queues.parameters.completing.entries).step_by(4);
        let mut words: Vec<u32> = offsets.map(|at| self.queues.word(at).load(Relaxed)).collect();
        self.kernels_words()
            .into_iter()
            .zip(self.shown)
            .for_each(|(at, word)| words[at as usize / 4] = word);
        guest.write(view, words.as_bytes())
    }

    /// Does the work of `mmap` for a part of the ring.
    pub fn map(
        &mut self,
        guest: &mut Guest,
        range: Range<GuestAddr>,
        protection: u8,
        offset: u64,
    ) -> sys::Result<()> {
        let (parameters, part) =
            (self.queues.parameters, (offset & u64::from(k::IORING_OFF_MMAP_MASK)) as u32);
        let group = (offset >> k::IORING_OFF_PBUF_SHIFT & 0x7ff) as u16;
        let is_valid = match part {
            _ if self.has_own_memory && part != k::IORING_OFF_PBUF_RING => false,
            k::IORING_OFF_SQ_RING | k::IORING_OFF_CQ_RING => {
                range.length() <= parameters.rings_size().next_power_of_two()
            }
            k::IORING_OFF_SQES => range.length() <= parameters.entries_size().next_power_of_two(),
            k::IORING_OFF_PBUF_RING => self.resources.provided.place_ring(group, range.start),
            _ => false,
        };
        is_valid.then_some(()).ok_or(Errno::EINVAL)?;
        let mapping =
            Mapping::of_file(b"anon_inode:[io_uring]", self.identity, (range.start, offset), true);
        change::map_stand_in(guest, range.clone(), protection, mapping)?;
        match part {
            k::IORING_OFF_SQ_RING => self.views.submitting = Some(range.start),
            k::IORING_OFF_CQ_RING => self.views.completing = Some(range.start),
            k::IORING_OFF_SQES => self.views.entries = Some(range.start),
            _ => {}
        }
        if part < k::IORING_OFF_SQES { self.write_header(guest, range.start) } else { Ok(()) }
    }

    /// The views that the guest has not unmapped. Both rings lie in each of their two views.
    #[inline]
    fn views(&self, guest: &Guest) -> Views {
        let is_there = |at: &GuestAddr| match self.has_own_memory {
            true => self.handle.strong_count() != 0,
            false => guest.map.get(*at).is_some_and(|it| it.file == self.identity),
        };
        let Views { submitting, completing, entries } = self.views;
        let (submitting, completing) = (submitting.filter(is_there), completing.filter(is_there));
        Views {
            submitting: submitting.or(completing),
            completing: completing.or(submitting),
            entries,
        }
    }

    /// Whether the guest can no longer use or see it.
    pub fn is_abandoned(&self, guest: &Guest) -> bool {
        self.handle.strong_count() == 0 && self.views(guest).submitting.is_none()
    }

    pub(super) fn note_fork(&mut self) {
        self.is_active = false;
        self.pending.clear();
    }

    /// Whether another process has submitted to it. The two could not see each other's changes.
    fn is_used_elsewhere(&self) -> bool {
        self.queues.word(self.queues.parameters.submitting.tail).load(Relaxed) != self.submitted
    }

    /// Brings both sides up to date. Returns whether the guest has new completions.
    pub fn exchange(&mut self, guest: &mut Guest) -> bool {
        if !self.is_active || self.is_used_elsewhere() {
            return false;
        }
        let Views { submitting: Some(submitting), completing: Some(completing), .. } =
            self.views(guest)
        else {
            return false;
        };
        let offsets = self.queues.parameters.completing;
        // A kernel before Linux 5.8 has no flags there.
        for offset in [offsets.head, offsets.flags].into_iter().filter(|&at| at != 0) {
            let _ = guest
                .get(completing + u64::from(offset))
                .map(|word| self.queues.word(offset).store(word, Release));
        }
        self.resources.provided.pass_on(guest);
        let (words, before) = (self.kernels_words(), self.shown);
        let now = words.map(|at| self.queues.word(at).load(Acquire));
        if now == before {
            return false;
        }
        self.shown = now;
        self.show_completions(guest, completing, before[4], now[4]);
        for (index, offset) in
            words.into_iter().enumerate().filter(|&(index, _)| now[index] != before[index])
        {
            let view = if index < 3 { submitting } else { completing };
            // A guest that has made its ring read-only sees no more of it.
            let _ = guest.put(view + u64::from(offset), &now[index]);
        }
        now[4] != before[4]
    }

    fn show_completions(&mut self, guest: &mut Guest, view: GuestAddr, first: u32, end: u32) {
        let parameters = self.queues.parameters;
        let (mut run, mut start) = (Vec::new(), first);
        for index in (0..end.wrapping_sub(first).min(parameters.completions))
            .map(|it| first.wrapping_add(it))
        {
            let mut both = self.queues.completion(index);
            self.complete(guest, &mut both[0]);
            run.extend_from_slice(&both.as_bytes()[..parameters.completion_size() as usize]);
            let next = index.wrapping_add(1);
            if next == end || next.is_multiple_of(parameters.completions) {
                let _ =
                    guest.write(view + parameters.completion_at(start), &core::mem::take(&mut run));
                start = next;
            }
        }
        guest.may_have_news = true;
    }

    /// Does what is to be done for a completion with a token, and makes it the guest's.
    fn complete(&mut self, guest: &mut Guest, completion: &mut Completion) {
        let Completion { user_data: token, result, flags } = *completion;
        let Some(pending) = self.pending.get_mut(&token) else { return };
        completion.user_data = pending.user_data;
        let chosen = pending.group.filter(|_| flags & k::IORING_CQE_F_BUFFER != 0 && result > 0);
        let name = chosen.map(|group| [group, (flags >> k::IORING_CQE_BUFFER_SHIFT) as u16]);
        let copied = name
            .map_or(Ok(()), |name| self.resources.provided.collect(guest, name, result as u64))
            .and_then(|()| pending.request.complete(guest, result.into()));
        if let Some(errno) =
            copied.err().or(pending.error.filter(|_| result == -Errno::EINVAL.into_raw()))
        {
            completion.result = -errno.into_raw();
        } else if pending.cancelled != 0 {
            completion.result = result.max(0) + pending.cancelled;
        }
        if flags & k::IORING_CQE_F_MORE == 0 {
            self.pending.remove(&token);
        }
    }

    /// Puts up to `most` of the guest's submissions in the real ring. [`Self::finish`] must follow.
    pub fn prepare(
        &mut self,
        guest: &mut Guest,
        table: &mut dyn Descriptors,
        fd: i32,
        most: u32,
    ) -> Result<(), Refusal> {
        if self.is_used_elsewhere() {
            return Err(Refusal::Denied(
                "a ring that two processes use",
                "each has a copy of its queues",
            ));
        }
        self.is_active = true;
        self.exchange(guest);
        let parameters = self.queues.parameters;
        let Views { submitting: Some(rings), entries: Some(entries), .. } = self.views(guest)
        else {
            return Ok(());
        };
        let tail: u32 = guest.get(rings + u64::from(parameters.submitting.tail))?;
        let mut chain = Vec::new();
        for _ in 0..tail.wrapping_sub(self.submitted).min(most).min(parameters.submissions) {
            let index = self.submitted;
            let number = parameters
                .number_at(index)
                .map_or(Ok(index % parameters.submissions), |at| guest.get(rings + u64::from(at)));
            let place = number.ok().filter(|&it| it < parameters.submissions);
            let mut submission = place.and_then(|it| {
                guest.get(entries + u64::from(it) * parameters.submission_size()).ok()
            });
            let kept =
                submission.as_mut().map(|it| self.translate(guest, table, (fd, it), &mut chain));
            self.batch.push(kept.unwrap_or_default());
            self.queues.put_submission(index, submission.as_ref());
            self.submitted = index.wrapping_add(1);
        }
        self.queues.word(parameters.submitting.tail).store(self.submitted, Release);
        Ok(())
    }

    /// Takes back the submissions that the kernel has left, which the guest will make again.
    pub fn finish(&mut self) {
        let offsets = self.queues.parameters.submitting;
        let head = self.queues.word(offsets.head).load(Acquire);
        for left in self.batch.drain(..).rev().take(self.submitted.wrapping_sub(head) as usize) {
            left.0.iter().for_each(|token| _ = self.pending.remove(token));
        }
        self.submitted = head;
        self.queues.word(offsets.tail).store(head, Release);
    }

    /// `chain` has the buffers of the reads that are linked before this submission.
    fn translate(
        &mut self,
        guest: &mut Guest,
        table: &mut dyn Descriptors,
        (fd, it): (i32, &mut Submission),
        chain: &mut Vec<Rc<Scatter>>,
    ) -> Batched {
        let (given, mut request) = (*it, Request::default());
        if given.flags & DRAIN != 0 {
            *chain = self.pending.values().filter_map(|it| it.request.data.clone()).collect();
        }
        let resources = &mut self.resources;
        let mut translated =
            Translation { guest, table, resources, earlier: chain, request: &mut request }
                .translate(it);
        let group = (given.flags & SELECTS_BUFFER != 0).then_some(given.buffer);
        if given.flags & SKIPS_SUCCESS != 0 && (request.has_effects() || group.is_some()) {
            translated = Err(Refusal::Denied(
                "a read or an output with no completion",
                "its effects are logged with that",
            ));
        }
        let error = translated.err().map(|refusal| {
            (request, *it) = (Request::default(), Submission { operation: INVALID, ..given });
            note_refusal(guest, given.operation, refusal)
        });
        chain.extend(request.data.clone());
        if given.flags & LINKS == 0 {
            chain.clear();
        }
        let cancelled = if it.operation == IORING_OP_ASYNC_CANCEL as u8 {
            self.aim(fd, &mut it.address, it.operation_flags)
        } else {
            0
        };
        let is_plain = error.is_none()
            && group.is_none()
            && cancelled == 0
            && given.user_data & !SERIAL != TOKEN;
        if is_plain && !request.must_be_followed() {
            return Batched(None, request);
        }
        loop {
            self.serial = self.serial.wrapping_add(1);
            it.user_data = TOKEN | u64::from(self.serial);
            if !self.pending.contains_key(&it.user_data) {
                break;
            }
        }
        self.pending.insert(
            it.user_data,
            Pending { user_data: given.user_data, request, group, error, cancelled },
        );
        Batched(Some(it.user_data), Request::default())
    }

    /// Makes a cancellation by user data name a token. If it is for all that match, we cancel the
    /// other tokens at once, and return how many that were.
    pub(super) fn aim(&self, fd: i32, user_data: &mut u64, flags: u32) -> i32 {
        let by_others =
            k::IORING_ASYNC_CANCEL_FD | k::IORING_ASYNC_CANCEL_ANY | k::IORING_ASYNC_CANCEL_OP;
        if flags & by_others != 0 && flags & k::IORING_ASYNC_CANCEL_USERDATA == 0 {
            return 0;
        }
        let wanted = *user_data;
        let mut tokens =
            self.pending.iter().filter(|(_, it)| it.user_data == wanted).map(|(&token, _)| token);
        *user_data = tokens.next().unwrap_or(wanted);
        let others = tokens
            .chain([wanted])
            .filter(|&it| it != *user_data && flags == k::IORING_ASYNC_CANCEL_ALL);
        others.map(|it| cancel_now(fd, it, flags)).sum()
    }

    /// Must come before its last descriptor is closed: afterwards we could not learn when the kernel
    /// has finished with our scratch.
    pub fn before_close(&mut self, guest: &Guest, fd: i32) {
        let is_last = self.handle.strong_count() == 1
            && (self.has_own_memory || self.views(guest).submitting.is_none());
        if is_last && self.is_active && !self.is_used_elsewhere() && !self.pending.is_empty() {
            cancel_now(fd, 0, k::IORING_ASYNC_CANCEL_ANY);
            let tail = self.queues.word(self.queues.parameters.completing.tail).load(Acquire);
            for index in
                (0..tail.wrapping_sub(self.shown[4])).map(|it| self.shown[4].wrapping_add(it))
            {
                let [Completion { user_data, flags, .. }, _] = self.queues.completion(index);
                if flags & k::IORING_CQE_F_MORE == 0 {
                    self.pending.remove(&user_data);
                }
            }
        }
    }
}

impl Drop for Ring {
    /// The kernel ends a ring at its leisure, and may write to what is still in flight until then.
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            core::mem::forget((
                core::mem::take(&mut self.pending),
                core::mem::take(&mut self.resources),
            ));
        }
    }
}

/// Cancels with `IORING_REGISTER_SYNC_CANCEL`, and returns how many operations that were.
fn cancel_now(fd: i32, user_data: u64, flags: u32) -> i32 {
    const PATIENCE_SECONDS: u64 = 1;
    let request = [user_data, u64::from(flags) << 32, PATIENCE_SECONDS, 0, 0, 0, 0, 0];
    let command = k::io_uring_register_op::IORING_REGISTER_SYNC_CANCEL as u64;
    // SAFETY: the kernel only reads.
    unsafe { sys::call(Sysno::io_uring_register, [fd as u64, command, sys::input(&request), 1]) }
        .unwrap_or(0) as i32
}

/// Returns the error that the guest is to get.
fn note_refusal(guest: &mut Guest, operation: u8, refusal: Refusal) -> Errno {
    match refusal {
        Refusal::Errno(errno) => errno,
        Refusal::Denied(what, why) => {
            guest.note(
                Topic::Denied,
                format!("{what}, as io_uring operation {operation} (EINVAL): {why}"),
            );
            Errno::EINVAL
        }
    }
}
