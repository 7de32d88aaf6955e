//! Starts the real gdb on a [`Server`].

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};

use super::Server;
use crate::Error;

/// gdb does not know that a monitor command has moved the target.
const SEEK: &str = "define seek
monitor seek $arg0
maintenance flush register-cache
maintenance flush dcache
frame
end
document seek
Go to a count of the replay: seek COUNT. `monitor count` shows the present one.
end
";

fn cannot_start(error: io::Error) -> Error {
    Error::Debugger(format!(
        "cannot run gdb: {error}; install it, or serve another debugger with `pinball replay --gdb`"
    ))
}

impl Server {
    /// Runs gdb on our terminal with these further arguments, and serves it until it ends.
    pub fn run_gdb(mut self, arguments: &[OsString]) -> Result<ExitStatus, Error> {
        let (socket, script) =
            (self.directory().join("socket"), self.directory().join("start.gdb"));
        let listener = UnixListener::bind(&socket).map_err(Error::scratch)?;
        listener.set_nonblocking(true).map_err(Error::scratch)?;
        let root = self.0.files.use_sysroot();
        let file = self.0.files.program().map(|path| format!("file \"{}\"\n", path.display()));
        let commands = format!(
            "{SEEK}set sysroot {}\nset remotetimeout 3600\nset breakpoint pending on\n{}target remote {}\n",
            root.display(),
            file.unwrap_or_default(),
            socket.display()
        );
        std::fs::write(&script, commands).map_err(Error::scratch)?;
        let mut gdb = Command::new("gdb");
        let mut gdb =
            gdb.args(["-q", "-x"]).arg(script).args(arguments).spawn().map_err(cannot_start)?;
        // SAFETY: no handler is installed. Ctrl-C is for gdb, which passes it on over the socket.
        let _ = unsafe { signal(Signal::SIGINT, SigHandler::SigIgn) };
        let served = loop {
            match listener.accept() {
                Ok((stream, _)) => {
                    let served = stream.try_clone().map_err(Error::scratch).and_then(|input| {
                        self.serve(input, stream.try_clone().map_err(Error::scratch)?)
                    });
                    // The thread that reads it would keep it open, and gdb waiting.
                    let _ = stream.shutdown(std::net::Shutdown::Both);
                    break served;
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    break Err(Error::scratch(error));
                }
                Err(_) if gdb.try_wait().is_ok_and(|status| status.is_some()) => break Ok(()),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        };
        let status = gdb.wait().map_err(cannot_start)?;
        served.map(|()| status)
    }

    fn directory(&self) -> &std::path::Path {
        self.0.files.directory()
    }
}
