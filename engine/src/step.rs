//! Runs one instruction alone, and emulates those that would show the engine to the guest.

use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic};
use linux_raw_sys::general as kernel;

use crate::cache::Way;
use crate::classify::{Class, Remark, classify, general_number, uses_gs};
use crate::fault::Fault;
use crate::layout::PAGE;
use crate::machine::{Machine, Next, Stop, stop_for};
use crate::observe::Single;
use crate::registers::{RAX, RCX, RDX, RSP, flags};
use crate::translate::State;
use crate::vector::{Image, LEGACY_SIZE, VectorState};

const USER_CODE_SEGMENT: u64 = 0x33;

impl Machine {
    /// The instruction at `rip`.
    pub fn decode(&self) -> Result<Instruction, Stop> {
        let pc = self.registers.rip;
        let (code, next_page) =
            self.memory.fetch(pc).map_err(|denied| stop_for(denied, Fault::FETCHING))?;
        let mut decoder =
            Decoder::with_ip(64, &code[(pc % PAGE) as usize..], pc, DecoderOptions::NONE);
        let instruction = decoder.decode();
        match (decoder.last_error(), next_page) {
            (DecoderError::NoMoreBytes, Err(denied)) => Err(stop_for(denied, Fault::FETCHING)),
            _ => Ok(instruction),
        }
    }

    fn describe(&mut self, instruction: Instruction) -> Single {
        let mut code = [0; 16];
        let _ = self.memory.peek(instruction.ip(), &mut code[..instruction.len()]);
        let accesses = if self.observer.observes_memory() {
            self.accesses(&instruction)
        } else {
            alloc::vec::Vec::new()
        };
        let general = &self.registers.general;
        Single {
            instruction,
            code,
            accesses,
            count: self.count,
            rsp: general[RSP],
            rax: general[RAX],
        }
    }

    /// Counts the instruction at `rip`, whose work the caller is about to do.
    #[inline]
    pub fn retire(&mut self) {
        if self.observer.is_active() {
            // After `execve` or `rt_sigreturn`, `rip` has moved on already.
            let mut instruction = self.decode().unwrap_or_default();
            instruction.set_ip(self.registers.rip);
            let single = self.describe(instruction);
            self.observer.add_single(&single);
        }
        self.count += 1;
    }

    /// Runs one instruction, breakpoint or not. `None` if it completed and nothing else happened.
    pub fn step(&mut self) -> Option<Stop> {
        self.try_step().err()
    }

    fn try_step(&mut self) -> Result<(), Stop> {
        let instruction = self.decode()?;
        let is_traced = self.registers.rflags & flags::TRAP != 0;
        let single = self.observer.is_active().then(|| self.describe(instruction));
        let trap = match classify(&instruction) {
            Class::Syscall => return Err(Stop::Syscall),
            Class::Unrepeatable => return Err(Stop::Unrepeatable(instruction)),
            Class::Refused => {
                self.remarks.push(Remark::Refused(instruction.mnemonic()));
                return Err(Stop::Fault(Fault::illegal(instruction.ip())));
            }
            Class::Emulated => self.emulate(&instruction)?,
            _ => self.run_natively(&instruction).map(|()| None)?,
        };
        if let Some(mut single) = single {
            single.settle_repeats(self.registers.general[RCX]);
            self.observer.add_single(&single);
            if let Some(address) = self.observer.watches.hit(&single.accesses) {
                return Err(Stop::Watch(address));
            }
        }
        let stepped = Fault::new(kernel::SIGTRAP, kernel::TRAP_TRACE, self.registers.rip, 1);
        trap.or(is_traced.then_some(stepped)).map_or(Ok(()), |trap| Err(Stop::Trap(trap)))
    }

    /// Lets the CPU run the instruction at `rip`, and counts it if it completes.
    pub fn run_natively(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        loop {
            let entry = self.entry(Way::SINGLE)?;
            // The mirror is not needed for one instruction, so the guest can have GS.
            if uses_gs(instruction) {
                self.set_real_gs(Some(self.registers.gs_base));
            }
            let next = self.enter(self.cache.entries[entry as usize].host, State::USUAL, 0);
            if uses_gs(instruction) {
                self.set_real_gs(None);
            }
            match next {
                Next::Stop(stop) => return Err(stop),
                // It wrote to translated code, which has been let go.
                Next::Step => {}
                _ => return Ok(()),
            }
        }
    }

    fn load<const N: usize>(&self, address: u64) -> Result<[u8; N], Stop> {
        let mut bytes = [0; N];
        self.load_into(address, &mut bytes).map(|()| bytes)
    }

    fn load_into(&self, address: u64, bytes: &mut [u8]) -> Result<(), Stop> {
        self.memory.read(address, bytes).map_err(|denied| stop_for(denied, Fault::READING))
    }

    fn store(&mut self, address: u64, bytes: &[u8]) -> Result<(), Stop> {
        self.memory.write(address, bytes).map_err(|denied| stop_for(denied, Fault::WRITING))
    }

    fn operand_address(&self, instruction: &Instruction, alignment: u64) -> Result<u64, Stop> {
        let address =
            instruction.virtual_address(0, 0, |register, _, _| self.address_part(register));
        address.filter(|address| address % alignment == 0).ok_or(Stop::Fault(Fault::GENERAL))
    }

    /// Completes and counts an instruction, and returns the signal that it then raises.
    fn emulate(&mut self, instruction: &Instruction) -> Result<Option<Fault>, Stop> {
        use Mnemonic::*;
        let (mut next, mut trap) = (instruction.next_ip(), None);
        let rsp = self.registers.general[RSP];
        let stack_bytes = u64::from(instruction.stack_pointer_increment().unsigned_abs());
        match instruction.mnemonic() {
            Pushf | Pushfq => {
                let top = rsp.wrapping_sub(stack_bytes);
                self.store(top, &self.registers.rflags.to_le_bytes()[..stack_bytes as usize])?;
                self.registers.general[RSP] = top;
            }
            Popf | Popfq => {
                let mut bytes = self.registers.rflags.to_le_bytes();
                self.load_into(rsp, &mut bytes[..stack_bytes as usize])?;
                self.registers.rflags = u64::from_le_bytes(bytes) & flags::WRITABLE | flags::ALWAYS;
                self.registers.general[RSP] = rsp.wrapping_add(stack_bytes);
            }
            Pause => self.pauses += 1,
            Iretq => next = self.return_from_interrupt()?,
            Wrfsbase | Wrgsbase | Rdgsbase => self.access_base(instruction)?,
            Fnstenv | Fnsave => return self.store_x87_environment(instruction).map(|()| None),
            Fxsave | Fxsave64 => self.save_vectors(instruction, Image::Legacy)?,
            Xsave | Xsave64 | Xsaveopt | Xsaveopt64 => {
                self.save_vectors(instruction, Image::Standard)?
            }
            Xsavec | Xsavec64 => self.save_vectors(instruction, Image::Compact)?,
            Xrstor | Xrstor64 => self.restore_vectors(instruction)?,
            Int1 => trap = Some(Fault::new(kernel::SIGTRAP, kernel::TRAP_BRKPT, next, 1)),
            Int3 | Int if instruction.code() == Code::Int3 || instruction.immediate8() == 3 => {
                trap = Some(Fault::new(kernel::SIGTRAP, kernel::SI_KERNEL, 0, 3));
            }
            Int => {
                let error = u64::from(instruction.immediate8()) << 3 | 2;
                return Err(Stop::Fault(Fault { error, ..Fault::GENERAL }));
            }
            _ => return Err(Stop::Fault(Fault::illegal(instruction.ip()))),
        }
        self.registers.rip = next;
        self.count += 1;
        Ok(trap)
    }

    fn return_from_interrupt(&mut self) -> Result<u64, Stop> {
        let frame: [u8; 40] = self.load(self.registers.general[RSP])?;
        let [rip, segment, rflags, rsp] =
            [0, 1, 2, 3].map(|at| u64::from_le_bytes(frame.as_chunks().0[at]));
        if segment & 0xffff != USER_CODE_SEGMENT {
            self.remarks.push(Remark::Refused(Mnemonic::Iretq));
            return Err(Stop::Fault(Fault::illegal(self.registers.rip)));
        }
        self.registers.rflags = rflags & flags::WRITABLE | flags::ALWAYS;
        self.registers.general[RSP] = rsp;
        Ok(rip)
    }

    fn access_base(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        let register = instruction.op0_register();
        let value = self.address_part(register).unwrap_or(0);
        match instruction.mnemonic() {
            Mnemonic::Rdgsbase => {
                let number = usize::from(general_number(register).unwrap_or(0));
                self.registers.general[number] =
                    self.registers.gs_base & u64::MAX >> (64 - 8 * register.size());
            }
            _ if (value as i64) << 16 >> 16 != value as i64 => {
                return Err(Stop::Fault(Fault::GENERAL));
            }
            Mnemonic::Wrfsbase => self.registers.fs_base = value,
            _ => self.registers.gs_base = value,
        }
        Ok(())
    }

    /// The address of the last x87 instruction lies in the code cache. Some CPUs report 0 for it,
    /// and so do we.
    fn store_x87_environment(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        let address = self.operand_address(instruction, 1)?;
        self.run_natively(instruction)?;
        match instruction.memory_size().size() {
            14 | 94 => self.store(address + 6, &[0; 8]),
            _ => self.store(address + 12, &[0; 14]),
        }
    }

    fn requested_components(&self) -> u64 {
        let general = &self.registers.general;
        (general[RDX] << 32 | general[RAX] & 0xffff_ffff) & self.components
    }

    fn save_vectors(&mut self, instruction: &Instruction, image: Image) -> Result<(), Stop> {
        let is_legacy = image == Image::Legacy;
        let address = self.operand_address(instruction, if is_legacy { 16 } else { 64 })?;
        let requested = if is_legacy { 3 } else { self.requested_components() };
        let mut buffer = [0; VectorState::SIZE];
        let bytes = &mut buffer[..image.size(requested)];
        self.memory.read(address, bytes).map_err(|denied| stop_for(denied, Fault::WRITING))?;
        self.vectors().save(image, requested, bytes);
        self.store(address, bytes)
    }

    fn restore_vectors(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        let address = self.operand_address(instruction, 64)?;
        let header: [u8; 16] = self.load(address.wrapping_add(LEGACY_SIZE as u64))?;
        let mut buffer = [0; VectorState::SIZE];
        let bytes = &mut buffer[..Image::size_by_header(&header, self.requested_components())];
        self.load_into(address, bytes)?;
        let mut state = self.vectors();
        state.restore(self.requested_components(), bytes).ok_or(Stop::Fault(Fault::GENERAL))?;
        self.set_vectors(&state);
        Ok(())
    }
}
