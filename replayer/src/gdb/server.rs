//! Answers one debugger's packets. It owns the processes that are being debugged, and knows which
//! of them, and which thread, the debugger has selected.

use std::collections::{BTreeMap, HashSet};
use std::io::{Read, Write};
use std::sync::Arc;

use pinball_engine::memory::EXECUTE;
use pinball_guest::registers::FS_BASE;
use pinball_guest::{Count, GuestAddr};

use super::connection::{Connection, PACKET_BYTES};
use super::host_io::HostIo;
use super::inferior::{Event, Inferior, tid_of};
use super::monitor;
use super::packet::{Request, Resume, ThreadId};
use super::registers::RegisterFile;
use super::report::{Dialect, describe_thread};
use super::sysroot::Sysroot;
use crate::history::{History, Stop, Traps};
use crate::{Client, Error, Mapping, Point, ReadError, Recording};

const OK: &str = "OK";
const FAILED: &str = "E01";
/// `EROFS`: the run has happened.
const READ_ONLY: &str = "E1e";

/// A process of a pinball, ready for a debugger.
pub struct Server {
    recording: Arc<Recording>,
    checkpoint_memory: u64,
    pub(super) sysroot: Sysroot,
    /// The selected process, and the others that the debugger has not left.
    pub(super) inferior: Inferior,
    others: Vec<Inferior>,
    /// By id: the children that the debugger has been told of. Each takes a replay to open, so that
    /// waits until the debugger follows it.
    children: BTreeMap<u32, (u32, Traps)>,
    /// The ids that `Hg` and `Hc` have given.
    selected: ThreadId,
    resumed: ThreadId,
    /// The thread that was selected for the last read of memory since the last move.
    examined: ThreadId,
    dialect: Dialect,
    files: HostIo,
    /// The pages whose absence the user has been told of since the last move.
    reported: HashSet<GuestAddr>,
}

impl Server {
    /// Stands at `start`, or else at the start of the last program that the process executes.
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        start: Option<&Point>,
        checkpoint_memory: u64,
        client: &mut dyn Client,
    ) -> Result<Self, Error> {
        let start =
            start.map(|point| History::locate(recording, process, point, client)).transpose()?;
        let mut sysroot = Sysroot::create()?;
        let inferior =
            Inferior::open(recording, process, start, checkpoint_memory, &mut sysroot, client)?;
        let (others, children, selected, resumed, examined, dialect, files, reported) =
            Default::default();
        let recording = Arc::clone(recording);
        Ok(Self {
            recording,
            checkpoint_memory,
            sysroot,
            inferior,
            others,
            children,
            selected,
            resumed,
            examined,
            dialect,
            files,
            reported,
        })
    }

    /// Answers one debugger until it leaves.
    pub fn serve(
        &mut self,
        input: impl Read + Send + 'static,
        output: impl Write + 'static,
    ) -> Result<(), Error> {
        let mut connection = Connection::new(input, output);
        while let Some(packet) = connection.receive() {
            match Request::parse(&packet) {
                None => connection.send(b""),
                Some(Request::Leave(pid)) => {
                    connection.send(OK.as_bytes());
                    if !self.leave(pid)? {
                        break;
                    }
                }
                Some(request) => {
                    let answer = self.answer(request, &mut connection)?;
                    connection.send(&answer);
                }
            }
        }
        Ok(())
    }

    /// Forgets a process, or all. Returns whether any is left.
    fn leave(&mut self, pid: Option<u32>) -> Result<bool, Error> {
        let Some(pid) = pid else { return Ok(false) };
        if pid == self.inferior.pid {
            let other = self.others.first().map(|it| it.pid);
            let Some(next) = other.or(self.children.keys().next().copied()) else {
                return Ok(false);
            };
            self.focus(Some(next))?;
        }
        self.children.remove(&pid);
        self.others.retain(|it| it.pid != pid);
        self.selected = ThreadId::default();
        Ok(true)
    }

    /// Makes the process with this id the `inferior`.
    fn focus(&mut self, pid: Option<u32>) -> Result<(), Error> {
        let Some(pid) = pid.filter(|&pid| pid != self.inferior.pid) else { return Ok(()) };
        if let Some((process, traps)) = self.children.remove(&pid) {
            let (start, memory) = (Some(Count::ZERO.into()), self.checkpoint_memory);
            let child = Inferior::open(
                &self.recording,
                process,
                start,
                memory,
                &mut self.sysroot,
                &mut (),
            )?;
            self.others.push(child.known_as(pid, traps));
        }
        if let Some(other) = self.others.iter_mut().find(|it| it.pid == pid) {
            std::mem::swap(other, &mut self.inferior);
        }
        Ok(())
    }

    /// Answers what needs no process to be opened.
    fn answer(&mut self, request: Request, connection: &mut Connection) -> Result<Vec<u8>, Error> {
        let unopened = self.selected.pid.and_then(|pid| self.children.get_mut(&pid));
        match (request, unopened) {
            (Request::Constant(answer), _) => return Ok(answer.into()),
            (Request::Supported(features), _) => {
                self.dialect = Dialect::of(features);
                self.inferior.traps.children = self.dialect.has_forks;
                return Ok(self.dialect.features(PACKET_BYTES).into());
            }
            (Request::StopAcknowledging, _) => connection.acknowledges = false,
            (Request::SelectThread(id), _) => self.selected = id,
            (Request::SelectResumed(id), _) => self.resumed = id,
            (Request::Remove(trap), Some((_, traps))) => trap.remove_from(traps),
            (Request::IsAlive(id), _) => {
                let is_alive = self.thread_ids()?.iter().any(|&(pid, tid)| {
                    id.pid.is_none_or(|it| it == pid) && id.tid.is_none_or(|it| it == tid)
                });
                return Ok(if is_alive { OK } else { FAILED }.into());
            }
            (Request::ListThreads, _) => {
                let ids = self
                    .thread_ids()?
                    .into_iter()
                    .map(|(pid, tid)| self.dialect.thread_id(pid, tid));
                return Ok(format!("m{}", Vec::from_iter(ids).join(",")).into());
            }
            (Request::ReadDocument(("threads", _), offset, length), _) => {
                return Ok(part(self.thread_list()?.as_bytes(), offset, length));
            }
            (Request::Resume(resume), _) => return self.resume(resume, connection).map(Vec::from),
            (request, _) => {
                self.focus(self.selected.pid)?;
                return self.answer_for_process(request, connection);
            }
        }
        Ok(OK.into())
    }

    fn answer_for_process(
        &mut self,
        request: Request,
        connection: &mut Connection,
    ) -> Result<Vec<u8>, Error> {
        let inferior = &mut self.inferior;
        let done = |is_done| if is_done { OK } else { READ_ONLY }.into();
        let answer: String = match request {
            Request::WhyStopped => self.report_stop()?,
            Request::DescribeThread(id) => {
                let thread = inferior.find_thread(id.tid)?;
                thread.map_or(FAILED.into(), |it| hex::encode(describe_thread(&it)))
            }
            Request::CurrentThread => {
                let tid = inferior
                    .find_thread(None)?
                    .as_ref()
                    .map_or(inferior.pid, |it| tid_of(inferior.pid, it));
                format!("QC{}", self.dialect.thread_id(inferior.pid, tid))
            }
            Request::ReadRegisters => {
                let (file, is_live) = self.registers()?;
                let length =
                    if self.dialect.lacks_xml { file.basic_length } else { file.bytes.len() };
                spell(&file.bytes[..length], is_live)
            }
            Request::ReadRegister(number) => {
                let (file, is_live) = self.registers()?;
                let place = file.registers.get(number);
                place.map_or(FAILED.into(), |(_, place)| spell(&file.bytes[place.clone()], is_live))
            }
            Request::WriteRegister(number, bytes) => {
                let Some(thread) = inferior.find_thread(self.selected.tid)? else {
                    return Ok(FAILED.into());
                };
                let file = inferior.registers(&thread)?;
                let Some((name, place)) = file.registers.get(number) else {
                    return Ok(FAILED.into());
                };
                done(
                    file.bytes[place.clone()] == bytes
                        || inferior.write_register(thread.task, name, &bytes)?,
                )
            }
            Request::ReadMemory(address, length) => self.read_memory(address, length)?,
            Request::WriteMemory(address, bytes) => done(inferior.write_memory(address, &bytes)?),
            Request::SaveRegisters => {
                inferior.expect_call();
                "1".into()
            }
            Request::RestoreRegisters => inferior.undo_call().map(|()| OK.into())?,
            Request::Allocate(length) => {
                inferior.allocate(length).map_or(FAILED.into(), |at| format!("{at:x}"))
            }
            Request::ThreadLocal(id, offset, module) => {
                let pointer = inferior.find_thread(id.tid)?.map_or(0, |it| it.registers.0[FS_BASE]);
                let block = inferior.thread_local(module, GuestAddr(pointer));
                block.map_or(FAILED.into(), |block| format!("{:x}", block.wrapping_add(offset)))
            }
            Request::ReadDocument(name, offset, length) => {
                return Ok(self.document(name)?.map_or(Vec::new(), |it| part(&it, offset, length)));
            }
            Request::File(operation, arguments) => {
                return self.files.answer((operation, arguments), inferior, &self.sysroot);
            }
            other => {
                match other {
                    Request::Insert(trap) => trap.insert_into(&mut inferior.traps),
                    Request::Remove(trap) => trap.remove_from(&mut inferior.traps),
                    Request::PassSignals(signals) => inferior.traps.passed_signals = signals,
                    Request::CatchSyscalls(numbers) => inferior.traps.syscalls = numbers,
                    Request::Monitor(command) => {
                        let text = monitor::run(&command, inferior, &mut self.sysroot, connection)?;
                        connection.print(text.as_bytes());
                        self.reported.clear();
                    }
                    _ => {}
                }
                OK.into()
            }
        };
        Ok(answer.into())
    }

    fn resume(&mut self, mut resume: Resume, connection: &mut Connection) -> Result<String, Error> {
        if resume.thread == ThreadId::default() {
            // A gdb that names one thread here steps it over a breakpoint, and wants no other to stop.
            resume.is_locked |= self.resumed.tid.is_some();
            // gdb names none for a reverse step. It means its current thread, for which alone it reads memory.
            resume.thread = if self.resumed.tid.is_some() { self.resumed } else { self.examined };
        }
        self.focus(resume.thread.pid)?;
        let inferior = &mut self.inferior;
        let thread =
            inferior.find_thread(resume.thread.tid)?.map_or(inferior.thread, |it| it.task.thread);
        inferior.resume((resume, thread), self.dialect.is_gdb, &mut self.sysroot, connection)?;
        if let Event::Stop(Stop::Child(child)) = inferior.event {
            self.children.insert(child.pid, (child.process, inferior.traps.clone()));
        }
        (self.selected, self.examined) = Default::default();
        self.reported.clear();
        self.report_stop()
    }

    fn report_stop(&mut self) -> Result<String, Error> {
        if self.dialect.lacks_xml {
            self.inferior.link_loaded_names(&mut self.sysroot);
        }
        self.dialect.stop(&mut self.inferior, &self.sysroot)
    }

    /// The selected thread's registers, and whether it is alive. After a seek it may not be.
    fn registers(&mut self) -> Result<(RegisterFile, bool), Error> {
        let selected = self.inferior.find_thread(self.selected.tid)?;
        let file = match selected {
            Some(thread) => Some(thread),
            None => self.inferior.find_thread(None)?,
        };
        let file = file.map(|thread| self.inferior.registers(&thread)).transpose()?;
        Ok((file.unwrap_or_default(), selected.is_some()))
    }

    fn read_memory(&mut self, address: GuestAddr, length: usize) -> Result<String, Error> {
        self.examined = self.selected;
        let mut bytes = vec![0; length.min(PACKET_BYTES / 2)];
        if let Some(allocated) = self.inferior.allocated(address, bytes.len()) {
            return Ok(hex::encode(allocated));
        }
        match self.inferior.session().read_known(address, &mut bytes)? {
            (0, Some(why)) => {
                // gdb reads one byte of code wherever it plans a breakpoint of its own.
                let is_code = |it: &Mapping| {
                    it.protection & EXECUTE != 0 && it.range.addresses().contains(&address)
                };
                if length == 1 && self.inferior.session().mappings()?.iter().any(is_code) {
                    return Ok(FAILED.into());
                }
                // The protocol has no room for a reason here, and gdb shows our stderr.
                if !matches!(why, ReadError::Unmapped(_))
                    && self.reported.insert(address.page_start())
                {
                    let _ = writeln!(std::io::stderr(), "pinball: {why}");
                }
                Ok(FAILED.into())
            }
            (length, _) => Ok(hex::encode(&bytes[..length])),
        }
    }

    fn document(&mut self, (name, annex): (&str, &str)) -> Result<Option<Vec<u8>>, Error> {
        let modules = &self.inferior.modules;
        Ok(match name {
            "features" => Some(self.registers()?.0.description(annex).into()),
            "libraries-svr4" => Some(modules.list(&self.sysroot, self.dialect.is_gdb).into()),
            "auxv" => Some(modules.auxv.clone()),
            "exec-file" => modules
                .program()
                .map(|path| self.sysroot.name_of(path).into_os_string().into_encoded_bytes()),
            "siginfo" => Some(self.inferior.signal_information()?),
            _ => None,
        })
    }

    /// The ids of the process and of the thread, for each thread that the debugger can see.
    fn thread_ids(&mut self) -> Result<Vec<(u32, u32)>, Error> {
        let mut ids = Vec::from_iter(self.children.keys().map(|&pid| (pid, pid)));
        for inferior in
            self.others.iter_mut().chain([&mut self.inferior]).filter(|it| !it.has_exited())
        {
            ids.extend(
                inferior
                    .threads()?
                    .iter()
                    .map(|thread| (inferior.pid, tid_of(inferior.pid, thread))),
            );
        }
        Ok(ids)
    }

    fn thread_list(&mut self) -> Result<String, Error> {
        let mut list = String::from("<threads>");
        for inferior in
            [&mut self.inferior].into_iter().chain(&mut self.others).filter(|it| !it.has_exited())
        {
            list.extend(
                inferior.threads()?.iter().map(|it| self.dialect.thread_entry(inferior.pid, it)),
            );
        }
        let children = self.children.keys().map(|&pid| self.dialect.thread_id(pid, pid));
        list.extend(children.map(|id| format!(r#"<thread id="{id}"/>"#)));
        Ok(list + "</threads>")
    }
}

/// Bytes in hexadecimal, or else the protocol's sign that they are not available.
fn spell(bytes: &[u8], are_known: bool) -> String {
    if are_known { hex::encode(bytes) } else { "xx".repeat(bytes.len()) }
}

/// The answer to `qXfer`: a part of a document, after a letter that says whether more follows.
fn part(document: &[u8], offset: usize, length: usize) -> Vec<u8> {
    let rest = document.get(offset..).unwrap_or_default();
    let length = length.min(rest.len()).min(PACKET_BYTES / 2 - 16);
    [if length < rest.len() { b"m" } else { b"l" }, &rest[..length]].concat()
}
