//! The temporary directory in which a debugger finds the program's files.
//!
//! The files are as secret as the pinball. So only our user can enter the directory, and it is
//! removed however we end, even by `SIGKILL`.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// Waits for the end of its input, which comes when we end, and removes the directory `$0`.
const CLEAN_UP: &str = r#"trap "" HUP INT QUIT TERM; read _; rm -rf -- "$0""#;

pub struct Directory {
    directory: TempDir,
    /// `None` on a machine without a shell, where only an orderly end removes the directory.
    cleaner: Option<Child>,
}

impl Directory {
    pub fn create() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let directory =
            builder.prefix("pinball-").permissions(Permissions::from_mode(0o700)).tempdir()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", CLEAN_UP]).arg(directory.path()).env("PATH", "/usr/bin:/bin");
        // In a group of its own, it misses what the terminal or `timeout` sends to ours.
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Ok(Self { directory, cleaner: shell.spawn().ok() })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.cleaner.iter_mut().for_each(|cleaner| _ = cleaner.wait());
    }
}
