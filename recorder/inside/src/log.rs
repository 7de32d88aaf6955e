//! Sends events and files to the supervisor. If that has gone, or has given up, the guest runs on
//! and nothing is logged.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicI32, AtomicU32};

use linux_raw_sys::general::{MAP_SHARED, RLIMIT_FSIZE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::digest::Chain;
use pinball_format::event::{Event, Kind, ObjectId};
use pinball_format::wire;
use pinball_guest::registers::Registers;
use pinball_link::ring::{self, Ring};
use pinball_link::{Control, LONGEST_PLACES, Message, Places};
use pinball_runtime::socket;

use crate::kernel;

/// The current process's socket to the supervisor. A static, so that a panic can use it.
pub static SOCKET: AtomicI32 = AtomicI32::new(-1);

/// A digest is stored at least this often, so that a replay notices a difference within 64 events.
const EVENTS_BETWEEN_DIGESTS: u32 = 48;
/// How long we wait before we ask whether the supervisor is still there.
const PATIENCE_MS: u64 = 100;

pub fn send(socket: i32, message: &Message, attached: Option<i32>) -> sys::Result {
    let mut bytes = Vec::new();
    wire::encode(message, &mut bytes);
    socket::send(socket, &bytes, attached)
}

pub struct Log {
    pub control: &'static Control,
    /// Where the ring is mapped.
    place: u64,
    ring: Option<Ring>,
    /// The process whose stream this is.
    stream: u32,
    record: Vec<u8>,
    pub chain: Chain,
    since_digest: u32,
    /// The current process's count at the last event.
    pub count: u64,
    /// The current task stands at an instruction that only an event can complete.
    pub at_call: bool,
    /// Files are still handed over, but no event or page is.
    pub is_muted: bool,
}

impl Log {
    pub fn new(control: &'static Control, place: u64) -> Self {
        let (record, chain) = (Vec::new(), Chain::default());
        Self {
            control,
            place,
            ring: None,
            stream: 0,
            record,
            chain,
            since_digest: 0,
            count: 0,
            at_call: false,
            is_muted: false,
        }
    }

    /// Leaves the present ring, if any, for a new one that carries a process's stream.
    pub fn open(&mut self, stream: u32) {
        (self.stream, self.ring) = (stream, None);
        let room = kernel::limit(RLIMIT_FSIZE)[0].saturating_sub(ring::HEADER_SIZE as u64);
        let capacity = 1 << room.clamp(1, ring::CAPACITY as u64).ilog2();
        let size = ring::HEADER_SIZE as u64 + capacity;
        let opened = kernel::memory_file(c"pinball-ring").and_then(|file| {
            kernel::plain(Sysno::ftruncate, [file.0 as u64, size])?;
            // SAFETY: the place is kept for the ring, and the old one is not used again.
            self.ring = Some(unsafe {
                sys::map_over(
                    &(self.place..self.place + size),
                    sys::READ_WRITE,
                    MAP_SHARED,
                    Some((file.0, 0)),
                )?;
                Ring::new(self.place as *mut u8, capacity as usize)
            });
            Ok(file)
        });
        match opened {
            Ok(file) => self.tell(&Message::Hello(stream), Some(file.0)),
            Err(errno) => self.give_up(errno),
        }
    }

    fn give_up(&mut self, errno: Errno) {
        let why = alloc::format!("process {} cannot reach the supervisor: {errno}", self.stream);
        let _ = send(SOCKET.load(Relaxed), &Message::Failed(&why), None);
        self.ring = None;
    }

    fn tell(&mut self, message: &Message, attached: Option<i32>) {
        while self.is_on() {
            match send(SOCKET.load(Relaxed), message, attached) {
                Ok(_) => return,
                // Too many descriptors are on their way.
                Err(Errno::ETOOMANYREFS) => _ = kernel::wait(&AtomicU32::new(0), 0, Some(1)),
                Err(errno) => self.give_up(errno),
            }
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.ring.is_some() && !self.control.abandoned.load(Relaxed)
    }

    pub fn close(&mut self) {
        self.tell(&Message::Done(self.stream), None);
    }

    /// Logs an event at `count`. `output` is the bytes of an output from memory.
    #[inline(always)]
    pub fn event(&mut self, count: u64, registers: &Registers, kind: Kind, output: Option<&[u8]>) {
        if self.is_muted {
            return;
        }
        let is_checked = kind.is_checked();
        if is_checked {
            self.chain.add_registers(&registers.general, registers.rip);
        }
        output.inspect(|bytes| self.chain.add_bytes(bytes));
        self.since_digest += 1;
        let is_due = self.since_digest >= EVENTS_BETWEEN_DIGESTS
            || matches!(
                kind,
                Kind::Output { .. } | Kind::End(_) | Kind::Progress | Kind::Signal { .. }
            );
        if is_due {
            self.since_digest = 0;
        }
        let event = Event {
            ran: count - self.count,
            at_call: self.at_call,
            digest: is_due.then_some(self.chain.0),
            kind,
        };
        self.count = count + u64::from(kind.completes_instruction());
        self.open_record();
        event.encode(&mut self.record);
        self.send_record(ring::EVENT);
    }

    /// Stores bytes in the page store, and returns their name there.
    pub fn blob(&mut self, bytes: &[u8]) -> ObjectId {
        let id = ObjectId::of(bytes);
        if !self.is_muted {
            self.put(ring::BLOB, id, bytes);
        }
        id
    }

    /// Has a piece of a file stored.
    pub fn need(&mut self, id: ObjectId, offset: u64) {
        self.put(ring::NEED, id, &offset.to_le_bytes());
    }

    /// Hands over a file. If it is `changeable`, returns only when it has been read.
    pub fn file(&mut self, fd: i32, id: ObjectId, path: &[u8], whole: bool, changeable: bool) {
        let acknowledged =
            |log: &Self| log.ring.as_ref().map(|ring| ring.header().acknowledged.load(Acquire));
        let before = acknowledged(self);
        self.tell(
            &Message::File { id, path, whole, waiter: changeable.then_some(self.stream) },
            Some(fd),
        );
        while changeable && self.is_on() && acknowledged(self) == before {
            let Some((ring, before)) = self.ring.as_ref().zip(before) else { return };
            if kernel::wait(&ring.header().acknowledged, before, Some(PATIENCE_MS)).is_err() {
                self.tell(&Message::Filling(self.stream), None);
            }
        }
    }

    /// Asks where a file has the symbol at which the log begins.
    pub fn locate(&mut self, fd: i32, path: &[u8]) -> Places {
        self.tell(&Message::Locate(path), Some(fd));
        let mut answer = alloc::vec![0; LONGEST_PLACES];
        let received = self.is_on().then(|| socket::receive(SOCKET.load(Relaxed), &mut answer));
        let length = received.and_then(Result::ok).map_or(0, |(length, _)| length);
        wire::decode(&answer[..length]).map(|(places, _)| places).unwrap_or_default()
    }

    fn put(&mut self, kind: u32, id: ObjectId, rest: &[u8]) {
        self.open_record();
        self.record.extend(id.0.to_le_bytes());
        self.record.extend_from_slice(rest);
        self.send_record(kind);
    }

    #[inline]
    fn open_record(&mut self) {
        self.record.clear();
        self.record.extend_from_slice(&[0; 4]);
    }

    fn send_record(&mut self, kind: u32) {
        let word = (self.record.len() as u32 - 4) << 2 | kind;
        self.record[..4].copy_from_slice(&word.to_le_bytes());
        let mut done = 0;
        while let Some(ring) =
            self.ring.as_ref().filter(|_| done < self.record.len() && self.is_on())
        {
            let (read, used, mark) =
                (ring.header().read.load(Acquire), ring.used(), ring.capacity() / 4);
            let written = ring.write(&self.record[done..]);
            done += written;
            if written == 0 || used < mark && used + written >= mark {
                self.tell(&Message::Filling(self.stream), None);
            }
            if let (0, Some(ring)) = (written, &self.ring) {
                let _ = kernel::wait(&ring.header().read, read, Some(PATIENCE_MS));
            }
        }
    }
}
