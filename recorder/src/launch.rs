//! Starts the recorder's image as the first process.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{env, ptr};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, recv, send, setsockopt, socketpair, sockopt,
};
use nix::sys::stat::fstat;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{AccessFlags, ForkResult, Pid, access, fork, getpgrp};
use pinball_engine::layout::HIGH_BASE;
use pinball_format::event::{Standard, Task};
use pinball_format::wire;
use pinball_guest::Count;
use pinball_link::places::hidden_descriptors;
use pinball_link::{Descriptors, Handoff, Identity, Message, Refusal, Settings};

use crate::shared::ControlPage;

use crate::{Error, MOST_LANES, Options, Threading, inherited};

/// In the order of `EMULATED_LIMITS`.
const LIMITS: [Resource; 4] =
    [Resource::RLIMIT_FSIZE, Resource::RLIMIT_DATA, Resource::RLIMIT_NOFILE, Resource::RLIMIT_AS];

/// The first process. It waits until the pinball has been made, whose name can hold its id.
pub struct Launch {
    pub pid: Pid,
    pub program: String,
    /// Where that was found; empty for a running process.
    pub path: PathBuf,
    /// The symbol at which the log begins, if any.
    pub symbol: String,
    pub socket: OwnedFd,
    pub control: Arc<ControlPage>,
}

/// Searches `PATH` as a shell does.
fn find(program: &OsStr) -> Result<PathBuf, Refusal> {
    let search = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let candidates: Vec<PathBuf> = match program.as_bytes().contains(&b'/') {
        true => vec![program.into()],
        false => env::split_paths(&search)
            .map(|dir| dir.join(program))
            .filter(|path| !path.is_dir())
            .collect(),
    };
    let is_runnable = |path: &&PathBuf| path.is_file() && access(*path, AccessFlags::X_OK).is_ok();
    let errno =
        || if candidates.iter().any(|path| path.exists()) { libc::EACCES } else { libc::ENOENT };
    candidates.iter().find(is_runnable).cloned().ok_or_else(|| Refusal::Errno(errno()))
}

pub fn destination(stream: impl AsFd + IsTerminal) -> Option<Identity> {
    let status = fstat(&stream).ok()?;
    (status.st_mode & libc::S_IFMT != libc::S_IFCHR || stream.is_terminal())
        .then_some((status.st_dev, status.st_ino))
}

/// A copy at a number that the program is unlikely to want.
fn duplicate_high(fd: impl AsFd) -> Result<OwnedFd, Error> {
    let [high, any] = hidden_descriptors(getrlimit(Resource::RLIMIT_NOFILE)?.0);
    let copy = |least: u64| fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(least as i32));
    let copy = copy(high).or_else(|_| copy(any))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

fn c_strings(
    strings: impl Iterator<Item = Vec<u8>>,
) -> io::Result<(Vec<CString>, Vec<*const libc::c_char>)> {
    let strings = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers = strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
    Ok((strings, pointers))
}

/// The supervisor's socket, and that of the recorded processes.
pub fn connect() -> nix::Result<(OwnedFd, OwnedFd)> {
    let pair = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    setsockopt(&pair.0, sockopt::PassCred, &true).map(|()| pair)
}

/// How many cores we may use. Finding out reads several files.
pub fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// For a first process, with our own limits and no path.
pub fn handoff(
    descriptors: Descriptors,
    destinations: [Option<Identity>; 2],
    options: &Options,
) -> nix::Result<Handoff> {
    let mut limits = [[0; 2]; 4];
    for (limit, resource) in limits.iter_mut().zip(LIMITS) {
        *limit = getrlimit(resource)?.into();
    }
    Ok(Handoff {
        descriptors,
        settings: Settings {
            level: options.level as u8,
            chaos: options.chaos,
            threading: options.chaos.map_or(options.threading, |_| Threading::Turns),
            lanes: options.lanes.unwrap_or_else(cores).min(MOST_LANES) as u8,
            whole_files: options.whole_files,
            logged: options.logged,
            checkpointing: options.checkpointing(),
            destinations,
        },
        path: Vec::new(),
        task: Task::default(),
        count: Count::ZERO,
        resumed: None,
        filters: Vec::new(),
        standard: vec![(1, Standard::Out), (2, Standard::Error)],
        limits,
    })
}

impl Launch {
    /// The program starts with `mask`, and finds each of `inputs` at its number.
    pub fn start(
        command: &[OsString],
        options: &Options,
        mask: SigSet,
        inputs: &[(RawFd, OwnedFd)],
    ) -> Result<Self, Error> {
        let name = command.first().cloned().unwrap_or_default();
        let program = name.to_string_lossy().into_owned();
        let path =
            find(&name).map_err(|refusal| Error::Refused { program: program.clone(), refusal })?;
        let (socket, theirs) = connect()?;
        let (control, image) =
            (ControlPage::create()?, pinball_images::RECORDER.placed_at(HIGH_BASE)?);
        control.supervisor[0].store(Pid::this().as_raw() as u32, Relaxed);
        control.supervisor[1].store(getpgrp().as_raw() as u32, Relaxed);
        let hidden =
            [duplicate_high(theirs)?, duplicate_high(control.file())?, duplicate_high(image)?];
        let hidden_numbers = hidden.each_ref().map(AsRawFd::as_raw_fd);
        let [socket_fd, control_fd, image_fd] = hidden_numbers;
        let descriptors = Descriptors {
            socket: socket_fd,
            control: control_fd,
            image: image_fd,
            ..Descriptors::NONE
        };
        let destinations = [destination(io::stdout()), destination(io::stderr())];
        let closed = inherited::closed_standard_descriptors();
        let mut handoff = Handoff {
            path: path.as_os_str().as_bytes().into(),
            ..handoff(descriptors, destinations, options)?
        };
        handoff.standard.retain(|(fd, _)| !closed.contains(fd));
        let variables =
            env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='));
        let (_arguments, arguments) = c_strings(command.iter().map(|word| word.as_bytes().into()))?;
        let (_environment, environment) = c_strings(variables.chain([handoff.to_variable()]))?;
        // SAFETY: the child makes only system calls, on memory that was prepared above.
        unsafe {
            let ForkResult::Parent { child: pid } = fork()? else {
                // The engine holds the guest to the limits on data and address space.
                for at in [1, 3] {
                    let _ = setrlimit(LIMITS[at], handoff.limits[at][1], handoff.limits[at][1]);
                }
                hidden_numbers.into_iter().for_each(|fd| _ = libc::fcntl(fd, libc::F_SETFD, 0));
                inputs.iter().for_each(|(fd, input)| _ = libc::dup2(input.as_raw_fd(), *fd));
                closed.iter().for_each(|&fd| _ = libc::close(fd));
                // Rust's runtime ignores it.
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                let _ = mask.thread_set_mask();
                libc::syscall(
                    libc::SYS_execveat,
                    image_fd,
                    c"".as_ptr(),
                    arguments.as_ptr(),
                    environment.as_ptr(),
                    libc::AT_EMPTY_PATH,
                );
                let why = c"pinball: cannot execute the recorder from memory; shorten the command, or set vm.memfd_noexec below 2\n";
                libc::write(2, why.as_ptr().cast(), why.count_bytes());
                libc::_exit(125)
            };
            Ok(Self {
                pid,
                program,
                path,
                symbol: options.symbol.clone(),
                socket,
                control: control.into(),
            })
        }
    }

    /// Waits until the program is known to be recordable, and lets it start if `prepare` succeeds.
    pub fn begin<T>(&self, prepare: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let (socket, mut bytes) = (self.socket.as_raw_fd(), [0; 1024]);
        let begun =
            recv(socket, &mut bytes, MsgFlags::empty()).map_err(Error::from).and_then(|length| {
                let prepared = match wire::decode(&bytes[..length]) {
                    Ok((Message::Recordable, _)) => prepare()?,
                    Ok((Message::Refused(refusal), _)) => {
                        return Err(Error::Refused { program: self.program.clone(), refusal });
                    }
                    Ok((Message::Failed(why), _)) => return Err(Error::Engine(why.into())),
                    _ => return Err(self.early_end()),
                };
                // If it has been killed since, the supervisor learns that as at any later time.
                let _ = send(socket, &[1], MsgFlags::MSG_NOSIGNAL);
                Ok(prepared)
            });
        begun.inspect_err(|_| {
            // It is our child, and has not been waited for.
            let _ = kill(self.pid, Signal::SIGKILL);
            let _ = waitpid(self.pid, None);
        })
    }

    /// Why the first process has ended without a message.
    fn early_end(&self) -> Error {
        match waitid(Id::Pid(self.pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) {
            Ok(WaitStatus::Signaled(_, signal, _)) => {
                Error::Killed { program: self.program.clone(), signal }
            }
            _ => Error::Explained,
        }
    }
}
