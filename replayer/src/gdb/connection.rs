//! The packets of gdb's remote protocol: `$data#checksum`, with acknowledgements until they are
//! turned off. A thread reads the debugger's bytes, so that a run can look for Ctrl-C.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Read, Write};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use super::meter::Meter;
use crate::{Client, Error, Listener, Output, TerminalFilter};

/// The longest packet that the debugger may send, or ask for.
pub const PACKET_BYTES: usize = 64 << 10;
const INTERRUPT: u8 = 3;
const ESCAPE: u8 = b'}';

pub struct Connection {
    input: Receiver<Vec<u8>>,
    unread: VecDeque<u8>,
    output: Box<dyn Write>,
    pub acknowledges: bool,
    /// The debugger shows the program's output on its terminal. One for stdout, one for stderr.
    filters: [TerminalFilter; 2],
    meter: Meter,
}

impl Connection {
    pub fn new(mut input: impl Read + Send + 'static, output: impl Write + 'static) -> Self {
        let (sender, receiver) = sync_channel(16);
        std::thread::spawn(move || {
            let mut buffer = vec![0; PACKET_BYTES];
            while let Ok(length @ 1..) = input.read(&mut buffer)
                && sender.send(buffer[..length].to_vec()).is_ok()
            {}
        });
        let (unread, filters) = Default::default();
        let meter = Meter::new(io::stderr().is_terminal());
        Self {
            input: receiver,
            unread,
            output: Box::new(output),
            acknowledges: true,
            filters,
            meter,
        }
    }

    fn next_byte(&mut self) -> Option<u8> {
        if self.unread.is_empty() {
            self.unread = self.input.recv().ok()?.into();
        }
        self.unread.pop_front()
    }

    /// The data of the next intact packet; `None` once the debugger has left.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        loop {
            while self.next_byte()? != b'$' {}
            let mut data = Vec::new();
            loop {
                match self.next_byte()? {
                    b'#' => break,
                    byte if data.len() < 2 * PACKET_BYTES => data.push(byte),
                    _ => {}
                }
            }
            let sent = hex::decode([self.next_byte()?, self.next_byte()?]);
            let is_intact = sent == Ok(vec![checksum(&data)]);
            if self.acknowledges {
                self.write(if is_intact { b"+" } else { b"-" }).ok()?;
            }
            if is_intact || !self.acknowledges {
                self.meter.clear(b"");
                return Some(data);
            }
        }
    }

    /// Sends the answer to a packet. A debugger that has left shows at the next [`Self::receive`].
    pub fn send(&mut self, data: &[u8]) {
        self.print(b"");
        self.send_packet(data);
    }

    fn send_packet(&mut self, data: &[u8]) {
        let mut packet = vec![b'$'];
        for &byte in data {
            match byte {
                b'$' | b'#' | b'*' | ESCAPE => packet.extend([ESCAPE, byte ^ 0x20]),
                _ => packet.push(byte),
            }
        }
        packet.extend(format!("#{:02x}", checksum(&packet[1..])).bytes());
        let _ = self.write(&packet);
    }

    /// Shows text on the debugger's console. It listens only during a run or a monitor command.
    pub fn print(&mut self, text: &[u8]) {
        let erasure = self.meter.clear(text);
        self.send_text(erasure.as_bytes());
        self.send_text(text);
    }

    fn send_text(&mut self, text: &[u8]) {
        for part in text.chunks(PACKET_BYTES / 16) {
            self.send_packet(format!("O{}", hex::encode(part)).as_bytes());
        }
    }

    /// Shows a line of our own, as [`Self::print`] does.
    pub fn notify(&mut self, text: &str) {
        self.print(format!("pinball: {text}\n").as_bytes());
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes).and_then(|()| self.output.flush())
    }
}

fn checksum(data: &[u8]) -> u8 {
    data.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

impl Listener for Connection {
    fn output(&mut self, output: Output, data: &[u8]) -> Result<(), Error> {
        let shown = self.filters[output.stream as usize].filter(data).to_vec();
        self.print(&shown);
        Ok(())
    }
}

impl Client for Connection {
    fn advance(&mut self, done: u64, total: u64) {
        if let Some(text) = self.meter.update(done, total) {
            self.send_text(text.as_bytes());
        }
    }

    fn is_interrupted(&mut self) -> bool {
        loop {
            match self.unread.front() {
                Some(b'$') => return false,
                Some(&byte) => {
                    self.unread.pop_front();
                    if byte == INTERRUPT {
                        return true;
                    }
                }
                None => match self.input.try_recv() {
                    Ok(bytes) => self.unread = bytes.into(),
                    Err(error) => return error == TryRecvError::Disconnected,
                },
            }
        }
    }
}
