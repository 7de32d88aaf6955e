//! Runs a real debugger on a [`Server`]: on our terminal, or for an editor on our stdin and stdout.

mod delve;
mod gdb;
mod lldb;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};

use super::server::Server;
use crate::Error;

/// A debugger to run.
pub struct Debugger<'a> {
    /// Its name says what it is: lldb, Delve, or else a gdb.
    pub program: &'a OsStr,
    /// They follow our own.
    pub arguments: &'a [OsString],
    /// It is a gdb that is to speak the Debug Adapter Protocol.
    pub is_adapter: bool,
}

/// Gives the debugger's connection, or `WouldBlock` until it has come.
type Accept = Box<dyn FnMut() -> io::Result<OwnedFd>>;

impl Debugger<'_> {
    /// Serves it until it ends.
    pub fn run(&self, mut server: Server) -> Result<ExitStatus, Error> {
        let (mut command, name) = (Command::new(self.program), Path::new(self.program).display());
        let cannot_start = |error| {
            Error::Debugger(format!(
                "cannot run {name}: {error}; install it, or name another with --debugger"
            ))
        };
        let accept = self.prepare(&mut server, &mut command)?;
        let mut child = command.args(self.arguments).spawn().map_err(cannot_start)?;
        // SAFETY: no handler is installed. Ctrl-C is for the debugger, which passes it on.
        let _ = unsafe { signal(Signal::SIGINT, SigHandler::SigIgn) };
        let served = serve(&mut server, accept, &mut child);
        let status = child.wait().map_err(cannot_start)?;
        if !served? && self.is_adapter && !status.success() {
            return Err(Error::Debugger(format!(
                "{name} has not served the editor; --dap needs gdb 15 or later, with Python: name one with --debugger"
            )));
        }
        Ok(status)
    }

    fn prepare(&self, server: &mut Server, command: &mut Command) -> Result<Accept, Error> {
        let name = Path::new(self.program).file_name().unwrap_or_default().to_string_lossy();
        let socket = server.sysroot.directory().join("socket");
        match (name.contains("lldb"), name.starts_with("dlv")) {
            (false, false) => gdb::prepare(command, server, &socket, self.is_adapter),
            _ if self.is_adapter => {
                let why = format!(
                    "the adapter of {name} cannot go backwards; name a gdb with --debugger"
                );
                return Err(Error::Debugger(why));
            }
            (true, _) => lldb::prepare(command, server, &socket),
            (_, true) => return delve::prepare(command, server).map_err(Error::scratch),
        }
        .and_then(|()| listen(&socket))
        .map_err(Error::scratch)
    }
}

fn listen(socket: &Path) -> io::Result<Accept> {
    let listener = UnixListener::bind(socket)?;
    listener.set_nonblocking(true)?;
    Ok(Box::new(move || Ok(listener.accept()?.0.into())))
}

/// Returns whether the debugger has connected.
fn serve(server: &mut Server, mut accept: Accept, debugger: &mut Child) -> Result<bool, Error> {
    let stream = loop {
        match accept() {
            // Reading, writing and shutting down are the same for any stream socket.
            Ok(socket) => break UnixStream::from(socket),
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                // It would wait for ever.
                let _ = debugger.kill();
                return Err(Error::Debugger(format!(
                    "cannot serve the debugger: {error}; try again"
                )));
            }
            Err(_) if debugger.try_wait().is_ok_and(|status| status.is_some()) => return Ok(false),
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let [input, output] = [(); 2].map(|()| stream.try_clone().map_err(Error::scratch));
    let served = server.serve(input?, output?);
    // The thread that reads the socket would keep it open, and the debugger waiting.
    let _ = stream.shutdown(std::net::Shutdown::Both);
    served.map(|()| true)
}
