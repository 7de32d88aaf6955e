//! Lays out the stack that a program starts with, as the kernel does.

use alloc::vec::Vec;

use linux_raw_sys::auxvec::{AT_EXECFN, AT_NULL, AT_PLATFORM, AT_RANDOM};
use pinball_guest::GuestAddr;
use zerocopy::IntoBytes;

use crate::state::Appearance;

/// What a program is started with.
pub struct Command<'a> {
    pub path: &'a [u8],
    pub arguments: &'a [Vec<u8>],
    pub environment: &'a [Vec<u8>],
}

/// Strings in a row, each with a zero after it.
pub fn terminated(strings: &[Vec<u8>]) -> Vec<u8> {
    strings.iter().flat_map(|string| string.iter().copied().chain([0])).collect()
}

/// The addresses of [`terminated`] strings that lie at `start`, and then a null.
pub fn pointers(strings: &[Vec<u8>], start: u64) -> impl Iterator<Item = u64> {
    let step =
        |next: &mut u64, it: &Vec<u8>| Some(core::mem::replace(next, *next + it.len() as u64 + 1));
    strings.iter().scan(start, step).chain([0])
}

pub struct FirstStack {
    /// The stack pointer.
    pub start: GuestAddr,
    /// Everything from there to the top.
    pub bytes: Vec<u8>,
    pub appearance: Appearance,
}

impl FirstStack {
    pub fn new(
        top: GuestAddr,
        command: &Command,
        random: [u8; 16],
        auxiliary: &[(u32, u64)],
    ) -> Self {
        let (arguments, environment) =
            (terminated(command.arguments), terminated(command.environment));
        let parts: [&[u8]; 6] =
            [&random, b"x86_64\0", &arguments, &environment, command.path, &[0; 9]];
        let at = |part: usize| top - parts[part..].iter().map(|it| it.len() as u64).sum::<u64>();
        let own =
            [(AT_RANDOM, at(0).0), (AT_PLATFORM, at(1).0), (AT_EXECFN, at(4).0), (AT_NULL, 0)];
        let pairs = auxiliary.iter().chain(&own);
        let auxiliary: Vec<u64> = pairs.flat_map(|&(key, value)| [key.into(), value]).collect();

        let mut words = alloc::vec![command.arguments.len() as u64];
        words.extend(pointers(command.arguments, at(2).0));
        words.extend(pointers(command.environment, at(3).0));
        words.extend(&auxiliary);
        let start = GuestAddr((at(0).0 - 8 * words.len() as u64) & !15);
        let mut bytes = words.as_bytes().to_vec();
        bytes.resize((at(0) - start) as usize, 0);
        bytes.extend(parts.concat());
        let (arguments, environment) = (at(2)..at(3), at(3)..at(4));
        let appearance =
            Appearance { arguments, environment, auxiliary: auxiliary.as_bytes().into() };
        Self { start, bytes, appearance }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_program_finds_its_strings_from_an_aligned_stack_pointer(
            lists in prop::array::uniform2(prop::collection::vec(prop::collection::vec(1..=255u8, 0..9), 0..5)),
        ) {
            let command = Command { path: b"/bin/x", arguments: &lists[0], environment: &lists[1] };
            let top = GuestAddr(0x7000_0000);
            let stack = FirstStack::new(top, &command, [7; 16], &[(6, 4096)]);
            assert_eq!((stack.start.0 % 16, stack.start + stack.bytes.len() as u64), (0, top));
            let string = |at: u64| stack.bytes[(at - stack.start.0) as usize..].split(|&it| it == 0).next().unwrap().to_vec();
            let mut words = stack.bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            assert_eq!(words.next(), Some(lists[0].len() as u64));
            for list in &lists {
                assert_eq!(&words.by_ref().take_while(|&it| it != 0).map(string).collect::<Vec<_>>(), list);
            }
            let rest: Vec<_> = words.take(10).collect();
            assert_eq!((&rest[..2], rest[6], string(rest[7]), rest[8]), (&[6, 4096][..], AT_EXECFN.into(), b"/bin/x".into(), 0));
        }
    }
}
