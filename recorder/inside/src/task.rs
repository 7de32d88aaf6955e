//! A guest thread, and the loop that its host thread runs.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::Stop;
use pinball_engine::fault::SignalInfo;
use pinball_format::event::{self, Kind};
use pinball_guest::registers::Registers;
use pinball_link::Rseq;

use crate::exec::Strings;
use crate::log::SOCKET;
use crate::mailbox::Mailbox;
use crate::recorder::{Process, Recorder, Shared};
use crate::turn::TURN;
use crate::visit::waits::Suspended;

/// Ticks of the time stamp counter between two marks of progress: a third of a second or so.
const PROGRESS_INTERVAL: u64 = 1 << 30;
/// The least between two looks for changes that others have made to memory: five milliseconds or so.
const LOOK_INTERVAL: u64 = 1 << 24;

pub struct Task {
    pub recorder: Shared<Recorder>,
    pub process: Shared<Process>,
    pub mailbox: &'static Mailbox,
    pub id: event::Task,
    pub tid: u32,
    /// Its registers and `xmm` registers while another task is current.
    pub saved: (Registers, [u8; 256]),
    /// The guest's signal mask, and the one that the call just interrupted had put in its place.
    pub mask: u64,
    pub temporary_mask: Option<u64>,
    /// Synchronous signals that someone sent while the guest had them blocked.
    pub held: Vec<SignalInfo>,
    /// The guest's alternate stack: start, flags and size.
    pub alternate_stack: [u64; 3],
    /// The addresses given to `set_tid_address` and `set_robust_list`.
    pub clear_tid: u64,
    pub robust_list: u64,
    /// The path, arguments and environment of an `execve` in progress.
    pub launching: [Strings; 3],
    /// Guest memory that the call in progress reads from a copy.
    pub input_copies: Vec<Vec<u8>>,
    /// During a visit: the registration that the kernel is to get, and an interrupted call.
    pub rseq: Option<Rseq>,
    pub suspended: Option<Suspended>,
    last_progress: u64,
}

impl Task {
    pub fn new(
        recorder: Shared<Recorder>,
        process: Shared<Process>,
        mailbox: &'static Mailbox,
        id: event::Task,
    ) -> Self {
        Self {
            recorder,
            process,
            mailbox,
            id,
            tid: 0,
            saved: (Registers::default(), [0; 256]),
            mask: 0,
            temporary_mask: None,
            held: Vec::new(),
            alternate_stack: [0; 3],
            clear_tid: 0,
            robust_list: 0,
            launching: Default::default(),
            input_copies: Vec::new(),
            rseq: None,
            suspended: None,
            last_progress: 0,
        }
    }

    /// Runs the guest for good. It must be this task's turn.
    pub fn run(&mut self) -> ! {
        loop {
            if self.mailbox.has_signal() || !self.held.is_empty() {
                self.deliver_signals();
                self.recorder.space.shared_code.is_doubted = true;
                if self.mailbox.is_recalled() {
                    self.depart();
                }
            }
            if self.recorder.machine.cpu.count.0 >= self.recorder.window.edge {
                self.cross_edge();
            }
            let recorder = &mut *self.recorder;
            recorder.settle_shared_code();
            let limit = recorder.schedule.limit(recorder.tasks == 1);
            let mut stop = recorder.machine.run(recorder.window.cap(limit, self.id.process));
            if let Stop::Hidden(address) = stop {
                stop = self.pass_hidden(address.0);
            }
            if self.recorder.is_visiting() {
                stop = self.screen(stop);
            }
            if !self.recorder.machine.cpu.remarks.is_empty() {
                self.recorder.note_remarks();
            }
            self.handle(stop);
        }
    }

    #[inline(always)]
    pub fn handle(&mut self, stop: Stop) {
        match stop {
            Stop::Syscall => _ = self.system_call(),
            Stop::Unrepeatable(instruction) => self.unrepeatable(&instruction),
            Stop::Fault(fault) => self.deliver_fault(fault, true),
            Stop::Trap(trap) => self.deliver_fault(trap, false),
            Stop::Spinning => self.give_way(),
            Stop::Breakpoint => self.meet_mark(),
            _ => self.tick(),
        }
    }

    #[inline]
    pub fn registers(&mut self) -> &mut Registers {
        &mut self.recorder.machine.cpu.registers
    }

    fn tick(&mut self) {
        // SAFETY: `rdtsc` has no effect.
        let now = unsafe { core::arch::x86_64::_rdtsc() };
        if now.wrapping_sub(self.last_progress) > PROGRESS_INTERVAL {
            self.last_progress = now;
            self.recorder.log(Kind::Progress);
        }
        let recorder = &mut *self.recorder;
        if now.wrapping_sub(recorder.space.last_look) > LOOK_INTERVAL {
            recorder.space.last_look = now;
            recorder.look_for_changed_files();
            recorder.space.shared_code.is_doubted = true;
        }
        recorder.schedule.tick(recorder.machine.cpu.count.0, now);
        if recorder.schedule.is_over(recorder.machine.cpu.count.0, TURN.is_wanted_urgently()) {
            self.give_way();
        }
    }

    /// Lets a waiting thread run, if there is one.
    pub fn give_way(&mut self) {
        if TURN.waiting() == 0 {
            let recorder = &mut *self.recorder;
            return recorder.schedule.start_slice(recorder.machine.cpu.count.0);
        }
        self.abort_sequence();
        self.end_turn();
        TURN.request(self.mailbox);
        TURN.wait(self.mailbox);
        self.begin_turn();
    }

    /// Does something that may block while other threads run. It must not touch the recorder, the
    /// process or the heap.
    #[inline]
    pub fn without_turn<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.end_turn();
        let result = work();
        TURN.take_urgently(self.mailbox);
        self.begin_turn();
        result
    }

    pub fn end_turn(&mut self) {
        self.mirror_sole_mutexes();
        let recorder = &mut *self.recorder;
        self.saved = (recorder.machine.cpu.registers, *recorder.machine.cpu.xmm());
        recorder.remember(self.id, self.tid, recorder.machine.cpu.count.0, &self.saved.0);
        TURN.pass(recorder.schedule.pick());
    }

    /// Makes this task the current one. The switch is logged only now, when it is known to be one.
    pub fn begin_turn(&mut self) {
        let recorder = &mut *self.recorder;
        if recorder.current.0 == self.id {
            return;
        }
        recorder.log(Kind::Switch(self.id));
        let (_, mut previous) =
            core::mem::replace(&mut recorder.current, (self.id, self.process.clone()));
        previous.count = recorder.machine.cpu.count.0;
        let count = self.process.count;
        (recorder.machine.cpu.count.0, recorder.log.count, recorder.log.at_call) =
            (count, count, false);
        (recorder.machine.cpu.registers, *recorder.machine.cpu.xmm()) = self.saved;
        recorder.machine.cpu.change_host_thread();
        recorder.schedule.start_slice(count);
        SOCKET.store(self.process.descriptors.hidden.socket, Relaxed);
    }
}
