//! The x87, vector and mask registers, and the images that `xsave` makes of them.
//!
//! Real images differ by vendor, and by which parts the kernel happened to leave in use. The guest's
//! always have Intel's layout, count a part as in use only if it differs from its first value, and
//! hold no instruction address.

use core::ops::Range;

/// The size of an `fxsave` image.
pub const LEGACY_SIZE: usize = 512;
const HEADER_END: usize = LEGACY_SIZE + 64;
pub(crate) const X87: u64 = 1;
pub(crate) const SSE: u64 = 2;
const AVX: u64 = 4;
const COMPACTED: u64 = 1 << 63;

/// The parts of a standard image.
#[allow(missing_docs)]
pub mod part {
    use core::ops::Range;

    pub const X87_WORDS: Range<usize> = 0..24;
    pub const MXCSR: Range<usize> = 24..28;
    pub const MXCSR_MASK: Range<usize> = 28..32;
    pub const X87: Range<usize> = 32..160;
    pub const XMM: Range<usize> = 160..416;
    pub const YMM_HIGH: Range<usize> = 576..832;
    pub const MASKS: Range<usize> = 1088..1152;
    pub const ZMM_HIGH: Range<usize> = 1152..1664;
    pub const ZMM_EXTRA: Range<usize> = 1664..2688;
}

/// The components after the header, by their bit in `XCR0`.
pub(crate) const EXTENDED: [(u32, Range<usize>); 4] =
    [(2, part::YMM_HIGH), (5, part::MASKS), (6, part::ZMM_HIGH), (7, part::ZMM_EXTRA)];

/// The size of a standard image with these components.
pub fn standard_size(components: u64) -> usize {
    Image::Standard.size(components)
}

/// A form of saved state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Image {
    /// That of `fxsave`.
    Legacy,
    /// That of `xsave`.
    Standard,
    /// That of `xsavec`, with no gaps.
    Compact,
}

impl Image {
    /// For each extended component: its bit, its place in a [`VectorState`], and its place here.
    fn places(self, components: u64) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
        let mut next = HEADER_END;
        EXTENDED.into_iter().filter(move |(bit, _)| components >> bit & 1 != 0).map(
            move |(bit, ours)| {
                let start = if self == Self::Compact { next } else { ours.start };
                next = start + ours.len();
                (1 << bit, ours, start..next)
            },
        )
    }

    /// The bytes that it takes.
    pub fn size(self, components: u64) -> usize {
        match self {
            Self::Legacy => part::XMM.end,
            _ => self.places(components).last().map_or(HEADER_END, |(_, _, place)| place.end),
        }
    }

    /// The form of an image, the components that it has room for, and those that it holds.
    fn parse(header: &[u8]) -> (Self, u64, u64) {
        let [held, format] = [0, 1].map(|at| u64::from_le_bytes(header.as_chunks().0[at]));
        if format & COMPACTED == 0 {
            (Self::Standard, held, held)
        } else {
            (Self::Compact, format, held)
        }
    }

    /// How much of the image with this header `xrstor` reads.
    pub fn size_by_header(header: &[u8], requested: u64) -> usize {
        let (image, room, held) = Self::parse(header);
        let read = image.places(room).filter(|(bit, ..)| held & requested & bit != 0);
        read.last().map_or(HEADER_END, |(_, _, place)| place.end)
    }
}

/// All of the registers, laid out as in [`part`].
#[derive(Clone)]
#[repr(C, align(64))]
pub struct VectorState(pub [u8; Self::SIZE]);

impl VectorState {
    /// The size of the largest image.
    pub const SIZE: usize = part::ZMM_EXTRA.end;

    /// What a program and a signal handler start with.
    pub const INITIAL: Self = {
        let mut bytes = [0; Self::SIZE];
        (bytes[0], bytes[1]) = (0x7f, 0x03);
        (bytes[part::MXCSR.start], bytes[part::MXCSR.start + 1]) = (0x80, 0x1f);
        (bytes[part::MXCSR_MASK.start], bytes[part::MXCSR_MASK.start + 1]) = (0xff, 0xff);
        Self(bytes)
    };

    /// One element of a vector register.
    pub fn element(&self, register: usize, index: usize, size: usize) -> u64 {
        let start = match (register, index * size) {
            (16.., offset) => part::ZMM_EXTRA.start + 64 * (register - 16) + offset,
            (_, offset @ ..16) => part::XMM.start + 16 * register + offset,
            (_, offset @ ..32) => part::YMM_HIGH.start + 16 * register + offset - 16,
            (_, offset) => part::ZMM_HIGH.start + 32 * register + offset - 32,
        };
        little_endian(&self.0[start..start + size])
    }

    /// A mask register.
    pub fn mask(&self, register: usize) -> u64 {
        u64::from_le_bytes(self.0[part::MASKS].as_chunks().0[register])
    }

    /// The components that differ from their first values.
    pub fn in_use(&self) -> u64 {
        let differs = |part: Range<usize>| self.0[part.clone()] != Self::INITIAL.0[part];
        let extended = EXTENDED.into_iter().map(|(bit, part)| u64::from(differs(part)) << bit);
        u64::from(differs(part::X87_WORDS) || differs(part::X87)) * X87
            + u64::from(differs(part::XMM) || differs(part::MXCSR)) * SSE
            + extended.sum::<u64>()
    }

    /// Writes the `requested` components into an image, and leaves its other bytes alone.
    pub fn save(&self, image: Image, requested: u64, out: &mut [u8]) {
        for (wanted_by, part) in legacy_parts() {
            if requested & wanted_by != 0 {
                out[part.clone()].copy_from_slice(&self.0[part]);
            }
        }
        if image == Image::Legacy {
            return;
        }
        for (_, ours, place) in image.places(requested) {
            out[place].copy_from_slice(&self.0[ours]);
        }
        let header = out[LEGACY_SIZE..].as_chunks_mut::<8>().0;
        let mut held = self.in_use() & requested;
        if image == Image::Compact {
            header[1] = (requested | COMPACTED).to_le_bytes();
        } else {
            held |= u64::from_le_bytes(header[0]) & !requested;
        }
        header[0] = held.to_le_bytes();
    }

    /// Takes the `requested` components from an image. `None` if `xrstor` would fault.
    pub fn restore(&mut self, requested: u64, bytes: &[u8]) -> Option<()> {
        let (image, room, held) = Image::parse(bytes.get(LEGACY_SIZE..HEADER_END)?);
        for (wanted_by, part) in legacy_parts() {
            // A standard image always supplies MXCSR.
            let is_held =
                held & wanted_by & !AVX != 0 || image == Image::Standard && wanted_by & AVX != 0;
            if requested & wanted_by != 0 {
                let source = if is_held { bytes } else { &Self::INITIAL.0 };
                self.0[part.clone()].copy_from_slice(&source[part]);
            }
        }
        Image::Standard.places(requested).for_each(|(_, ours, _)| self.0[ours].fill(0));
        for (_, ours, place) in image.places(room).filter(|(bit, ..)| held & requested & bit != 0) {
            self.0[ours].copy_from_slice(bytes.get(place)?);
        }
        (self.0[part::MXCSR][2..] == [0, 0]).then_some(())
    }

    /// Clears what is no register: instruction and data addresses, and padding.
    pub(crate) fn tidy(&mut self) {
        self.0[5..part::X87_WORDS.end].fill(0);
        self.0[part::MXCSR.start + 2..part::MXCSR_MASK.end]
            .copy_from_slice(&[0, 0, 0xff, 0xff, 0, 0]);
        self.0[part::X87].chunks_mut(16).for_each(|register| register[10..].fill(0));
    }
}

/// The parts before the header, and the components that include each.
fn legacy_parts() -> [(u64, Range<usize>); 4] {
    let control = part::MXCSR.start..part::MXCSR_MASK.end;
    [(X87, part::X87_WORDS), (SSE | AVX, control), (X87, part::X87), (SSE, part::XMM)]
}

/// The value of up to eight bytes.
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_image_give_the_state_back() {
        let mut state = VectorState::INITIAL;
        for (seed, part) in
            [part::X87, part::XMM, part::YMM_HIGH, part::ZMM_EXTRA].into_iter().enumerate()
        {
            state.0[part.start + 1] = seed as u8 + 1;
        }
        for (image, size) in [(Image::Standard, 2688), (Image::Compact, 2432)] {
            let mut bytes = [0; VectorState::SIZE];
            assert_eq!(image.size(0xe7), size);
            state.save(image, 0xe7, &mut bytes[..size]);
            assert_eq!(bytes[LEGACY_SIZE], 0x87);
            let mut restored = VectorState::INITIAL;
            restored.0[part::MASKS.start] = 9;
            restored.restore(0xe7, &bytes[..size]).unwrap();
            assert_eq!(restored.0, state.0);
        }
    }
}
