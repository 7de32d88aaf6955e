//! The bytes to and from a debugger. A thread reads them, so that a run can look for Ctrl-C.

use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use gdbstub::conn::{Connection, ConnectionExt};

pub struct Link {
    input: Receiver<u8>,
    peeked: Option<u8>,
    output: BufWriter<Box<dyn Write>>,
}

impl Link {
    pub fn new(input: impl Read + Send + 'static, output: impl Write + 'static) -> Self {
        let (sender, receiver) = sync_channel(1 << 16);
        let mut bytes = BufReader::new(input).bytes().map_while(Result::ok);
        std::thread::spawn(move || bytes.try_for_each(|byte| sender.send(byte)));
        Self { input: receiver, peeked: None, output: BufWriter::new(Box::new(output)) }
    }
}

impl Connection for Link {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.output.write_all(&[byte])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl ConnectionExt for Link {
    fn read(&mut self) -> io::Result<u8> {
        self.output.flush()?;
        let byte = self.peeked.take().or_else(|| self.input.recv().ok());
        byte.ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        if self.peeked.is_none() {
            match self.input.try_recv() {
                Ok(byte) => self.peeked = Some(byte),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return Err(ErrorKind::UnexpectedEof.into()),
            }
        }
        Ok(self.peeked)
    }
}
