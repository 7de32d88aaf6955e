//! The caller's end of the channel to a sandbox.
//!
//! Nothing that comes from there is trusted: a message's length is bounded before it is read.

use std::io::{self, BufReader, IoSlice, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use pinball_format::wire;
use pinball_protocol::{MAX_MESSAGE, Reply, Request, frame};

use crate::Error;

/// Sends whole requests.
pub struct Sender(UnixStream);

pub struct Receiver {
    stream: BufReader<UnixStream>,
    message: Vec<u8>,
}

pub fn open(stream: UnixStream) -> io::Result<(Sender, Receiver)> {
    let sender = Sender(stream.try_clone()?);
    Ok((
        sender,
        Receiver { stream: BufReader::with_capacity(64 << 10, stream), message: Vec::new() },
    ))
}

impl Sender {
    pub fn send(&self, request: &Request, attached: Option<BorrowedFd>) -> Result<(), Error> {
        let mut bytes = Vec::new();
        frame(request, &mut bytes);
        let fd = attached.map(|fd| [fd.as_raw_fd()]);
        let (mut rights, mut unsent) =
            (fd.as_ref().map(|fd| ControlMessage::ScmRights(fd)), &bytes[..]);
        while !unsent.is_empty() {
            let data = [IoSlice::new(unsent)];
            match sendmsg::<()>(
                self.0.as_raw_fd(),
                &data,
                rights.as_slice(),
                MsgFlags::MSG_NOSIGNAL,
                None,
            ) {
                Ok(sent) => (rights, unsent) = (None, &unsent[sent..]),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(Error::sandbox(format!("it does not listen ({errno})"))),
            }
        }
        Ok(())
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}

impl Receiver {
    pub fn receive(&mut self) -> Result<Reply<'_>, Error> {
        let length = u32::from_le_bytes(self.read(4)?.as_chunks().0[0]);
        match wire::decode(self.read(length as usize)?).map_err(Error::sandbox)?.0 {
            Reply::Failed(why) => Err(Error::sandbox(why)),
            reply => Ok(reply),
        }
    }

    /// The words that follow [`Reply::Trace`].
    pub fn trace(&mut self, words: u32) -> Result<&[[u8; 8]], Error> {
        Ok(self.read(8 * words as usize)?.as_chunks().0)
    }

    fn read(&mut self, length: usize) -> Result<&[u8], Error> {
        if length > MAX_MESSAGE {
            return Err(Error::sandbox("it sent an overlong message"));
        } else if length > self.message.len() {
            self.message.resize(length, 0);
        }
        let bytes = &mut self.message[..length];
        self.stream.read_exact(bytes).map_err(|_| Error::sandbox("it ended without a word"))?;
        Ok(bytes)
    }
}
