//! `execve`. The target is checked first, so that a failure returns to the guest. Then the process
//! really executes our image, which loads the target.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, SYNCHRONOUS};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Ending, Kind, Topic};
use pinball_link::{Descriptors, Handoff, Refusal, Resumed};

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::mailbox::bit;
use crate::program::{self, Elf, Named};
use crate::signals::{self, IGNORE};
use crate::spawn::NATIVE_CHILD;
use crate::task::Task;

/// The kernel's limits on one string, and on all with the largest stack.
const LONGEST_STRING: usize = 32 * 4096;
const ALL_STRINGS: usize = 6 << 20;

/// Strings, and the list of pointers to them that `execve` takes.
#[derive(Default)]
pub struct Strings {
    bytes: Vec<u8>,
    pointers: Vec<u64>,
}

impl Strings {
    fn new(strings: &[Vec<u8>]) -> Self {
        let bytes = crate::loader::terminated(strings);
        let starts = strings.iter().scan(sys::input(&*bytes), |next, it| {
            Some(core::mem::replace(next, *next + it.len() as u64 + 1))
        });
        Self { pointers: starts.chain([0]).collect(), bytes }
    }
}

impl Task {
    fn strings(&mut self, mut list: u64) -> sys::Result<Vec<Vec<u8>>> {
        let (mut strings, mut total) = (Vec::new(), 0);
        while list != 0
            && let pointer @ 1.. = self.recorder.get::<u64>(list)?
        {
            let string = self.recorder.string(pointer, LONGEST_STRING, Errno::E2BIG)?;
            total += string.len() + 9;
            if total > ALL_STRINGS {
                return Err(Errno::E2BIG);
            }
            strings.push(string);
            list += 8;
        }
        Ok(strings)
    }

    fn handoff(&mut self, call: &Call, program: &Elf, path: Vec<u8>) -> Handoff {
        let (process, recorder) = (&*self.process, &*self.recorder);
        let ignored = signals::catchable()
            .filter(|&signal| process.actions[signal as usize].handler == IGNORE)
            .map(bit)
            .sum();
        let chain = (!process.borrows_memory).then_some(recorder.log.chain.0);
        let (number, arguments) = (call.number, call.known_arguments());
        Handoff {
            descriptors: Descriptors { program: program.fd.0, ..process.descriptors.hidden },
            settings: recorder.settings,
            path,
            task: self.id,
            count: recorder.machine.cpu.count.0,
            resumed: Some(Resumed {
                number,
                arguments,
                chain,
                next_thread: process.next_thread,
                mask: self.mask,
                ignored,
            }),
            standard: process.descriptors.lasting_standard(),
            limits: process.limits.0,
        }
    }

    /// A `vfork` child never frees what it holds at its `execve`, so the strings are kept in the task,
    /// which its parent frees.
    fn prepare_strings(&mut self, path: &[u8], arguments: &[Vec<u8>], environment: &[Vec<u8>]) {
        self.launching =
            [Strings::new(&[path.into()]), Strings::new(arguments), Strings::new(environment)];
    }

    /// Those of `execveat`, for the prepared strings.
    fn arguments(&self, directory: i32, flags: u32) -> [u64; 6] {
        let [path, arguments, environment] = &self.launching;
        [
            directory as u64,
            sys::input(&*path.bytes),
            sys::input(&*arguments.pointers),
            sys::input(&*environment.pointers),
            flags.into(),
            0,
        ]
    }

    /// Returns only if it fails. A `vfork` child gives up its turn first, or it would take it along.
    fn execute(&mut self, directory: i32, flags: u32) -> Errno {
        let call = self.arguments(directory, flags);
        let run = || kernel::plain(Sysno::execveat, call).err().unwrap_or(Errno::EINVAL);
        if self.process.borrows_memory { self.without_turn(run) } else { run() }
    }

    /// Leaves the recording for a program that cannot run under the engine.
    fn execute_natively(
        &mut self,
        call: &Call,
        named: &Named,
        why: &str,
        arguments: &[Vec<u8>],
        environment: &[Vec<u8>],
    ) -> ! {
        let path = String::from_utf8_lossy(named.path);
        self.recorder.note(
            Topic::Native,
            format!("{path} ran natively, in process {}: it is {why}", self.id.process),
        );
        self.log_call(call, event::Outcome::Exited);
        self.end_process(Ending::Unrecorded);
        self.process.descriptors.all_hidden().into_iter().for_each(sys::close);
        self.process.limits.make_real();
        for signal in signals::catchable()
            .filter(|&signal| signals::is_caught(signal, &self.process.actions[signal as usize]))
        {
            let is_ignored = self.process.actions[signal as usize].handler == IGNORE;
            // SAFETY: neither action runs code of ours.
            let _ = unsafe {
                Action { handler: is_ignored.into(), ..Action::default() }.install(signal)
            };
        }
        signals::set_real_mask(self.mask);
        self.prepare_strings(named.path, arguments, environment);
        self.execute(named.directory, named.flags);
        sys::exit(126)
    }

    /// A visit does not follow a `vfork` child, which must still be able to fail and go on.
    fn execute_unrecorded(&mut self, named: &Named, strings: [&[Vec<u8>]; 2]) -> Reply {
        self.recorder.note(Topic::Native, NATIVE_CHILD.into());
        self.recorder.log(Kind::Progress);
        self.prepare_strings(named.path, strings[0], strings[1]);
        self.process.limits.make_real();
        for fd in self.process.descriptors.all_hidden() {
            let _ =
                kernel::plain(Sysno::fcntl, [fd as u64, k::F_SETFD.into(), k::FD_CLOEXEC.into()]);
        }
        let actions = self.process.actions;
        let ignored =
            || SYNCHRONOUS.into_iter().filter(|&it| actions[it as usize].handler == IGNORE);
        // SAFETY: ignoring runs no code, and we copy nothing until the action is ours again.
        ignored().for_each(|signal| _ = unsafe { actions[signal as usize].install(signal) });
        let (call, mailbox, mask) =
            (self.arguments(named.directory, named.flags), self.mailbox, self.mask);
        let outcome = self.without_turn(|| match mailbox.set_exact_mask(mask) {
            // SAFETY: the kernel only reads.
            true => unsafe { mailbox.call(Sysno::execveat as u64, &call) },
            false => Outcome::NotStarted,
        });
        ignored().for_each(|signal| signals::install(signal, &actions[signal as usize]));
        mailbox.set_mask(mask);
        Ok(outcome)
    }
}

pub fn execve(task: &mut Task, call: &Call) -> Reply {
    let [a, b, c, d, e, _] = call.arguments;
    let (directory, path, arguments, environment, flags) = if call.row.number == Sysno::execve {
        (kernel::HERE, a, b, c, 0)
    } else {
        (a as i32, b, c, d, e as u32)
    };
    let path = task.recorder.string(path, k::PATH_MAX as usize, Errno::ENAMETOOLONG)?;
    let (mut given, environment) = (task.strings(arguments)?, task.strings(environment)?);
    if given.is_empty() {
        given.push(Vec::new());
    }
    let (named, mut arguments) = (Named { directory, path: &path, flags }, given.clone());
    let own = task.process.descriptors.hidden.program;
    let resolved =
        program::resolve(&named, &mut arguments, |status| task.is_image(status).then_some(own));
    let resolved = resolved.and_then(|program| program.interpreter().map(|_| program));
    let why = match &resolved {
        Err(Refusal::Errno(errno) | Refusal::Interpreter(errno)) => return Err(Errno::new(*errno)),
        _ if task.recorder.is_visiting() => {
            drop(resolved);
            return match task.decline(&format!("the execve of {}", String::from_utf8_lossy(&path)))
            {
                true => Ok(Outcome::NotStarted),
                false => task.execute_unrecorded(&named, [&given, &environment]),
            };
        }
        Err(Refusal::Foreign | Refusal::NoRoom) => return Err(Errno::ENOEXEC),
        Err(Refusal::Narrow) => "a 32-bit program",
        Err(Refusal::Privileged) => "set-uid or set-gid",
        Err(Refusal::Unreadable) | Ok(_) => "not readable",
    };
    if !task.mailbox.set_mask(!0) {
        return Ok(Outcome::NotStarted);
    }
    let Ok(program) = resolved else {
        task.execute_natively(call, &named, why, &given, &environment)
    };
    task.recorder.log(Kind::Progress);
    let Descriptors { control, image, .. } = task.process.descriptors.hidden;
    if !task.process.borrows_memory {
        task.recorder.save_translations(control);
    }
    let mut environment = environment;
    environment.push(task.handoff(call, &program, named.shown()).to_variable());
    task.prepare_strings(b"", &arguments, &environment);
    drop((path, given, arguments, environment, program.segments));
    let close_on_exec =
        |closes: u32| kernel::plain(Sysno::fcntl, [own as u64, k::F_SETFD.into(), closes.into()]);
    let _ = close_on_exec(k::FD_CLOEXEC);
    let errno = task.execute(image, k::AT_EMPTY_PATH);
    let _ = close_on_exec(0);
    task.mailbox.set_mask(task.mask);
    Err(errno)
}
