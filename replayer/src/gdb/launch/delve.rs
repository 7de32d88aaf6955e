//! Connects Delve to a [`Server`].
//!
//! Delve can only be told to start a server, and chooses the port itself. So its `lldb` backend gets a
//! script in place of `lldb-server`, which passes that port on to us.

use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use super::Accept;
use crate::gdb::{Port, Server};

/// Its second argument is `:PORT`. It lives for as long as its file does, and refuses a restart.
const STAND_IN: &str = r#"#!/bin/sh
[ -e "$0.port" ] && exit 1
echo "${2##*:}" > "$0.port"
exec > /dev/null 2>&1
while [ -e "$0" ]; do sleep 1; done
"#;

pub fn prepare(delve: &mut Command, server: &Server) -> io::Result<Accept> {
    let directory = server.sysroot.directory().join("bin");
    let script = directory.join("lldb-server");
    fs::create_dir(&directory)?;
    fs::write(&script, STAND_IN)?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([directory].into_iter().chain(env::split_paths(&path)));
    let program = server.inferior.modules.program().map(|it| server.sysroot.copy_of(it));
    // Delve insists that the program could be run. With no other server, it never is.
    for file in program.iter().chain([&script]) {
        fs::set_permissions(file, fs::Permissions::from_mode(0o700))?;
    }
    delve.env_remove("DELVE_DEBUGSERVER_PATH");
    delve
        .env("PATH", path.map_err(io::Error::other)?)
        .args(["exec", "--backend=lldb"])
        .args(program);
    let mut port = None;
    Ok(Box::new(move || {
        let port = match &mut port {
            Some(port) => port,
            unknown => {
                let line = fs::read_to_string(script.with_extension("port")).unwrap_or_default();
                let number = line.strip_suffix('\n').and_then(|it| it.parse().ok());
                unknown.insert(Port::open(number.ok_or(ErrorKind::WouldBlock)?)?.without_waiting()?)
            }
        };
        Ok(port.accept(|| ())?.into())
    }))
}
