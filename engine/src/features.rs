//! What an instruction needs of the CPU that runs it, so that a pinball can say what its replay needs.

use iced_x86::{CpuidFeature, Instruction, Mnemonic};

/// The features beyond the first x86-64 whose instructions a replay runs natively, as the decoder
/// calls them and as we do.
#[rustfmt::skip]
const OPTIONAL: [(CpuidFeature, &str); 43] = {
    use CpuidFeature::*;
    [
        (SSE3, "sse3"), (SSSE3, "ssse3"), (SSE4_1, "sse4_1"), (SSE4_2, "sse4_2"), (POPCNT, "popcnt"),
        (CMPXCHG16B, "cx16"),
        (PCLMULQDQ, "pclmulqdq"), (FMA, "fma"), (MOVBE, "movbe"), (AES, "aes"), (AVX, "avx"),
        (F16C, "f16c"), (FSGSBASE, "fsgsbase"), (BMI1, "bmi1"), (AVX2, "avx2"), (BMI2, "bmi2"),
        (AVX512F, "avx512f"), (AVX512DQ, "avx512dq"), (ADX, "adx"), (AVX512_IFMA, "avx512ifma"),
        (CLFLUSHOPT, "clflushopt"), (CLWB, "clwb"), (AVX512CD, "avx512cd"), (SHA, "sha"),
        (AVX512BW, "avx512bw"), (AVX512VL, "avx512vl"), (AVX512_VBMI, "avx512vbmi"),
        (AVX512_VBMI2, "avx512vbmi2"), (GFNI, "gfni"), (VAES, "vaes"), (VPCLMULQDQ, "vpclmulqdq"),
        (AVX512_VNNI, "avx512vnni"), (AVX512_BITALG, "avx512bitalg"),
        (AVX512_VPOPCNTDQ, "avx512vpopcntdq"), (MOVDIRI, "movdiri"),
        (AVX512_VP2INTERSECT, "avx512vp2intersect"), (SERIALIZE, "serialize"),
        (AVX512_FP16, "avx512fp16"), (AVX_VNNI, "avxvnni"), (AVX512_BF16, "avx512bf16"),
        (AVX_IFMA, "avxifma"), (LZCNT, "lzcnt"), (SSE4A, "sse4a"),
    ]
};

/// The bit of each of the decoder's features, or 0.
static BITS: [u64; 256] = {
    let (mut bits, mut at) = ([0; 256], 0);
    while at < OPTIONAL.len() {
        bits[OPTIONAL[at].0 as usize] = 1 << at;
        at += 1;
    }
    bits
};

/// A set of optional features, and of the groups of instructions whose results depend on the CPU.
/// The bits mean the same throughout one build.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    /// Every feature of the instruction set.
    pub const OPTIONAL: Self = Self((1 << OPTIONAL.len()) - 1);
    /// Compilers emit `tzcnt` for any CPU, since an older one runs it as `bsf`. So it needs BMI1
    /// only if the program was shown that.
    pub const TZCNT: Self = Self(1 << 61);
    /// `rcpps`, `rsqrtps` and their scalar and AVX forms.
    pub const ESTIMATES: Self = Self(1 << 62);
    /// `fsin` and the other transcendental instructions of the x87.
    pub const TRANSCENDENTALS: Self = Self(1 << 63);

    /// All that an instruction needs.
    #[inline]
    pub fn of(instruction: &Instruction) -> Self {
        use Mnemonic::*;
        let group = match instruction.mnemonic() {
            Tzcnt => return Self::TZCNT,
            Rcpps | Rcpss | Rsqrtps | Rsqrtss | Vrcpps | Vrcpss | Vrsqrtps | Vrsqrtss => {
                Self::ESTIMATES
            }
            Fsin | Fcos | Fsincos | Fptan | Fpatan | F2xm1 | Fyl2x | Fyl2xp1 => {
                Self::TRANSCENDENTALS
            }
            _ => Self::default(),
        };
        let features = instruction.cpuid_features().iter();
        Self(features.fold(group.0, |bits, &it| bits | BITS[it as usize % BITS.len()]))
    }

    /// Whether the two sets have a member in common.
    #[inline]
    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Their names, as in [`shown_features`](crate::cpuid::shown_features).
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let bmi1 = if self.meets(Self::TZCNT) { BITS[CpuidFeature::BMI1 as usize] } else { 0 };
        let listed = OPTIONAL.iter().enumerate();
        listed.filter(move |(bit, _)| (self.0 | bmi1) >> bit & 1 != 0).map(|(_, &(_, name))| name)
    }
}
