//! Answers the caller's requests, each with exactly one final reply.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{CLONE_PARENT, SIGCHLD};
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{Registers, Task};
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use pinball_protocol::{
    CHANNEL, Goal, Halt, MOST_BYTES_AT_ONCE, Observation, Reason, Reply, Request, Thread,
    pack_count,
};
use pinball_runtime::convert::name_vectors;

use crate::channel::fail;
use crate::replay::Replay;
use crate::workers::Workers;
use crate::{diversion, sampler};

impl Replay {
    pub fn serve(mut self) -> ! {
        let mut workers = Workers::default();
        loop {
            let message = self.channel.receive();
            self.answer(message.request(), message.fd.unwrap_or(-1), &mut workers);
            message.fd.into_iter().for_each(sys::close);
        }
    }

    fn answer(&mut self, request: Request, fd: i32, workers: &mut Workers) {
        let reply = match request {
            Request::Run(goal) if workers.are_several() && self.is_unwatched(goal) => {
                let reason = workers.run(self);
                Reply::Halted(self.halt(reason))
            }
            Request::Run(goal) => {
                let reason = self.run_through_slices(goal);
                Reply::Halted(self.halt(reason))
            }
            Request::Fork => self.fork(fd, workers),
            Request::AddWorker => {
                workers.add(self);
                Reply::Done
            }
            Request::Resume(events) => {
                (self.applied, self.written_by_kernel) = (events, None);
                Reply::Halted(self.halt(Reason::Reached))
            }
            Request::ReadMemory(span) => return self.read_memory(span),
            Request::Unwritten => Reply::Unwritten(self.space.unwritten(&GuestAddr::USER)),
            Request::Divert(change) => match diversion::apply(self, change) {
                Ok(()) => Reply::Done,
                Err(reason) => Reply::Halted(self.halt(reason)),
            },
            Request::Threads => Reply::Threads(self.list_threads()),
            Request::Vectors(task) => {
                let waiting = self.threads.get(&task).filter(|_| task != self.task);
                let state = waiting
                    .map_or_else(|| self.machine.cpu.vectors(), |thread| thread.vectors.state());
                return self.channel.send(&Reply::Vectors(name_vectors(&state)));
            }
            Request::Mappings => Reply::Mappings(self.space.mappings(&self.machine.memory)),
            Request::TakeCounts => return self.send_counts(),
            Request::BlockNames => Reply::BlockNames(self.machine.observer.block_names()),
            Request::TakeRuns => Reply::Runs(
                self.machine.observer.take_runs().map(|(code, n)| (code.into(), n)).collect(),
            ),
            Request::TakeReuse => {
                Reply::Reuse(self.machine.observer.take_reuse(self.machine.cpu.count))
            }
            Request::Touches => Reply::Touches(self.space.touches()),
            Request::Translation => Reply::Translation(self.machine.list_translation()),
            Request::Tags => Reply::Tags(self.machine.cache.new_tags(&mut self.machine.memory)),
            Request::SaveTranslations => {
                let snapshot = self.machine.cache.snapshot(&mut self.machine.memory);
                Reply::Saved(snapshot.write(fd, 0).map_or(0, |()| snapshot.size()))
            }
            _ => {
                self.configure(request, fd);
                Reply::Done
            }
        };
        self.channel.send(&reply);
    }

    /// Sends the block counts at each slice's end without halting. Waking the caller that often
    /// would push the guest out of the CPU's caches.
    fn run_through_slices(&mut self, goal: Goal) -> Reason {
        while let Some(&end) = self.slice_ends.last() {
            match self.run(Goal { count: Some(end), ..goal }) {
                Reason::Reached => self.send_counts(),
                other => return other,
            }
            self.slice_ends.pop();
        }
        self.run(goal)
    }

    fn send_counts(&mut self) {
        let mut packed = Vec::new();
        self.machine.observer.take_counts(|block, sum| packed.push(pack_count(block, sum)));
        self.channel.send_at_leisure(&Reply::Counts(self.machine.cpu.count, packed.as_flattened()));
    }

    fn configure(&mut self, request: Request, fd: i32) {
        match request {
            Request::ChangeStream => self.drop_events(),
            Request::Clear => {
                self.drop_events();
                self.clear_memory().unwrap_or_else(|_| fail("its memory cannot be cleared"));
            }
            Request::Conditions(conditions) => self.conditions = conditions.into_iter().collect(),
            Request::Observe(observation) => self.observe(observation),
            Request::SliceEnds(process, ends) => {
                self.slice_ends = ends.into_iter().rev().map(|end| (process, end)).collect()
            }
            Request::Tally => {
                self.machine.observer.tally();
                self.send_trace();
            }
            Request::Breakpoints { addresses, ignored } => {
                (self.breakpoints, self.ignored_hits) = (addresses.into_iter().collect(), ignored);
                self.machine.set_breakpoints(&self.breakpoints | &self.probes);
            }
            Request::Probes(addresses) => {
                self.probes = addresses.into_iter().collect();
                self.machine.set_breakpoints(&self.breakpoints | &self.probes);
            }
            Request::Watchpoints(points) => self.machine.set_watchpoints(points),
            Request::TrackTouches => {
                self.machine.flush();
                self.space.track(&mut self.machine.memory);
            }
            Request::AdoptTranslations(provenance, tags) if self.is_plain() => {
                // SAFETY: the caller attaches only what a recording or a sandbox of this replay has saved.
                // If this fails, the replay is only slower.
                let _ = unsafe { self.machine.adopt_translations(fd, 0, provenance) };
                self.machine.cache.learn_tags(&tags);
            }
            Request::AdoptTranslations(..) => {}
            _ => fail("a request came out of turn"),
        }
    }

    fn drop_events(&mut self) {
        (self.offset, self.applied, self.ran) = (self.frame.len(), 0, 0);
        (self.is_ready, self.announced) = (false, false);
    }

    fn observe(&mut self, observation: Observation) {
        self.machine.observe(observation.blocks, observation.transfers);
        if observation.samples != self.observation.samples {
            sampler::set_timer(observation.samples);
        }
        self.observation = observation;
        self.choose_counts();
    }

    /// Whether translations are the same as in any other replay of the program.
    fn is_plain(&self) -> bool {
        !self.machine.is_instrumented() && !self.space.is_tracking()
    }

    /// Whether nobody could tell if threads ran ahead of the events.
    fn is_unwatched(&self, goal: Goal) -> bool {
        goal == Goal::default()
            && self.is_plain()
            && self.observation == Observation::default()
            && self.slice_ends.is_empty()
    }

    fn halt(&self, reason: Reason) -> Halt {
        Halt {
            reason,
            task: self.task,
            count: self.machine.cpu.count,
            registers: Registers(self.machine.cpu.registers.to_words()),
            events: self.applied,
            ran: self.ran,
            ignored: self.ignored_hits,
            chain: self.chain.0,
            components: self.machine.cpu.components,
            translated: match self.is_plain() && self.machine.cache.has_grown() {
                true => self.machine.cache.translated_bytes(),
                false => 0,
            },
        }
    }

    /// The copy is our caller's child too, so that the caller can end it and wait for it.
    fn fork(&mut self, channel: i32, workers: &mut Workers) -> Reply<'static> {
        // SAFETY: any other threads only wait, and we share no memory that is written.
        unsafe {
            match sys::call(Sysno::clone, [(CLONE_PARENT | SIGCHLD).into()]) {
                Ok(0) => {
                    workers.forget();
                    let _ = sys::call(Sysno::dup2, [channel as u64, CHANNEL as u64]);
                    Reply::Forked(sys::call(Sysno::getpid, []).unwrap_or(0) as i32)
                }
                Ok(_) => Reply::Done,
                Err(_) => Reply::Failed("no further process can be made; raise `ulimit -u`"),
            }
        }
    }

    fn read_memory(&mut self, span: Range<GuestAddr>) {
        let mut bytes = alloc::vec![0; span.length().min(MOST_BYTES_AT_ONCE as u64) as usize];
        let memory = &self.machine.memory;
        if memory.peek(span.start, &mut bytes).is_err() {
            let mut done = 0;
            while done < bytes.len() {
                let at = span.start.wrapping_add(done as u64);
                let end = bytes.len().min(done + (PAGE - at.page_offset()) as usize);
                if memory.peek(at, &mut bytes[done..end]).is_err() {
                    break;
                }
                done = end;
            }
            bytes.truncate(done);
        }
        let unwritten = self.space.unwritten(&span.start.span(bytes.len() as u64));
        self.channel.send(&Reply::Memory(&bytes, unwritten));
    }

    fn list_threads(&self) -> Vec<Thread> {
        let describe = |(&task, thread): (&Task, &crate::replay::Thread)| {
            let registers =
                if task == self.task { &self.machine.cpu.registers } else { &thread.registers };
            let other =
                self.counts.get(&task.process).filter(|_| task.process != self.task.process);
            let count = other.copied().unwrap_or(self.machine.cpu.count);
            Thread {
                task,
                tid: thread.tid,
                name: thread.name,
                count,
                registers: Registers(registers.to_words()),
            }
        };
        self.threads.iter().map(describe).collect()
    }

    /// Counts what runs next only if the current task is wanted.
    pub fn choose_counts(&mut self) {
        let (Observation { process, thread, .. }, task) = (self.observation, self.task);
        let is_other = process.is_some_and(|it| it != task.process)
            || thread.is_some_and(|it| it != task.thread);
        self.machine.observer.pause_counts(is_other);
    }
}
