//! The sandbox's end of the channel to its caller.
//!
//! Replies are batched, and always flushed before the sandbox waits. When the caller has gone, the
//! sandbox ends.

use alloc::vec::Vec;

use linux_raw_sys::general::POLLIN;
use pinball_engine::sys::{self, Sysno};
use pinball_format::wire;
use pinball_protocol::{CHANNEL, Reply, Request, frame};
use pinball_runtime::socket;
use zerocopy::IntoBytes;

/// Replies are gathered up to this size, or until the caller must answer.
const BATCH: usize = 128 << 10;

pub struct Channel {
    unsent: Vec<u8>,
    /// Some of that should not wait for long.
    is_awaited: bool,
}

/// A request, and the descriptor that came with it.
pub struct Message {
    bytes: Vec<u8>,
    pub fd: Option<i32>,
}

impl Message {
    pub fn request(&self) -> Request<'_> {
        wire::decode(&self.bytes)
            .map_or_else(|_| fail("a request is malformed"), |(request, _)| request)
    }

    /// The bytes that answer a need.
    pub fn supply(&self) -> &[u8] {
        match self.request() {
            Request::Supply(bytes) => bytes,
            _ => fail("a need was not answered"),
        }
    }

    /// The same without a copy: a buffer, and where in it they begin. They end with it.
    pub fn into_supply(self) -> (Vec<u8>, usize) {
        let start = self.bytes.len() - self.supply().len();
        (self.bytes, start)
    }
}

/// Tells the caller why the sandbox ends.
pub fn fail(why: &str) -> ! {
    let mut bytes = Vec::new();
    frame(&Reply::Failed(why), &mut bytes);
    let _ = sys::write_all(CHANNEL, &bytes);
    sys::exit(1)
}

impl Channel {
    pub fn new() -> Self {
        Self { unsent: Vec::new(), is_awaited: false }
    }

    pub fn send(&mut self, reply: &Reply) {
        self.is_awaited = true;
        self.send_at_leisure(reply);
    }

    /// Sends what can wait until a batch is full.
    pub fn send_at_leisure(&mut self, reply: &Reply) {
        frame(reply, &mut self.unsent);
        if self.unsent.len() >= BATCH {
            self.flush();
        }
    }

    pub fn send_trace(&mut self, words: &[u64]) {
        frame(&Reply::Trace(words.len() as u32), &mut self.unsent);
        self.is_awaited = true;
        let bytes = words.as_bytes();
        if self.unsent.len() + bytes.len() < BATCH {
            return self.unsent.extend_from_slice(bytes);
        }
        self.flush();
        write(bytes);
    }

    pub fn flush(&mut self) {
        write(&self.unsent);
        self.unsent.clear();
        self.is_awaited = false;
    }

    /// Waits for the next message. Ends the process if the caller has left.
    pub fn receive(&mut self) -> Message {
        self.flush();
        read_message()
    }

    pub fn ask(&mut self, need: &Reply) -> Message {
        self.send(need);
        self.receive()
    }

    /// For a long run: sends what the caller awaits, and ends the process if the caller has left.
    /// Nothing else can make the channel readable during a run.
    pub fn poll(&mut self) {
        if self.is_awaited {
            self.flush();
        }
        let mut watched = [CHANNEL as u32, POLLIN];
        // SAFETY: the kernel writes to `watched`.
        if unsafe { sys::call(Sysno::poll, [sys::output(&mut watched), 1, 0]) } == Ok(1) {
            read_message();
        }
    }
}

/// Ends the process if the caller has left.
fn write(bytes: &[u8]) {
    if sys::write_all(CHANNEL, bytes).is_err() {
        sys::exit(0);
    }
}

fn read_message() -> Message {
    let mut length = [0; 4];
    let fd = read_exactly(&mut length);
    let mut bytes = alloc::vec![0; u32::from_le_bytes(length) as usize];
    read_exactly(&mut bytes);
    Message { bytes, fd }
}

fn read_exactly(mut buffer: &mut [u8]) -> Option<i32> {
    let mut attached = None;
    while !buffer.is_empty() {
        let Ok((got @ 1.., fd)) = socket::receive(CHANNEL, buffer) else { sys::exit(0) };
        attached = attached.or(fd);
        buffer = &mut buffer[got..];
    }
    attached
}
