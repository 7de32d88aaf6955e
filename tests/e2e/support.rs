//! What the end-to-end tests share: a scratch directory, guests, and the real binary.
#![allow(dead_code)]

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub const PINBALL: &str = env!("CARGO_BIN_EXE_pinball");

/// The repository's `tests` directory.
pub fn tests_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests")
}

/// A command that has ended.
pub struct Ran(pub Output);

impl Ran {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into_owned()
    }

    #[track_caller]
    pub fn assert_exit(self, code: i32) -> Self {
        assert_eq!(
            self.0.status.code(),
            Some(code),
            "stdout: {:.2000}\nstderr: {}",
            self.stdout(),
            self.stderr()
        );
        self
    }

    #[track_caller]
    pub fn assert_says(self, words: &str) -> Self {
        assert!(self.stderr().contains(words), "no {words:?} in: {}", self.stderr());
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.0.stdout).unwrap()
    }
}

/// A directory that commands run in.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null()).env("PINBALL", PINBALL);
        command.env("PINBALL_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/user-cache"));
        // Cargo sets it, and a guest's heap and counts would then depend on where the checkout lies.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }

    /// Runs a program. A replay bug is often a hang, so it gets five minutes.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Ran {
        Ran(self
            .command("timeout")
            .args(["-s", "KILL", "300", program])
            .args(arguments)
            .output()
            .unwrap())
    }

    pub fn pinball(&self, arguments: &[&str]) -> Ran {
        self.run(PINBALL, arguments)
    }

    /// Runs a shell script, in which `$PINBALL` is the binary.
    pub fn shell(&self, script: &str) -> Ran {
        self.run("bash", &["-c", script])
    }

    /// Whether a program that is too large for `tests/run` to install is missing. It then says so.
    pub fn lacks(&self, program: &str) -> bool {
        let is_missing = !self.shell(&format!("command -v {program}")).0.status.success();
        if is_missing {
            self.skip(&format!("{program} is not installed"));
        }
        is_missing
    }

    /// Says why a test does nothing.
    pub fn skip(&self, why: &str) {
        // Unlike `eprintln`, this gets past the capture of a test's output.
        let _ = writeln!(std::io::stderr(), "skipped: {why}");
    }

    /// Builds a file under `tests/guests` as its first comment says, and returns `./NAME`.
    pub fn guest(&self, source: &str) -> String {
        let (guests, name) =
            (tests_dir().join("guests"), Path::new(source).file_stem().unwrap().display());
        let text = std::fs::read_to_string(guests.join(source)).unwrap();
        let field =
            |key| text.lines().find_map(|line| Some(line.split_once(key)?.1)).unwrap_or_default();
        let (guests, build, libraries) = (guests.display(), field("build: "), field("libs: "));
        self.shell(&format!("{build} -I'{guests}' '{guests}/{source}' -o {name} {libraries}"))
            .assert_exit(0);
        format!("./{name}")
    }

    /// Builds C text that may include `guest.h`, and returns `./NAME`.
    pub fn compile(&self, name: &str, flags: &str, source: &str) -> String {
        std::fs::write(self.path(&format!("{name}.c")), source).unwrap();
        self.shell(&format!(
            "gcc -I'{}' {name}.c -o {name} {flags}",
            tests_dir().join("guests").display()
        ))
        .assert_exit(0);
        format!("./{name}")
    }

    /// Records a command into the pinball `run`.
    pub fn record(&self, command: &[&str]) -> Ran {
        self.pinball(&[&["record", "--force", "-o", "run", "--"], command].concat())
    }

    /// Records, verifies and replays a command, and returns what it printed both times.
    #[track_caller]
    pub fn round_trip(&self, command: &[&str], status: i32) -> String {
        let recorded = self.record(command).assert_exit(status);
        self.pinball(&["verify", "run"]).assert_exit(0);
        let replayed = self.pinball(&["replay", "run"]).assert_exit(0);
        assert!(replayed.0.stdout == recorded.0.stdout, "the replay's stdout differs");
        assert_eq!(replayed.stderr(), recorded.stderr());
        recorded.stdout()
    }
}
