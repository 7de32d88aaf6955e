//! Signal frames on the guest's stack, laid out as the kernel does.
//!
//! Vector registers are saved in Intel's standard layout, so that a pinball reads the same on any
//! CPU. A process whose frames the kernel also makes or reads gets the [host's](HostXsave) layout.

use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::Cpu;
use pinball_engine::cpuid::Level;
use pinball_engine::fault::{Action, Fault, SignalInfo, UserContext};
use pinball_engine::sys::{self, Errno};
use pinball_engine::vector::{Image, LEGACY_SIZE, VectorState, standard_size};
use pinball_guest::registers::{RAX, RDI, RDX, RSI, RSP, flags};
use pinball_guest::{GuestAddr, Registers};
use zerocopy::IntoBytes;

use crate::host::signals::UNBLOCKABLE;
use crate::host::xsave::HostXsave;
use crate::memory::Guest;
use crate::state::{AlternateStack, Thread};

/// The bytes below the stack pointer that a function may use.
pub const RED_ZONE: u64 = 128;
pub const CONTEXT_SIZE: u64 = size_of::<UserContext>() as u64;
/// The return address, the context and the signal's information.
const FRAME_SIZE: u64 = 8 + CONTEXT_SIZE + size_of::<SignalInfo>() as u64;
/// Extended state follows, and the stack segment is saved and will be restored.
const CONTEXT_FLAGS: u64 = 7;
/// `cs`, `gs`, `fs` and `ss`.
const SEGMENTS: u64 = 0x002b_0000_0000_0033;
/// Where the kernel describes the extended state, and the marks at both its ends.
const DESCRIPTION: usize = 464;
const FIRST_MAGIC: u32 = 0x4650_5853;
const SECOND_MAGIC: u32 = 0x4650_5845;

/// The vector registers, as a frame has them.
pub fn save_vectors(cpu: &mut Cpu, host: Option<HostXsave>) -> Vec<u8> {
    let (components, mut bytes) = match host {
        Some(host) => (host.components(), host.save(cpu)),
        None => {
            // A program may use registers that `--cpu` has not shown it, and must keep them too.
            let components = cpu.components | cpu.vectors().in_use();
            let mut bytes = alloc::vec![0; standard_size(components)];
            cpu.vectors().save(Image::Standard, components, &mut bytes);
            (components, bytes)
        }
    };
    let size = bytes.len() as u32;
    // A handler that edits the x87 or SSE registers need not mark them as in use.
    bytes[LEGACY_SIZE] |= 3;
    let description = [FIRST_MAGIC, size + 4, components as u32, 0, size];
    bytes[DESCRIPTION..][..size_of_val(&description)].copy_from_slice(description.as_bytes());
    bytes.extend(SECOND_MAGIC.to_le_bytes());
    bytes
}

fn read_vectors(
    guest: &mut Guest,
    at: GuestAddr,
    host: Option<HostXsave>,
) -> sys::Result<VectorState> {
    let (mut state, shown) = (VectorState::INITIAL, guest.machine.cpu.components);
    if at == GuestAddr::NULL {
        return Ok(state);
    }
    let [magic, _, saved]: [u32; 3] = guest.get(at.wrapping_add(DESCRIPTION as u64))?;
    let unshown = if magic == FIRST_MAGIC { u64::from(saved) & !shown } else { 0 };
    let components =
        if unshown == 0 { shown } else { shown | unshown & Level::Native.components() };
    let mut bytes = alloc::vec![0; host.map_or(standard_size(components), HostXsave::size)];
    guest.read(at, &mut bytes[..LEGACY_SIZE])?;
    if magic == FIRST_MAGIC {
        guest.read(at, &mut bytes)?;
    } else {
        bytes[LEGACY_SIZE] = 3;
    }
    match host {
        Some(host) => host.restore(&mut guest.machine.cpu, &bytes),
        None => state.restore(components, &bytes).map(|()| state),
    }
    .ok_or(Errno::EFAULT)
}

/// A thread's present state, for a frame whose vector registers lie at `vectors`.
pub fn context(
    registers: &Registers,
    stack: AlternateStack,
    mask: u64,
    vectors: GuestAddr,
) -> UserContext {
    UserContext {
        flags: CONTEXT_FLAGS,
        stack: stack.to_words(registers.sp()),
        general: UserContext::GENERAL_ORDER.map(|number| registers.general[number]),
        rip: registers.rip,
        rflags: registers.rflags,
        segments: SEGMENTS,
        old_mask: mask,
        vectors: vectors.0,
        mask,
        ..UserContext::default()
    }
}

fn restore_registers(registers: &mut Registers, context: &UserContext) {
    for (number, value) in UserContext::GENERAL_ORDER.into_iter().zip(context.general) {
        registers.general[number] = value;
    }
    (registers.rip, registers.rflags) =
        (context.rip, context.rflags & flags::WRITABLE | flags::ALWAYS);
}

/// Where a frame and its vector registers go. `None` if they overflow the alternate stack.
fn place(
    sp: GuestAddr,
    stack: AlternateStack,
    wants_it: bool,
    vector_bytes: u64,
) -> Option<[GuestAddr; 2]> {
    let was_on_it = stack.is_in_use(sp);
    let switches = wants_it && stack.size != 0 && !was_on_it;
    let top = if switches { stack.top() } else { sp.wrapping_sub(RED_ZONE) };
    let vectors = top.0.wrapping_sub(vector_bytes) & !63;
    let frame = GuestAddr(vectors.wrapping_sub(FRAME_SIZE) & !15).wrapping_sub(8);
    (!(switches || was_on_it) || frame > stack.start).then_some([frame, GuestAddr(vectors)])
}

/// A signal, and the handler that it is to enter.
pub struct Entry<'a> {
    pub action: &'a Action,
    pub info: &'a SignalInfo,
    /// All zeros unless an instruction raised it.
    pub fault: Fault,
}

/// Writes a frame, and sets the registers for the handler.
pub fn enter_handler(
    guest: &mut Guest,
    thread: &mut Thread,
    host: Option<HostXsave>,
    &Entry { action, info, fault }: &Entry,
) -> sys::Result<()> {
    let has = |flag: u32| action.flags & u64::from(flag) != 0;
    let (registers, stack) = (*guest.registers(), thread.alternate_stack);
    let vectors = save_vectors(&mut guest.machine.cpu, host);
    let placed = place(registers.sp(), stack, has(k::SA_ONSTACK), vectors.len() as u64);
    let [frame, vectors_at] = placed.filter(|_| has(k::SA_RESTORER)).ok_or(Errno::EFAULT)?;
    let context = UserContext {
        error: fault.error,
        trap: fault.trap,
        fault_address: if fault.trap == Fault::PAGE_FAULT { fault.address.0 } else { 0 },
        ..context(&registers, stack, thread.mask, vectors_at)
    };
    guest.write(vectors_at, &vectors)?;
    guest.write(
        frame,
        &[action.restorer.as_bytes(), context.as_bytes(), info.as_bytes()].concat(),
    )?;
    if stack.disarms {
        thread.alternate_stack = AlternateStack::default();
    }
    let (registers, context_at) = (guest.registers(), frame.0 + 8);
    let arguments =
        [(RDI, info.signal.into()), (RSI, context_at + CONTEXT_SIZE), (RDX, context_at)];
    for (number, value) in arguments.into_iter().chain([(RSP, frame.0), (RAX, 0)]) {
        registers.general[number] = value;
    }
    registers.rip = action.handler;
    registers.rflags &= !(flags::DIRECTION | flags::TRAP);
    log_state(guest, &VectorState::INITIAL);
    Ok(())
}

/// Takes a thread's state from the context of a frame, as `rt_sigreturn` does.
pub fn leave_handler(
    guest: &mut Guest,
    thread: &mut Thread,
    host: Option<HostXsave>,
    context: &UserContext,
) -> sys::Result<()> {
    let vectors = read_vectors(guest, GuestAddr(context.vectors), host)?;
    thread.mask = context.mask & !UNBLOCKABLE;
    restore_registers(guest.registers(), context);
    // The kernel ignores a failure too.
    let _ = thread.alternate_stack.set(context.stack, guest.registers().sp());
    log_state(guest, &vectors);
    Ok(())
}

/// Sets the vector registers, and logs them with the general ones.
fn log_state(guest: &mut Guest, vectors: &VectorState) {
    guest.machine.cpu.set_vectors(vectors);
    guest.log_registers();
    guest.log_vectors(vectors);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STACK: AlternateStack =
        AlternateStack { start: GuestAddr(0x10_000), size: 0x4000, disarms: false };

    proptest! {
        #[test]
        fn a_frame_is_aligned_and_spares_the_red_zone(sp in 0x20_000..0x30_000u64, size in 580..3000u64) {
            let [frame, vectors] = place(GuestAddr(sp), STACK, false, size).unwrap();
            assert_eq!((frame.0 % 16, vectors.0 % 64), (8, 0));
            assert!(frame + FRAME_SIZE <= vectors && vectors.0 + size <= sp - RED_ZONE);
        }

        #[test]
        fn a_context_gives_back_the_registers_that_a_program_can_set(words in any::<[u64; 20]>()) {
            let saved = Registers::from_words(words);
            let mut restored = Registers { general: [0; 16], rip: 0, ..saved };
            restore_registers(&mut restored, &context(&saved, STACK, 0, GuestAddr::NULL));
            assert_eq!(restored, Registers { rflags: saved.rflags & flags::WRITABLE | flags::ALWAYS, ..saved });
        }
    }

    #[test]
    fn frames_nest_on_the_alternate_stack_until_it_is_full() {
        let next = |sp: &GuestAddr| place(*sp, STACK, true, 2700).map(|[frame, _]| frame);
        let frames: Vec<_> = core::iter::successors(next(&GuestAddr(0x7000_0000)), next).collect();
        assert_eq!(frames.len(), 4);
        assert!(frames.iter().all(|&frame| STACK.is_in_use(frame)));
    }
}
