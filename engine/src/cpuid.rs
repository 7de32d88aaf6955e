//! What `cpuid` shows the guest: the host's CPU, with only the features that we can record.
//!
//! Hiding a feature does not stop a program from using it, so [`Features`] tells which it did use.

use alloc::string::String;
use alloc::vec::Vec;
use core::arch::x86_64::{__cpuid_count, _xgetbv};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::features::Features;
use crate::vector::{EXTENDED, Image};

/// A level of the x86-64 ABI, everything that the host has, or one of Intel's chips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Level {
    V2 = 2,
    V3,
    V4,
    #[default]
    Native,
    Silvermont,
    Goldmont,
    Westmere,
    SandyBridge,
    IvyBridge,
    Haswell,
    Broadwell,
    Skylake,
    AlderLake,
    SkylakeServer,
    CascadeLake,
    CooperLake,
    CannonLake,
    IceLake,
    TigerLake,
    SapphireRapids,
}

/// A chip, with its name as compilers have it, its level of the ABI, the chip whose further
/// features it has too, and its own.
type Chip = (Level, &'static str, Level, Option<Level>, &'static [&'static str]);

#[rustfmt::skip]
const CHIPS: [Chip; 16] = {
    use Level::*;
    [
        (Westmere, "westmere", V2, None, &["aes", "pclmulqdq", "rdtscp"]),
        (Silvermont, "silvermont", V2, Some(Westmere), &["movbe", "rdrand", "prefetchw", "erms"]),
        (Goldmont, "goldmont", V2, Some(Silvermont), &["xsave", "osxsave", "fsgsbase", "rdseed", "clflushopt", "sha"]),
        (SandyBridge, "sandybridge", V2, Some(Westmere), &["xsave", "osxsave", "avx"]),
        (IvyBridge, "ivybridge", V2, Some(SandyBridge), &["f16c", "rdrand", "fsgsbase", "erms"]),
        (Haswell, "haswell", V3, Some(IvyBridge), &[]),
        (Broadwell, "broadwell", V3, Some(Haswell), &["adx", "rdseed", "prefetchw"]),
        (Skylake, "skylake", V3, Some(Broadwell), &["clflushopt"]),
        (AlderLake, "alderlake", V3, Some(Skylake), &["clwb", "sha", "gfni", "vaes", "vpclmulqdq", "rdpid", "movdiri", "fsrm", "serialize", "avxvnni"]),
        (SkylakeServer, "skylake-avx512", V4, Some(Skylake), &["clwb"]),
        (CascadeLake, "cascadelake", V4, Some(SkylakeServer), &["avx512vnni"]),
        (CooperLake, "cooperlake", V4, Some(CascadeLake), &["avx512bf16"]),
        (CannonLake, "cannonlake", V4, Some(Skylake), &["avx512ifma", "avx512vbmi", "sha"]),
        (IceLake, "icelake-server", V4, Some(CannonLake), &["clwb", "avx512vnni", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "gfni", "vaes", "vpclmulqdq", "rdpid", "fsrm"]),
        (TigerLake, "tigerlake", V4, Some(IceLake), &["movdiri", "avx512vp2intersect"]),
        (SapphireRapids, "sapphirerapids", V4, Some(IceLake), &["movdiri", "serialize", "avxvnni", "avx512bf16", "avx512fp16"]),
    ]
};

impl Level {
    /// Every one, the chips last.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Native, Self::V2, Self::V3, Self::V4].into_iter().chain(CHIPS.map(|chip| chip.0))
    }

    /// The inverse of `as u8`.
    pub fn from_number(number: u8) -> Self {
        Self::all().find(|&level| level as u8 == number).unwrap_or_default()
    }

    /// As `--cpu` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::V2 => "x86-64-v2",
            Self::V3 => "x86-64-v3",
            Self::V4 => "x86-64-v4",
            _ => CHIPS.iter().find(|chip| chip.0 == self).map_or("native", |chip| chip.1),
        }
    }

    /// A chip's level of the ABI; any other is its own.
    fn base(self) -> Self {
        CHIPS.iter().find(|chip| chip.0 == self).map_or(self, |chip| chip.2)
    }

    /// Whether it has the feature `name`, which comes with the level `first`.
    fn has(self, name: &str, first: Self) -> bool {
        let Some(&(_, _, base, older, own)) = CHIPS.iter().find(|chip| chip.0 == self) else {
            return first <= self;
        };
        first <= base || own.contains(&name) || older.is_some_and(|older| older.has(name, first))
    }

    /// What a recording at this level must notice the first use of.
    pub fn noticed(self) -> Features {
        let tzcnt = if self.has("bmi1", Self::V3) { Features::TZCNT.0 } else { 0 };
        Features(Features::OPTIONAL.0 | Features::ESTIMATES.0 | tzcnt)
    }

    /// The state components that a guest gets, as bits of `XCR0`.
    pub fn components(self) -> u64 {
        let has_avx = self.has("avx", Self::V3);
        let allowed = if self.base() >= Self::V4 { 0xe7 } else { 0x3 | u64::from(has_avx) << 2 };
        allowed & host_layout().components | 0x3
    }
}

/// The features in one register of one leaf that we allow: bit, name, and the first level with it.
struct Word {
    leaf: (u32, u32),
    register: usize,
    features: &'static [(u8, &'static str, Level)],
}

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

// Left out on purpose: transactions, protection keys, AMX, APX, AVX10, CET, the wait instructions,
// and all that only a kernel can use.
#[rustfmt::skip]
const WORDS: &[Word] = {
    use Level::{Native as N, V2, V3, V4};
    &[
        Word { leaf: (1, 0), register: EDX, features: &[
            (0, "fpu", V2), (4, "tsc", V2), (8, "cx8", V2), (15, "cmov", V2), (19, "clflush", V2),
            (23, "mmx", V2), (24, "fxsr", V2), (25, "sse", V2), (26, "sse2", V2),
        ] },
        Word { leaf: (1, 0), register: ECX, features: &[
            (0, "sse3", V2), (1, "pclmulqdq", N), (9, "ssse3", V2), (12, "fma", V3), (13, "cx16", V2),
            (19, "sse4_1", V2), (20, "sse4_2", V2), (22, "movbe", V3), (23, "popcnt", V2), (25, "aes", N),
            (26, "xsave", V3), (27, "osxsave", V3), (28, "avx", V3), (29, "f16c", V3), (30, "rdrand", N),
        ] },
        Word { leaf: (7, 0), register: EBX, features: &[
            (0, "fsgsbase", N), (3, "bmi1", V3), (5, "avx2", V3), (8, "bmi2", V3), (9, "erms", N),
            (16, "avx512f", V4), (17, "avx512dq", V4), (18, "rdseed", N), (19, "adx", N),
            (21, "avx512ifma", N), (23, "clflushopt", N), (24, "clwb", N), (28, "avx512cd", V4),
            (29, "sha", N), (30, "avx512bw", V4), (31, "avx512vl", V4),
        ] },
        Word { leaf: (7, 0), register: ECX, features: &[
            (1, "avx512vbmi", N), (6, "avx512vbmi2", N), (8, "gfni", N), (9, "vaes", N),
            (10, "vpclmulqdq", N), (11, "avx512vnni", N), (12, "avx512bitalg", N),
            (14, "avx512vpopcntdq", N), (22, "rdpid", N), (27, "movdiri", N),
        ] },
        Word { leaf: (7, 0), register: EDX, features: &[
            (4, "fsrm", N), (8, "avx512vp2intersect", N), (14, "serialize", N), (23, "avx512fp16", N),
        ] },
        Word { leaf: (7, 1), register: EAX, features: &[
            (4, "avxvnni", N), (5, "avx512bf16", N), (23, "avxifma", N),
        ] },
        Word { leaf: (0x8000_0001, 0), register: ECX, features: &[
            (0, "lahf", V2), (5, "lzcnt", V3), (6, "sse4a", N), (8, "prefetchw", N),
        ] },
        Word { leaf: (0x8000_0001, 0), register: EDX, features: &[
            (11, "syscall", V2), (20, "nx", V2), (27, "rdtscp", N), (29, "lm", V2),
        ] },
    ]
};

/// Features whose instructions a replay never runs, or that are only hints, so its CPU may lack them.
const NOT_NEEDED_TO_REPLAY: [&str; 6] = ["erms", "fsrm", "rdrand", "rdseed", "rdpid", "rdtscp"];

fn host(leaf: u32, subleaf: u32) -> [u32; 4] {
    let result = __cpuid_count(leaf, subleaf);
    [result.eax, result.ebx, result.ecx, result.edx]
}

fn host_if_present(leaf: u32, subleaf: u32) -> [u32; 4] {
    if leaf <= host(leaf & 0x8000_0000, 0)[EAX] { host(leaf, subleaf) } else { [0; 4] }
}

/// What `cpuid` tells a guest: `eax`, `ebx`, `ecx` and `edx`.
pub fn identify(level: Level, leaf: u32, subleaf: u32) -> [u32; 4] {
    let mut answer = host(leaf, subleaf);
    let subleaf = if matches!(leaf, 7 | 0xd) { subleaf } else { 0 };
    // The bits that are no instructions: hyper-threading, hypervisor, and the topology leaves.
    let mut allowed: [u32; 4] = match (leaf, subleaf) {
        (1, _) => [!0, !0, 1 << 31, 1 << 28],
        (7, 0) => [!0, 0, 0, 0],
        (7 | 0x19 | 0x1d | 0x1e | 0x24, _) => [0; 4],
        (0xd, _) => return describe_state(level.components(), subleaf),
        (0x8000_0001, _) => [!0, !0, 1 << 22, 0],
        (0x8000_0008, _) => [!0, 0, !0, 0],
        _ => [!0; 4],
    };
    for word in WORDS.iter().filter(|word| word.leaf == (leaf, subleaf)) {
        let shown = word.features.iter().filter(|&&(_, name, first)| level.has(name, first));
        allowed[word.register] |= shown.map(|(bit, ..)| 1 << bit).sum::<u32>();
    }
    answer.iter_mut().zip(allowed).for_each(|(value, allowed)| *value &= allowed);
    answer
}

/// Leaf 13, for the images that the engine makes.
fn describe_state(components: u64, subleaf: u32) -> [u32; 4] {
    let standard = Image::Standard.size(components) as u32;
    match EXTENDED.iter().find(|(bit, _)| *bit == subleaf && components >> bit & 1 != 0) {
        Some((_, part)) => [part.len() as u32, part.start as u32, 0, 0],
        None if subleaf == 0 => [components as u32, standard, standard, 0],
        // `xsaveopt` and `xsavec`.
        None if subleaf == 1 => [0x3, Image::Compact.size(components) as u32, 0, 0],
        None => [0; 4],
    }
}

fn features(wanted: impl Fn(bool, &str, Level) -> bool) -> Vec<&'static str> {
    let mut names = Vec::new();
    let components = host_layout().components;
    for word in WORDS {
        let bits = host_if_present(word.leaf.0, word.leaf.1)[word.register];
        for &(bit, name, first) in word.features {
            let needs = if name.starts_with("avx512") {
                0xe7
            } else {
                0x7 * u64::from(name.starts_with("avx"))
            };
            if wanted(bits >> bit & 1 != 0 && components & needs == needs, name, first) {
                names.push(name);
            }
        }
    }
    names
}

/// The names of the features that a guest is shown here.
pub fn shown_features(level: Level) -> Vec<&'static str> {
    features(|is_here, name, first| is_here && level.has(name, first))
}

/// The features of a level of the ABI that this host lacks.
pub fn missing_for(level: Level) -> Vec<&'static str> {
    features(|is_here, _, first| !is_here && first <= level.base() && level != Level::Native)
}

/// Those of a recording's features that a replay needs and this host lacks.
pub fn missing_to_replay(recorded: &[String]) -> Vec<String> {
    let here = shown_features(Level::Native);
    let is_fine = |name: &str| here.contains(&name) || NOT_NEEDED_TO_REPLAY.contains(&name);
    recorded.iter().filter(|name| !is_fine(name)).cloned().collect()
}

/// The host's vendor, such as `GenuineIntel`.
pub fn vendor() -> String {
    let [_, first, third, second] = host(0, 0);
    String::from_utf8_lossy([first, second, third].map(u32::to_le_bytes).as_flattened())
        .into_owned()
}

pub(crate) fn host_has_bmi2() -> bool {
    host_if_present(7, 0)[EBX] >> 8 & 1 != 0
}

/// How the host's `xsave` lays out the components that we know.
pub(crate) struct HostLayout {
    /// Its bits of `XCR0`; 0 if it has no `xsave`.
    pub components: u64,
    /// Where each of [`EXTENDED`] starts.
    pub offsets: [usize; 4],
}

pub(crate) fn host_layout() -> HostLayout {
    // A byte for the components and 12 bits for each offset. `cpuid` is slow in a virtual machine.
    static PACKED: AtomicU64 = AtomicU64::new(0);
    const KNOWN: u64 = 1 << 63;
    if PACKED.load(Relaxed) == 0 {
        let has_xsave = host(1, 0)[ECX] >> 27 & 1 != 0;
        // SAFETY: `xgetbv` exists where the kernel has turned `xsave` on.
        let components = if has_xsave { unsafe { _xgetbv(0) & 0xe7 } } else { 0 };
        let offset = |bit: u32| if components >> bit & 1 != 0 { host(0xd, bit)[EBX] } else { 0 };
        let offsets = EXTENDED.iter().rfold(0, |all, (bit, _)| all << 12 | u64::from(offset(*bit)));
        PACKED.store(KNOWN | offsets << 8 | components, Relaxed);
    }
    let packed = PACKED.load(Relaxed);
    let offsets = [0, 1, 2, 3].map(|index| (packed >> (8 + 12 * index) & 0xfff) as usize);
    HostLayout { components: packed & 0xff, offsets }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_hides_the_features_above_it() {
        assert_eq!(identify(Level::V2, 1, 0)[ECX] & 1 << 28, 0);
        assert_eq!(identify(Level::V3, 7, 0)[EBX] & 1 << 16, 0);
        assert!(shown_features(Level::V2).contains(&"sse2"));
        assert!(!shown_features(Level::V3).contains(&"avx512f"));
    }

    #[test]
    fn the_use_of_any_hidden_feature_that_a_replay_needs_can_be_noticed() {
        let noticed = Vec::from_iter(Level::V2.noticed().names());
        let hidden = WORDS.iter().flat_map(|word| word.features).filter(|it| it.2 > Level::V2);
        let others = hidden.map(|it| it.1).filter(|name| !NOT_NEEDED_TO_REPLAY.contains(name));
        // The engine emulates `xsave`, and a CPU without `prefetchw` takes it for a `nop`.
        let unnoticed = Vec::from_iter(others.filter(|name| !noticed.contains(name)));
        assert_eq!(unnoticed, ["xsave", "osxsave", "prefetchw"]);
    }

    #[test]
    fn a_chip_has_its_own_features_and_no_later_ones() {
        let has = |chip: Level, name| {
            let mut all = WORDS.iter().flat_map(|word| word.features);
            chip.has(name, all.find(|it| it.1 == name).unwrap().2)
        };
        assert!(has(Level::SandyBridge, "avx") && has(Level::SandyBridge, "aes"));
        assert!(!has(Level::SandyBridge, "avx2") && !has(Level::Westmere, "avx"));
        assert!(
            has(Level::Haswell, "aes") && has(Level::Haswell, "fma") && !has(Level::Haswell, "adx")
        );
        assert!(CHIPS.iter().all(|chip| chip.4.iter().all(|name| has(chip.0, name))));
        assert!(Level::all().all(|level| Level::from_number(level as u8) == level));
    }

    #[test]
    fn a_feature_that_the_host_lacks_is_named() {
        let recorded = ["sse2", "rdrand", "avx9000"].map(String::from);
        assert_eq!(missing_to_replay(&recorded), ["avx9000"]);
    }
}
