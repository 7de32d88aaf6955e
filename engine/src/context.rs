//! The context switch between the engine and translated code: the memory that the two share, and
//! the routines that save and load the registers.
//!
//! Translated code names the context by absolute addresses, so it lies in the low area. A lane has one
//! of its own, which its code names relative to GS.

use core::mem::offset_of;

use crate::emit::{Emitter, Host, JMP, MOVZX_WORD, Mem, R10, RCX, RSP, Size};
use crate::fault::Fault;

/// What translated code and the engine hand each other.
#[repr(C, align(16))]
pub(crate) struct Context {
    /// The guest's `xmm0` to `xmm15` while the engine runs. The images use legacy SSE only, and no
    /// floating point, so all other vector state stays in the CPU.
    pub xmm: [u8; 256],
    /// The CPU's registers on the way in and out.
    pub raw: [u64; 16],
    /// The guest's values of the registers that translated code has borrowed.
    pub home: [u64; 16],
    pub flags: u64,
    pub host_stack: u64,
    pub entry: u64,
    /// A register that is borrowed for one instruction.
    pub spill: u64,
    /// Where an indirect branch goes.
    pub target: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    /// The end of the trace.
    pub cursor: u64,
    /// The budget that a preemption took away.
    pub forfeited: u64,
    /// The count at which the counter reaches 0, for [`crate::handlers::locate`].
    pub origin: u64,
    pub fault: Fault,
    pub fault_host: u64,
    /// The index of the exit that was taken, or one of the constants below.
    pub exit: u32,
    pub shared: SharedAccess,
}

/// What translated code and the [routines for shadowed memory](crate::shared_access) hand each other.
#[repr(C)]
pub(crate) struct SharedAccess {
    /// Their whole stack.
    pub return_address: u64,
    /// The top of that stack.
    pub frame: u64,
    /// The addresses of the [`Lookup`](crate::memory::Lookup), and of [`Routines::leave`].
    pub lookup: u64,
    /// The span that was last found there, in bytes from the first.
    pub last_span: u64,
    pub leave: u64,
    pub guest_stack: u64,
    pub open: u64,
    pub commit: u64,
    /// The operand's address for the guest, in the real memory, and in the shadow.
    pub address: u64,
    pub real: u64,
    pub copy: u64,
    /// Its size, how it is used, and the register that the instruction may exchange with it.
    pub request: [u8; 8],
    /// What the operand and that register held before the instruction.
    pub old: [u8; 16],
    pub exchanged: u64,
    /// `rax`, the flags, `rdx`, `rsi` and `rdi` during `open` and during `commit`.
    pub before: [u64; 5],
    pub after: [u64; 5],
    pub spare: [u64; 2],
    /// The address of a word. A locked instruction leaves translated code unless that is 0.
    pub lock_guard: u64,
    pub ignores_guards: bool,
}

pub(crate) const FAULTED: u32 = u32::MAX;
/// `r10` is the target, and the guest's `rcx` is in `spill`.
pub(crate) const JUMP_MISSED: u32 = u32::MAX - 1;
/// `r10` is the return address, the host's is on the stack, and the guest's `rcx` is in `spill`.
pub(crate) const CALL_MISSED: u32 = u32::MAX - 2;
/// `r10` is the target of a branch that was not to be followed.
pub(crate) const BRANCHED: u32 = u32::MAX - 3;
/// The instruction at `fault_host` cannot use its shadow as it is.
pub(crate) const SHARED_MISSED: u32 = u32::MAX - 4;
/// It has run on its shadow, but the real memory has changed meanwhile.
pub(crate) const SHARED_UNDONE: u32 = u32::MAX - 5;

/// The addresses that translated code uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Routines {
    context: Mem,
    /// By the low 16 bits of a target: the newest entry for it, which leads on to older ones.
    pub jump_table: Host,
    pub call_table: Host,
    pub leave: Host,
    /// Runs translated code from `entry`. See [`Routines::run`].
    pub enter: Host,
    pub jump_missed: Host,
    pub call_missed: Host,
    /// A landing pad that fits every return.
    pub any_landing: Host,
    /// Its second half, for a return that has arrived at the wrong landing pad.
    pub return_missed: Host,
    pub branched: Host,
}

impl Routines {
    /// The room for what [`Self::emit_exit`] writes.
    pub const EXIT_SIZE: Host = 17;
    /// The slots in each of the two tables.
    pub const TABLE_LENGTH: usize = 1 << 16;

    /// Emits them all. `tables` is the address of the two tables.
    pub fn emit(out: &mut Emitter, context: Mem, tables: Host) -> Self {
        let (jump_table, call_table) = (tables, tables + 4 * Self::TABLE_LENGTH as Host);
        let leave = out.here();
        let mut routines = Self { context, jump_table, call_table, leave, ..Self::default() };
        routines.emit_leave(out);
        routines.enter = out.here();
        routines.emit_enter(out);
        routines.jump_missed = routines.emit_exit(out, JUMP_MISSED);
        routines.call_missed = routines.emit_exit(out, CALL_MISSED);
        routines.branched = routines.emit_exit(out, BRANCHED);
        routines.emit_any_landing(out);
        routines
    }

    /// Turns a return that matches no call, as in a coroutine or a retpoline, into an indirect jump.
    ///
    /// ```text
    /// any_landing:    mov   [rsp - 8], rcx
    /// return_missed:  mov   [spill], r10
    ///                 mov   r10, [rsp - 8]
    ///                 movzx ecx, r10w
    ///                 mov   ecx, [jump_table + rcx * 4]
    ///                 jmp   rcx
    /// ```
    fn emit_any_landing(&mut self, out: &mut Emitter) {
        self.any_landing = out.here();
        out.store(Mem::based(RSP, -8), RCX);
        self.return_missed = out.here();
        out.store(self.spill(), R10);
        out.load(R10, Mem::based(RSP, -8));
        Self::emit_look_up(out, self.jump_table);
        out.with_register(Size::Default, &[0xff], 4, RCX);
    }

    /// Loads into `rcx` what one of the two tables has for the target in `r10`.
    pub fn emit_look_up(out: &mut Emitter, table: Host) {
        out.with_register(Size::Default, MOVZX_WORD, RCX, R10);
        out.with_memory(Size::Default, &[0x8b], RCX, Mem::at(table).plus(RCX, 2));
    }

    /// Runs translated code until it leaves. Both directions use jumps: a call would put
    /// our addresses among the guest's in the CPU's return predictor, and spoil both. For the same
    /// reason, all between here and the caller's loop is inlined.
    ///
    /// # Safety
    /// The context must be filled in, with an `entry` in the cache.
    #[inline(always)]
    pub unsafe fn run(&self) {
        // SAFETY: `leave` restores `rsp`, clears the direction flag and jumps to the label. All
        // other registers are saved here or declared lost.
        unsafe {
            core::arch::asm!(
                "push rbx",
                "push rbp",
                "lea rcx, [rip + 2f]",
                "push rcx",
                "jmp rax",
                "2: pop rbp",
                "pop rbx",
                in("rax") u64::from(self.enter),
                out("r12") _, out("r13") _, out("r14") _, out("r15") _,
                clobber_abi("C"),
            );
        }
    }

    fn field(&self, offset: usize) -> Mem {
        self.context.offset(offset)
    }

    pub fn home(&self, register: u8) -> Mem {
        self.field(offset_of!(Context, home) + 8 * usize::from(register))
    }

    pub fn spill(&self) -> Mem {
        self.field(offset_of!(Context, spill))
    }

    pub fn target(&self) -> Mem {
        self.field(offset_of!(Context, target))
    }

    pub fn fs_base(&self) -> Mem {
        self.field(offset_of!(Context, fs_base))
    }

    pub fn gs_base(&self) -> Mem {
        self.field(offset_of!(Context, gs_base))
    }

    /// A field of the [`SharedAccess`].
    pub fn shared(&self, offset: usize) -> Mem {
        self.field(offset_of!(Context, shared) + offset)
    }

    pub fn cursor(&self) -> Mem {
        self.field(offset_of!(Context, cursor))
    }

    fn raw(&self, register: u8) -> Mem {
        self.field(offset_of!(Context, raw) + 8 * usize::from(register))
    }

    fn move_xmm(&self, out: &mut Emitter, movaps: &[u8]) {
        for register in 0..16 {
            out.with_memory(
                Size::Default,
                movaps,
                register,
                self.field(16 * usize::from(register)),
            );
        }
    }

    /// ```text
    /// mov dword [exit], number
    /// jmp leave
    /// ```
    /// Changes no register or flag.
    pub fn emit_exit(&self, out: &mut Emitter, number: u32) -> Host {
        let start = out.here();
        out.store_value(Size::Default, self.field(offset_of!(Context, exit)), number);
        let end = out.branch(JMP, self.leave);
        out.extend_with_first((start + Self::EXIT_SIZE - end) as usize, &[0xcc]);
        start
    }

    /// Saves the guest's state without touching its stack, and goes to the address atop the host's.
    fn emit_leave(&self, out: &mut Emitter) {
        (0..16).for_each(|register| out.store(self.raw(register), register));
        out.load(RSP, self.field(offset_of!(Context, host_stack)));
        out.push(0x9c); // pushfq
        out.pop_register(RCX);
        out.store(self.field(offset_of!(Context, flags)), RCX);
        out.push(0xfc); // cld
        self.move_xmm(out, &[0x0f, 0x29]);
        out.pop_register(RCX);
        out.with_register(Size::Default, &[0xff], 4, RCX); // jmp
    }

    fn emit_enter(&self, out: &mut Emitter) {
        out.store(self.field(offset_of!(Context, host_stack)), RSP);
        self.move_xmm(out, &[0x0f, 0x28]);
        out.with_memory(Size::Default, &[0xff], 6, self.field(offset_of!(Context, flags))); // push
        out.push(0x9d); // popfq
        (0..16).for_each(|register| out.load(register, self.raw(register)));
        out.with_memory(Size::Default, &[0xff], 4, self.field(offset_of!(Context, entry))); // jmp
    }
}
