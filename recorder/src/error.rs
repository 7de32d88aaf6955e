//! Why a recording could not start.

use std::io;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use pinball_format::WriteError;
use pinball_link::Refusal;

/// Why a recording could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The program cannot be run, or not under the recorder.
    #[error("{program}: {}", explain(*.refusal))]
    Refused {
        /// As it was named.
        program: String,
        /// Why.
        refusal: Refusal,
    },
    /// A running process cannot be recorded. It is as it was.
    #[error("cannot attach to process {pid}: {why}")]
    Unattachable {
        /// Its id.
        pid: i32,
        /// The cause and the remedy.
        why: String,
    },
    /// The first process was killed before the pinball was made.
    #[error("{program} was killed by {signal} before its first instruction; nothing was recorded")]
    Killed {
        /// As it was named.
        program: String,
        /// By what.
        signal: Signal,
    },
    /// The engine cannot run here. The text has the cause and the remedy.
    #[error("cannot start the recorder: {0}")]
    Engine(String),
    /// The same, where the first process has printed them.
    #[error("the recorder could not start, for the reason above; nothing was recorded")]
    Explained,
    /// This CPU is below the level asked for.
    #[error("this CPU lacks {} of {level}; give --cpu a lower level", .missing.join(", "))]
    MissingFeatures {
        /// The level's name.
        level: String,
        /// The features.
        missing: Vec<&'static str>,
    },
    /// The pinball cannot be made.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The system refused something that the supervisor needs.
    #[error(
        "cannot start the recorder: {0}; {remedy}", remedy = pinball_images::remedy(.0)
    )]
    System(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}

impl Error {
    /// The exit status of `record` for it.
    pub fn status(&self) -> u8 {
        match self {
            Self::Refused { refusal: Refusal::Errno(libc::ENOENT), .. } => 127,
            Self::Refused { .. } => 126,
            Self::Killed { signal, .. } => 128 + *signal as u8,
            Self::Unattachable { .. }
            | Self::Engine(_)
            | Self::Explained
            | Self::MissingFeatures { .. }
            | Self::Write(_)
            | Self::System(_) => 125,
        }
    }
}

fn explain(refusal: Refusal) -> String {
    let describe = |errno| Errno::from_raw(errno).desc().to_lowercase();
    match refusal {
        Refusal::Errno(libc::ENOENT) => "no such program; check its name and PATH, and write ./NAME for one in this directory".into(),
        Refusal::Errno(libc::EACCES) => "not an executable file; name a program, and give it the execute bit with chmod +x".into(),
        Refusal::Errno(libc::ENOEXEC) => "neither a whole ELF program nor a #! script; add a #! line, or name its interpreter first".into(),
        Refusal::Errno(errno) => format!("cannot be run: {}; check that it runs without pinball", describe(errno)),
        Refusal::Interpreter(errno) => format!("its interpreter cannot be run: {}; install it, or correct the #! line (Windows line ends break it)", describe(errno)),
        Refusal::Is32Bit => "a 32-bit program cannot be recorded; build it for x86-64".into(),
        Refusal::OtherArchitecture => "it is for another architecture; build it for x86-64".into(),
        Refusal::Privileged => "it gains rights by set-uid, set-gid or capabilities, so it cannot be recorded as this user; record it as root, or as the user that it needs".into(),
        Refusal::Unreadable => "it cannot be read, so it cannot be stored; make it readable with chmod +r".into(),
        Refusal::NoRoom => "its fixed addresses leave the engine no 254 MB under 2 GB; link it with -pie".into(),
    }
}
