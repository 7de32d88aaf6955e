//! Converts a thread's first registers from PinPlay's names and layout to pinball's.

use pinball_format::event::{Assignment, REGISTER_NAMES, Registers, Vectors};

/// Registers that a 64-bit Linux program cannot change, or that no computation depends on.
const IGNORED: [&str; 13] = [
    "cs",
    "ds",
    "es",
    "ss",
    "fs",
    "gs",
    "fop",
    "fpuip",
    "x87cs",
    "fpudp",
    "x87ds",
    "xinit_bv",
    "xmodified_bv",
];
/// The bits of `XCR0` for x87 and SSE; those with AVX; and those with AVX-512.
const SSE: u64 = 0x3;
const AVX: u64 = 0x7;
const AVX512: u64 = 0xe7;

pub struct State {
    pub general: Registers,
    /// The state components that were logged, as bits of `XCR0`.
    pub components: u64,
    fcw: u16,
    fsw: u16,
    ftw: u8,
    mxcsr: u32,
    x87: [[u8; 16]; 8],
    xmm: [[u8; 16]; 16],
    ymm_high: [[u8; 16]; 16],
    masks: [[u8; 8]; 8],
    zmm_high: [[u8; 32]; 16],
    zmm_extra: [[u8; 64]; 16],
}

/// The first `N` bytes from `start` on, with zeros where there are none.
fn part<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(start + index).copied().unwrap_or(0))
}

/// The value for a general register; `None` for any other.
pub fn assignment(name: &str, bytes: &[u8]) -> Option<Assignment> {
    let name = name.replace('-', "_");
    let register = REGISTER_NAMES.iter().position(|&ours| ours == name)? as u8;
    Some(Assignment { register, value: u64::from_le_bytes(part(bytes, 0)) })
}

impl State {
    /// The registers that a new program starts with.
    pub fn new() -> Self {
        Self {
            general: Registers::default(),
            components: SSE,
            fcw: 0x37f,
            fsw: 0,
            ftw: 0,
            mxcsr: 0x1f80,
            x87: Default::default(),
            xmm: Default::default(),
            ymm_high: Default::default(),
            masks: Default::default(),
            zmm_high: Default::default(),
            zmm_extra: [[0; 64]; 16],
        }
    }

    /// `None` if we have no such register, and its value matters.
    pub fn set(&mut self, name: &str, bytes: &[u8]) -> Option<()> {
        if let Some(Assignment { register, value }) = assignment(name, bytes) {
            self.general.0[usize::from(register)] = value;
            return Some(());
        }
        match name {
            "fcw" => self.fcw = u16::from_le_bytes(part(bytes, 0)),
            "fsw" => self.fsw = u16::from_le_bytes(part(bytes, 0)),
            "ftw" => self.ftw = u8::from_le_bytes(part(bytes, 0)),
            "mxcsr" => self.mxcsr = u32::from_le_bytes(part(bytes, 0)),
            "xcr0" => self.components |= u64::from_le_bytes(part(bytes, 0)) & AVX512,
            _ if IGNORED.contains(&name) => {}
            _ if name.starts_with("bnd") && bytes.iter().all(|&byte| byte == 0) => {}
            _ => self.set_numbered(name, bytes)?,
        }
        Some(())
    }

    fn set_numbered(&mut self, name: &str, bytes: &[u8]) -> Option<()> {
        let (family, number) = name.split_at(name.find(|it: char| it.is_ascii_digit())?);
        match (family, number.parse::<usize>().ok()?) {
            ("st", index @ 0..8) => self.x87[index] = part(bytes, 0),
            ("k", index @ 0..8) => self.masks[index] = part(bytes, 0),
            ("xmm" | "ymm" | "zmm", index @ 16..32) => self.zmm_extra[index - 16] = part(bytes, 0),
            ("xmm", index @ 0..16) => self.xmm[index] = part(bytes, 0),
            ("ymm" | "zmm", index @ 0..16) => {
                (self.xmm[index], self.ymm_high[index]) = (part(bytes, 0), part(bytes, 16));
                self.zmm_high[index] = part(bytes, 32);
            }
            _ => return None,
        }
        self.components |= match family {
            "k" | "zmm" => AVX512,
            "ymm" => AVX,
            _ => SSE,
        };
        Some(())
    }

    pub fn vectors(&self) -> Vectors<'_> {
        Vectors {
            fcw: self.fcw,
            fsw: self.fsw,
            ftw: self.ftw,
            mxcsr: self.mxcsr,
            x87: self.x87.as_flattened(),
            xmm: self.xmm.as_flattened(),
            ymm_high: self.ymm_high.as_flattened(),
            masks: self.masks.as_flattened(),
            zmm_high: self.zmm_high.as_flattened(),
            zmm_extra: self.zmm_extra.as_flattened(),
        }
    }
}
