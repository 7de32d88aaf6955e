//! Emulates the instructions that would show the engine to the guest if they ran natively.
//!
//! An instruction either completes and is counted, or returns a [`Stop`] with the registers unchanged.

use iced_x86::{Code, Instruction, Mnemonic};
use linux_raw_sys::general as kernel;
use pinball_guest::GuestAddr;
use pinball_guest::registers::{RAX, RDX, RSP, flags};

use crate::access::address_part;
use crate::classify::{Addresses, general_number};
use crate::cpu::Cpu;
use crate::fault::Fault;
use crate::memory::Memory;
use crate::stop::{Remark, Stop};
use crate::vector::{Image, LEGACY_SIZE, VectorState};

const USER_CODE_SEGMENT: u64 = 0x33;

/// Completes and counts an instruction, and returns the signal that it then raises.
pub(super) fn emulate(
    cpu: &mut Cpu,
    memory: &mut Memory,
    instruction: &Instruction,
) -> Result<Option<Fault>, Stop> {
    use Mnemonic::*;
    let (mut next, mut trap) = (instruction.next_pc(), None);
    let registers = &mut cpu.registers;
    let stack_bytes = u64::from(instruction.stack_pointer_increment().unsigned_abs());
    match instruction.mnemonic() {
        Pushf | Pushfq => {
            let top = registers.sp().wrapping_sub(stack_bytes);
            store(memory, top, &registers.rflags.to_le_bytes()[..stack_bytes as usize])?;
            registers.general[RSP] = top.0;
        }
        Popf | Popfq => {
            let mut bytes = registers.rflags.to_le_bytes();
            load_into(memory, registers.sp(), &mut bytes[..stack_bytes as usize])?;
            registers.rflags = u64::from_le_bytes(bytes) & flags::WRITABLE | flags::ALWAYS;
            registers.general[RSP] = registers.sp().wrapping_add(stack_bytes).0;
        }
        Pause => cpu.pauses += 1,
        Iretq => next = return_from_interrupt(cpu, memory)?,
        Wrfsbase | Wrgsbase | Rdgsbase => access_base(cpu, instruction)?,
        Fxsave | Fxsave64 => save_vectors(cpu, memory, instruction, Image::Legacy)?,
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 => {
            save_vectors(cpu, memory, instruction, Image::Standard)?
        }
        Xsavec | Xsavec64 => save_vectors(cpu, memory, instruction, Image::Compact)?,
        Xrstor | Xrstor64 => restore_vectors(cpu, memory, instruction)?,
        Int1 => trap = Some(Fault::new(kernel::SIGTRAP, kernel::TRAP_BRKPT, next, 1)),
        Int3 | Int if instruction.code() == Code::Int3 || instruction.immediate8() == 3 => {
            trap = Some(Fault::new(kernel::SIGTRAP, kernel::SI_KERNEL, GuestAddr::NULL, 3));
        }
        Int => {
            let error = u64::from(instruction.immediate8()) << 3 | 2;
            return Err(Stop::Fault(Fault { error, ..Fault::GENERAL }));
        }
        _ => return Err(Stop::Fault(Fault::illegal(instruction.pc()))),
    }
    cpu.registers.rip = next.0;
    cpu.count += 1;
    Ok(trap)
}

/// Whether it stores the x87 environment. It then runs natively, and [`clear_x87_addresses`] follows.
pub(super) fn stores_x87_environment(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Fnstenv | Mnemonic::Fnsave)
}

/// The address of the last x87 instruction lies in the code cache. Some CPUs store 0 for it and for
/// the operand's address, and so do we.
pub(super) fn clear_x87_addresses(
    cpu: &Cpu,
    memory: &mut Memory,
    instruction: &Instruction,
) -> Result<(), Stop> {
    let address = operand_address(cpu, instruction, 1)?;
    match instruction.memory_size().size() {
        14 | 94 => store(memory, address + 6, &[0; 8]),
        _ => store(memory, address + 12, &[0; 14]),
    }
}

fn load<const N: usize>(memory: &Memory, address: GuestAddr) -> Result<[u8; N], Stop> {
    let mut bytes = [0; N];
    load_into(memory, address, &mut bytes).map(|()| bytes)
}

fn load_into(memory: &Memory, address: GuestAddr, bytes: &mut [u8]) -> Result<(), Stop> {
    memory.read(address, bytes).map_err(|denied| Stop::denied(denied, Fault::READING))
}

fn store(memory: &mut Memory, address: GuestAddr, bytes: &[u8]) -> Result<(), Stop> {
    memory.write(address, bytes).map_err(|denied| Stop::denied(denied, Fault::WRITING))
}

fn operand_address(
    cpu: &Cpu,
    instruction: &Instruction,
    alignment: u64,
) -> Result<GuestAddr, Stop> {
    let address = instruction.virtual_address(0, 0, |it, _, _| address_part(&cpu.registers, it));
    address.filter(|it| it % alignment == 0).map(GuestAddr).ok_or(Stop::Fault(Fault::GENERAL))
}

fn return_from_interrupt(cpu: &mut Cpu, memory: &Memory) -> Result<GuestAddr, Stop> {
    let frame: [u8; 40] = load(memory, cpu.registers.sp())?;
    let [rip, segment, rflags, rsp, _]: [u64; 5] = zerocopy::transmute!(frame);
    if segment & 0xffff != USER_CODE_SEGMENT {
        cpu.remarks.push(Remark::Refused(Mnemonic::Iretq));
        return Err(Stop::Fault(Fault::illegal(cpu.registers.pc())));
    }
    cpu.registers.rflags = rflags & flags::WRITABLE | flags::ALWAYS;
    cpu.registers.general[RSP] = rsp;
    Ok(GuestAddr(rip))
}

fn access_base(Cpu { registers, .. }: &mut Cpu, instruction: &Instruction) -> Result<(), Stop> {
    let register = instruction.op0_register();
    let value = address_part(registers, register).unwrap_or(0);
    match instruction.mnemonic() {
        Mnemonic::Rdgsbase => {
            let number = usize::from(general_number(register).unwrap_or(0));
            registers.general[number] = registers.gs_base & u64::MAX >> (64 - 8 * register.size());
        }
        _ if !GuestAddr(value).is_canonical() => return Err(Stop::Fault(Fault::GENERAL)),
        Mnemonic::Wrfsbase => registers.fs_base = value,
        _ => registers.gs_base = value,
    }
    Ok(())
}

fn requested_components(cpu: &Cpu) -> u64 {
    let general = &cpu.registers.general;
    (general[RDX] << 32 | general[RAX] & 0xffff_ffff) & cpu.components
}

fn save_vectors(
    cpu: &mut Cpu,
    memory: &mut Memory,
    instruction: &Instruction,
    image: Image,
) -> Result<(), Stop> {
    let is_legacy = image == Image::Legacy;
    let address = operand_address(cpu, instruction, if is_legacy { 16 } else { 64 })?;
    let requested = if is_legacy { 3 } else { requested_components(cpu) };
    let mut buffer = [0; VectorState::SIZE];
    let bytes = &mut buffer[..image.size(requested)];
    memory.read(address, bytes).map_err(|denied| Stop::denied(denied, Fault::WRITING))?;
    cpu.vectors().save(image, requested, bytes);
    store(memory, address, bytes)
}

fn restore_vectors(cpu: &mut Cpu, memory: &Memory, instruction: &Instruction) -> Result<(), Stop> {
    let (address, requested) = (operand_address(cpu, instruction, 64)?, requested_components(cpu));
    let header: [u8; 16] = load(memory, address.wrapping_add(LEGACY_SIZE as u64))?;
    let mut buffer = [0; VectorState::SIZE];
    let bytes = &mut buffer[..Image::size_by_header(&header, requested)];
    load_into(memory, address, bytes)?;
    let mut state = cpu.vectors();
    state.restore(requested, bytes).ok_or(Stop::Fault(Fault::GENERAL))?;
    cpu.set_vectors(&state);
    Ok(())
}
