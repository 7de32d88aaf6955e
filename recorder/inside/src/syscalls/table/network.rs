//! Sockets.

use pinball_engine::sys::Sysno::*;

use crate::syscalls::handlers::{control, message, output};
use crate::syscalls::row::{Row, WORD, returned, row};

pub const ROWS: &[Row] = &[
    row(socket, 3),
    // It writes the two numbers before it makes the sockets.
    row(socketpair, 4).always_writes(3, WORD),
    row(bind, 3).fd(),
    row(listen, 2).fd(),
    row(connect, 3).fd().may_block(),
    row(shutdown, 2).fd(),
    row(accept, 3).fd().may_block().writes_sized(1),
    row(accept4, 4).fd().may_block().writes_sized(1),
    row(getsockname, 3).fd().writes_sized(1),
    row(getpeername, 3).fd().writes_sized(1),
    row(setsockopt, 5).fd().reads(3, 4),
    row(getsockopt, 5).fd().writes_sized(3).by(control::getsockopt),
    row(sendto, 6).fd().may_block().reads(1, 2).by(output::write),
    row(recvfrom, 6).fd().may_block().receives(3).writes(1, returned(2)).writes_sized(4),
    row(sendmsg, 3).fd().may_block().by(message::send),
    row(sendmmsg, 4).fd().may_block().by(message::send),
    row(recvmsg, 3).fd().may_block().receives(2).by(message::receive),
    row(recvmmsg, 5).fd().may_block().receives(3).by(message::receive),
];
