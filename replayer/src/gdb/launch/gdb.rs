//! The script that connects gdb to a [`Server`], and adds our commands.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::gdb::Server;

const ADAPTER: &str = include_str!("adapter.py");
const COMMANDS: &str = include_str!("commands.gdb");
/// The commands in which users call functions.
const CALLING: [&str; 4] = ["print", "call", "output", "printf"];
/// The commands that step, in either direction.
const STEPPING: [&str; 5] = ["stepi", "nexti", "step", "next", "finish"];

pub fn prepare(
    gdb: &mut Command,
    server: &mut Server,
    socket: &Path,
    is_adapter: bool,
) -> io::Result<()> {
    server.sysroot.is_known = true;
    let [script, adapter] =
        ["start.gdb", "adapter.py"].map(|name| server.sysroot.directory().join(name));
    let connect = if is_adapter {
        fs::write(&adapter, ADAPTER)?;
        gdb.arg("--interpreter=dap");
        format!("set $pinball_socket = {socket:?}\nsource {}\n", adapter.display())
    } else {
        format!("target remote {}\n", socket.display())
    };
    fs::write(&script, commands(server, Path::new(gdb.get_program()))? + &connect)?;
    if let Some(printers) = server.inferior.modules.is_rust().then(rust_printers).flatten() {
        gdb.arg("--directory").arg(&printers).arg("-iex");
        gdb.arg(format!("add-auto-load-safe-path {}", printers.display()));
        gdb.arg("-iex").arg(format!("python import sys; sys.path.append({printers:?})"));
    }
    gdb.args(["-q", "-x"]).arg(script);
    Ok(())
}

fn commands(server: &Server, gdb: &Path) -> io::Result<String> {
    let (mut text, sysroot) = (String::from(COMMANDS), &server.sysroot);
    for command in CALLING {
        let _ = writeln!(text, "define hookpost-{command}\npinball-forget\nend");
    }
    for command in STEPPING {
        let _ = writeln!(text, "define hook-{command}\npinball-show-thread\nend");
    }
    if let Some(installed) = installed_scripts(gdb) {
        let _ = writeln!(
            text,
            "add-auto-load-scripts-directory {}",
            sysroot.link_scripts(&installed)?.display()
        );
    }
    let _ = writeln!(text, "set sysroot {}", sysroot.root().display());
    // For a library that the loader's list has under a relative name.
    let _ = writeln!(text, "set solib-search-path {}", sysroot.root().display());
    if let Some(program) = server.inferior.modules.program() {
        let _ = writeln!(text, "file \"{}\"", sysroot.copy_of(program).display());
    }
    Ok(text)
}

/// Where the scripts of this machine's libraries are. A gdb from elsewhere may have a place of its own.
fn installed_scripts(gdb: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let gdb = env::split_paths(&path).find_map(|dir| dir.join(gdb).canonicalize().ok());
    let own = gdb.and_then(|gdb| Some(gdb.parent()?.parent()?.join("share/gdb/auto-load")));
    own.into_iter().chain(["/usr/share/gdb/auto-load".into()]).find(|dir| dir.is_dir())
}

/// Where this machine's Rust has its pretty printers, as `rust-gdb` finds them.
fn rust_printers() -> Option<PathBuf> {
    // The present directory may be a stranger's, with a file that names a toolchain of theirs.
    let found =
        Command::new("rustc").args(["--print", "sysroot"]).current_dir("/").output().ok()?;
    let printers = Path::new(str::from_utf8(&found.stdout).ok()?.trim()).join("lib/rustlib/etc");
    (found.status.success() && printers.is_dir()).then_some(printers)
}
