//! The subset of classic BPF that seccomp filters are written in. A [`Program`] has been checked, so
//! it stays within its bounds and always ends.

use alloc::vec::Vec;

use linux_raw_sys::ptrace as k;

/// `struct seccomp_data`, in the words that a program loads.
pub type Input = [u32; 16];

const CLASS: u32 = 0x07;
const OPERATION: u32 = 0xf0;
const INPUT_BYTES: u32 = size_of::<Input>() as u32;

/// Its instructions are `struct sock_filter`, each in one word.
pub struct Program(Vec<u64>);

/// The code, the two jumps and the constant.
fn fields(word: u64) -> (u32, usize, usize, u32) {
    let [_, _, if_true, if_false, ..] = word.to_le_bytes();
    ((word as u16).into(), if_true.into(), if_false.into(), (word >> 32) as u32)
}

/// Whether seccomp accepts an instruction that has so many after it.
fn is_valid(word: u64, following: usize) -> bool {
    let (code, if_true, if_false, constant) = fields(word);
    let (rest, is_constant) = (code & !CLASS, code & k::BPF_X == 0);
    match (code & CLASS, rest & !k::BPF_X) {
        (k::BPF_LD, _) if rest == k::BPF_ABS => constant < INPUT_BYTES && constant % 4 == 0,
        (k::BPF_LD | k::BPF_LDX, _) if rest == k::BPF_MEM => constant < k::BPF_MEMWORDS,
        (k::BPF_LD | k::BPF_LDX, _) => rest == k::BPF_IMM || rest == k::BPF_LEN,
        (k::BPF_ST | k::BPF_STX, _) => rest == 0 && constant < k::BPF_MEMWORDS,
        (k::BPF_ALU, k::BPF_DIV) => !is_constant || constant != 0,
        (k::BPF_ALU, k::BPF_LSH | k::BPF_RSH) => !is_constant || constant < 32,
        (k::BPF_ALU, k::BPF_NEG) => is_constant,
        (k::BPF_ALU, k::BPF_ADD | k::BPF_SUB | k::BPF_MUL) => true,
        (k::BPF_ALU, k::BPF_AND | k::BPF_OR | k::BPF_XOR) => true,
        (k::BPF_JMP, k::BPF_JA) => is_constant && (constant as usize) < following,
        (k::BPF_JMP, k::BPF_JEQ | k::BPF_JGT | k::BPF_JGE | k::BPF_JSET) => {
            if_true.max(if_false) < following
        }
        (k::BPF_RET, _) => rest == k::BPF_K || rest == k::BPF_A,
        (k::BPF_MISC, _) => rest == k::BPF_TAX || rest == k::BPF_TXA,
        _ => false,
    }
}

/// `None` for a division by zero.
fn calculate(operation: u32, a: u32, operand: u32) -> Option<u32> {
    Some(match operation {
        k::BPF_ADD => a.wrapping_add(operand),
        k::BPF_SUB => a.wrapping_sub(operand),
        k::BPF_MUL => a.wrapping_mul(operand),
        k::BPF_DIV => a.checked_div(operand)?,
        k::BPF_AND => a & operand,
        k::BPF_OR => a | operand,
        k::BPF_XOR => a ^ operand,
        k::BPF_LSH => a.wrapping_shl(operand),
        k::BPF_RSH => a.wrapping_shr(operand),
        _ => a.wrapping_neg(),
    })
}

impl Program {
    pub fn new(words: Vec<u64>) -> Option<Self> {
        let returns = fields(*words.last()?).0 & CLASS == k::BPF_RET;
        let mut backwards = words.iter().rev().enumerate();
        (returns && backwards.all(|(following, &word)| is_valid(word, following)))
            .then_some(Self(words))
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }

    pub fn run(&self, input: &Input) -> u32 {
        let (mut a, mut x, mut memory, mut next) = (0, 0, [0; k::BPF_MEMWORDS as usize], 0);
        loop {
            let (code, if_true, if_false, constant) = fields(self.0[next]);
            next += 1;
            let (rest, operand) = (code & !CLASS, if code & k::BPF_X == 0 { constant } else { x });
            let loaded = || match rest {
                k::BPF_ABS => input[constant as usize / 4],
                k::BPF_MEM => memory[constant as usize],
                k::BPF_LEN => INPUT_BYTES,
                _ => constant,
            };
            let branch = |holds: bool| if holds { if_true } else { if_false };
            match (code & CLASS, code & OPERATION) {
                (k::BPF_LD, _) => a = loaded(),
                (k::BPF_LDX, _) => x = loaded(),
                (k::BPF_ST, _) => memory[constant as usize] = a,
                (k::BPF_STX, _) => memory[constant as usize] = x,
                (k::BPF_ALU, operation) => match calculate(operation, a, operand) {
                    Some(result) => a = result,
                    None => return 0,
                },
                (k::BPF_JMP, k::BPF_JA) => next += constant as usize,
                (k::BPF_JMP, k::BPF_JEQ) => next += branch(a == operand),
                (k::BPF_JMP, k::BPF_JGT) => next += branch(a > operand),
                (k::BPF_JMP, k::BPF_JGE) => next += branch(a >= operand),
                (k::BPF_JMP, _) => next += branch(a & operand != 0),
                (k::BPF_RET, _) => return if rest == k::BPF_A { a } else { constant },
                (_, k::BPF_TXA) => a = x,
                _ => x = a,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn word(code: u32, jumps: [u8; 2], constant: u32) -> u64 {
        u64::from(code) | u64::from(u16::from_le_bytes(jumps)) << 16 | u64::from(constant) << 32
    }

    #[test]
    fn a_program_computes_stores_and_branches() {
        let words = vec![
            word(k::BPF_LD | k::BPF_ABS, [0, 0], 16),
            word(k::BPF_ST, [0, 0], 3),
            word(k::BPF_LDX | k::BPF_MEM, [0, 0], 3),
            word(k::BPF_ALU | k::BPF_MUL | k::BPF_X, [0, 0], 0),
            word(k::BPF_JMP | k::BPF_JGT, [1, 0], 50),
            word(k::BPF_RET | k::BPF_A, [0, 0], 0),
            word(k::BPF_RET, [0, 0], 1),
        ];
        let program = Program::new(words.clone()).unwrap();
        assert_eq!([7, 8].map(|argument| program.run(&[argument; 16])), [49, 1]);
        assert!(Program::new(words[..6].into()).is_none(), "a jump leaves it");
        assert!(Program::new(words[..4].into()).is_none(), "it does not return");
    }

    proptest! {
        #[test]
        fn a_checked_program_stays_in_bounds(parts in prop::collection::vec((0..256u32, 0..4u8, 0..4u8, 0..70u32), 0..200), input: Input) {
            let mut words = vec![word(k::BPF_RET | k::BPF_A, [0, 0], 0)];
            for (code, if_true, if_false, constant) in parts {
                let next = word(code, [if_true, if_false], constant);
                if is_valid(next, words.len()) {
                    words.insert(0, next);
                }
            }
            let program = Program::new(words).unwrap();
            assert_eq!(program.run(&input), program.run(&input));
        }
    }
}
