//! One virtual CPU: the state of the guest thread that runs on it.
//!
//! The general registers are here between runs. `xmm0` to `xmm15` are in the CPU's context, and all
//! other vector state and the FS base stay in the host's registers, which our own code never uses.

mod vectors;
mod x87;

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory};
use pinball_guest::registers::flags;
use pinball_guest::{Count, GuestAddr, Registers};

pub use self::vectors::SavedVectors;
pub use self::x87::X87Top;
use crate::access::{self, Access, Gather};
use crate::context::Context;
use crate::detours::{Detour, Detours};
use crate::emit::Host;
use crate::layout::{Layout, high, lane, low};
use crate::memory::Memory;
use crate::shared_access;
use crate::stop::{Remark, Stop};
use crate::sys::{self, Sysno};
use crate::vector::VectorState;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
const HWCAP2_FSGSBASE: u64 = 2;

/// When a locked instruction on shadowed memory stops the guest with [`Stop::Hidden`].
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names say it")]
pub enum LockGuard {
    Never,
    Always,
    /// Unless the guest's word at this address is 0.
    WhileSet(GuestAddr),
}

/// What a running guest thread has to itself.
pub struct Cpu {
    /// The thread's general registers.
    pub registers: Registers,
    /// Instructions completed.
    pub count: Count,
    /// The state components that the guest is shown, as bits of `XCR0`.
    pub components: u64,
    /// What was noticed about the code that ran here, for the caller to take.
    pub remarks: Vec<Remark>,
    /// The time that has gone to slow paths.
    pub detours: Detours,
    /// The last plain load that has found its shadow out of date, and the count before it.
    pub stale_load: Option<(Count, Range<GuestAddr>)>,
    /// Where the sites of the last such instructions were found, by a hash of their host address.
    pub(crate) site_hints: [[u32; 2]; 256],
    /// `pause` instructions since the last [`Stop::Spinning`].
    pub(crate) pauses: u32,
    /// A signal handler has asked for the run to end.
    pub(crate) is_preempted: bool,
    /// The GS base of translated code.
    pub(crate) shadow_stack: u64,
    context: NonNull<Context>,
    pub(crate) has_base_instructions: bool,
    /// What the host's FS base is known to hold.
    host_fs_base: Option<u64>,
    factory: InstructionInfoFactory,
}

impl Cpu {
    /// `hardware_capabilities` is the host's `AT_HWCAP2`.
    ///
    /// # Safety
    /// The low area must be mapped, and no other CPU may use its context. The process must use
    /// neither FS nor GS, nor floating point, nor more vector state than `xmm0` to `xmm15`.
    pub(crate) unsafe fn new(layout: Layout, hardware_capabilities: u64, leave: Host) -> Self {
        let places = [layout.low + low::CONTEXT, layout.high + high::SHADOW_STACK_BASE];
        // SAFETY: the caller's promises.
        let cpu = unsafe { Self::at(layout, places, hardware_capabilities, leave) };
        cpu.reset_host_gs();
        cpu
    }

    /// The CPU of a lane, on a host with instructions for the base of GS.
    ///
    /// # Safety
    /// `area` must be that of a lane, mapped, and no other CPU's.
    pub(crate) unsafe fn of_lane(layout: Layout, area: u64, leave: Host) -> Self {
        let places = [area + lane::CONTEXT, area + lane::GS_BASE];
        // SAFETY: the caller's promise.
        unsafe { Self::at(layout, places, HWCAP2_FSGSBASE, leave) }
    }

    /// # Safety
    /// `context` must be the address of a context that is mapped, and no other CPU's.
    unsafe fn at(
        layout: Layout,
        [context, shadow_stack]: [u64; 2],
        hardware_capabilities: u64,
        leave: Host,
    ) -> Self {
        let context = NonNull::new(context as *mut Context);
        let mut cpu = Self {
            registers: Registers { rflags: flags::ALWAYS, ..Registers::default() },
            count: Count::ZERO,
            components: 3,
            remarks: Vec::new(),
            detours: Detours::default(),
            stale_load: None,
            site_hints: [[0; 2]; 256],
            pauses: 0,
            is_preempted: false,
            shadow_stack,
            context: context.expect("nothing is mapped at address 0"),
            has_base_instructions: hardware_capabilities & HWCAP2_FSGSBASE != 0,
            host_fs_base: None,
            factory: InstructionInfoFactory::new(),
        };
        let shared = &mut cpu.context().shared;
        [shared.open, shared.commit] = shared_access::routines();
        shared.frame = sys::input(&shared.return_address) + 8;
        (shared.lookup, shared.leave) = (layout.low + low::SHADOW_LOOKUP.start, leave.into());
        cpu.guard_locks(LockGuard::Never);
        cpu
    }

    /// Takes over the thread that `other` has, but for its count. Both are on the same host thread.
    pub(crate) fn take_thread(&mut self, other: &mut Self) {
        (self.registers, self.host_fs_base) = (other.registers, None);
        *self.xmm() = *other.xmm();
        self.context().shared.lock_guard = other.context().shared.lock_guard;
    }

    #[inline]
    pub(crate) fn context(&mut self) -> &mut Context {
        // SAFETY: the context is this CPU's alone, and translated code is not running.
        unsafe { self.context.as_mut() }
    }

    /// The guest's `xmm0` to `xmm15`.
    #[inline]
    pub fn xmm(&mut self) -> &mut [u8; 256] {
        &mut self.context().xmm
    }

    /// The thread's x87, vector and mask registers.
    pub fn vectors(&mut self) -> VectorState {
        vectors::read(self.xmm())
    }

    /// The same at less cost, for registers that may never be looked at.
    #[inline]
    pub fn save_vectors(&mut self, saved: &mut SavedVectors) {
        saved.save(self.xmm());
    }

    /// Undoes [`Self::save_vectors`].
    #[inline]
    pub fn restore_vectors(&mut self, saved: &SavedVectors) {
        saved.restore(self.xmm());
    }

    /// Replaces the thread's x87, vector and mask registers.
    pub fn set_vectors(&mut self, state: &VectorState) {
        vectors::write(state, self.xmm());
    }

    /// Chooses when locked instructions on shadowed memory leave translated code.
    #[inline]
    pub fn guard_locks(&mut self, guard: LockGuard) {
        static WORDS: [u64; 2] = [0, 1];
        self.context().shared.lock_guard = match guard {
            LockGuard::Never => sys::input(&WORDS[0]),
            LockGuard::Always => sys::input(&WORDS[1]),
            LockGuard::WhileSet(word) => word.0,
        };
    }

    /// Takes note that the instruction at `rip` takes a slow path.
    pub fn note_detour(&mut self, detour: Detour) {
        self.detours.note(detour, self.registers.pc(), self.count);
    }

    /// Must be called when another host thread than the last is about to run on this CPU.
    pub fn change_host_thread(&mut self) {
        self.host_fs_base = None;
    }

    /// Points the host thread's GS at the shadow stack. A new host thread inherits that.
    pub fn reset_host_gs(&self) {
        self.set_host_gs(self.shadow_stack);
    }

    /// Gives the guest its own GS base, until [`Self::reset_host_gs`]. No linked code may run.
    pub(crate) fn load_guest_gs(&self) {
        self.set_host_gs(self.registers.gs_base);
    }

    pub(crate) fn set_host_gs(&self, base: u64) {
        // SAFETY: nothing but translated code uses GS. The shifts make the address canonical.
        unsafe {
            if self.has_base_instructions {
                core::arch::asm!("wrgsbase {}", in(reg) (base as i64) << 16 >> 16, options(nostack));
            } else if let Err(errno) = sys::call(Sysno::arch_prctl, [ARCH_SET_GS, base]) {
                assert!(
                    base != self.shadow_stack,
                    "this system refuses arch_prctl(ARCH_SET_GS) with {errno}; allow that call, or use Linux 5.9 or later"
                );
            }
        }
    }

    /// Makes the host's FS base the guest's.
    #[inline(always)]
    pub(crate) fn sync_fs_base(&mut self) {
        if self.host_fs_base != Some(self.registers.fs_base) {
            self.load_fs_base();
        }
    }

    #[cold]
    fn load_fs_base(&mut self) {
        let base = self.registers.fs_base;
        self.host_fs_base = Some(base);
        self.context().fs_base = base;
        // SAFETY: nothing but the guest uses FS. The shifts make the address canonical.
        unsafe {
            if self.has_base_instructions {
                core::arch::asm!("wrfsbase {}", in(reg) (base as i64) << 16 >> 16, options(nostack));
            } else {
                let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_FS, base]);
            }
        }
    }

    /// The instruction at `rip`.
    pub fn decode(&self, memory: &Memory) -> Result<Instruction, Stop> {
        let pc = self.registers.pc();
        let (page, next_page) = memory.fetch(pc).map_err(Stop::fetching)?;
        let code = &page[pc.page_offset() as usize..];
        let mut decoder = Decoder::with_ip(64, code, pc.0, DecoderOptions::NONE);
        let instruction = decoder.decode();
        match (decoder.last_error(), next_page) {
            (DecoderError::NoMoreBytes, Err(denied)) => Err(Stop::fetching(denied)),
            _ => Ok(instruction),
        }
    }

    /// The memory that the instruction at `rip` is about to use.
    pub fn accesses(&mut self, instruction: &Instruction) -> Vec<Access> {
        self.find_accesses(instruction, true)
    }

    /// All that a gather or scatter could use. After a fault, its mask lacks the elements done.
    pub fn unmasked_accesses(&mut self, instruction: &Instruction) -> Vec<Access> {
        self.find_accesses(instruction, false)
    }

    fn find_accesses(&mut self, instruction: &Instruction, obeys_mask: bool) -> Vec<Access> {
        let gather = instruction.is_vsib().then(|| Gather { vectors: self.vectors(), obeys_mask });
        let Self { factory, registers, components, .. } = self;
        access::accesses(factory, instruction, registers, *components, gather.as_ref())
    }
}
