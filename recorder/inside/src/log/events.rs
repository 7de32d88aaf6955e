//! The stream of events of one address space.
//!
//! An event says how many instructions ran since the one before, so counts must never go back
//! between two events of one process. The digest is chained here exactly as a replay chains it.
//!
//! The stretch of a lane that has been stopped comes before the next event, whatever that is. It cannot
//! depend on what the current task has done since its last event, and the task may depend on it.

use alloc::collections::BTreeSet;
use alloc::rc::Rc;
use alloc::string::String;

use pinball_engine::{Cpu, Lanes};
use pinball_format::digest::Chain;
use pinball_format::event::{Event, Kind, ObjectId, Source, Start, Task, Topic, Waiting};
use pinball_guest::{Count, GuestAddr, Registers};
use pinball_link::{Control, ring};

use super::channel::Channel;
use super::repeats::{self, Repeats, Sighting};
use super::stretches::{Stretch, Stretches};

/// A digest is stored at least this often, so that a replay notices a difference within 64 events.
const EVENTS_BETWEEN_DIGESTS: u32 = 48;

pub struct Log {
    pub control: &'static Control,
    pub channel: Channel,
    /// The current task stands at an instruction that only an event can complete.
    pub at_call: bool,
    /// Files are still handed over, but no event or page is.
    pub is_muted: bool,
    pub stretches: Stretches,
    /// The instructions of other tasks' stretches that have been logged, and are not in the count yet.
    uncounted: u64,
    task: Task,
    chain: Chain,
    since_digest: u32,
    /// The current process's count at the last event.
    count: Count,
    noted: BTreeSet<String>,
    /// `None` for a window, which drops what was stored long ago.
    pub repeats: Option<Repeats>,
}

impl Log {
    /// # Safety
    /// The room for a ring at `ring` must be this log's alone, for good.
    pub unsafe fn new(control: &'static Control, ring: u64, lanes: Rc<Lanes>) -> Self {
        Self {
            control,
            // SAFETY: the caller's promise.
            channel: unsafe { Channel::new(control, ring) },
            at_call: false,
            is_muted: false,
            stretches: Stretches::new(lanes),
            uncounted: 0,
            task: Task::default(),
            chain: Chain::default(),
            since_digest: 0,
            count: Count::ZERO,
            noted: BTreeSet::new(),
            repeats: Some(Repeats::default()),
        }
    }

    pub fn count(&self) -> Count {
        self.count
    }

    pub fn digest(&self) -> u64 {
        self.chain.0
    }

    /// Goes on with the stream that this process had before its `execve`.
    pub fn resume(&mut self, task: Task, count: Count, digest: u64) {
        (self.task, self.count, self.chain, self.at_call) = (task, count, Chain(digest), false);
    }

    /// Opens the stream of the current process at its count.
    pub fn start(&mut self, cpu: &Cpu, task: Task, tid: u32, forked: bool) {
        let (count, components) = (cpu.count.0, cpu.components);
        self.resume(task, cpu.count, 0);
        self.event(cpu, Kind::Start(Start { task, tid, count, forked, chain: 0, components }));
    }

    /// Makes another task the current one. `count` is that of its process.
    pub fn switch(&mut self, cpu: &Cpu, to: Task, count: Count) {
        if self.at_call {
            self.event(cpu, Kind::Waiting(Waiting::of(&cpu.registers)));
        }
        self.event(cpu, Kind::Switch(to));
        (self.task, self.count, self.at_call) = (to, count, false);
    }

    /// Ends the current task's stretch on a lane. It is counted and logged, unless another has done so.
    pub fn end_stretch(&mut self, cpu: &mut Cpu, lane: usize, is_new: bool) {
        let &Stretch { ran, at_call, .. } = self.stretches.end(lane);
        if is_new {
            (cpu.count, self.at_call) = (cpu.count + ran, at_call);
            self.event(cpu, Kind::Commit { flags: cpu.registers.rflags as u16 });
            self.at_call = false;
        }
        self.count_stretches(cpu);
    }

    /// Logs the stretches that have been stopped, and adds all such to the CPU's count.
    #[inline]
    pub fn count_stretches(&mut self, cpu: &mut Cpu) {
        self.commit_stopped();
        let uncounted = core::mem::take(&mut self.uncounted);
        (cpu.count, self.count) = (cpu.count + uncounted, self.count + uncounted);
    }

    #[inline(always)]
    fn commit_stopped(&mut self) {
        if self.stretches.lanes.has_stopped() {
            self.commit_for_others();
        }
    }

    #[cold]
    fn commit_for_others(&mut self) {
        while let Some(&Stretch { ids: (task, _), ran, at_call, registers, .. }) =
            self.stretches.take_stopped()
        {
            self.put_unchecked(0, false, Kind::UncheckedSwitch(task));
            self.put_unchecked(ran, at_call, Kind::Commit { flags: registers.rflags as u16 });
            self.uncounted += ran;
        }
        self.put_unchecked(0, false, Kind::UncheckedSwitch(self.task));
    }

    fn put_unchecked(&mut self, ran: u64, at_call: bool, kind: Kind) {
        if !self.is_muted {
            self.since_digest += 1;
            let event = Event { ran, at_call, digest: None, kind };
            self.channel.put(ring::EVENT, |record| event.encode(record));
        }
    }

    /// The same after the current task was killed. Nobody knows how far it ran after its last event,
    /// or whether it had added one more to the digest, so the digest is set anew.
    pub fn switch_from_killed(&mut self, cpu: &Cpu, to: Task, count: Count) {
        (self.since_digest, self.at_call) = (0, false);
        self.early_event(cpu, Kind::Switch(to));
        self.early_event(cpu, Kind::Chain(self.chain.0));
        (self.task, self.count) = (to, count);
    }

    /// Must come before a call that may block. If it never returns, the log still gets up to it.
    #[inline]
    pub fn note_arrival(&mut self, cpu: &Cpu) {
        self.commit_stopped();
        if self.at_call && !self.is_muted {
            self.channel.note_arrival(cpu.count - self.count, Waiting::of(&cpu.registers));
        }
    }

    /// Logs an event at the CPU's count.
    #[inline(never)]
    pub fn event(&mut self, cpu: &Cpu, kind: Kind) {
        self.encode(cpu.count, &cpu.registers, kind, None);
    }

    /// The same for the frequent kinds, whose encoding is worth a copy at each use. `output` is the
    /// bytes of an output from memory.
    #[inline(always)]
    pub fn inlined_event(&mut self, cpu: &Cpu, kind: Kind, output: Option<&[u8]>) {
        self.encode(cpu.count, &cpu.registers, kind, output);
    }

    /// Logs something that the guest cannot have noticed since the last event, as if it had come
    /// right then. A replay need not stop for it.
    #[inline(never)]
    pub fn early_event(&mut self, cpu: &Cpu, kind: Kind) {
        self.encode(self.count, &cpu.registers, kind, None);
    }

    /// Logs a write of at most [`MAX_EVENT_DATA`](pinball_format::event::MAX_EVENT_DATA) bytes.
    #[inline(always)]
    pub fn write(&mut self, cpu: &Cpu, address: GuestAddr, data: &[u8]) {
        if data.len() < repeats::LEAST_BYTES || !self.write_repeat(cpu, address, data) {
            self.inlined_event(cpu, Kind::Write { address: address.0, data }, None);
        }
    }

    /// Logs nothing, and returns false, unless the same bytes may have come before.
    #[inline(never)]
    fn write_repeat(&mut self, cpu: &Cpu, address: GuestAddr, data: &[u8]) -> bool {
        let repeats = self.repeats.as_mut().filter(|_| !self.is_muted);
        let object = match repeats.map_or(Sighting::First, |it| it.look_up(data)) {
            Sighting::First => return false,
            Sighting::Second(id) => {
                self.put_for(id, ring::BLOB, data);
                id
            }
            Sighting::Stored(id) => id,
        };
        let range = address.span(data.len() as u64).into();
        self.event(cpu, Kind::Load { range, source: Source { object, offset: 0 } });
        true
    }

    /// Leaves a note for the user, once for each text.
    pub fn note(&mut self, cpu: &Cpu, topic: Topic, text: String) {
        if !self.is_muted && !self.noted.contains(&text) {
            self.early_event(cpu, Kind::Note { topic, text: &text });
            self.noted.insert(text);
        }
    }

    #[inline(always)]
    fn encode(&mut self, count: Count, registers: &Registers, kind: Kind, output: Option<&[u8]>) {
        self.commit_stopped();
        if self.is_muted {
            return;
        }
        if kind.is_checked() {
            self.chain.add_registers(&registers.general, registers.rip);
        }
        output.inspect(|bytes| self.chain.add_bytes(bytes));
        self.since_digest += 1;
        let is_due = self.since_digest >= EVENTS_BETWEEN_DIGESTS
            || matches!(
                kind,
                Kind::Output { .. }
                    | Kind::End(_)
                    | Kind::Progress
                    | Kind::Checkpoint
                    | Kind::Signal { .. }
            );
        if is_due {
            self.since_digest = 0;
        }
        let digest = is_due.then_some(self.chain.0);
        let event = Event { ran: count - self.count, at_call: self.at_call, digest, kind };
        self.count = count + u64::from(kind.completes_instruction());
        self.channel.put(ring::EVENT, |record| event.encode(record));
    }

    /// Puts bytes in the page store, and returns their name there.
    pub fn store(&mut self, bytes: &[u8]) -> ObjectId {
        let id = ObjectId::of(bytes);
        if !self.is_muted {
            self.put_for(id, ring::BLOB, bytes);
        }
        id
    }

    /// Passes on this CPU's tables for `rcpps` and `rsqrtps`. A range that is yet to begin needs them too.
    pub fn store_estimates(&mut self, tables: &[u8]) {
        self.put_for(ring::ESTIMATES, ring::BLOB, tables);
    }

    /// Has the supervisor store a piece of a file that it has been given.
    pub fn store_piece(&mut self, id: ObjectId, offset: u64) {
        self.put_for(id, ring::NEED, &offset.to_le_bytes());
    }

    fn put_for(&mut self, id: ObjectId, kind: u32, rest: &[u8]) {
        self.channel.put(kind, |record| {
            record.extend(id.0.to_le_bytes());
            record.extend_from_slice(rest);
        });
    }
}
