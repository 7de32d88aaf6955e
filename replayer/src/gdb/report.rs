//! Spells threads and stops for one debugger, in the forms that it has said it understands.

use std::fmt::Write;

use pinball_format::event::Ending;
use pinball_format::text::escape;

use super::inferior::{Event, Inferior, tid_of};
use super::packet::gdb_signal;
use super::sysroot::Sysroot;
use crate::history::Stop;
use crate::{Error, Thread, Watchpoint};

const SIGINT: u8 = 2;
const SIGTRAP: u8 = 5;

/// Has lldb read the list of libraries again.
const NEW_LIBRARIES: &str = "library:;";

/// A reason at which lldb always stops, with the words that it shows.
fn described(text: &str) -> String {
    format!("reason:exception;description:{};", hex::encode(text))
}

fn name_of(thread: &Thread) -> String {
    escape(thread.name.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// What [`Dialect::thread_entry`] says, for a debugger that reads no XML.
pub fn describe_thread(thread: &Thread) -> String {
    format!("\"{}\", thread {}", name_of(thread), thread.task.thread)
}

/// What the debugger has listed in `qSupported`.
#[derive(Clone, Copy, Default)]
pub struct Dialect {
    pub has_processes: bool,
    pub has_forks: bool,
    pub has_execs: bool,
    pub has_breakpoint_reasons: bool,
    /// Only gdb is told of new libraries by a stop, which lldb would show as a `SIGTRAP`.
    pub is_gdb: bool,
    /// It is a gdb that was built without an XML parser, and knows only the basic registers.
    pub lacks_xml: bool,
}

impl Dialect {
    pub fn of(features: &str) -> Self {
        let has = |name: &str| features.split(';').any(|it| it.starts_with(name));
        let (has_processes, is_gdb) = (has("multiprocess+"), has("qRelocInsn+"));
        Self {
            has_processes,
            has_forks: is_gdb && has_processes && has("fork-events+"),
            has_execs: has("exec-events+"),
            has_breakpoint_reasons: has("swbreak+"),
            is_gdb,
            lacks_xml: is_gdb && !has("xmlRegisters="),
        }
    }

    /// The answer to `qSupported`.
    pub fn features(self, packet_bytes: usize) -> String {
        let mut features = format!(
            "PacketSize={packet_bytes:x};QStartNoAckMode+;ReverseStep+;ReverseContinue+;swbreak+;hwbreak+;\
             vContSupported+;QPassSignals+;QCatchSyscalls+;exec-events+;qXfer:siginfo:write+;ConditionalBreakpoints+"
        );
        for document in ["features", "libraries-svr4", "auxv", "exec-file", "siginfo"] {
            let _ = write!(features, ";qXfer:{document}:read+");
        }
        // A gdb that is offered this list asks for names in no other way, even if it cannot read it.
        features += if self.lacks_xml { "" } else { ";qXfer:threads:read+" };
        features += if self.has_processes { ";multiprocess+" } else { "" };
        features + if self.has_forks { ";fork-events+;vfork-events+" } else { "" }
    }

    pub fn thread_id(self, pid: u32, tid: u32) -> String {
        if self.has_processes { format!("p{pid:x}.{tid:x}") } else { format!("{tid:x}") }
    }

    /// One entry of `qXfer:threads`. Its text is the thread's number in the other commands.
    pub fn thread_entry(self, pid: u32, thread: &Thread) -> String {
        let name = html_escape::encode_double_quoted_attribute(&name_of(thread)).into_owned();
        let name = if name.is_empty() { name } else { format!(r#" name="{name}""#) };
        let (id, number) = (self.thread_id(pid, tid_of(pid, thread)), thread.task.thread);
        format!(r#"<thread id="{id}"{name}>thread {number}</thread>"#)
    }

    /// The stop reply for an inferior's last event.
    pub fn stop(self, inferior: &mut Inferior, sysroot: &Sysroot) -> Result<String, Error> {
        let pid = inferior.pid;
        let process = if self.has_processes { format!(";process:{pid:x}") } else { String::new() };
        let (signal, reason) = match (inferior.event, inferior.history.ending()) {
            (Event::Exited, Some(Ending::Code(code))) => {
                return Ok(format!("W{code:02x}{process}"));
            }
            (Event::Exited, Some(Ending::Signal(number))) => {
                return Ok(format!("X{:02x}{process}", gdb_signal(number)));
            }
            (Event::Exited, _) => self.reason(Stop::End, inferior),
            // gdb stops at signal 0, and names no cause.
            (Event::Sought, _) if self.is_gdb => (0, String::new()),
            (Event::Sought, _) => (SIGTRAP, described("arrived") + NEW_LIBRARIES),
            (Event::WentBack(stop), _) => {
                let text = match stop {
                    Stop::Breakpoint => "went back to a breakpoint".into(),
                    Stop::Watch(address) => format!("went back to a use of {address}"),
                    Stop::Signal(number) => format!("went back to signal {number}"),
                    Stop::Start => "went back to the start".into(),
                    _ => "went back".into(),
                };
                match self.is_gdb {
                    true => self.reason(stop, inferior),
                    false => (SIGTRAP, described(&text) + NEW_LIBRARIES),
                }
            }
            (Event::VforkDone, _) => (SIGTRAP, "vforkdone:;".into()),
            (Event::Executed, _) => {
                let path = inferior
                    .modules
                    .program()
                    .map(|path| sysroot.name_of(path))
                    .unwrap_or_default();
                let path = hex::encode(path.as_os_str().as_encoded_bytes());
                (
                    SIGTRAP,
                    if self.has_execs { format!("exec:{path};") } else { "reason:exec;".into() },
                )
            }
            (Event::Stop(stop), _) => self.reason(stop, inferior),
        };
        let thread = inferior.find_thread(None)?;
        let id = self.thread_id(pid, thread.as_ref().map_or(pid, |it| tid_of(pid, it)));
        Ok(format!("T{:02x}thread:{id};{reason}", gdb_signal(signal)))
    }

    fn reason(self, stop: Stop, inferior: &Inferior) -> (u8, String) {
        let reason = match stop {
            Stop::Signal(number) => return (number, String::new()),
            Stop::Interrupted => return (SIGINT, String::new()),
            Stop::Breakpoint if self.has_breakpoint_reasons => "swbreak:;".into(),
            Stop::Arrived | Stop::Breakpoint => String::new(),
            Stop::Watch(address) => {
                let kind = match inferior
                    .traps
                    .watchpoints
                    .iter()
                    .find(|it| it.range.contains(&address))
                {
                    Some(Watchpoint { reads: true, writes: true, .. }) => "awatch",
                    Some(Watchpoint { reads: true, .. }) => "rwatch",
                    _ => "watch",
                };
                format!("{kind}:{address:x};")
            }
            Stop::SyscallEntry(number) => format!("syscall_entry:{number:x};"),
            Stop::SyscallReturn(number) => format!("syscall_return:{number:x};"),
            Stop::Child(child) => {
                let kind = if child.is_vfork { "vfork" } else { "fork" };
                format!("{kind}:{};", self.thread_id(child.pid, child.pid))
            }
            Stop::Code => "library:;".into(),
            Stop::Start => "replaylog:begin;".into(),
            Stop::End if self.is_gdb => "replaylog:end;".into(),
            Stop::End => {
                described("end of the run; one more continue ends the process") + "replaylog:end;"
            }
        };
        (SIGTRAP, reason)
    }
}
