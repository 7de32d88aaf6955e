//! The two ways to the supervisor: a ring of our own for records, and the shared socket for
//! messages and descriptors.

use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use linux_raw_sys::general::MAP_SHARED;
use pinball_engine::sys::{self, Errno};
use pinball_format::event::Waiting;
use pinball_format::wire;
use pinball_link::ring::{self, Ring};
use pinball_link::{Control, LONGEST_PLACES, Message, Places};
use pinball_runtime::socket;

use crate::host::limits::RaisedLimits;
use crate::host::{files, futex, hidden};

/// How long we wait for the supervisor before we check that it is still there.
const PATIENCE_MS: u64 = 100;

pub fn send(message: &Message, attached: Option<i32>) -> sys::Result {
    let mut bytes = Vec::new();
    wire::encode(message, &mut bytes);
    socket::send(hidden::socket(), &bytes, attached)
}

/// Tells the supervisor why the pinball is incomplete, if it can still be reached.
pub fn report_failure(why: &str) {
    let _ = send(&Message::Failed(why), None);
}

pub struct Channel {
    control: &'static Control,
    /// Where the ring is mapped.
    place: u64,
    ring: Option<Ring>,
    /// The process whose stream the ring carries.
    stream: u32,
    /// The record that is being put together, after room for its header.
    record: Vec<u8>,
}

impl Channel {
    /// # Safety
    /// The room for a ring at `place` must be this channel's alone, for good.
    pub unsafe fn new(control: &'static Control, place: u64) -> Self {
        Self { control, place, ring: None, stream: 0, record: Vec::new() }
    }

    /// Leaves the present ring, if any, for a new one that carries a process's stream.
    pub fn open(&mut self, stream: u32) {
        (self.stream, self.ring) = (stream, None);
        let raised = RaisedLimits::new();
        let room = raised.file_size().saturating_sub(ring::HEADER_SIZE as u64);
        let capacity = 1 << room.clamp(1, ring::CAPACITY as u64).ilog2();
        let place = self.place..self.place + ring::HEADER_SIZE as u64 + capacity;
        let opened =
            files::memory_file(c"pinball-ring", place.end - place.start).and_then(|file| {
                // SAFETY: the place is kept for the ring, and the old one is not used again.
                self.ring = Some(unsafe {
                    sys::map_over(&place, sys::READ_WRITE, MAP_SHARED, Some((file.0, 0)))?;
                    Ring::new(place.start as *mut u8, capacity as usize)
                });
                Ok(file)
            });
        match opened {
            Ok(file) => self.tell(&Message::Hello(stream), Some(file.0)),
            Err(errno) => self.give_up(errno),
        }
    }

    /// Says that the stream has ended.
    pub fn close(&mut self) {
        self.tell(&Message::Done(self.stream), None);
    }

    /// Sends nothing more, and says nothing of it. This is for a child that is not recorded.
    pub fn disconnect(&mut self) {
        self.ring = None;
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.ring.is_some() && !self.control.abandoned.load(Relaxed)
    }

    fn give_up(&mut self, errno: Errno) {
        report_failure(&format!("process {} cannot reach the supervisor: {errno}", self.stream));
        self.ring = None;
    }

    pub fn tell(&mut self, message: &Message, attached: Option<i32>) {
        while self.is_on() {
            match send(message, attached) {
                Ok(_) => return,
                // Too many descriptors are on their way.
                Err(Errno::ETOOMANYREFS) => futex::sleep(1),
                Err(errno) => self.give_up(errno),
            }
        }
    }

    /// Asks where a file has the symbol at which the log begins.
    pub fn locate(&mut self, fd: i32, path: &[u8]) -> Places {
        self.tell(&Message::Locate(path), Some(fd));
        let mut answer = alloc::vec![0; LONGEST_PLACES];
        let received = self.is_on().then(|| socket::receive(hidden::socket(), &mut answer));
        let length = received.and_then(Result::ok).map_or(0, |(length, _)| length);
        wire::decode(&answer[..length]).map(|(places, _)| places).unwrap_or_default()
    }

    /// Sends the message that `request` makes of the stream's number, and waits until the supervisor
    /// has carried it out. Returns whether it has.
    pub fn request(&mut self, request: impl FnOnce(u32) -> Message<'static>) -> bool {
        let answers = |it: &Self| it.ring.as_ref().map(|it| it.header().answers.load(Acquire));
        let Some(before) = answers(self) else { return false };
        self.tell(&request(self.stream), None);
        while self.is_on() && answers(self) == Some(before) {
            let word = self.ring.as_ref().map(|ring| &ring.header().answers);
            if word.is_some_and(|word| futex::wait(word, before, Some(PATIENCE_MS)).is_err()) {
                self.tell(&Message::Filling(self.stream), None);
            }
        }
        self.is_on()
    }

    /// See [`Ring::note_arrival`].
    #[inline]
    pub fn note_arrival(&self, ran: u64, call: Waiting) {
        if let Some(ring) = self.ring.as_ref().filter(|_| self.is_on()) {
            ring.note_arrival(ran, call);
        }
    }

    /// Sends a record of one of the ring's kinds. `fill` appends its contents.
    #[inline(always)]
    pub fn put(&mut self, kind: u32, fill: impl FnOnce(&mut Vec<u8>)) {
        self.record.clear();
        self.record.extend_from_slice(&[0; 4]);
        fill(&mut self.record);
        self.send_record(kind);
    }

    /// A record that fits the ring goes in whole, so a writer that is killed leaves no part of one.
    fn send_record(&mut self, kind: u32) {
        let word = (self.record.len() as u32 - 4) << 2 | kind;
        self.record[..4].copy_from_slice(&word.to_le_bytes());
        let mut done = 0;
        while let Some(ring) =
            self.ring.as_ref().filter(|_| done < self.record.len() && self.is_on())
        {
            let (read, used, rest) =
                (ring.header().read.load(Acquire), ring.used(), &self.record[done..]);
            let has_room = used + rest.len().min(ring.capacity()) <= ring.capacity();
            let (written, mark) =
                (if has_room { ring.write(rest) } else { 0 }, ring.capacity() / 4);
            done += written;
            if written == 0 || used < mark && used + written >= mark {
                self.tell(&Message::Filling(self.stream), None);
            }
            if let (0, Some(ring)) = (written, &self.ring) {
                let _ = futex::wait(&ring.header().read, read, Some(PATIENCE_MS));
            }
        }
    }
}
