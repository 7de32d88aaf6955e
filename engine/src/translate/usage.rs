//! Which instructions translated code can run on shadowed memory, and how each uses it.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic};

use crate::access::{has_fixed_operands, operands};
use crate::classify::{Class, classify, has_modrm_operand, needs_host_gs};
use crate::shared_access::{IS_LOCKED, LEAVES, READS, WRITES};

/// How an instruction uses its memory operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Usage {
    pub size: u8,
    /// The bits of a request to `open`.
    pub kind: u8,
}

impl Usage {
    /// `None` if translated code cannot run the instruction on a shadow.
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Option<Self> {
        use Mnemonic::*;
        let is_transfer = match classify(instruction) {
            Class::Plain => false,
            Class::IndirectCall | Class::IndirectJump => true,
            _ => return None,
        };
        let is_push = instruction.mnemonic() == Push;
        match instruction.mnemonic() {
            _ if needs_host_gs(instruction) => return None,
            _ if instruction.is_string_instruction() => {
                return Some(Self { size: 1, kind: LEAVES });
            }
            _ if !has_modrm_operand(instruction) || !has_fixed_operands(instruction) => {
                return None;
            }
            Clflush | Clflushopt | Clwb => return Some(Self { size: 1, kind: READS }),
            Pop => return None,
            _ => {}
        }
        // The stack of a push or a call comes second.
        let all = operands(factory, instruction);
        let operand = all.first().filter(|_| all.len() == 1 || is_push || is_transfer)?;
        let is_locked =
            instruction.has_lock_prefix() || matches!(instruction.mnemonic(), Xchg | Cmpxchg16b);
        let kind = match (operand.reads, operand.writes) {
            (true, false) => READS,
            // A store runs twice, so it must do nothing else.
            (false, _) if instruction.fpu_stack_increment_info().increment() == 0 => WRITES,
            (true, true) if operand.size <= 8 || is_locked => {
                READS | WRITES | if is_locked { IS_LOCKED } else { 0 }
            }
            _ => return None,
        };
        matches!(operand.size, 1 | 2 | 4 | 8..=64)
            .then_some(Self { size: operand.size as u8, kind })
    }

    /// Whether translated code only finds out that the instruction needs the engine's caller.
    pub fn leaves(self) -> bool {
        self.kind == LEAVES
    }
}
