//! `execve`. The target is checked first, so that a failure returns to the guest. Then the process
//! really executes our image, which loads the target.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Ending, Kind, RAN_NATIVELY, Topic};
use pinball_guest::GuestAddr;
use pinball_link::{Descriptors, Handoff, Refusal, Resumed, Settings};
use zerocopy::IntoBytes;

use super::first_stack::{pointers, terminated};
use super::resolve::{ExecPath, Program};
use super::{exit, procfs};
use crate::host::card::Card;
use crate::host::signals::{self, IGNORE};
use crate::host::{detach_signal, files, handler, ids};
use crate::memory::Guest;
use crate::remote::tracee;
use crate::state::links::State;
use crate::state::{AddressSpace, Task, Thread};

/// The kernel's limits on one string, and on all of them with the largest stack.
const LONGEST_STRING: usize = 32 * 4096;
const ALL_STRINGS: usize = 6 << 20;

/// The arguments of `execveat`, copied out of the guest's memory.
pub struct Request {
    directory: i32,
    pub path: Vec<u8>,
    flags: u32,
    arguments: Vec<Vec<u8>>,
    environment: Vec<Vec<u8>>,
}

/// What a request would run.
pub enum Target {
    /// With the arguments that any `#!` lines have added.
    Recordable(Program, Vec<Vec<u8>>),
    /// Only the kernel can run it, for this reason.
    Native(&'static str),
}

impl Request {
    pub fn read(
        guest: &mut Guest,
        [directory, path, arguments, environment, flags]: [u64; 5],
    ) -> sys::Result<Self> {
        let (directory, flags) = (directory as i32, flags as u32);
        if flags & !(k::AT_EMPTY_PATH | k::AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(Errno::EINVAL);
        }
        let path = guest.string(GuestAddr(path), k::PATH_MAX as usize, Errno::ENAMETOOLONG)?;
        let mut arguments = read_strings(guest, GuestAddr(arguments))?;
        let environment = read_strings(guest, GuestAddr(environment))?;
        if arguments.is_empty() {
            arguments.push(Vec::new());
        }
        Ok(Self { directory, path, flags, arguments, environment })
    }

    fn exec_path(&self) -> ExecPath<'_> {
        ExecPath { directory: self.directory, path: &self.path, flags: self.flags }
    }

    /// Fails as the kernel would.
    pub fn check(&self, hidden: &Descriptors) -> sys::Result<Target> {
        let mut arguments = self.arguments.clone();
        let own = |status: &k::stat| procfs::is_image(hidden, status).then_some(hidden.program);
        let resolved = self.exec_path().resolve(&mut arguments, own);
        match resolved.and_then(|program| program.interpreter().map(|_| program)) {
            Ok(program) => Ok(Target::Recordable(program, arguments)),
            Err(Refusal::Errno(errno) | Refusal::Interpreter(errno)) => Err(Errno::new(errno)),
            Err(Refusal::OtherArchitecture | Refusal::NoRoom) => Err(Errno::ENOEXEC),
            Err(Refusal::Is32Bit) => Ok(Target::Native("a 32-bit program")),
            Err(Refusal::Privileged) => {
                Ok(Target::Native("set-uid, set-gid or given capabilities"))
            }
            Err(Refusal::Unreadable) => Ok(Target::Native("not readable")),
        }
    }

    /// Returns the arguments of the real call. What they point to lies in [`Thread::lent`].
    pub fn lend(self, thread: &mut Thread) -> [u64; 6] {
        let mut keep = |bytes: Vec<u8>| sys::input(&**thread.lent.push_mut(bytes));
        let path = keep(terminated(&[self.path]));
        let [arguments, environment] = [self.arguments, self.environment].map(|strings| {
            let list: Vec<u64> = pointers(&strings, keep(terminated(&strings))).collect();
            keep(list.as_bytes().to_vec())
        });
        [self.directory as u64, path, arguments, environment, self.flags.into(), 0]
    }
}

fn read_strings(guest: &mut Guest, mut list: GuestAddr) -> sys::Result<Vec<Vec<u8>>> {
    let (mut strings, mut total) = (Vec::new(), 0);
    while list != GuestAddr::NULL
        && let pointer @ GuestAddr(1..) = guest.get(list)?
    {
        let string = guest.string(pointer, LONGEST_STRING, Errno::E2BIG)?;
        total += string.len() + 9;
        if total > ALL_STRINGS {
            return Err(Errno::E2BIG);
        }
        strings.push(string);
        list += 8;
    }
    Ok(strings)
}

/// Returns only if the call fails. A `vfork` child gives up its turn first, or it would take it along.
/// The seccomp `filters` become real ones.
fn execute(task: &mut Task, request: Request, filters: &[Vec<u64>]) -> Errno {
    let is_plain = request.directory == files::CWD && request.flags == 0;
    let all @ [_, path, arguments, environment, ..] = request.lend(task.thread);
    // A filter may allow only the older call.
    let (number, arguments) = match is_plain {
        true => (Sysno::execve, [path, arguments, environment, 0, 0, 0]),
        false => (Sysno::execveat, all),
    };
    // SAFETY: the kernel only reads what has been lent, and the call does not use the heap.
    unsafe {
        let call = || {
            let bound = filters.iter().try_for_each(|words| ids::add_real_filter(words));
            bound.and_then(|()| sys::call(number, arguments)).err().unwrap_or(Errno::EINVAL)
        };
        if task.space.process.borrows_memory { task.without_turn(call) } else { call() }
    }
}

/// Executes our image for `program`, and returns only if that fails. Signals must be blocked. `call`
/// is the number and the arguments of the guest's call, which the new image logs.
pub fn execute_recorded(
    task: &mut Task,
    request: Request,
    (program, arguments): (Program, Vec<Vec<u8>>),
    call: (u64, [u64; 6]),
) -> Errno {
    task.guest().stop_lanes();
    let was_orphaned = task.space.is_orphaned;
    mark_leaving(task, true);
    let (space, hidden) = (&mut *task.space, task.thread.descriptors().hidden);
    if !space.process.borrows_memory {
        exit::note_survivors(space);
        space.is_orphaned = true;
    }
    space.guest.log_event(Kind::Progress);
    if !space.process.borrows_memory {
        space.translations.save(&mut space.guest.machine, space.guest.log.control);
    }
    let descriptors = Descriptors { program: program.fd.0, ..hidden };
    let variable =
        handoff(space, task.thread, descriptors, request.exec_path().shown(), call).to_variable();
    let Request { path, arguments: given, mut environment, .. } = request;
    environment.push(variable);
    // Whatever a `vfork` child still holds at its `execve` is never freed.
    drop((path, given, program.elf));
    let (directory, flags) = (hidden.image, k::AT_EMPTY_PATH);
    files::set_close_on_exec(hidden.program, true);
    let errno =
        execute(task, Request { directory, path: Vec::new(), flags, arguments, environment }, &[]);
    files::set_close_on_exec(hidden.program, false);
    mark_leaving(task, false);
    if !task.space.process.borrows_memory {
        task.space.is_orphaned = was_orphaned;
    }
    errno
}

/// Tells a tracer, and the owner of borrowed memory, whether this thread is executing a program.
fn mark_leaving(task: &mut Task, is_leaving: bool) {
    let state = if is_leaving { State::Executing } else { State::Running };
    tracee::link_of(task).inspect(|link| link.set_state(state));
    task.space.current_sharer().into_iter().for_each(|sharer| sharer.is_leaving = is_leaving);
}

fn handoff(
    AddressSpace { guest, process, range, settings, .. }: &AddressSpace,
    thread: &Thread,
    descriptors: Descriptors,
    path: Vec<u8>,
    (number, arguments): (u64, [u64; 6]),
) -> Handoff {
    let resumed = Resumed {
        number,
        arguments,
        chain: (!process.borrows_memory).then_some(guest.log.digest()),
        next_thread: process.next_thread,
        mask: thread.mask,
        ignored: process.ignored,
        parent: process.parent.map(|it| [it.number, it.pid, it.tid]),
    };
    Handoff {
        descriptors,
        settings: Settings { logged: range.logged(), ..*settings },
        path,
        task: thread.id,
        count: guest.count(),
        resumed: Some(resumed),
        standard: thread.descriptors().standard_after_exec(),
        limits: process.limits.0,
        filters: thread.filters.to_words(),
    }
}

/// Tells the user that a process leaves the recording.
pub fn note_native(task: &mut Task, request: &Request, why: &str) {
    let (path, process) = (String::from_utf8_lossy(&request.path), task.thread.id.process);
    let text = format!("{path} {RAN_NATIVELY}, in process {process}: it is {why}");
    task.guest().note(Topic::Native, text);
}

/// Leaves the recording for a program that cannot run under the engine. Signals must be blocked.
pub fn execute_natively(task: &mut Task, request: Request) -> ! {
    exit::log_end(task, Ending::Unrecorded);
    task.thread.descriptors().all_hidden().into_iter().for_each(sys::close);
    let process = &task.space.process;
    process.limits.make_real();
    if !process.borrows_memory {
        Card::default().publish();
    }
    // This drops a doorbell that is pending, which would kill the new program.
    signals::set_ignored(detach_signal::SIGNAL, true);
    for signal in signals::catchable() {
        if handler::is_caught(signal, &process.action(signal)) {
            signals::set_ignored(signal, process.action(signal).handler == IGNORE);
        }
    }
    signals::set_real_mask(task.thread.mask);
    // The program must not escape from its sandbox by leaving the recording.
    let filters = task.thread.filters.to_words();
    execute(task, request, &filters);
    sys::exit(126)
}
