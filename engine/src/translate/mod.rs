//! Translates a fragment: a path of guest code inside one page, through its conditional
//! branches and calls.
//!
//! Instructions are copied as they are. Two registers are borrowed: one counts instructions, from
//! minus the budget upwards, and `r10` is scratch. When the guest names the counter's register, the
//! counter moves to one that it does not; when it names `r10`, it gets it back until we need it
//! again. Code is translated once for each [`State`] in which it is reached, so a hot loop settles
//! in a state that needs no moves. Calls, returns and indirect jumps use [`State::USUAL`].

mod branches;
mod counting;
mod loops;
mod plan;
mod probes;
mod segments;
mod transfers;

use alloc::vec::Vec;

use iced_x86::{Instruction, Mnemonic, Register};

use self::plan::Item;
pub(crate) use self::plan::{Barriers, Plan};
use self::segments::Segment;
pub(crate) use self::segments::max_overshoot;
use crate::cache::{Cache, Entry, Reason, Site, Way};
use crate::classify::{Class, general_number, is_harmless};
use crate::emit::{Emitter, Host, JMP, R10, R11, RBX, RDI, RSI, Reg};
use crate::layout::{Layout, PAGE, page_of};
use crate::observe::Observer;

/// Which of the guest's registers are borrowed. Their values are in the context's `home`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct State(pub u8);

impl State {
    pub const USUAL: Self = Self(R11);
    const GUEST_HAS_R10: u8 = 16;

    pub fn counter(self) -> Reg {
        self.0 & 15
    }

    pub fn has_scratch(self) -> bool {
        self.0 & Self::GUEST_HAS_R10 == 0
    }
}

/// What a sequence of ours has in flight at a site, besides its [`State`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detour {
    None,
    /// This register's value is in the context's `spill`.
    Spilled(Reg),
    /// A `ret` has popped its address, and the guest's `rcx` is in `r10`.
    Returning,
    /// The fault is ours: the budget is spent.
    BudgetProbe,
    /// The fault is ours: the next instruction may touch a watchpoint.
    WatchProbe,
}

impl Detour {
    const ALL: [Self; 8] = [
        Self::None,
        Self::Spilled(crate::emit::RCX),
        Self::Spilled(RSI),
        Self::Spilled(RDI),
        Self::Spilled(RBX),
        Self::Returning,
        Self::BudgetProbe,
        Self::WatchProbe,
    ];
}

impl Site {
    pub fn unpack(&self) -> (State, Detour) {
        (State(self.state_and_detour & 31), Detour::ALL[usize::from(self.state_and_detour >> 5)])
    }
}

/// A branch whose target is looked for once the fragment is whole.
struct Loose {
    pc: u64,
    branch: Host,
    reason: Reason,
    state: State,
}

/// Emits one planned fragment.
pub(crate) struct Translator<'a> {
    cache: &'a mut Cache,
    observer: &'a mut Observer,
    plan: &'a Plan,
    /// The guest's code from the start of the fragment's page.
    code: &'a [u8],
    layout: Layout,
    has_bmi2: bool,
    has_fast_loop: bool,
    marks_all: bool,
    state: State,
    /// Instructions completed, minus those in the counter.
    pending: i8,
    /// The state and the detour of the last site. Each change gets one: see [`crate::hurry()`].
    marked: Option<u8>,
    loose: Vec<Loose>,
}

/// What stays the same from one translation to the next.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub layout: Layout,
    pub has_bmi2: bool,
    /// `loop` is one operation, as on AMD. On Intel it is several.
    pub has_fast_loop: bool,
    /// Every instruction gets a site, for a listing.
    pub marks_all: bool,
}

impl<'a> Translator<'a> {
    pub fn new(
        cache: &'a mut Cache,
        observer: &'a mut Observer,
        plan: &'a Plan,
        code: &'a [u8],
        Target { layout, has_bmi2, has_fast_loop, marks_all }: Target,
    ) -> Self {
        let state = plan.way.state().unwrap_or(State::USUAL);
        let loose = Vec::with_capacity(plan.segments.len() + 1);
        Self {
            cache,
            observer,
            plan,
            code,
            layout,
            has_bmi2,
            has_fast_loop,
            marks_all,
            state,
            pending: 0,
            marked: None,
            loose,
        }
    }

    /// Returns the entry for the plan's own address and way.
    pub fn translate(mut self) -> u32 {
        let plan = self.plan;
        let first_entry = self.cache.entries.len() as u32;
        self.cache.open_fragment(plan.pc, plan.way, plan.straddles());
        self.emit_head();
        for segment in &plan.segments {
            self.emit_segment(segment);
        }
        if let Some(state) = plan.adapts_to {
            self.convert_to(state);
        }
        if let Some(reason) = plan.ending {
            self.leave_by(JMP, plan.end, reason);
        }
        self.tie_loose_ends();
        first_entry
    }

    fn out(&mut self) -> &mut Emitter {
        &mut self.cache.code
    }

    fn add_entry(&mut self, pc: u64, way: Way) {
        if self.cache.find(pc, way).is_none() {
            let entry = Entry::new(pc, way, self.cache.code.here());
            self.cache.add_entry(Entry { length: self.plan.items.len() as u8, ..entry });
        }
    }

    fn emit_segment(&mut self, segment: &Segment) {
        let items = &self.plan.items[segment.items.clone()];
        let pc = items[0].instruction.ip();
        if items[0].is_label {
            self.add_entry(pc, Way(self.state.0));
        }
        let mut observed = self.open_block(segment);
        for (index, item) in segment.items.clone().zip(items) {
            if segment.count_before == Some(index) {
                // The moves would part the test from the instruction that makes the flags right.
                self.free_registers(index);
                self.emit_count(segment, index);
            }
            self.free_registers(index);
            if let Some(block) = &mut observed {
                self.observe(block, index);
            }
            if self.marks_all
                || self.marked != Some(self.state.0)
                || !is_harmless(&item.instruction)
            {
                self.mark(item, Detour::None);
            }
            match item.class {
                Class::Plain => self.emit_copy(item),
                _ => self.emit_transfer(item, segment.ends_group()),
            }
            self.pending += 1;
        }
        if observed.is_some() {
            self.record_running_on(&items[items.len() - 1]);
        }
    }

    /// Records what is true from here on, for a fault in `item`.
    #[inline]
    fn mark(&mut self, item: &Item, detour: Detour) {
        let detour = Detour::ALL.iter().position(|&each| each == detour).unwrap_or(0) as u8;
        let state_and_detour = *self.marked.insert(detour << 5 | self.state.0);
        self.cache.sites.push(Site {
            host: self.cache.code.here(),
            offset: (item.instruction.ip() % PAGE) as u16,
            pending: self.pending,
            state_and_detour,
        });
    }

    fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        &self.code[(instruction.ip() % PAGE) as usize..][..instruction.len()]
    }

    fn emit_copy(&mut self, item: &Item) {
        let bytes = self.bytes_of(&item.instruction);
        if item.displacement_at == 0 {
            // Padding means nothing at another address, and there is no other thread to wait for.
            if !matches!(
                item.instruction.mnemonic(),
                Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Pause
            ) {
                self.out().extend(bytes);
            }
            return;
        }
        let start = self.out().here();
        let target = item.instruction.ip_rel_memory_address();
        let distance = target.wrapping_sub(u64::from(start) + bytes.len() as u64) as i64;
        match i32::try_from(distance) {
            Ok(near) if item.instruction.memory_base() == Register::RIP => {
                self.out().extend(bytes);
                self.out().patch(start + Host::from(item.displacement_at), &near.to_le_bytes());
            }
            _ => self.emit_far_copy(item, target),
        }
    }

    /// An operand relative to `rip` that is out of reach:
    ///
    /// ```text
    /// mov [spill], rsi    ; or rdi or rbx, whichever the instruction does not use
    /// mov rsi, target
    /// op  [rsi + 0]       ; can fault
    /// mov rsi, [spill]
    /// ```
    fn emit_far_copy(&mut self, item: &Item, target: u64) {
        let instruction = &item.instruction;
        if instruction.mnemonic() == Mnemonic::Lea && instruction.op0_register().is_gpr64() {
            let to = general_number(instruction.op0_register()).unwrap_or_default();
            return self.out().set(to, target);
        }
        let base = [RSI, RDI].into_iter().find(|base| item.named >> base & 1 == 0).unwrap_or(RBX);
        let mut bytes = [0; 15];
        let bytes = &mut bytes[..instruction.len()];
        bytes.copy_from_slice(self.bytes_of(instruction));
        let displacement = usize::from(item.displacement_at);
        bytes[displacement - 1] = 0x80 | bytes[displacement - 1] & 0x38 | base;
        bytes[displacement..displacement + 4].fill(0);
        clear_base_extension(bytes);

        let spill = self.cache.routines.spill();
        self.out().store(spill, base);
        self.out().set(base, target);
        self.mark(item, Detour::Spilled(base));
        self.out().extend(bytes);
        self.out().load(base, spill);
    }

    /// Gives the guest the registers that an instruction names.
    #[inline]
    fn free_registers(&mut self, index: usize) {
        let named = self.plan.items[index].named;
        if named >> self.state.counter() & 1 != 0 {
            self.move_counter(self.plan.least_needed_register(index));
        }
        if named >> R10 & 1 != 0 {
            self.return_scratch();
        }
    }

    /// ```text
    /// mov [home + to], to
    /// mov to, counter
    /// mov counter, [home + counter]
    /// ```
    fn move_counter(&mut self, to: Reg) {
        let (from, routines) = (self.state.counter(), self.cache.routines);
        if from != to {
            self.out().store(routines.home(to), to);
            self.out().copy(to, from);
            self.out().load(from, routines.home(from));
            self.state = State(self.state.0 & !15 | to);
        }
    }

    /// Borrows `r10`. If the guest had it, its value is still there afterwards.
    fn take_scratch(&mut self) {
        if !self.state.has_scratch() {
            let home = self.cache.routines.home(R10);
            self.out().store(home, R10);
            self.state = State(self.state.counter());
        }
    }

    fn return_scratch(&mut self) {
        if self.state.has_scratch() {
            let home = self.cache.routines.home(R10);
            self.out().load(R10, home);
            self.state.0 |= State::GUEST_HAS_R10;
        }
    }

    fn convert_to(&mut self, state: State) {
        self.move_counter(state.counter());
        if state.has_scratch() { self.take_scratch() } else { self.return_scratch() }
    }

    /// Emits a branch to a guest address, or to the engine.
    fn leave_by(&mut self, opcode: &[u8], pc: u64, reason: Reason) {
        let branch = self.out().branch(opcode, 0);
        let links = reason == Reason::JUMP || reason == Reason::BRANCH;
        let reason = if links && !self.plan.is_linked() { Reason::PAUSE } else { reason };
        self.loose.push(Loose { pc, branch, reason, state: self.state });
    }

    /// Links what can be linked at once. A target in another page waits for the engine, which
    /// knows whether that page's translations can be trusted.
    fn tie_loose_ends(&mut self) {
        for Loose { pc, branch, reason, state } in self.loose.drain(..) {
            let entry = match reason {
                _ if page_of(pc) != page_of(self.plan.pc) => None,
                Reason::JUMP | Reason::BRANCH => self.cache.find(pc, Way(state.0)),
                Reason::CALL => self.cache.find(pc, Way::CALL),
                _ => None,
            };
            match entry {
                // A page's fragments die together, so this link is never undone.
                Some(entry) => {
                    let target = self.cache.entries[entry as usize].host;
                    self.cache.code.retarget(branch, target);
                }
                None => _ = self.cache.add_exit(pc, branch, reason, state, 0),
            }
        }
    }
}

/// Clears the bit that would turn a base register of 0 to 7 into `r8` to `r15`.
fn clear_base_extension(bytes: &mut [u8]) {
    for at in 0..bytes.len() {
        match bytes[at] {
            0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3 => {}
            0x40..=0x4f => bytes[at] &= !1,
            // VEX, EVEX and XOP store it inverted. `pop` shares its first byte with XOP.
            0xc4 | 0x62 => return bytes[at + 1] |= 0x20,
            0x8f if bytes[at + 1] & 0x1f >= 8 => return bytes[at + 1] |= 0x20,
            _ => return,
        }
    }
}
