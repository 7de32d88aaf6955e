//! The script that connects lldb to a [`Server`], and adds our commands.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use crate::gdb::Server;

/// Each with the monitor's command that it sends, and its help. lldb learns of a move only by a `continue`.
const BACKWARDS: [(&str, &str, &str); 2] = [
    ("reverse-continue", "back", "Go back to the last breakpoint, watchpoint or signal."),
    ("reverse-stepi", "step-back", "Undo the last instruction of the thread that has stopped."),
];

pub fn prepare(lldb: &mut Command, server: &Server, socket: &Path) -> io::Result<()> {
    let directory = server.sysroot.directory();
    let mut text = String::from(
        "settings set target.load-script-from-symbol-file false\n\
         settings set plugin.process.gdb-remote.packet-timeout 3600\n\
         command regex monitor 's/(.*)/process plugin packet monitor %1/'\n",
    );
    for (name, word, help) in BACKWARDS {
        let script = directory.join(name);
        fs::write(&script, format!("monitor {word}\ncontinue\n"))?;
        let _ = writeln!(
            text,
            "command alias -h \"{help}\" -- {name} command source \"{}\"",
            script.display()
        );
    }
    let script = directory.join("start.lldb");
    fs::write(&script, text)?;
    lldb.args([
        "--one-line-before-file",
        &format!("command source -s true \"{}\"", script.display()),
    ]);
    if let Some(program) = server.inferior.modules.program() {
        lldb.arg("--file").arg(server.sysroot.copy_of(program));
    }
    let connect =
        format!("process connect --plugin gdb-remote \"unix-connect://{}\"", socket.display());
    lldb.args(["--one-line", &connect]);
    Ok(())
}
