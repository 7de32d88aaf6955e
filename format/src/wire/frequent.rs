//! A short cut for the two events that make up nearly all of a long stream: a system call, and what
//! it wrote. The bytes are bincode's, which takes five times as long over them.

use alloc::vec::Vec;

use super::Malformed;
use crate::event::{Event, Kind, Outcome, Syscall};

/// The numbers of the variants.
const WRITE: u8 = 17;
const SYSCALL: u8 = 19;
const RETURNED: u8 = 0;

/// A first byte that says how many follow. Smaller ones are the number itself.
const TWO_BYTES: u8 = 251;
const FOUR_BYTES: u8 = 252;
const EIGHT_BYTES: u8 = 253;

impl<'a> Event<'a> {
    /// Something to [`decode`](Self::decode) into.
    pub const BLANK: Self = Self { ran: 0, at_call: false, digest: None, kind: Kind::Progress };

    /// Becomes the event at the start of `bytes`, and returns how many it took. Returning the event
    /// would copy it, at the size of its largest kind.
    #[inline(always)]
    pub fn decode(&mut self, bytes: &'a [u8]) -> Result<usize, Malformed> {
        let mut rest = Unread(bytes);
        match self.decode_frequent(&mut rest) {
            Some(()) => Ok(bytes.len() - rest.0.len()),
            None => self.decode_any(bytes),
        }
    }

    #[inline(never)]
    fn decode_any(&mut self, bytes: &'a [u8]) -> Result<usize, Malformed> {
        let length;
        (*self, length) = super::decode(bytes)?;
        Ok(length)
    }

    #[inline(always)]
    fn decode_frequent(&mut self, rest: &mut Unread<'a>) -> Option<()> {
        (self.ran, self.at_call) = (rest.number()?, rest.flag()?);
        self.digest = if rest.flag()? { Some(rest.number()?) } else { None };
        match rest.array()? {
            [WRITE] => self.kind = Kind::Write { address: rest.number()?, data: rest.bytes()? },
            [SYSCALL] => {
                let (number, [arity], mut arguments) = (rest.number()?, rest.array()?, [0; 6]);
                for argument in &mut arguments {
                    *argument = rest.number()?;
                }
                let (path, [RETURNED]) = (rest.bytes()?, rest.array()?) else { return None };
                let (zigzag, r11) = (rest.number()?, rest.number()?);
                let result = (zigzag >> 1) as i64 ^ -(zigzag as i64 & 1);
                let outcome = Outcome::Returned { result, r11 };
                self.kind = Kind::Syscall(Syscall { number, arity, arguments, path, outcome });
            }
            _ => return None,
        }
        Some(())
    }

    /// Appends its encoding to `out`.
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self.kind {
            Kind::Write { address, data } => {
                self.encode_head(WRITE, out);
                put_number(address, out);
                put_bytes(data, out);
            }
            Kind::Syscall(
                ref call @ Syscall { outcome: Outcome::Returned { result, r11 }, .. },
            ) => {
                self.encode_head(SYSCALL, out);
                put_number(call.number, out);
                out.push(call.arity);
                call.arguments.iter().for_each(|&argument| put_number(argument, out));
                put_bytes(call.path, out);
                out.push(RETURNED);
                put_number((result << 1 ^ result >> 63) as u64, out);
                put_number(r11, out);
            }
            _ => self.encode_any(out),
        }
    }

    #[inline(never)]
    fn encode_any(self, out: &mut Vec<u8>) {
        super::encode(&self, out);
    }

    #[inline(always)]
    fn encode_head(&self, variant: u8, out: &mut Vec<u8>) {
        put_number(self.ran, out);
        out.extend_from_slice(&[self.at_call.into(), self.digest.is_some().into()]);
        self.digest.inspect(|&digest| put_number(digest, out));
        out.push(variant);
    }
}

#[inline(always)]
fn put_number(number: u64, out: &mut Vec<u8>) {
    let (first, following) = match number {
        ..0xfb => return out.push(number as u8),
        0xfb..0x1_0000 => (TWO_BYTES, 2),
        0x1_0000..0x1_0000_0000 => (FOUR_BYTES, 4),
        _ => (EIGHT_BYTES, 8),
    };
    // A copy of a fixed length is one instruction.
    out.push(first);
    out.extend_from_slice(&number.to_le_bytes());
    out.truncate(out.len() - 8 + following);
}

#[inline(always)]
fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_number(bytes.len() as u64, out);
    if !bytes.is_empty() {
        out.extend_from_slice(bytes);
    }
}

struct Unread<'a>(&'a [u8]);

impl<'a> Unread<'a> {
    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let first;
        (first, self.0) = self.0.split_first_chunk()?;
        Some(*first)
    }

    #[inline(always)]
    fn flag(&mut self) -> Option<bool> {
        let [byte @ (0 | 1)] = self.array()? else { return None };
        Some(byte == 1)
    }

    #[inline(always)]
    fn number(&mut self) -> Option<u64> {
        match self.array()? {
            [small @ ..TWO_BYTES] => Some(small.into()),
            [TWO_BYTES] => Some(u16::from_le_bytes(self.array()?).into()),
            [FOUR_BYTES] => Some(u32::from_le_bytes(self.array()?).into()),
            [EIGHT_BYTES] => Some(u64::from_le_bytes(self.array()?)),
            _ => None,
        }
    }

    #[inline(always)]
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.0.split_off(..length as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::wire;

    /// Of every length, and often at the edge between two.
    fn number() -> impl Strategy<Value = u64> {
        let any_length = (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift);
        prop_oneof![any_length, 249..256u64, 0xfffe..0x1_0002u64, 0xffff_fffe..0x1_0000_0002u64]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_short_cut_agrees_with_bincode_on_sound_and_damaged_bytes(
            (ran, at_call, digest) in (number(), any::<bool>(), prop::option::of(number())),
            arguments in prop::array::uniform6(number()),
            (address, r11, result, negated) in (number(), number(), number(), any::<bool>()),
            data in prop::collection::vec(any::<u8>(), 0..300),
            (place, damage) in (0..80usize, any::<u8>()),
        ) {
            let result = if negated { !result } else { result } as i64;
            let outcome = Outcome::Returned { result, r11 };
            let call = Syscall { number: address, arity: damage, arguments, path: &data, outcome };
            for kind in [Kind::Write { address, data: &data }, Kind::Syscall(call)] {
                let event = Event { ran, at_call, digest, kind };
                let (mut short, mut long) = (Vec::new(), Vec::new());
                event.encode(&mut short);
                wire::encode(&event, &mut long);
                prop_assert_eq!(&short, &long);

                let mut decoded = Event::BLANK;
                prop_assert!(decoded.decode_frequent(&mut Unread(&long)).is_some());
                prop_assert_eq!(decoded, event);

                short[place % long.len()] = damage;
                for bytes in [&short[..], &long[..place % long.len()]] {
                    let length = decoded.decode(bytes).ok();
                    let expected = wire::decode::<Event>(bytes).ok();
                    prop_assert_eq!(length.map(|length| (decoded, length)), expected);
                }
            }
        }
    }
}
