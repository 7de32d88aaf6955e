//! Runs `rcpps`, `rsqrtps` and their kin with the answers of another CPU.
//!
//! The host runs the instruction, which settles faults and the rest of the register. The estimates
//! themselves are then replaced.

use iced_x86::{Instruction, Mnemonic, OpKind};
use pinball_guest::GuestAddr;

use super::Dispatcher;
use crate::access::address_part;
use crate::estimates::Function;
use crate::stop::Stop;
use crate::vector::part;

const HALF: usize = 16;

impl Dispatcher<'_> {
    pub(super) fn estimate(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        use Mnemonic::*;
        let function = match instruction.mnemonic() {
            Rcpps | Rcpss | Vrcpps | Vrcpss => Function::Reciprocal,
            _ => Function::ReciprocalRoot,
        };
        let size = match instruction.mnemonic() {
            Rcpss | Rsqrtss | Vrcpss | Vrsqrtss => 4,
            _ => instruction.op0_register().size(),
        };
        let (source, lanes) = (instruction.op_count() - 1, &mut [0; 2 * HALF][..size]);
        if instruction.op_kind(source) == OpKind::Memory {
            let registers = &self.cpu.registers;
            let address =
                instruction.virtual_address(source, 0, |it, _, _| address_part(registers, it));
            self.run_natively(instruction)?;
            // The instruction has just read these bytes.
            let _ = self.memory.peek(GuestAddr(address.unwrap_or(0)), lanes);
        } else {
            self.read_vector(instruction.op_register(source).number(), lanes);
            self.run_natively(instruction)?;
        }
        if let Some(tables) = &self.translator.estimates {
            for lane in lanes.as_chunks_mut().0 {
                *lane = tables.apply(function, u32::from_le_bytes(*lane)).to_le_bytes();
            }
            self.write_vector(instruction.op0_register().number(), lanes);
        }
        Ok(())
    }

    fn read_vector(&mut self, register: usize, lanes: &mut [u8]) {
        let (low, high) = lanes.split_at_mut(lanes.len().min(HALF));
        low.copy_from_slice(&self.cpu.xmm()[HALF * register..][..low.len()]);
        if !high.is_empty() {
            high.copy_from_slice(&self.cpu.vectors().0[part::YMM_HIGH][HALF * register..][..HALF]);
        }
    }

    fn write_vector(&mut self, register: usize, lanes: &[u8]) {
        let (low, high) = lanes.split_at(lanes.len().min(HALF));
        self.cpu.xmm()[HALF * register..][..low.len()].copy_from_slice(low);
        if !high.is_empty() {
            let mut state = self.cpu.vectors();
            state.0[part::YMM_HIGH][HALF * register..][..HALF].copy_from_slice(high);
            self.cpu.set_vectors(&state);
        }
    }
}
