//! Writes to the recording's stdout and stderr. A replay makes their bytes again, so only their place
//! in memory and their order among all processes are logged.

use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general as k;
use linux_raw_sys::ioctl::FIONREAD;
use pinball_engine::layout::PAGE;
use pinball_engine::memory::READ;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Kind, MAX_EVENT_DATA, OutputData, Span, Standard};
use pinball_link::Control;

use super::buffers::Vector;
use super::{Call, Outcome, Reply};
use crate::descriptors::Target;
use crate::kernel::{self, bytes_of};
use crate::mailbox::Mailbox;
use crate::task::Task;

/// A longer write goes out in parts of this size.
const MOST_AT_ONCE: u64 = 16 << 20;
/// How often a thread that waits for the lock checks that its holder can still release it.
const PATIENCE_MS: u64 = 20;

/// The call that writes some bytes.
type Writing<'a> = &'a dyn Fn(&[u8]) -> (Sysno, [u64; 6]);

/// Whether a thread is dead or stopped, and so forfeits the lock.
fn is_idle(tid: u32) -> bool {
    let mut text = [0; 128];
    let opened = kernel::open(
        kernel::HERE,
        &kernel::text(format!("/proc/{tid}/stat").as_bytes()),
        k::O_RDONLY,
    );
    let length = opened.and_then(|file| sys::read_at(file.0, &mut text, 0)).unwrap_or(0);
    let state =
        text[..length].iter().rposition(|&byte| byte == b')').and_then(|end| text.get(end + 2));
    !matches!(state, Some(b'R' | b'S' | b'D'))
}

fn sleep_on(lock: &AtomicU32, value: u32, mailbox: &Mailbox) -> bool {
    !mailbox.has_signal() && kernel::wait(lock, value, Some(PATIENCE_MS)) == Err(Errno::ETIMEDOUT)
}

impl Task {
    /// Takes the lock of a destination, which keeps the order of numbers that of the writes. Gives
    /// way to a signal.
    fn lock_output(&mut self, lock: &AtomicU32) -> bool {
        let (mailbox, mut mine) = (self.mailbox, self.tid);
        while let Err(held) = lock.compare_exchange(0, mine, Acquire, Relaxed) {
            if mailbox.has_signal() {
                return false;
            } else if lock
                .compare_exchange(held, held | Control::WAITED_FOR, Relaxed, Relaxed)
                .is_ok()
            {
                let held = held | Control::WAITED_FOR;
                mine |= Control::WAITED_FOR;
                let is_overdue = self.without_turn(|| sleep_on(lock, held, mailbox));
                let holder = held & !Control::WAITED_FOR;
                // After an `execve` by another thread, the holder's id can be our own.
                if is_overdue && (holder == self.tid || is_idle(holder)) {
                    let _ = lock.compare_exchange(held, 0, Relaxed, Relaxed);
                }
            }
        }
        true
    }

    /// Logs the intent, writes `bytes`, and logs the result. `describe` must come with the lock held
    /// and no other thread running, so it also reads the bytes.
    fn output(
        &mut self,
        stream: Standard,
        describe: impl FnOnce(&mut Self) -> sys::Result<(Vec<Vector>, Vec<u8>)>,
        writing: Writing,
    ) -> Reply {
        let (control, [out, error]) =
            (self.recorder.log.control, self.recorder.settings.destinations);
        let lock = &control.output_locks[usize::from(stream == Standard::Error && out != error)];
        if !self.lock_output(lock) {
            return Ok(Outcome::NotStarted);
        }
        let (tid, mailbox) = (self.tid, self.mailbox);
        let unlock = || {
            let is_mine = |held: u32| (held & !Control::WAITED_FOR == tid).then_some(0);
            if lock
                .fetch_update(Release, Relaxed, is_mine)
                .is_ok_and(|held| held & Control::WAITED_FOR != 0)
            {
                kernel::wake(sys::input(lock));
            }
        };
        let (places, bytes) = describe(self).inspect_err(|_| unlock())?;
        let pairs: Vec<u8>;
        let data = match places[..] {
            [] => OutputData::Inline(&bytes),
            [[start, length]] => OutputData::Memory(Span { start, length }),
            _ => {
                pairs = places.iter().flat_map(bytes_of).copied().collect();
                OutputData::Scattered(&pairs)
            }
        };
        let recorder = &mut *self.recorder;
        let intent =
            Kind::Output { sequence: control.next_output.fetch_add(1, Relaxed), stream, data };
        recorder.log.event(
            recorder.machine.cpu.count.0,
            &recorder.machine.cpu.registers,
            intent,
            (!places.is_empty()).then_some(&bytes),
        );
        let (number, arguments) = writing(&bytes);
        // SAFETY: the kernel only reads our copy.
        let write = || unsafe { mailbox.call(number as u64, &arguments) };
        let outcome = if self.recorder.tasks > 1 { self.without_turn(write) } else { write() };
        // Only with the turn back: a replay sends outputs on in the order of their results.
        unlock();
        self.recorder.log(Kind::Written(outcome.value().unwrap_or(0)));
        Ok(outcome)
    }

    /// As much as can be read from the start of some vectors, up to `most` bytes.
    pub(super) fn read_vectors_of(&mut self, vectors: &[Vector], most: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &[start, length] in vectors {
            let (done, end) =
                (bytes.len(), start.saturating_add(length.min(most - bytes.len() as u64)));
            let readable = self.recorder.extent(&(start..end), READ).0 - start;
            bytes.resize(done + readable as usize, 0);
            if self.recorder.read(start, &mut bytes[done..]).is_err() {
                bytes.truncate(done);
            }
            if ((bytes.len() - done) as u64) < length {
                break;
            }
        }
        bytes
    }

    pub(super) fn output_vectors(
        &mut self,
        stream: Standard,
        vectors: &[Vector],
        writing: impl Fn(&[u8]) -> (Sysno, [u64; 6]),
    ) -> Reply {
        let (total, mut done) =
            (vectors.iter().fold(0u64, |sum, [_, length]| sum.saturating_add(*length)), 0);
        loop {
            let describe = |task: &mut Self| {
                let bytes =
                    task.read_vectors_of(&window(vectors, done, MOST_AT_ONCE), MOST_AT_ONCE);
                if bytes.is_empty() && total != 0 {
                    Err(Errno::EFAULT)
                } else {
                    Ok((window(vectors, done, bytes.len() as u64), bytes))
                }
            };
            match self.output(stream, describe, &writing) {
                Ok(Outcome::Returned(written))
                    if written as u64 == MOST_AT_ONCE && done + MOST_AT_ONCE < total =>
                {
                    done += MOST_AT_ONCE
                }
                reply if done == 0 => return reply,
                reply => {
                    return Ok(Outcome::Returned(
                        (done + reply.ok().and_then(Outcome::value).unwrap_or(0)) as i64,
                    ));
                }
            }
        }
    }

    /// A write to `/proc/self/mem`, which ignores protections.
    fn write_own_memory(&mut self, fd: u64, vectors: &[Vector], offset: Option<u64>) -> Reply {
        let seek = |by: usize| kernel::plain(Sysno::lseek, [fd, by as u64, k::SEEK_CUR.into()]);
        let bytes = self.read_vectors_of(vectors, MOST_AT_ONCE);
        self.recorder.force(offset.map_or_else(|| seek(0), Ok)?, &bytes)?;
        seek(if offset.is_none() { bytes.len() } else { 0 })
            .map(|_| Outcome::Returned(bytes.len() as i64))
    }
}

/// The non-empty parts of `vectors` that hold `length` bytes from `skipped` on.
fn window(vectors: &[Vector], mut skipped: u64, mut length: u64) -> Vec<Vector> {
    let cut = |&[start, size]: &Vector| {
        let passed = size.min(skipped);
        let taken = (size - passed).min(length);
        (skipped, length) = (skipped - passed, length - taken);
        [start.wrapping_add(passed), taken]
    };
    vectors.iter().map(cut).filter(|[_, size]| *size != 0).collect()
}

/// The `write` family, and `sendto`.
pub fn write(task: &mut Task, call: &Call) -> Reply {
    let [fd, buffer, count, fourth, fifth, sixth] = call.arguments;
    let target = task.target_of(fd as i32);
    if !matches!(target, Target::Standard(_) | Target::Memory { .. }) {
        return task.perform(call);
    }
    let vectors = if call.row.gathers.is_some() {
        task.vectors(buffer, count)?
    } else {
        alloc::vec![[buffer, count]]
    };
    let is_positioned = matches!(call.row.number, Sysno::pwrite64 | Sysno::pwritev)
        || call.row.number == Sysno::pwritev2 && fourth != u64::MAX;
    let number = match call.row.number {
        Sysno::sendto => Sysno::sendto,
        _ if is_positioned => Sysno::pwrite64,
        _ => Sysno::write,
    };
    match target {
        Target::Standard(stream) => task.output_vectors(stream, &vectors, |bytes| {
            (number, [fd, sys::input(bytes), bytes.len() as u64, fourth, fifth, sixth])
        }),
        Target::Memory { is_own: true } => {
            task.write_own_memory(fd, &vectors, is_positioned.then_some(fourth))
        }
        _ => task.deny(
            "a write to another process's /proc/PID/mem",
            Errno::EPERM,
            "that process could not log the change",
        ),
    }
}

/// How much a write to a pipe can take without waiting, once the pipe has any room.
fn sure_room(pipe: u64) -> sys::Result {
    let (size, mut used) = (kernel::plain(Sysno::fcntl, [pipe, k::F_GETPIPE_SZ.into()])?, 0u32);
    // SAFETY: the kernel writes one integer.
    unsafe { sys::call(Sysno::ioctl, [pipe, FIONREAD.into(), sys::output(&mut used)]) }?;
    Ok(if used == 0 { size } else { PAGE })
}

fn is_full(pipe: u64) -> bool {
    let mut polled = k::pollfd { fd: pipe as i32, events: k::POLLOUT as i16, revents: 0 };
    // SAFETY: the kernel writes inside `polled`.
    unsafe { sys::call(Sysno::poll, [sys::output(&mut polled), 1, 0]) == Ok(0) }
}

/// It would lend the guest's pages to the pipe; copying them is one of the things that may do. Unlike
/// a write, it returns with what fits.
pub fn vmsplice(task: &mut Task, call: &Call) -> Reply {
    let [fd, list, count, flags, ..] = call.arguments;
    let mode = kernel::plain(Sysno::fcntl, [fd, k::F_GETFL.into()])? as u32;
    if mode & k::O_ACCMODE == k::O_RDONLY {
        return task.perform(call);
    }
    let vectors = window(&task.vectors(list, count)?, 0, sure_room(fd)?);
    let writing =
        |bytes: &[u8]| (Sysno::write, [fd, sys::input(bytes), bytes.len() as u64, 0, 0, 0]);
    if vectors.is_empty() {
        return Ok(Outcome::ZERO);
    } else if flags as u32 & k::SPLICE_F_NONBLOCK != 0 && is_full(fd) {
        return Err(Errno::EAGAIN);
    } else if let Target::Standard(stream) = task.target_of(fd as i32) {
        return task.output_vectors(stream, &vectors, writing);
    }
    let bytes = Some(task.read_vectors_of(&vectors, u64::MAX)).filter(|it| !it.is_empty());
    let (number, arguments) = writing(bytes.as_ref().ok_or(Errno::EFAULT)?);
    let shares = task.must_share(call.row, fd);
    // SAFETY: the kernel only reads our copy.
    Ok(unsafe { task.make(number, &arguments, shares) })
}

/// `sendfile`, `splice`, `copy_file_range` and `tee`. Bytes that reach stdout in this way are in no
/// guest memory, so they pass through ours and are stored.
pub fn transfer(task: &mut Task, call: &Call) -> Reply {
    let [a, b, c, d, e, _] = call.arguments;
    let (from, position, to, has_destination, length) = match call.row.number {
        Sysno::sendfile => (b, c, a, false, d),
        Sysno::tee => (a, 0, b, true, c),
        _ => (a, b, c, d != 0, e),
    };
    let Target::Standard(stream) = task.target_of(to as i32) else { return task.perform(call) };
    if has_destination {
        return task.deny(
            "tee, or a copy to an offset, into stdout or stderr",
            Errno::EINVAL,
            "a replay could not make that output again",
        );
    }
    let seek = |by: u64| kernel::plain(Sysno::lseek, [from, by, k::SEEK_CUR.into()]);
    let offset =
        if position != 0 { Some(task.recorder.get::<u64>(position)?) } else { seek(0).ok() };
    let mut bytes = alloc::vec![0; length.min(MAX_EVENT_DATA as u64) as usize];
    let reading = [from, sys::output(&mut *bytes), bytes.len() as u64, offset.unwrap_or(0), 0, 0];
    let shares = task.recorder.tasks > 1;
    // SAFETY: it writes inside `bytes`.
    let read = unsafe {
        task.make(if offset.is_some() { Sysno::pread64 } else { Sysno::read }, &reading, shares)
    };
    let Some(got @ 1..) = read.value() else { return Ok(read) };
    let mut done = 0;
    let writing =
        |bytes: &[u8]| (Sysno::write, [to, sys::input(bytes), bytes.len() as u64, 0, 0, 0]);
    let Some(offset) = offset else {
        // What has left a pipe cannot go back, so signals wait until it is written.
        task.mailbox.set_mask(!0);
        let waiting: Vec<_> = core::iter::from_fn(|| task.mailbox.take_signal()).collect();
        let (mut last, mut recalls) = (read, 0);
        while done < got {
            if task.mailbox.take_recall() {
                recalls += 1;
            } else if last.value().is_none() && !last.is(Errno::EAGAIN) {
                break;
            }
            last = task.output(
                stream,
                |_| Ok((Vec::new(), bytes[done as usize..got as usize].to_vec())),
                &writing,
            )?;
            done += last.value().unwrap_or(0);
        }
        if recalls != 0 {
            task.mailbox.recall();
        }
        task.held.extend(waiting);
        task.mailbox.set_mask(task.mask);
        return Ok(if done == 0 { last } else { Outcome::Returned(done as i64) });
    };
    bytes.truncate(got as usize);
    let outcome = task.output(stream, |_| Ok((Vec::new(), bytes)), &writing)?;
    done = outcome.value().unwrap_or(0);
    if position != 0 {
        task.recorder.put(position, &(offset + done))?
    } else {
        seek(done).map(drop)?
    }
    Ok(outcome)
}
