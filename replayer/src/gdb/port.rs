//! A port on 127.0.0.1 that serves only our own user.
//!
//! Every local user can connect to such a port, and a debugger can read all of a pinball's memory.
//! TCP carries no credentials, so the client's socket is looked up in the kernel's tables.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

const ESTABLISHED: &str = "01";

/// A listening port.
pub struct Port(TcpListener);

impl Port {
    /// With 0, the kernel chooses the number.
    pub fn open(number: u16) -> io::Result<Self> {
        // Without this table nobody could be let in.
        std::fs::metadata("/proc/net/tcp")?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).map(Self)
    }

    /// Makes [`Self::accept`] fail with `WouldBlock` where it would wait.
    pub(super) fn without_waiting(self) -> io::Result<Self> {
        self.0.set_nonblocking(true).map(|()| self)
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Waits for a client of our own user. Any other is disconnected, and `refused` is called.
    pub fn accept(&self, mut refused: impl FnMut()) -> io::Result<TcpStream> {
        let server = self.address()?;
        loop {
            let (stream, client) = self.0.accept()?;
            // A client may use an IPv6 socket, with our address mapped into it.
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
            let owner = tables.iter().flatten().find_map(|table| owner_of(table, client, server));
            if owner == Some(nix::unistd::geteuid().as_raw()) {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            refused();
        }
    }
}

/// The user whose open socket connects `client` to `server`. A closed socket is listed as root's.
fn owner_of(table: &str, client: SocketAddr, server: SocketAddr) -> Option<u32> {
    let is = |field: &str, wanted: SocketAddr| {
        let SocketAddr::V4(wanted) = wanted else { return false };
        let spelt =
            format!("{:08X}:{:04X}", u32::from_ne_bytes(wanted.ip().octets()), wanted.port());
        field.strip_prefix("0000000000000000FFFF0000").unwrap_or(field) == spelt
    };
    table.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, local, remote, ESTABLISHED, _, _, _, user, _, inode, ..]
            if is(local, client) && is(remote, server) && inode != "0" =>
        {
            user.parse().ok()
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_belongs_to_the_owner_of_the_clients_open_socket() {
        let table = "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode
            0: 0100007F:04D2 0100007F:9000 01 0:0 0:0 0 0 0 11 1
            1: 0100007F:9000 0100007F:04D2 01 0:0 0:0 0 1000 0 12 1
            2: 0100007F:9001 0100007F:04D2 05 0:0 0:0 0 0 0 0 1
            3: 0000000000000000FFFF00000100007F:9002 0000000000000000FFFF00000100007F:04D2 01 0:0 0:0 0 7 0 13 1";
        let at = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let owners =
            [0x9000, 0x9001, 0x9002, 0x9003].map(|port| owner_of(table, at(port), at(1234)));
        assert_eq!(owners, [Some(1000), None, Some(7), None]);
    }
}
