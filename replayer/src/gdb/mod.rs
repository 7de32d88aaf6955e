//! A server of gdb's remote protocol, over a replay that can go backwards.
//!
//! `connection` carries the packets, `packet` parses them, and `server` answers them from an
//! `inferior`, which is a [`History`](crate::history::History) with what a debugger adds to it.
//! The recorded run never changes: threads run and signals arrive as they did, whatever is asked.

mod allocations;
mod connection;
mod directory;
mod elf;
mod host_io;
mod inferior;
mod launch;
mod link_map;
mod meter;
mod modules;
mod monitor;
mod packet;
mod port;
mod registers;
mod report;
mod server;
mod sysroot;

pub use self::launch::Debugger;
pub use self::port::Port;
pub use self::server::Server;
