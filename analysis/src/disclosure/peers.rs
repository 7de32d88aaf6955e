//! The addresses that a program talked to. The log lacks those that the program gave the kernel,
//! so they are read from a replay.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use pinball_format::event::{Outcome, Syscall};
use pinball_replayer::{Count, Error, GuestAddr, Recording, Session};
use serde::Serialize;

const LONGEST_ADDRESS: usize = size_of::<libc::sockaddr_un>();
/// Of one process. A busy server has more, and each takes a stop of the replay.
const MOST_CALLS: usize = 1 << 20;

#[derive(Serialize)]
pub struct Peer {
    pub address: String,
    /// `to` if the program connected or sent, and `from` if it accepted or received.
    pub direction: &'static str,
    pub calls: u64,
}

struct Call {
    /// The count after it.
    count: u64,
    direction: &'static str,
    pointer: u64,
    /// The pointer is to a `msghdr`, whose first word is the address's.
    is_message: bool,
}

/// Each process's calls that have an address.
#[derive(Default)]
pub struct Calls(BTreeMap<u32, Vec<Call>>);

impl Calls {
    pub fn note(&mut self, process: u32, count: u64, call: &Syscall) {
        let Outcome::Returned { result, .. } = call.outcome else { return };
        let (direction, argument, is_message) = match call.number as i64 {
            _ if result < 0 && result != -i64::from(libc::EINPROGRESS) => return,
            libc::SYS_connect => ("to", 1, false),
            libc::SYS_sendto if call.arguments[4] != 0 => ("to", 4, false),
            libc::SYS_sendmsg | libc::SYS_sendmmsg => ("to", 1, true),
            libc::SYS_accept | libc::SYS_accept4 => ("from", 1, false),
            libc::SYS_recvfrom if call.arguments[4] != 0 => ("from", 4, false),
            libc::SYS_recvmsg | libc::SYS_recvmmsg => ("from", 1, true),
            _ => return,
        };
        let (calls, pointer) = (self.0.entry(process).or_default(), call.arguments[argument]);
        calls.extend((calls.len() < MOST_CALLS).then_some(Call {
            count,
            direction,
            pointer,
            is_message,
        }));
    }

    pub fn resolve(self, pinball: &Path) -> Result<Vec<Peer>, Error> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let (recording, mut all) = (Recording::open(pinball, true)?, BTreeMap::<_, u64>::new());
        for (process, calls) in self.0 {
            let mut session = Session::open(&recording, process)?;
            for call in calls {
                session.seek(Count(call.count), &mut ())?;
                if let Some(address) = call.address(&mut session)? {
                    *all.entry((call.direction, address)).or_default() += 1;
                }
            }
        }
        Ok(all
            .into_iter()
            .map(|((direction, address), calls)| Peer { address, direction, calls })
            .collect())
    }
}

impl Call {
    fn address(&self, session: &mut Session) -> Result<Option<String>, Error> {
        let (mut pointer, mut bytes) = (self.pointer.to_le_bytes(), [0; LONGEST_ADDRESS]);
        if self.is_message {
            session.read_memory(GuestAddr(self.pointer), &mut pointer)?;
        } else if self.pointer == 0 {
            return Ok(Some("an address that the program did not ask for".into()));
        }
        session.read_memory(GuestAddr(u64::from_le_bytes(pointer)), &mut bytes)?;
        let host = match i32::from(u16::from_le_bytes([bytes[0], bytes[1]])) {
            libc::AF_INET => IpAddr::from(std::array::from_fn::<u8, 4, _>(|it| bytes[4 + it])),
            libc::AF_INET6 => IpAddr::from(std::array::from_fn::<u8, 16, _>(|it| bytes[8 + it])),
            // What follows an unnamed socket's family, or an abstract name, is any old data.
            libc::AF_UNIX if self.direction == "from" || bytes[2] == 0 => {
                return Ok(Some("a local socket".into()));
            }
            libc::AF_UNIX => {
                return Ok(bytes[2..]
                    .split(|&it| it == 0)
                    .next()
                    .map(|it| String::from_utf8_lossy(it).into()));
            }
            _ => return Ok(None),
        };
        // A client's port is new each time.
        let port = u16::from_be_bytes([bytes[2], bytes[3]]);
        Ok(Some(if self.direction == "to" {
            SocketAddr::new(host, port).to_string()
        } else {
            host.to_string()
        }))
    }
}
