//! Signal frames on the guest's stack, laid out as the kernel does.

use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, Fault, SignalInfo, UserContext};
use pinball_engine::sys::{self, Errno};
use pinball_engine::vector::{Image, LEGACY_SIZE, VectorState, standard_size};
use pinball_format::event::{self, Kind};
use pinball_guest::registers::{RAX, RDI, RDX, RSI, RSP, flags};
use pinball_runtime::convert::name_vectors;

use crate::calls::{Call, Outcome, Reply};
use crate::kernel::bytes_of;
use crate::recorder::Recorder;
use crate::signals::UNBLOCKABLE;
use crate::task::Task;

pub const RED_ZONE: u64 = 128;
/// The return address, the context and the signal's information.
const FRAME_SIZE: u64 = (8 + size_of::<UserContext>() + size_of::<SignalInfo>()) as u64;
/// Extended state follows, and the stack segment is saved and will be restored.
const CONTEXT_FLAGS: u64 = 7;
/// `cs`, `gs`, `fs` and `ss`.
const SEGMENTS: u64 = 0x002b_0000_0000_0033;
/// Where the kernel describes the extended state, and the marks at both its ends.
const DESCRIPTION: usize = 464;
const FIRST_MAGIC: u32 = 0x4650_5853;
const SECOND_MAGIC: u32 = 0x4650_5845;
const LEAST_STACK: u64 = 2048;

impl Task {
    fn is_on_alternate_stack(&self, rsp: u64) -> bool {
        let [start, flags, size] = self.alternate_stack;
        flags as u32 & k::SS_AUTODISARM == 0 && rsp > start && rsp - start <= size
    }

    /// The alternate stack, as `sigaltstack` reports it.
    fn describe_alternate_stack(&self, rsp: u64) -> [u64; 3] {
        let [start, flags, size] = self.alternate_stack;
        let state =
            if size == 0 { k::SS_DISABLE } else { u32::from(self.is_on_alternate_stack(rsp)) };
        [start, flags | u64::from(state), size]
    }

    fn set_alternate_stack(&mut self, [start, flags, size]: [u64; 3], rsp: u64) -> sys::Result<()> {
        self.alternate_stack = match flags as u32 & !k::SS_AUTODISARM {
            _ if self.is_on_alternate_stack(rsp) => return Err(Errno::EPERM),
            k::SS_DISABLE => [0; 3],
            0 | k::SS_ONSTACK if size < LEAST_STACK => return Err(Errno::ENOMEM),
            0 | k::SS_ONSTACK => [start, flags & u64::from(k::SS_AUTODISARM), size],
            _ => return Err(Errno::EINVAL),
        };
        Ok(())
    }

    pub fn saved_vectors(&mut self) -> Vec<u8> {
        let Recorder { machine, visit, .. } = &mut *self.recorder;
        let (components, mut bytes) = match visit {
            Some(visit) => (visit.image.components, visit.image.save(machine)),
            None => {
                let mut bytes = alloc::vec![0; standard_size(machine.cpu.components)];
                machine.cpu.vectors().save(Image::Standard, machine.cpu.components, &mut bytes);
                (machine.cpu.components, bytes)
            }
        };
        let size = bytes.len();
        // A handler that edits these registers need not mark them as in use.
        bytes[LEGACY_SIZE] |= 3;
        let description = [FIRST_MAGIC, size as u32 + 4, components as u32, 0, size as u32];
        bytes[DESCRIPTION..][..20].copy_from_slice(bytes_of(&description));
        bytes.extend(SECOND_MAGIC.to_le_bytes());
        bytes
    }

    /// The present state, for a frame whose vector registers lie at `vectors`.
    pub fn context(&mut self, vectors: u64) -> UserContext {
        let registers = *self.registers();
        UserContext {
            flags: CONTEXT_FLAGS,
            stack: self.describe_alternate_stack(registers.general[RSP]),
            general: UserContext::GENERAL_ORDER.map(|number| registers.general[number]),
            rip: registers.rip,
            rflags: registers.rflags,
            segments: SEGMENTS,
            old_mask: self.mask,
            vectors,
            mask: self.mask,
            ..UserContext::default()
        }
    }

    /// Writes a frame, and sets the registers for the handler.
    pub fn enter_handler(
        &mut self,
        action: &Action,
        info: &SignalInfo,
        fault: Fault,
    ) -> sys::Result<()> {
        let registers = *self.registers();
        let (rsp, [start, stack_flags, size]) = (registers.general[RSP], self.alternate_stack);
        let was_on_it = self.is_on_alternate_stack(rsp);
        let switches = action.flags & u64::from(k::SA_ONSTACK) != 0 && size != 0 && !was_on_it;
        let top = if switches { start.wrapping_add(size) } else { rsp.wrapping_sub(RED_ZONE) };
        let vectors = self.saved_vectors();
        let vectors_at = top.wrapping_sub(vectors.len() as u64) & !63;
        let frame_at = (vectors_at.wrapping_sub(FRAME_SIZE) & !15).wrapping_sub(8);
        if (switches || was_on_it) && frame_at <= start
            || action.flags & u64::from(k::SA_RESTORER) == 0
        {
            return Err(Errno::EFAULT);
        }
        let context = UserContext {
            error: fault.error,
            trap: fault.trap,
            fault_address: if fault.trap == Fault::PAGE_FAULT { fault.address.0 } else { 0 },
            ..self.context(vectors_at)
        };
        self.recorder.write(vectors_at, &vectors)?;
        self.recorder.write(
            frame_at,
            &[bytes_of(&action.restorer), bytes_of(&context), bytes_of(info)].concat(),
        )?;
        if stack_flags as u32 & k::SS_AUTODISARM != 0 {
            self.alternate_stack = [0; 3];
        }
        let registers = self.registers();
        let information = frame_at + 8 + size_of::<UserContext>() as u64;
        for (number, value) in [
            (RSP, frame_at),
            (RDI, info.signal.into()),
            (RSI, information),
            (RDX, frame_at + 8),
            (RAX, 0),
        ] {
            registers.general[number] = value;
        }
        registers.rip = action.handler;
        registers.rflags &= !(flags::DIRECTION | flags::TRAP);
        self.replace_state(&VectorState::INITIAL);
        Ok(())
    }

    /// Sets the vector registers, and logs them with the general ones.
    fn replace_state(&mut self, vectors: &VectorState) {
        self.recorder.machine.cpu.set_vectors(vectors);
        self.recorder.log_registers();
        self.recorder.log(Kind::Vectors(name_vectors(vectors)));
    }

    fn read_vectors(&mut self, address: u64) -> sys::Result<VectorState> {
        let (mut state, components) = (VectorState::INITIAL, self.recorder.machine.cpu.components);
        if address != 0 {
            let host = self.recorder.visit.as_ref().map(|visit| visit.image);
            let mut bytes = alloc::vec![0; host.map_or(standard_size(components), |it| it.size)];
            self.recorder.read(address, &mut bytes[..LEGACY_SIZE])?;
            if bytes[DESCRIPTION..].starts_with(&FIRST_MAGIC.to_le_bytes()) {
                self.recorder.read(address, &mut bytes)?;
            } else {
                bytes[LEGACY_SIZE] = 3;
            }
            if let Some(host) = host {
                return host.restore(&mut self.recorder.machine, &bytes).ok_or(Errno::EFAULT);
            }
            state.restore(components, &bytes).ok_or(Errno::EFAULT)?;
        }
        Ok(state)
    }
}

pub fn sigreturn(task: &mut Task, call: &Call) -> Reply {
    let rsp = task.registers().general[RSP];
    // Reading the vector registers can load them, and then there is no way back.
    if task.recorder.is_visiting() && !task.mailbox.set_mask(!0) {
        return Ok(Outcome::NotStarted);
    }
    let frame = task
        .recorder
        .get::<UserContext>(rsp)
        .and_then(|context| Ok((context, task.read_vectors(context.vectors)?)));
    let Ok((context, vectors)) = frame else {
        task.finish(call, Outcome::ZERO);
        task.deliver_fault(Fault::GENERAL, false);
        return Ok(Outcome::Logged);
    };
    if !task.mailbox.set_mask(context.mask) && !task.recorder.is_visiting() {
        return Ok(Outcome::NotStarted);
    }
    task.mask = context.mask & !UNBLOCKABLE;
    let registers = task.registers();
    for (number, value) in UserContext::GENERAL_ORDER.into_iter().zip(context.general) {
        registers.general[number] = value;
    }
    (registers.rip, registers.rflags) =
        (context.rip, context.rflags & flags::WRITABLE | flags::ALWAYS);
    let rsp = registers.general[RSP];
    let _ = task.set_alternate_stack(context.stack, rsp);
    task.replace_state(&vectors);
    task.log_call(call, event::Outcome::Replaced);
    task.check_return_from_handler();
    Ok(Outcome::Logged)
}

pub fn sigaltstack(task: &mut Task, call: &Call) -> Reply {
    let ([new, old, ..], rsp) = (call.arguments, task.registers().general[RSP]);
    let previous = task.describe_alternate_stack(rsp);
    if new != 0 {
        let stack = task.recorder.get(new)?;
        task.set_alternate_stack(stack, rsp)?;
    }
    task.recorder.put_unless_null(old, &previous)
}
