//! The injector: a child of the supervisor that stops a process, puts the image into it, and lets it
//! go. It is a process of its own so that it finishes, or undoes, that work if `record` is killed.

use std::fs::File;
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{ControlMessage, MsgFlags, recv, send, sendmsg};
use pinball_engine::layout::PAGE;
use pinball_format::wire;
use pinball_guest::GuestRange;
use pinball_link::places::{BLOCK, SIGNAL_STACK, STACKS};
use pinball_link::{Attachment, Contents, Descriptors, Handoff, Message, Region};

use super::injection::Injection;
use super::mappings::{Mappings, find_file};
use super::obstacle::Obstacle;
use super::process::Process;
use super::stubs::Vdso;
use super::tracee::{Tracee, copy_descriptor};
use crate::Options;
use crate::launch::{destination, handoff};

/// How long a thread may take to be caught outside the vDSO.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often we look whether a stopped process has been continued.
const LOOK_MS: u8 = 10;

pub struct Injector<'a> {
    pub process: Process,
    pub options: &'a Options,
    /// What the process gets: its socket to the supervisor, the control file and the detach pipe.
    pub descriptors: [OwnedFd; 3],
}

impl Injector<'_> {
    /// Tells the supervisor if it fails.
    pub fn run(&self) {
        if let Err(obstacle) = self.attach() {
            let obstacle = match obstacle {
                Obstacle::Forbidden => self.process.why_forbidden(),
                other => other,
            };
            let _ = self.tell(&Message::Failed(&obstacle.to_string()));
        }
    }

    fn tell(&self, message: &Message) -> nix::Result<usize> {
        let mut bytes = Vec::new();
        wire::encode(message, &mut bytes);
        send(self.descriptors[0].as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL)
    }

    fn survey(&self) -> Result<Mappings, Obstacle> {
        if self.process.is_recorded() {
            return Err(Obstacle::Recorded);
        }
        self.process.check()?;
        Mappings::read(self.process)
    }

    fn attach(&self) -> Result<(), Obstacle> {
        // Most refusals need not even stop the process.
        self.process.check_identity()?;
        let first_look = self.survey()?;
        first_look.layout()?;
        let open = || File::options().read(true).write(true).open(self.process.path("mem"));
        let memory = open()?;
        let mut tracees = self.stop_all(&Vdso::read(&memory, first_look.vdso()?)?, &memory)?;

        let (mappings, memory) = (self.survey()?, open()?);
        let (vdso, layout) = (Vdso::read(&memory, mappings.vdso()?)?, mappings.layout()?);
        let describe = |tracee: &mut Tracee| tracee.describe(&memory);
        let threads = tracees.iter_mut().map(describe).collect::<Result<Vec<_>, _>>()?;
        let regions = mappings.into_regions()?;
        let leader = (&tracees[0], threads[0].mask);
        let mut injection = Injection::begin(leader, vdso.syscall, &memory, layout)?;
        let entry = injection.load(threads.len())?;
        let handoff = self.handoff()?;
        let (channel, ours) = injection.connect()?;
        self.descriptors.iter().try_for_each(|fd| hand_over(&ours, Some(fd.as_raw_fd())))?;
        // SAFETY: it only reads the auxiliary vector.
        let (capabilities, stubs) =
            (unsafe { libc::getauxval(libc::AT_HWCAP2) }, vdso.stubs.clone());
        let attachment =
            Attachment { handoff, channel, low: layout.low, capabilities, stubs, regions, threads };
        let mut encoded = Vec::new();
        wire::encode(&attachment, &mut encoded);
        injection.store(&encoded)?;
        vdso.add_stubs(&memory)?;
        self.await_pinball()?;

        injection.keep();
        for (index, tracee) in (0..).zip(&tracees) {
            let top = layout.high + STACKS.start + (index + 1) * BLOCK - PAGE - SIGNAL_STACK;
            tracee.set_mask(!0)?;
            tracee.send_to(entry, top, [layout.high, encoded.len() as u64, index])?;
        }
        drop(tracees);
        self.hand_over_programs(&ours, &attachment.regions);
        Ok(())
    }

    /// Stops every thread outside `vdso`. The main one comes first.
    fn stop_all(&self, vdso: &Vdso, memory: &File) -> Result<Vec<Tracee>, Obstacle> {
        let stop = |mut tracee: Tracee| {
            tracee.await_stop()?;
            tracee.continue_transfer(self.process.0, vdso, memory).map(|()| tracee)
        };
        let mut tracees = vec![stop(Tracee::seize(self.process.0)?)?];
        // A thread that runs can make another, so it ends with a pass in which none has run.
        let mut has_run = true;
        while std::mem::take(&mut has_run) {
            let mut tids = self.process.threads()?;
            tids.retain(|&tid| tracees.iter().all(|tracee| tracee.tid != tid));
            let seized: Vec<_> = tids.into_iter().map(|tid| (tid, Tracee::seize(tid))).collect();
            for (tid, tracee) in seized {
                has_run = true;
                match tracee.and_then(stop) {
                    Ok(tracee) => tracees.push(tracee),
                    Err(Obstacle::Gone) => {}
                    Err(_) if Process(tid).has_ended() => {}
                    Err(obstacle) => return Err(obstacle),
                }
            }
            if !has_run {
                self.await_continuation(&mut tracees)?;
                has_run = self.leave_vdso(&mut tracees, &vdso.stubs.vdso.raw())?;
            }
        }
        // One that had to run on may have come to a transfer since.
        tracees.iter_mut().try_for_each(|it| it.continue_transfer(self.process.0, vdso, memory))?;
        Ok(tracees)
    }

    /// Holds a stopped process until someone continues it, so the recording starts just there.
    fn await_continuation(&self, tracees: &mut [Tracee]) -> Result<(), Obstacle> {
        if !tracees.iter().any(|tracee| tracee.is_in_stopped_process) {
            return Ok(());
        }
        self.tell(&Message::Stopped)?;
        while !self.process.status()?.is_pending(libc::SIGCONT) {
            let mut detach_pipe = [PollFd::new(self.descriptors[2].as_fd(), PollFlags::POLLIN)];
            if self.process.has_ended() {
                return Err(Obstacle::Gone);
            } else if poll(&mut detach_pipe, LOOK_MS)? != 0 {
                return Err(Obstacle::Stopped);
            }
        }
        tracees.iter_mut().for_each(|tracee| tracee.is_in_stopped_process = false);
        Ok(())
    }

    /// Returns whether any thread had to run.
    fn leave_vdso(&self, tracees: &mut Vec<Tracee>, vdso: &Range<u64>) -> Result<bool, Obstacle> {
        let (start, mut has_run) = (Instant::now(), false);
        while let Some(at) = tracees.iter().position(|it| vdso.contains(&it.registers.rip)) {
            has_run = true;
            match tracees[at].run_briefly() {
                Err(Obstacle::Gone) if at != 0 => drop(tracees.remove(at)),
                Ok(()) if start.elapsed() > PATIENCE => {
                    return Err(Obstacle::Unstoppable(tracees[at].tid.as_raw()));
                }
                other => other?,
            }
        }
        Ok(has_run)
    }

    fn handoff(&self) -> Result<Handoff, Obstacle> {
        let streams = [1, 2].map(|fd| copy_descriptor(self.process.0, fd).ok());
        let is_open = streams.each_ref().map(Option::is_some);
        let destinations = streams.map(|stream| destination(stream?));
        let mut handoff = handoff(Descriptors::NONE, destinations, self.options)?;
        handoff.standard.retain(|&(fd, _)| is_open[fd as usize - 1]);
        Ok(handoff)
    }

    /// No pinball is replaced for a process that is refused, and none is recorded without its pinball.
    fn await_pinball(&self) -> Result<(), Obstacle> {
        self.tell(&Message::Recordable)?;
        match recv(self.descriptors[0].as_raw_fd(), &mut [0], MsgFlags::empty())? {
            1 => Ok(()),
            _ => Err(Obstacle::Gone),
        }
    }

    /// The image treats a program whose file does not come as any other file.
    fn hand_over_programs(&self, channel: &OwnedFd, regions: &[Region]) {
        let mut programs = regions.iter().filter(|region| region.contents == Contents::Program);
        let _ = programs.try_for_each(|region| {
            let file = find_file(self.process, region).and_then(|(path, _)| File::open(path).ok());
            hand_over(channel, file.as_ref().map(File::as_raw_fd))
        });
    }
}

fn hand_over(channel: &OwnedFd, fd: Option<i32>) -> nix::Result<()> {
    let rights = fd.is_some().then_some(ControlMessage::ScmRights(fd.as_slice()));
    let (byte, flags) = ([IoSlice::new(&[0])], MsgFlags::MSG_NOSIGNAL);
    sendmsg::<()>(channel.as_raw_fd(), &byte, rights.as_slice(), flags, None).map(drop)
}
