//! Remembers what is known about each form of instruction. Asking afresh for each instruction
//! would take a tenth of the translator's time, in the decoder's large tables and in branches
//! that cannot be predicted.

use alloc::vec::Vec;

use iced_x86::{Code, Instruction, Mnemonic, OpKind};

use crate::classify::{Class, classify, is_classified_by_operands, is_harmless, kills_flags};
use crate::features::Features;

/// What instructions share if they have one code, and all or none of them name memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Form {
    pub features: Features,
    pub class: Class,
    pub is_harmless: bool,
    pub kills_flags: bool,
    /// It does nothing, and means nothing at another address.
    pub is_padding: bool,
}

impl Form {
    fn of(instruction: &Instruction) -> Self {
        Self {
            features: Features::of(instruction),
            class: classify(instruction),
            is_harmless: is_harmless(instruction),
            kills_flags: kills_flags(instruction),
            is_padding: matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64),
        }
    }
}

/// The position of the latest form that holds for one instruction only.
const NOT_KEPT: u16 = 0;

pub(super) struct Forms {
    seen: Vec<Form>,
    /// By code, without and with memory: the position in `seen`.
    positions: Vec<[u16; 2]>,
}

impl Forms {
    pub fn new() -> Self {
        let seen = alloc::vec![Form::of(&Instruction::new())];
        Self { seen, positions: alloc::vec![[NOT_KEPT; 2]; Code::values().len()] }
    }

    #[inline]
    pub fn of(&mut self, instruction: &Instruction) -> &Form {
        let position = match *self.position(instruction) {
            NOT_KEPT => self.learn(instruction),
            known => known,
        };
        &self.seen[usize::from(position)]
    }

    #[inline]
    fn position(&mut self, instruction: &Instruction) -> &mut u16 {
        let names_memory =
            (instruction.op0_kind() == OpKind::Memory) | (instruction.op1_kind() == OpKind::Memory);
        &mut self.positions[instruction.code() as usize][usize::from(names_memory)]
    }

    #[cold]
    fn learn(&mut self, instruction: &Instruction) -> u16 {
        let form = Form::of(instruction);
        if is_classified_by_operands(instruction.code()) {
            self.seen[usize::from(NOT_KEPT)] = form;
        } else {
            *self.position(instruction) = self.seen.len() as u16;
            self.seen.push(form);
        }
        *self.position(instruction)
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    #[test]
    fn a_remembered_form_fits_every_instruction_that_finds_it() {
        let mut forms = Forms::new();
        let prefixes: [&[u8]; 10] = [
            &[],
            &[0x66],
            &[0x48],
            &[0x45],
            &[0x0f],
            &[0x66, 0x0f],
            &[0xf3, 0x0f],
            &[0x66, 0x0f, 0x38],
            &[0xc5, 0xfd],
            &[0x62, 0xf1, 0x7d, 0x48],
        ];
        for (prefix, pair) in prefixes.iter().flat_map(|it| (0..=u16::MAX).map(move |n| (it, n))) {
            let bytes = [prefix, &pair.to_be_bytes()[..], &[0x80; 12]].concat();
            let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
            assert_eq!(*forms.of(&instruction), Form::of(&instruction), "{bytes:02x?}");
        }
        assert!(forms.seen.len() > 1000);
    }
}
