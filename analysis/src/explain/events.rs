//! What the events alone say about a failure: the last writes, the calls that failed, and the memory
//! that was taken away.

use std::collections::VecDeque;

use pinball_format::Tracker;
use pinball_format::describe::syscall_name;
use pinball_format::event::{Kind, Outcome, OutputData, Span, Standard, Syscall};
use pinball_replayer::Error;
use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use syscalls::Errno;

use super::past::Past;
use super::report::{FailedCall, Line};
use crate::futex::{FUTEX, Futex};
use crate::subject::Subject;

/// Rust writes a panic's message in many small pieces.
const MOST_WRITES: usize = 64;
/// Only the end of a longer write is read.
const LONGEST_WRITE: u64 = 4096;
const MOST_VECTORS: u64 = 1024;
const FAILURES_KEPT: usize = 256;
const FAILURES_SHOWN: usize = 5;
/// Errors that programs meet when all is well.
const ROUTINE: [i32; 6] =
    [libc::EAGAIN, libc::EINTR, libc::EINPROGRESS, libc::ENOTTY, libc::ENOSYS, libc::ESPIPE];
/// The system's libraries look for these in any program.
const OPTIONAL_FILES: [&str; 6] =
    ["/etc/ld.so.", "/usr/share/locale", "/usr/lib/locale", "/run/nscd/", "/gconv/", "/selinux"];

/// A write to stdout or stderr, at the count before it.
pub struct Write {
    count: u64,
    stream: Standard,
    data: Data,
}

enum Data {
    Memory(Vec<Span>),
    /// An array of `iovec`s.
    Vectors(Span),
    Inline(Vec<u8>),
}

/// The count before the call that took a range or its rights away.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Loss {
    pub count: u64,
    pub is_unmapped: bool,
}

#[derive(Default)]
pub struct Events {
    pub writes: VecDeque<Write>,
    pub losses: RangeMap<u64, Loss>,
    /// The count before the last call that woke each futex.
    pub wakes: FxHashMap<u64, u64>,
    failures: VecDeque<(u64, u32, u64, i32, Vec<u8>)>,
}

fn spans(pairs: &[u8]) -> Vec<Span> {
    let words = pairs.as_chunks().0.as_chunks().0.iter();
    let span = |pair: &[[u8; 8]; 2]| pair.map(u64::from_le_bytes);
    words.map(span).map(|[start, length]| Span { start, length }).collect()
}

fn keep<T>(latest: &mut VecDeque<T>, most: usize, item: T) {
    latest.drain(..(latest.len() + 1).saturating_sub(most));
    latest.push_back(item);
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

impl Events {
    /// Reads the process's events from the count `first` on.
    pub fn read(subject: &Subject, first: u64) -> Result<Self, Error> {
        let mut all = Self::default();
        for stream in subject.process.streams() {
            let mut events = subject.recording.pinball().events(stream)?;
            // The threads whose call in progress has been logged as an output.
            let (mut tracker, mut writing) = (Tracker::default(), Vec::new());
            // Of a damaged stream, the replay reports the damage.
            while let Ok(Some(event)) = events.next_event() {
                tracker.run(event.ran);
                let (task, count) = (tracker.task(), tracker.count());
                match event.kind {
                    _ if task.process != subject.index() || count < first => {}
                    Kind::Output { stream, data, .. } => {
                        writing.push(task.thread);
                        all.output(count, stream, data);
                    }
                    Kind::Syscall(ref call) => {
                        let is_logged = writing.contains(&task.thread);
                        writing.retain(|&it| it != task.thread);
                        all.call(count, task.thread, call, is_logged);
                    }
                    ref other => all.mapping(count, other),
                }
                tracker.apply(&event.kind);
            }
        }
        Ok(all)
    }

    fn output(&mut self, count: u64, stream: Standard, data: OutputData) {
        let data = match data {
            OutputData::Memory(span) => Data::Memory(vec![span]),
            OutputData::Scattered(pairs) => Data::Memory(spans(pairs)),
            OutputData::Inline(bytes) => Data::Inline(bytes.into()),
        };
        keep(&mut self.writes, MOST_WRITES, Write { count, stream, data });
    }

    fn call(&mut self, count: u64, thread: u32, call: &Syscall, is_output: bool) {
        let Outcome::Returned { result, .. } = call.outcome else { return };
        let [descriptor, start, length, ..] = call.arguments;
        match call.number as i64 {
            _ if call.number == FUTEX && Futex(call.arguments).wakes() => {
                self.wakes.insert(call.arguments[0], count);
            }
            _ if call.number == FUTEX || ROUTINE.contains(&(result as i32).wrapping_neg()) => {}
            _ if (-4095..0).contains(&result) => {
                let failure = (count, thread, call.number, -result as i32, call.path.into());
                keep(&mut self.failures, FAILURES_KEPT, failure);
            }
            // A test runner gives its tests pipes of its own.
            number @ (libc::SYS_write | libc::SYS_writev)
                if !is_output && (1..=2).contains(&descriptor) =>
            {
                let stream = if descriptor == 1 { Standard::Out } else { Standard::Error };
                let data = match number {
                    libc::SYS_write => Data::Memory(vec![Span { start, length: result as u64 }]),
                    _ => Data::Vectors(Span { start, length: 16 * length.min(MOST_VECTORS) }),
                };
                keep(&mut self.writes, MOST_WRITES, Write { count, stream, data });
            }
            // A search along a path has found its file after all.
            _ if !call.path.is_empty() => {
                let is_miss = |path: &[u8]| file_name(path) == file_name(call.path);
                while self
                    .failures
                    .pop_back_if(|it| it.3 == libc::ENOENT && is_miss(&it.4))
                    .is_some()
                {}
            }
            _ => {}
        }
    }

    fn mapping(&mut self, count: u64, kind: &Kind) {
        let (range, is_unmapped) = match *kind {
            Kind::Map { range, .. } => (range, None),
            Kind::Unmap(range) | Kind::Move { range, .. } => (range, Some(true)),
            Kind::Protect { range, .. } => (range, Some(false)),
            _ => return,
        };
        match is_unmapped {
            _ if range.range().is_empty() => {}
            Some(is_unmapped) => self.losses.insert(range.range(), Loss { count, is_unmapped }),
            None => self.losses.remove(range.range()),
        }
    }

    /// The last few, in order.
    pub fn failed_calls(&self) -> Vec<FailedCall> {
        let all = self.failures.iter().map(|&(count, thread, number, errno, ref path)| {
            let (name, error) = (syscall_name(number), Errno::new(errno).name_and_description());
            let error = error.map_or(errno.to_string(), |(name, text)| format!("{name} ({text})"));
            let path = (!path.is_empty()).then(|| String::from_utf8_lossy(path).into());
            FailedCall { count, thread, name, path, errno, error }
        });
        let is_optional = |path: &String| OPTIONAL_FILES.iter().any(|it| path.contains(it));
        let mut calls = Vec::from_iter(all.filter(|it| !it.path.as_ref().is_some_and(is_optional)));
        calls.reverse();
        calls.dedup_by(|a, b| (a.name, &a.path, a.errno) == (b.name, &b.path, b.errno));
        calls.into_iter().take(FAILURES_SHOWN).rev().collect()
    }
}

/// The bytes of the last writes, each with its count.
pub struct Printed(Vec<(u64, Standard, Vec<u8>)>);

impl Printed {
    pub fn read(writes: &VecDeque<Write>, past: &mut Past) -> Result<Self, Error> {
        let mut all = Vec::new();
        for &Write { count, stream, ref data } in writes {
            past.go_before(count)?;
            let (parts, mut bytes) = match data {
                Data::Memory(parts) => (parts.clone(), Vec::new()),
                Data::Vectors(array) => (spans(&past.read(array.start, array.length)?), Vec::new()),
                Data::Inline(bytes) => (Vec::new(), bytes.clone()),
            };
            for part in parts {
                let length = part.length.min(LONGEST_WRITE);
                bytes.extend(past.read(part.range().end - length, length)?);
            }
            all.push((count, stream, bytes));
        }
        Ok(Self(all))
    }

    /// The count of the last write to stderr.
    pub fn last_error(&self) -> Option<u64> {
        self.0.iter().rfind(|it| it.1 == Standard::Error).map(|it| it.0)
    }

    /// The last lines that hold any text. A buffered stdout comes out at the exit, after the message
    /// that matters, so stderr keeps up to half of them.
    pub fn lines(&self, most: usize) -> Vec<Line> {
        let mut lines = Vec::new();
        for run in self.0.chunk_by(|one, next| one.1 == next.1) {
            let bytes = Vec::from_iter(run.iter().flat_map(|it| &it.2).copied());
            let text = String::from_utf8_lossy(&bytes);
            let filled = text.lines().filter(|it| !it.trim().is_empty());
            lines.extend(filled.map(|text| Line { stream: run[0].1, text: text.into() }));
        }
        let (mut kept, mut errors) = (Vec::new(), 0);
        let reserved = lines.iter().filter(|it| it.stream == Standard::Error).count().min(most / 2);
        for line in lines.into_iter().rev() {
            let is_error = line.stream == Standard::Error;
            if kept.len() + if is_error { 0 } else { reserved.saturating_sub(errors) } < most {
                errors += usize::from(is_error);
                kept.insert(0, line);
            }
        }
        kept
    }
}
