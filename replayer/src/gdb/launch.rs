//! Starts the real gdb on a [`Server`], with a script that connects it and adds our commands.

use std::ffi::OsString;
use std::fmt::Write;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};

use super::server::Server;
use crate::Error;

const COMMANDS: &str = include_str!("commands.gdb");
/// The commands in which users call functions.
const CALLING: [&str; 4] = ["print", "call", "output", "printf"];
/// The commands that step, in either direction.
const STEPPING: [&str; 5] = ["stepi", "nexti", "step", "next", "finish"];

fn cannot_start(error: io::Error) -> Error {
    Error::Debugger(format!(
        "cannot run gdb: {error}; install it, or serve another debugger with `pinball replay --gdb`"
    ))
}

/// Runs gdb on our terminal with these further arguments, and serves it until it ends.
pub fn run_gdb(mut server: Server, arguments: &[OsString]) -> Result<ExitStatus, Error> {
    let [socket, script] =
        ["socket", "start.gdb"].map(|name| server.sysroot.directory().join(name));
    let listener = UnixListener::bind(&socket).map_err(Error::scratch)?;
    listener.set_nonblocking(true).map_err(Error::scratch)?;
    server.sysroot.is_known = true;
    let commands = commands(&server, &socket).map_err(Error::scratch)?;
    std::fs::write(&script, commands).map_err(Error::scratch)?;
    let mut gdb = Command::new("gdb");
    if let Some(printers) = server.inferior.modules.is_rust().then(rust_printers).flatten() {
        gdb.arg("--directory").arg(&printers).arg("-iex");
        gdb.arg(format!("add-auto-load-safe-path {}", printers.display()));
        gdb.arg("-iex").arg(format!("python import sys; sys.path.append({printers:?})"));
    }
    let mut gdb =
        gdb.args(["-q", "-x"]).arg(script).args(arguments).spawn().map_err(cannot_start)?;
    // SAFETY: no handler is installed. Ctrl-C is for gdb, which passes it on over the socket.
    let _ = unsafe { signal(Signal::SIGINT, SigHandler::SigIgn) };
    let served = serve(&mut server, &listener, &mut gdb);
    let status = gdb.wait().map_err(cannot_start)?;
    served.map(|()| status)
}

fn commands(server: &Server, socket: &Path) -> io::Result<String> {
    let (mut text, sysroot) = (String::from(COMMANDS), &server.sysroot);
    for command in CALLING {
        let _ = writeln!(text, "define hookpost-{command}\npinball-forget\nend");
    }
    for command in STEPPING {
        let _ = writeln!(text, "define hook-{command}\npinball-show-thread\nend");
    }
    if let Some(installed) = installed_scripts() {
        let _ = writeln!(
            text,
            "add-auto-load-scripts-directory {}",
            sysroot.link_scripts(&installed)?.display()
        );
    }
    let _ = writeln!(text, "set sysroot {}", sysroot.root().display());
    if let Some(program) = server.inferior.modules.program() {
        let _ = writeln!(text, "file \"{}\"", sysroot.copy_of(program).display());
    }
    Ok(text + &format!("target remote {}\n", socket.display()))
}

/// Where the gdb on the `PATH` has the scripts of this machine's libraries.
fn installed_scripts() -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let gdb = std::env::split_paths(&path).find_map(|dir| dir.join("gdb").canonicalize().ok())?;
    let own = gdb.parent()?.parent()?.join("share/gdb/auto-load");
    [own, "/usr/share/gdb/auto-load".into()].into_iter().find(|dir| dir.is_dir())
}

/// Where this machine's Rust has its pretty printers, as `rust-gdb` finds them.
fn rust_printers() -> Option<PathBuf> {
    // The present directory may be a stranger's, with a file that names a toolchain of theirs.
    let found =
        Command::new("rustc").args(["--print", "sysroot"]).current_dir("/").output().ok()?;
    let printers = Path::new(str::from_utf8(&found.stdout).ok()?.trim()).join("lib/rustlib/etc");
    (found.status.success() && printers.is_dir()).then_some(printers)
}

fn serve(server: &mut Server, listener: &UnixListener, gdb: &mut Child) -> Result<(), Error> {
    let stream = loop {
        match listener.accept() {
            Ok((stream, _)) => break stream,
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                return Err(Error::scratch(error));
            }
            Err(_) if gdb.try_wait().is_ok_and(|status| status.is_some()) => return Ok(()),
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let [input, output] = [(); 2].map(|()| stream.try_clone().map_err(Error::scratch));
    let served = server.serve(input?, output?);
    // The thread that reads the socket would keep it open, and gdb waiting.
    let _ = stream.shutdown(std::net::Shutdown::Both);
    served
}
