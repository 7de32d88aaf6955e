//! Parses the debugger's packets into requests. Nothing here has any state.

use std::collections::BTreeSet;

use pinball_guest::GuestAddr;
use pinball_protocol::condition::Condition;

use crate::Watchpoint;
use crate::history::Traps;

/// gdb's numbers for Linux's signals, from 0 up to the first real-time one.
const SIGNALS: [u8; 33] = [
    0, 1, 2, 3, 4, 5, 6, 10, 8, 9, 30, 11, 31, 13, 14, 15, 143, 20, 19, 17, 18, 21, 22, 16, 24, 25,
    26, 27, 28, 23, 32, 12, 77,
];

/// gdb's number for a signal of Linux.
pub fn gdb_signal(number: u8) -> u8 {
    let real_time = if number < 64 { number.wrapping_add(12) } else { 78 };
    SIGNALS.get(usize::from(number)).copied().unwrap_or(real_time)
}

/// The kernel's ids of a process and a thread. `None` stands for any, or for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThreadId {
    pub pid: Option<u32>,
    pub tid: Option<u32>,
}

/// How the debugger wants the program to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume {
    /// The thread that steps, or else the first that is named.
    pub thread: ThreadId,
    pub is_step: bool,
    pub is_backwards: bool,
    /// The debugger expects to hear of no other thread.
    pub is_locked: bool,
}

/// A breakpoint or a watchpoint.
#[derive(Debug, PartialEq, Eq)]
pub enum Trap {
    /// With no condition, it always stops.
    Breakpoint(GuestAddr, Vec<Condition>),
    Watchpoint(Watchpoint),
}

impl Trap {
    /// The protocol allows a packet to come twice, so this adds no second copy.
    pub fn insert_into(self, traps: &mut Traps) {
        self.remove_from(traps);
        match self {
            Self::Breakpoint(address, conditions) => {
                traps.breakpoints.push(address);
                traps.conditions.extend((!conditions.is_empty()).then_some((address, conditions)));
            }
            Self::Watchpoint(watchpoint) => traps.watchpoints.push(watchpoint),
        }
    }

    pub fn remove_from(&self, traps: &mut Traps) {
        match self {
            Self::Breakpoint(address, _) => {
                traps.breakpoints.retain(|it| it != address);
                traps.conditions.remove(address);
            }
            Self::Watchpoint(watchpoint) => traps.watchpoints.retain(|it| it != watchpoint),
        }
    }
}

/// A packet that we understand.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// The debugger's own features.
    Supported(&'a str),
    StopAcknowledging,
    WhyStopped,
    /// Selects the thread for registers and memory.
    SelectThread(ThreadId),
    /// Selects the thread for the packets `s`, `c`, `bs` and `bc`.
    SelectResumed(ThreadId),
    IsAlive(ThreadId),
    DescribeThread(ThreadId),
    CurrentThread,
    ListThreads,
    ReadRegisters,
    ReadRegister(usize),
    WriteRegister(usize, Vec<u8>),
    ReadMemory(GuestAddr, usize),
    WriteMemory(GuestAddr, Vec<u8>),
    Insert(Trap),
    Remove(Trap),
    /// `None` in `thread` means the selected one.
    Resume(Resume),
    PassSignals(BTreeSet<u8>),
    CatchSyscalls(Option<BTreeSet<u64>>),
    /// A part of a document: its name and its annex, the offset and the length.
    ReadDocument((&'a str, &'a str), usize, usize),
    /// lldb's, before a call of a function.
    SaveRegisters,
    /// And after it.
    RestoreRegisters,
    /// lldb wants so many bytes for its expressions.
    Allocate(usize),
    /// A thread, an offset in a module's thread-local storage, and the module's `lm`.
    ThreadLocal(ThreadId, u64, GuestAddr),
    /// `vFile`: the operation, and its arguments.
    File(&'a str, &'a str),
    Monitor(String),
    /// Detaches from, or kills, one process or all.
    Leave(Option<u32>),
    /// A packet whose answer never changes.
    Constant(&'static str),
}

pub fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

fn pair(text: &str) -> Option<(u64, u64)> {
    text.split_once(',').and_then(|(first, second)| number(first).zip(number(second)))
}

fn thread_id(text: &str) -> ThreadId {
    let id = |text| u32::from_str_radix(text, 16).ok().filter(|&id| id != 0);
    match text.strip_prefix('p').map(|ids| ids.split_once('.').unwrap_or((ids, ""))) {
        Some((pid, tid)) => ThreadId { pid: id(pid), tid: id(tid) },
        None => ThreadId { pid: None, tid: id(text) },
    }
}

fn trap(text: &str) -> Option<Trap> {
    let (head, rest) = text.split_once(';').unwrap_or((text, ""));
    let (kind, place) = head.split_once(',')?;
    // Each condition is `X`, its length, a comma and its bytes. One that is garbled may hold.
    let conditions = rest.split('X').skip(1).map(|text| {
        let digits = text.split([',', ';']).nth(1).unwrap_or_default();
        Condition(hex::decode(digits).unwrap_or_default())
    });
    let (start, length) = pair(place).map(|(start, length)| (GuestAddr(start), length))?;
    match kind {
        "0" | "1" => Some(Trap::Breakpoint(start, conditions.collect())),
        "2" | "3" | "4" => Some(Trap::Watchpoint(Watchpoint {
            range: start.span(length),
            reads: kind != "2",
            writes: kind != "3",
        })),
        _ => None,
    }
}

/// Signals arrive as they were recorded, so the one that an action names is ignored.
fn resume(actions: &str) -> Option<Resume> {
    let actions = Vec::from_iter(actions.split(';').map(|action| {
        let (kind, thread) = action.split_once(':').unwrap_or((action, ""));
        (kind.starts_with(['s', 'S']), thread_id(thread))
    }));
    let &(is_step, thread) = actions.iter().find(|(is_step, _)| *is_step).or(actions.first())?;
    Some(Resume { thread, is_step, is_backwards: false, is_locked: is_step && actions.len() == 1 })
}

impl<'a> Request<'a> {
    /// `None` for a packet that is unknown or malformed; an empty answer says so.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        // The data after this is binary. gdb restores what it saved before a call, which needs nothing.
        if let Some(written) = packet.strip_prefix(b"qXfer:siginfo:write::") {
            return Some(Self::Constant(if written.starts_with(b"0:") { "80" } else { "0" }));
        }
        let text = str::from_utf8(packet).ok()?;
        let (letter, rest) = text.split_at_checked(1)?;
        let plain = |is_step, is_backwards| {
            Self::Resume(Resume {
                thread: ThreadId::default(),
                is_step,
                is_backwards,
                is_locked: false,
            })
        };
        Some(match letter {
            "?" => Self::WhyStopped,
            "q" if let Some(id) = rest.strip_prefix("ThreadExtraInfo,") => {
                Self::DescribeThread(thread_id(id))
            }
            "H" if let Some(id) = rest.strip_prefix('c') => Self::SelectResumed(thread_id(id)),
            "H" => Self::SelectThread(thread_id(rest.strip_prefix('g')?)),
            "T" => Self::IsAlive(thread_id(rest)),
            "g" => Self::ReadRegisters,
            "p" => Self::ReadRegister(number(rest)? as usize),
            "P" => {
                let (register, value) = rest.split_once('=')?;
                Self::WriteRegister(number(register)? as usize, hex::decode(value).ok()?)
            }
            "m" => {
                pair(rest).map(|(at, length)| Self::ReadMemory(GuestAddr(at), length as usize))?
            }
            "M" => {
                let (place, bytes) = rest.split_once(':')?;
                Self::WriteMemory(GuestAddr(pair(place)?.0), hex::decode(bytes).ok()?)
            }
            "Z" => Self::Insert(trap(rest)?),
            "z" => Self::Remove(trap(rest)?),
            "_" if let Some(rest) = rest.strip_prefix('M') => {
                Self::Allocate(number(rest.split(',').next()?)? as usize)
            }
            "_" if rest.starts_with('m') => Self::Constant("OK"),
            "c" | "C" => plain(false, false),
            "s" | "S" => plain(true, false),
            "b" if matches!(rest, "c" | "s") => plain(rest == "s", true),
            "D" | "k" => Self::Leave(rest.strip_prefix(';').and_then(number).map(|pid| pid as u32)),
            _ => return Self::parse_named(text),
        })
    }

    fn parse_named(text: &'a str) -> Option<Self> {
        let (name, rest) = text.split_once([':', ';', ',']).unwrap_or((text, ""));
        let numbers = || rest.split(';').filter_map(number);
        Some(match name {
            "qSupported" => Self::Supported(rest),
            "QStartNoAckMode" => Self::StopAcknowledging,
            "QSaveRegisterState" => Self::SaveRegisters,
            "QRestoreRegisterState" => Self::RestoreRegisters,
            "qC" => Self::CurrentThread,
            "qfThreadInfo" => Self::ListThreads,
            "qsThreadInfo" => Self::Constant("l"),
            "qAttached" => Self::Constant("1"),
            "qSymbol" => Self::Constant("OK"),
            "vCont?" => Self::Constant("vCont;c;C;s;S"),
            "vCont" => Self::Resume(resume(rest)?),
            "vKill" => Self::Leave(number(rest).map(|pid| pid as u32)),
            "vFile" => rest.split_once(':').map(|(operation, rest)| Self::File(operation, rest))?,
            "qRcmd" => Self::Monitor(String::from_utf8_lossy(&hex::decode(rest).ok()?).into()),
            "QPassSignals" => {
                let passed = BTreeSet::from_iter(numbers());
                Self::PassSignals(
                    (1..=64).filter(|&it| passed.contains(&gdb_signal(it).into())).collect(),
                )
            }
            "QCatchSyscalls" => {
                Self::CatchSyscalls((rest != "0").then(|| numbers().skip(1).collect()))
            }
            "qGetTLSAddr" => {
                let (thread, (offset, module)) =
                    rest.split_once(',').and_then(|(id, rest)| Some((id, pair(rest)?)))?;
                Self::ThreadLocal(thread_id(thread), offset, GuestAddr(module))
            }
            "qXfer" => {
                let (document, rest) = rest.split_once(":read:")?;
                let (annex, (offset, length)) =
                    rest.rsplit_once(':').and_then(|(annex, rest)| Some((annex, pair(rest)?)))?;
                Self::ReadDocument((document, annex), offset as usize, length as usize)
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resume_names_the_thread_that_steps() {
        let parsed = |text: &'static str| match Request::parse(text.as_bytes()) {
            Some(Request::Resume(it)) => (it.thread.pid, it.thread.tid, it.is_step, it.is_locked),
            other => panic!("{other:?}"),
        };
        assert_eq!(parsed("vCont;s:p1f.20;c:p1f.-1"), (Some(31), Some(32), true, false));
        assert_eq!(parsed("vCont;S0a:20"), (None, Some(32), true, true));
        assert_eq!(parsed("vCont;C0b:p1f.20;c"), (Some(31), Some(32), false, false));
        assert_eq!(parsed("vCont;s"), (None, None, true, true));
    }

    #[test]
    fn a_malformed_packet_is_unknown() {
        for packet in [&b""[..], b"m12", b"Z9,1,1", b"P1=x", b"\xff", "é".as_bytes(), b"qXfer:auxv"]
        {
            assert_eq!(Request::parse(packet), None);
        }
    }
}
