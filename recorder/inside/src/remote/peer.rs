//! Finds another recorded process, and asks it questions.

use alloc::vec::Vec;

use pinball_engine::sys::{self, Errno};
use pinball_guest::GuestAddr;
use zerocopy::FromBytes;

use super::answer::{answer, answer_doorbell};
use super::exchange::{Addressee, CAPACITY, Exchange, Question};
use crate::host::card::Card;
use crate::host::clock::cycles;
use crate::host::ids::Id;
use crate::host::{doorbell, files, futex, procfs, signals};
use crate::state::Task;
use crate::state::links::Link;

/// How often we make sure that the other can still answer.
const PATIENCE_MS: u64 = 20;
/// A running process mostly answers within this many cycles, which is sooner than we could be woken.
const SPIN_CYCLES: u64 = 1 << 17;
/// How long a process may take to load its program.
const LONGEST_START_MS: u32 = 5000;
/// The error for a process that cannot answer, since a signal has stopped it.
pub const STOPPED: Errno = Errno::EHOSTDOWN;

#[derive(Clone, Copy)]
pub struct Peer {
    pub card: Card,
    pub pid: u32,
    /// The thread that it was found by.
    pub tid: u32,
}

impl Peer {
    /// The process of the thread `tid`. `None` if it is not recorded. It fails as the kernel would
    /// for a process that we may not look into.
    pub fn find(task: &mut Task, tid: u32) -> sys::Result<Option<Self>> {
        let own = Id::Process.get();
        if tid == task.thread.tid || signals::is_thread_of(own, tid) {
            return Ok(Some(Self { card: Card::own(), pid: own, tid }));
        }
        let image =
            files::status(task.thread.descriptors().hidden.image).map(|it| files::identity(&it));
        for _ in 0..LONGEST_START_MS {
            if let Some(card) = Card::of(tid)? {
                // One that borrows its memory shows its parent's card, and has no other thread.
                let is_owner = signals::is_thread_of(card.pid as u32, tid);
                return Ok(Some(Self {
                    card,
                    pid: if is_owner { card.pid as u32 } else { tid },
                    tid,
                }));
            }
            let program = procfs::status_of(tid, "exe").map(|it| files::identity(&it));
            if program.is_err() || program != image || !procfs::can_run(tid) {
                break;
            }
            // SAFETY: the sleep does not use the heap.
            unsafe { task.without_turn(|| futex::sleep(1)) };
        }
        Ok(None)
    }

    pub fn is_in_this_space(&self, task: &Task) -> bool {
        self.card.number == task.space.card.number
    }

    pub fn ask(&self, task: &mut Task, question: Question, bytes: &[u8]) -> sys::Result<Vec<u8>> {
        if self.is_in_this_space(task) {
            return answer(&mut task.space, question, bytes);
        }
        let to = Addressee::Space(self.card.number as u32);
        let is_there = || {
            Card::of(self.tid)
                .is_ok_and(|card| card.is_some_and(|it| it.number == self.card.number))
        };
        let check = |waited_ms: u64| match procfs::state_of(self.tid) {
            _ if procfs::has_ended(self.tid) => Err(Errno::ESRCH),
            Some(b'T' | b't') => Err(STOPPED),
            _ if is_there() => Ok(true),
            // It may be executing a program, and answers when that has been loaded.
            _ if waited_ms < LONGEST_START_MS.into() => Ok(false),
            _ => Err(Errno::ESRCH),
        };
        exchange(task, (to, question, bytes), || doorbell::ring(self.pid, None), check)
    }

    /// As many bytes as can be read, from the start.
    pub fn read(
        &self,
        task: &mut Task,
        address: GuestAddr,
        length: u64,
        is_forced: bool,
    ) -> sys::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < length {
            let (address, length) =
                (address.wrapping_add(bytes.len() as u64), length - bytes.len() as u64);
            let part = self.ask(task, Question::Read { address, length, is_forced }, &[])?;
            bytes.extend_from_slice(&part);
            if part.len() < CAPACITY {
                break;
            }
        }
        Ok(bytes)
    }

    /// Returns how many bytes were written.
    pub fn write(
        &self,
        task: &mut Task,
        address: GuestAddr,
        bytes: &[u8],
        is_forced: bool,
    ) -> sys::Result<usize> {
        let mut done = 0;
        for part in bytes.chunks(CAPACITY) {
            let address = address.wrapping_add(done as u64);
            let answer = self.ask(task, Question::Write { address, is_forced }, part)?;
            let written = usize::read_from_bytes(&answer).unwrap_or(0);
            done += written;
            if written < part.len() {
                break;
            }
        }
        Ok(done)
    }
}

/// Asks a thread that is stopped for its tracer.
pub fn ask_tracee(
    task: &mut Task,
    link: &Link,
    question: Question,
    bytes: &[u8],
) -> sys::Result<Vec<u8>> {
    let to = Addressee::Tracee(Exchange::open(&task.space)?.links.index_of(link));
    let tid = link.tracee.get().tid;
    let check = |_| if procfs::has_ended(tid) { Err(Errno::ESRCH) } else { Ok(true) };
    exchange(task, (to, question, bytes), || link.ring(), check)
}

/// Posts a question and waits for the answer. Signals wait, as they do for the kernel's own calls.
/// `check` is called when it takes long, and says whether to ring again.
fn exchange(
    task: &mut Task,
    (to, question, bytes): (Addressee, Question, &[u8]),
    ring: impl Fn(),
    check: impl Fn(u64) -> sys::Result<bool>,
) -> sys::Result<Vec<u8>> {
    let (exchange, mailbox) = (Exchange::open(&task.space)?, task.thread.mailbox);
    task.guest().note_arrival();
    let slot = loop {
        if let Some(slot) = exchange.post(task.thread.tid, to, question, bytes) {
            break slot;
        }
        answer_doorbell(task);
        // SAFETY: the sleep does not use the heap.
        unsafe { task.without_turn(|| futex::sleep(1)) };
    };
    ring();
    let (mut waited_ms, asked_at) = (0, cycles());
    loop {
        // The other may be waiting for an answer of ours.
        answer_doorbell(task);
        let (word, value) = match slot.take_answer() {
            Ok(answer) => return answer,
            Err(_) if cycles().wrapping_sub(asked_at) < SPIN_CYCLES => {
                futex::yield_cpu();
                continue;
            }
            Err(futex) => futex,
        };
        let sleep = || match mailbox.has_signal() {
            true => futex::wait(word, value, Some(PATIENCE_MS)) == Err(Errno::ETIMEDOUT),
            false => mailbox.wait_unless_mail(word, value, PATIENCE_MS).is(Errno::ETIMEDOUT),
        };
        // SAFETY: the sleep does not use the heap.
        if unsafe { task.without_turn(sleep) } {
            waited_ms += PATIENCE_MS;
            match check(waited_ms) {
                Ok(true) => ring(),
                Err(errno) if slot.withdraw(to, errno == STOPPED) => return Err(errno),
                _ => {}
            }
        }
    }
}
