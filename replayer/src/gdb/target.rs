//! Answers gdb's requests from a [`History`]. Nothing can be written: the run has happened.

use std::os::unix::ffi::OsStrExt;

use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::conn::ConnectionExt;
use gdbstub::stub::MultiThreadStopReason as StopReason;
use gdbstub::stub::run_blocking::{BlockingEventLoop, Event, WaitForStopReasonError};
use gdbstub::target::ext::base::reverse_exec::{self, ReplayLogPosition};
use gdbstub::target::ext::base::{BaseOps, multithread};
use gdbstub::target::ext::breakpoints::{self, WatchKind};
use gdbstub::target::ext::monitor_cmd::{self, ConsoleOutput, outputln};
use gdbstub::target::ext::target_description_xml_override as description;
use gdbstub::target::ext::{auxv, exec_file, libraries};
use gdbstub::target::{Target, TargetError, TargetResult};
use pinball_format::event::Ending;
use pinball_format::units::{parse_count, show_size};
use pinball_guest::GuestAddr;
use pinball_guest::registers::RIP;

use super::files::Files;
use super::history::{History, Interrupted, Stop, Traps};
use super::link::Link;
use super::registers::{Packed, Sheet, X86_64};
use crate::{Error, ReadError, Thread, Watchpoint};

const EROFS: u8 = 30;
/// gdb's numbers for Linux's signals, from 0 up to the first real-time ones.
const SIGNALS: [u8; 33] = [
    0, 1, 2, 3, 4, 5, 6, 10, 8, 9, 30, 11, 31, 13, 14, 15, 143, 20, 19, 17, 18, 21, 22, 16, 24, 25,
    26, 27, 28, 23, 32, 12, 77,
];
const HELP: &str = "monitor count        show the count\n\
    monitor seek COUNT   go there; then run `maintenance flush register-cache`\n\
    monitor checkpoints  show their number and their memory";

#[derive(Clone, Copy)]
enum Move {
    Continue,
    Step(u32),
    Back,
    StepBack(u32),
}

pub struct Debuggee {
    history: History,
    pub files: Files,
    description: String,
    traps: Traps,
    next: Move,
    /// gdb expects to hear of no other thread than the one that it steps.
    is_locked: bool,
    last_stop: Stop,
    /// The thread that gdb has last looked at.
    focus: u32,
}

fn tid(thread: u32) -> Tid {
    Tid::MIN.saturating_add(thread as usize)
}

fn thread(tid: Tid) -> u32 {
    (tid.get() - 1) as u32
}

fn signal(number: u8) -> Signal {
    let real_time = if number < 64 { number.wrapping_add(12) } else { 78 };
    Signal(SIGNALS.get(usize::from(number)).copied().unwrap_or(real_time))
}

/// Serves a part of a document.
fn part(document: &[u8], offset: u64, length: usize, buffer: &mut [u8]) -> usize {
    let rest = document.get(offset as usize..).unwrap_or_default();
    let length = length.min(rest.len()).min(buffer.len());
    buffer[..length].copy_from_slice(&rest[..length]);
    length
}

fn remove<T: PartialEq>(list: &mut Vec<T>, item: &T) -> bool {
    list.iter().position(|it| it == item).map(|index| list.remove(index)).is_some()
}

fn watchpoint(start: u64, length: u64, kind: WatchKind) -> Watchpoint {
    let (reads, writes) = (kind != WatchKind::Write, kind != WatchKind::Read);
    Watchpoint { range: GuestAddr(start).span(length), reads, writes }
}

impl Debuggee {
    pub fn new(history: History, files: Files) -> Result<Self, Error> {
        let (description, traps, focus) = (String::new(), Traps::default(), history.thread);
        let (next, is_locked, last_stop) = (Move::Continue, false, Stop::Start);
        let mut debuggee =
            Self { history, files, description, traps, next, is_locked, last_stop, focus };
        debuggee.description = debuggee.sheet(focus)?.unwrap_or_default().xml;
        Ok(debuggee)
    }

    fn threads(&mut self) -> Result<Vec<Thread>, Error> {
        let session = self.history.session();
        let mut threads = session.threads()?;
        threads.retain(|it| it.task.process == session.process());
        Ok(threads)
    }

    fn sheet(&mut self, thread: u32) -> Result<Option<Sheet>, Error> {
        let found = self.threads()?.into_iter().find(|it| it.task.thread == thread);
        let Some(Thread { task, registers, .. }) = found else { return Ok(None) };
        let session = self.history.session();
        let components = session.position().map_or(0, |halt| halt.components);
        Ok(Some(Sheet::new(&registers, &session.vectors(task)?, components)))
    }

    fn step(&mut self, thread: u32, interrupted: Interrupted) -> Result<Stop, Error> {
        let stepped = self.threads()?.into_iter().find(|it| it.task.thread == thread);
        let here = stepped.map(|it| it.registers.0[RIP]);
        let mut traps = self.traps.clone();
        traps.breakpoints.retain(|&address| !self.is_locked && Some(address) != here);
        loop {
            let stop = self.history.forward(&traps, Some(thread), interrupted)?;
            let is_foreign = self.is_locked && self.history.thread != thread;
            if !(is_foreign && matches!(stop, Stop::Watch(_) | Stop::Signal(_))) {
                return Ok(stop);
            }
        }
    }

    fn go(&mut self, interrupted: Interrupted) -> Result<Stop, Error> {
        loop {
            let stop = match self.next {
                Move::Continue => self.history.forward(&self.traps, None, interrupted)?,
                Move::Step(thread) => self.step(thread, interrupted)?,
                Move::Back => self.history.back(&self.traps, interrupted)?,
                Move::StepBack(thread) => self.history.step_back(&self.traps, thread)?,
            };
            let is_news = self.files.update(self.history.session())?;
            self.focus = self.history.thread;
            if stop != Stop::Code || is_news {
                return Ok(stop);
            }
        }
    }

    fn report(&mut self, stop: Stop) -> StopReason<u64> {
        let tid = tid(self.history.thread);
        let edge = |pos| StopReason::ReplayLog { tid: Some(tid), pos };
        let was_at_end = std::mem::replace(&mut self.last_stop, stop) == Stop::End;
        match stop {
            Stop::Stepped => StopReason::SignalWithThread { tid, signal: Signal::SIGTRAP },
            Stop::Interrupted => StopReason::SignalWithThread { tid, signal: Signal::SIGINT },
            Stop::Signal(number) => StopReason::SignalWithThread { tid, signal: signal(number) },
            Stop::Breakpoint => StopReason::SwBreak(tid),
            Stop::Watch(addr) => {
                let mut points = self.traps.watchpoints.iter();
                let kind = match points.find(|it| it.range.contains(&GuestAddr(addr))) {
                    Some(Watchpoint { reads: true, writes: true, .. }) => WatchKind::ReadWrite,
                    Some(Watchpoint { reads: true, .. }) => WatchKind::Read,
                    _ => WatchKind::Write,
                };
                StopReason::Watch { tid, kind, addr }
            }
            Stop::Code => StopReason::Library(tid),
            Stop::Start => edge(ReplayLogPosition::Begin),
            // The first stop at the end leaves the user the way back.
            Stop::End => match self.history.ending().filter(|_| was_at_end) {
                Some(Ending::Code(code)) => StopReason::Exited(code),
                Some(Ending::Signal(number)) => StopReason::Terminated(signal(number)),
                Some(Ending::Unrecorded) | None => edge(ReplayLogPosition::End),
            },
        }
    }

    fn seek(&mut self, text: &str) -> Result<String, Error> {
        let (first, last) = self.history.counts.clone().into_inner();
        Ok(match parse_count(text) {
            Err(error) => error.to_string(),
            Ok(count) if count < first || count > last => {
                format!("this program never has the count {count}; give one from {first} to {last}")
            }
            Ok(count) => {
                self.history.seek(count)?;
                self.files.update(self.history.session())?;
                self.last_stop = Stop::Stepped;
                format!("count {count}")
            }
        })
    }
}

impl BlockingEventLoop for Debuggee {
    type Target = Self;
    type Connection = Link;
    type StopReason = StopReason<u64>;

    fn wait_for_stop_reason(
        target: &mut Self,
        link: &mut Link,
    ) -> Result<Event<StopReason<u64>>, WaitForStopReasonError<Error, std::io::Error>> {
        match target.go(&mut || !matches!(link.peek(), Ok(None))) {
            Ok(Stop::Interrupted) => {
                link.read().map(Event::IncomingData).map_err(WaitForStopReasonError::Connection)
            }
            Ok(stop) => Ok(Event::TargetStopped(target.report(stop))),
            Err(error) => Err(WaitForStopReasonError::Target(error)),
        }
    }

    fn on_interrupt(target: &mut Self) -> Result<Option<StopReason<u64>>, Error> {
        Ok(Some(target.report(Stop::Interrupted)))
    }
}

/// Says that the target has these extensions.
macro_rules! supports {
    ($($method:ident -> $operations:ty;)*) => {
        $(fn $method(&mut self) -> Option<$operations> {
            Some(self)
        })*
    };
}

impl Target for Debuggee {
    type Arch = X86_64;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_breakpoints -> breakpoints::BreakpointsOps<'_, Self>;
        support_monitor_cmd -> monitor_cmd::MonitorCmdOps<'_, Self>;
        support_auxv -> auxv::AuxvOps<'_, Self>;
        support_exec_file -> exec_file::ExecFileOps<'_, Self>;
        support_libraries_svr4 -> libraries::LibrariesSvr4Ops<'_, Self>;
        support_target_description_xml_override -> description::TargetDescriptionXmlOverrideOps<'_, Self>;
    }
}

impl multithread::MultiThreadBase for Debuggee {
    fn read_registers(&mut self, registers: &mut Packed, tid: Tid) -> TargetResult<(), Self> {
        registers.0 = self.sheet(thread(tid)).map_err(TargetError::Fatal)?.ok_or(())?.bytes;
        Ok(())
    }

    fn write_registers(&mut self, _: &Packed, _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::Errno(EROFS))
    }

    fn read_addrs(&mut self, address: u64, data: &mut [u8], tid: Tid) -> TargetResult<usize, Self> {
        self.focus = thread(tid);
        let read = self.history.session().read_known(GuestAddr(address), data);
        match read.map_err(TargetError::Fatal)? {
            (0, None | Some(ReadError::Unmapped(_))) => Err(TargetError::NonFatal),
            (0, Some(why)) => {
                let _ = std::io::Write::write_fmt(
                    &mut std::io::stderr(),
                    format_args!("pinball: {why}\n"),
                );
                Err(TargetError::NonFatal)
            }
            (length, _) => Ok(length),
        }
    }

    fn write_addrs(&mut self, _: u64, _: &[u8], _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::Errno(EROFS))
    }

    fn list_active_threads(&mut self, is_active: &mut dyn FnMut(Tid)) -> Result<(), Error> {
        self.threads()?.iter().for_each(|it| is_active(tid(it.task.thread)));
        Ok(())
    }

    supports! { support_resume -> multithread::MultiThreadResumeOps<'_, Self>; }
}

/// Threads run and signals arrive as they were recorded, whatever gdb asks for.
impl multithread::MultiThreadResume for Debuggee {
    fn resume(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Error> {
        (self.next, self.is_locked) = (Move::Continue, false);
        Ok(())
    }

    fn set_resume_action_continue(&mut self, _: Tid, _: Option<Signal>) -> Result<(), Error> {
        Ok(())
    }

    supports! {
        support_single_step -> multithread::MultiThreadSingleStepOps<'_, Self>;
        support_scheduler_locking -> multithread::MultiThreadSchedulerLockingOps<'_, Self>;
        support_reverse_step -> reverse_exec::ReverseStepOps<'_, Tid, Self>;
        support_reverse_cont -> reverse_exec::ReverseContOps<'_, Tid, Self>;
    }
}

impl multithread::MultiThreadSingleStep for Debuggee {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<(), Error> {
        self.next = Move::Step(thread(tid));
        Ok(())
    }
}

impl multithread::MultiThreadSchedulerLocking for Debuggee {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Error> {
        self.is_locked = true;
        Ok(())
    }
}

impl reverse_exec::ReverseStep<Tid> for Debuggee {
    /// gdb does not say which thread it means: its current one, whose code it has just read.
    fn reverse_step(&mut self, _: Tid) -> Result<(), Error> {
        self.next = Move::StepBack(self.focus);
        Ok(())
    }
}

impl reverse_exec::ReverseCont<Tid> for Debuggee {
    fn reverse_cont(&mut self) -> Result<(), Error> {
        self.next = Move::Back;
        Ok(())
    }
}

impl breakpoints::Breakpoints for Debuggee {
    supports! {
        support_sw_breakpoint -> breakpoints::SwBreakpointOps<'_, Self>;
        support_hw_watchpoint -> breakpoints::HwWatchpointOps<'_, Self>;
    }
}

impl breakpoints::SwBreakpoint for Debuggee {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        remove(&mut self.traps.breakpoints, &address);
        self.traps.breakpoints.push(address);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(remove(&mut self.traps.breakpoints, &address))
    }
}

impl breakpoints::HwWatchpoint for Debuggee {
    fn add_hw_watchpoint(
        &mut self,
        at: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        self.traps.watchpoints.push(watchpoint(at, length, kind));
        Ok(true)
    }

    fn remove_hw_watchpoint(
        &mut self,
        at: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        Ok(remove(&mut self.traps.watchpoints, &watchpoint(at, length, kind)))
    }
}

impl monitor_cmd::MonitorCmd for Debuggee {
    fn handle_monitor_cmd(&mut self, command: &[u8], mut out: ConsoleOutput) -> Result<(), Error> {
        let command = String::from_utf8_lossy(command);
        let answer = match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["count"] => format!("count {}", self.history.count),
            ["seek", count] => self.seek(count)?,
            ["checkpoints"] => {
                let (number, bytes) = self.history.checkpoints();
                format!("{number} checkpoints take {}", show_size(bytes))
            }
            _ => HELP.into(),
        };
        outputln!(out, "{answer}");
        Ok(())
    }
}

impl auxv::Auxv for Debuggee {
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(part(&self.files.auxv, offset, length, buffer))
    }
}

impl exec_file::ExecFile for Debuggee {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(part(self.files.program().ok_or(())?.as_os_str().as_bytes(), offset, length, buffer))
    }
}

impl libraries::LibrariesSvr4 for Debuggee {
    fn get_libraries_svr4(
        &self,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(part(self.files.libraries.as_bytes(), offset, length, buffer))
    }
}

impl description::TargetDescriptionXmlOverride for Debuggee {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(part(self.description.as_bytes(), offset, length, buffer))
    }
}
