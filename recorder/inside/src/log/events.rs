//! The stream of events of one address space.
//!
//! An event says how many instructions ran since the one before, so counts must never go back
//! between two events of one process. The digest is chained here exactly as a replay chains it.

use alloc::collections::BTreeSet;
use alloc::string::String;

use pinball_engine::Cpu;
use pinball_format::digest::Chain;
use pinball_format::event::{Event, Kind, ObjectId, Start, Task, Topic, Waiting};
use pinball_guest::{Count, Registers};
use pinball_link::{Control, ring};

use super::channel::Channel;

/// A digest is stored at least this often, so that a replay notices a difference within 64 events.
const EVENTS_BETWEEN_DIGESTS: u32 = 48;

pub struct Log {
    pub control: &'static Control,
    pub channel: Channel,
    /// The current task stands at an instruction that only an event can complete.
    pub at_call: bool,
    /// Files are still handed over, but no event or page is.
    pub is_muted: bool,
    chain: Chain,
    since_digest: u32,
    /// The current process's count at the last event.
    count: Count,
    noted: BTreeSet<String>,
}

impl Log {
    /// # Safety
    /// The room for a ring at `ring` must be this log's alone, for good.
    pub unsafe fn new(control: &'static Control, ring: u64) -> Self {
        Self {
            control,
            // SAFETY: the caller's promise.
            channel: unsafe { Channel::new(control, ring) },
            at_call: false,
            is_muted: false,
            chain: Chain::default(),
            since_digest: 0,
            count: Count::ZERO,
            noted: BTreeSet::new(),
        }
    }

    pub fn count(&self) -> Count {
        self.count
    }

    pub fn digest(&self) -> u64 {
        self.chain.0
    }

    /// Goes on with the stream that this process had before its `execve`.
    pub fn resume(&mut self, count: Count, digest: u64) {
        (self.count, self.chain, self.at_call) = (count, Chain(digest), false);
    }

    /// Opens the stream of the current process at its count.
    pub fn start(&mut self, cpu: &Cpu, task: Task, tid: u32, forked: bool) {
        let (count, components) = (cpu.count.0, cpu.components);
        self.resume(cpu.count, 0);
        self.event(cpu, Kind::Start(Start { task, tid, count, forked, chain: 0, components }));
    }

    /// Makes another task the current one. `count` is that of its process.
    pub fn switch(&mut self, cpu: &Cpu, to: Task, count: Count) {
        if self.at_call {
            self.event(cpu, Kind::Waiting(Waiting::of(&cpu.registers)));
        }
        self.event(cpu, Kind::Switch(to));
        (self.count, self.at_call) = (count, false);
    }

    /// The same after the current task was killed. Nobody knows how far it ran after its last event,
    /// or whether it had added one more to the digest, so the digest is set anew.
    pub fn switch_from_killed(&mut self, cpu: &Cpu, to: Task, count: Count) {
        (self.since_digest, self.at_call) = (0, false);
        self.early_event(cpu, Kind::Switch(to));
        self.early_event(cpu, Kind::Chain(self.chain.0));
        self.count = count;
    }

    /// Must come before a call that may block. If it never returns, the log still gets up to it.
    #[inline]
    pub fn note_arrival(&self, cpu: &Cpu) {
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

    /// Leaves a note for the user, once for each text.
    pub fn note(&mut self, cpu: &Cpu, topic: Topic, text: String) {
        if !self.is_muted && !self.noted.contains(&text) {
            self.early_event(cpu, Kind::Note { topic, text: &text });
            self.noted.insert(text);
        }
    }

    #[inline(always)]
    fn encode(&mut self, count: Count, registers: &Registers, kind: Kind, output: Option<&[u8]>) {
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
