//! `ptrace`, on the tracer's side. Both ends must be recorded, since the kernel takes no part.

use alloc::format;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general::{self, SIGCHLD, SIGKILL};
use linux_raw_sys::ptrace as k;
use pinball_engine::sys::Errno;
use pinball_guest::GuestAddr;

use crate::host::ids::Id;
use crate::host::outcome::Outcome;
use crate::host::{doorbell, files, futex, procfs, signals};
use crate::memory::buffers::Vector;
use crate::process::clone::Request;
use crate::remote::exchange::{Exchange, Question};
use crate::remote::peer::{Peer, ask_tracee};
use crate::remote::tracee;
use crate::state::links::{Link, Links, Party, State, wish};
use crate::state::{Task, Tracee};
use crate::syscalls::reply::{Failure, Reply, deny};
use crate::syscalls::row::Call;

/// No set of registers is larger.
const LARGEST_SET: u64 = 16 << 10;
const LONGEST_WAIT_MS: u32 = 1000;
const NOT_RECORDED: &str = "only recorded processes in one namespace can trace each other";

pub fn ptrace(task: &mut Task, call: &Call) -> Reply {
    let [request, tid, address, data, ..] = call.arguments;
    let (request, tid) = (u32::try_from(request).map_err(|_| Errno::EIO)?, tid as u32);
    if task.space.guest.map.is_adopted {
        return deny("ptrace", Errno::EPERM, NOT_RECORDED);
    }
    match request {
        k::PTRACE_TRACEME => return trace_me(task),
        k::PTRACE_ATTACH => return attach(task, tid, None),
        k::PTRACE_SEIZE if address == 0 => {
            return attach(task, tid, Some(options(data).map_err(|_| Errno::EIO)?));
        }
        k::PTRACE_SEIZE => return Err(Errno::EIO.into()),
        _ => {}
    }
    let mut own = Exchange::links(&task.space)
        .into_iter()
        .flat_map(|it| it.of_tracer(task.thread.id.process));
    let link = own.find(|link| link.tracee.get().tid == tid).ok_or(Errno::ESRCH)?;
    match request {
        k::PTRACE_KILL => signals::send(link.tracee.get().pid, SIGKILL),
        k::PTRACE_INTERRUPT if link.is_seized.load(Relaxed) => link.wish(wish::INTERRUPT),
        k::PTRACE_INTERRUPT => return Err(Errno::EIO.into()),
        _ if !link.is_stopped() => return Err(Errno::ESRCH.into()),
        k::PTRACE_SETOPTIONS | k::PTRACE_OLDSETOPTIONS => {
            link.options.store(options(data)?, Relaxed)
        }
        _ => return pass_on(task, link, request, [address, data]),
    }
    Ok(Outcome::ZERO)
}

fn options(data: u64) -> Result<u32, Errno> {
    let known = k::PTRACE_O_MASK & !k::PTRACE_O_SUSPEND_SECCOMP;
    u32::try_from(data).ok().filter(|it| it & !known == 0).ok_or(Errno::EINVAL)
}

/// Has a stopped thread carry out a request, and moves the bytes that go with that.
fn pass_on(task: &mut Task, link: &Link, request: u32, [address, data]: [u64; 2]) -> Reply {
    let is_set = matches!(request, k::PTRACE_GETREGSET | k::PTRACE_SETREGSET);
    let buffer = match is_set {
        true => task.guest().get(GuestAddr(data))?,
        false if request == k::PTRACE_GET_SYSCALL_INFO => {
            Vector { start: GuestAddr(data), length: address }
        }
        false => Vector { start: GuestAddr(data), length: LARGEST_SET },
    };
    let given = match request {
        k::PTRACE_SETREGS => 216,
        k::PTRACE_SETFPREGS => 512,
        k::PTRACE_SETSIGINFO => size_of::<general::siginfo_t>(),
        k::PTRACE_SETSIGMASK => 8,
        k::PTRACE_SETREGSET => buffer.length.min(LARGEST_SET) as usize,
        _ => 0,
    };
    let mut bytes = alloc::vec![0; given];
    task.guest().read(buffer.start, &mut bytes)?;
    let answer = match ask_tracee(task, link, Question::Trace { request, address, data }, &bytes) {
        Err(tracee::UNSUPPORTED) if request == k::PTRACE_POKEUSR => {
            return deny(
                "a hardware breakpoint or watchpoint",
                Errno::ENOSPC,
                "a debugger can use software ones",
            );
        }
        Err(tracee::UNSUPPORTED) => {
            return deny(&format!("ptrace request {request:#x}"), Errno::EIO, "it is not emulated");
        }
        other => other?,
    };
    let shown = &answer[..answer.len().min(buffer.length as usize)];
    task.guest().write(buffer.start, shown)?;
    if request == k::PTRACE_GETREGSET {
        task.guest().put(GuestAddr(data + 8), &shown.len())?;
    }
    Ok(Outcome::of(if request == k::PTRACE_GET_SYSCALL_INFO { answer.len() as u64 } else { 0 }))
}

fn open_links(task: &Task) -> Result<&'static Links, Failure> {
    let Ok(exchange) = Exchange::open(&task.space) else {
        return deny("ptrace", Errno::EPERM, "it needs a hard limit of 10 MB on the size of files");
    };
    task.space.guest.log.control.has_tracing.store(true, Release);
    Ok(&exchange.links)
}

fn trace_me(task: &mut Task) -> Reply {
    let Some(parent) = task.space.process.parent.filter(|parent| parent.pid == Id::Parent.get())
    else {
        return deny("PTRACE_TRACEME", Errno::EPERM, NOT_RECORDED);
    };
    if task.thread.tracee.is_some() {
        return Err(Errno::EPERM.into());
    }
    // The children of a thread that has exited belong to another.
    let tracer =
        if procfs::has_ended(parent.tid) { Party { tid: parent.pid, ..parent } } else { parent };
    let is_recorded = Peer::find(task, tracer.tid).map_or(true, |found| found.is_some());
    if !is_recorded {
        return deny("PTRACE_TRACEME", Errno::EPERM, NOT_RECORDED);
    }
    let link = open_links(task)?.claim(tracer, 0, false)?;
    link.tracee.set(task.party());
    link.set_state(State::Running);
    task.thread.tracee = Some(Tracee::new(link));
    task.space.process.set_traced(true);
    // It may be waiting in the kernel already, which knows of no stop.
    doorbell::ring(tracer.pid, Some(tracer.tid));
    Ok(Outcome::ZERO)
}

/// `PTRACE_SEIZE` comes with options.
fn attach(task: &mut Task, tid: u32, options: Option<u32>) -> Reply {
    if procfs::state_of(tid) == Some(b'Z') {
        return Err(Errno::EPERM.into());
    }
    let namespaces = [procfs::status_of("self", "ns/pid"), procfs::status_of(tid, "ns/pid")];
    let [own, other] = namespaces.map(|status| status.ok().map(|it| files::identity(&it)));
    let Some(peer) = Peer::find(task, tid)?.filter(|_| own == other) else {
        return deny("ptrace", Errno::EPERM, NOT_RECORDED);
    };
    let links = open_links(task)?;
    if peer.pid == Id::Process.get() || links.of_thread(tid).is_some() {
        return Err(Errno::EPERM.into());
    }
    let link = links.claim(task.party(), options.unwrap_or(0), options.is_some())?;
    link.tracee.set(Party { number: peer.card.number as u32, pid: peer.pid, tid });
    link.set_state(State::Attaching);
    let is_stopped = procfs::state_of(tid) == Some(b'T');
    link.wish(match options {
        None => wish::STOP_SIGNAL,
        Some(_) if is_stopped => general::SIGSTOP,
        Some(_) => 0,
    });
    if is_stopped {
        // It must run to take part. Its tracer finds it stopped all the same.
        signals::continue_unseen(peer.pid);
        let has_stopped = || link.is_stopped() || procfs::has_ended(tid);
        (0..LONGEST_WAIT_MS).take_while(|_| !has_stopped()).for_each(|_| futex::sleep(1));
    }
    Ok(Outcome::ZERO)
}

/// The event that a traced thread reports for a new child.
fn event_for(request: &Request) -> u32 {
    match request.flags as u32 & general::CSIGNAL {
        _ if request.has(general::CLONE_VFORK) => k::PTRACE_EVENT_VFORK,
        SIGCHLD => k::PTRACE_EVENT_FORK,
        _ => k::PTRACE_EVENT_CLONE,
    }
}

/// A link for the child that this thread is about to make, if its tracer follows that.
pub fn link_for_child(task: &Task, request: &Request) -> Result<Option<&'static Link>, Errno> {
    let is_followed = |link: &&Link| {
        request.has(general::CLONE_PTRACE)
            || !request.has(general::CLONE_UNTRACED) && link.has_option(1 << event_for(request))
    };
    let Some((own, links)) =
        tracee::link_of(task).filter(is_followed).zip(Exchange::links(&task.space))
    else {
        return Ok(None);
    };
    links.claim(own.tracer.get(), own.options.load(Relaxed), own.is_seized.load(Relaxed)).map(Some)
}

/// In the parent: completes that link. `child` is `None` if there is none after all.
pub fn note_child(task: &mut Task, request: &Request, child: Option<u32>) {
    let (Some(link), Some(own)) = (request.link, &mut task.thread.tracee) else { return };
    let Some(tid) = child else { return link.set_state(State::Free) };
    let parent = own.link.tracee.get();
    let is_thread = request.has(general::CLONE_THREAD);
    link.tracee.set(if is_thread {
        Party { tid, ..parent }
    } else {
        Party { number: u32::MAX, pid: tid, tid }
    });
    link.wishes.store(
        if link.is_seized.load(Relaxed) { wish::INTERRUPT } else { wish::STOP_SIGNAL },
        Relaxed,
    );
    link.set_state(State::Running);
    own.birth = Some((event_for(request), tid));
}
