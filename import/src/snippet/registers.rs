//! The registers that an annotation can name, and the instructions that load them.

use super::error::AnnotationError;

const LEGACY: [[&str; 4]; 8] = [
    ["rax", "eax", "ax", "al"],
    ["rcx", "ecx", "cx", "cl"],
    ["rdx", "edx", "dx", "dl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rsp", "esp", "sp", "spl"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
];
const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;

/// In the order in which they must be loaded: the earlier ones need a stack, or other registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Segment,
    /// With its depth in the x87 stack.
    X87(usize),
    Vector,
    Control,
    Flags,
    General,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Register {
    /// In lower case.
    pub name: String,
    pub bytes: usize,
    pub class: Class,
}

pub fn general_names() -> impl Iterator<Item = [String; 4]> {
    let numbered = (8..16).map(|number| ["", "d", "w", "b"].map(|end| format!("r{number}{end}")));
    LEGACY.into_iter().map(|names| names.map(String::from)).chain(numbered)
}

impl Register {
    pub fn named(text: &str) -> Result<Self, AnnotationError> {
        let name = text.trim_start_matches('%').to_ascii_lowercase();
        let width = general_names().find_map(|names| names.iter().position(|it| *it == name));
        let (stem, number) =
            name.split_at(name.find(|it: char| it.is_ascii_digit()).unwrap_or(name.len()));
        let (bytes, class) = match (width, stem, number.parse::<usize>().ok()) {
            (Some(width), ..) => (8 >> width, Class::General),
            (_, "xmm", Some(0..32)) => (16, Class::Vector),
            (_, "ymm", Some(0..32)) => (32, Class::Vector),
            (_, "zmm", Some(0..32)) => (64, Class::Vector),
            (_, "k" | "mm", Some(0..8)) => (8, Class::Vector),
            (_, "st" | "fp", Some(depth @ 0..8)) => (10, Class::X87(depth)),
            _ => match name.as_str() {
                "ah" | "ch" | "dh" | "bh" => (1, Class::General),
                "fs" | "gs" => (8, Class::Segment),
                "eflags" | "rflags" => (8, Class::Flags),
                "df" => (1, Class::Flags),
                "mxcsr" => (4, Class::Control),
                "fpcw" => (2, Class::Control),
                _ => return Err(AnnotationError::UnknownRegister(text.into())),
            },
        };
        Ok(Self { name, bytes, class })
    }

    /// llvm-exegesis gives the control registers their values at reset, which mask every exception.
    pub fn fixed_value(&self) -> Option<u32> {
        (self.class == Class::Control).then_some(if self.name == "mxcsr" { 0x1f80 } else { 0x37f })
    }

    /// Assembly that loads it from the operand `from`, which holds `value`.
    pub fn load(&self, from: &str, value: &[u8]) -> String {
        let name = self.name.as_str();
        let arch_prctl =
            |code| format!("mov $158, %eax; mov ${code}, %edi; mov {from}, %rsi; syscall");
        let is_evex =
            self.bytes == 64 || name.get(3..).and_then(|it| it.parse().ok()) >= Some(16u8);
        match (self.class, name) {
            (Class::Segment, "fs") => arch_prctl(ARCH_SET_FS),
            (Class::Segment, _) => arch_prctl(ARCH_SET_GS),
            (Class::X87(_), _) => format!("fldt {from}"),
            (Class::Control, "mxcsr") => format!("ldmxcsr {from}"),
            (Class::Control, _) => format!("fldcw {from}"),
            (Class::Flags, "df") => if value == [0] { "cld" } else { "std" }.into(),
            (Class::Flags, _) => format!("pushq {from}; popfq"),
            // The assembler gives `%ah` no prefix here, since the operand needs none.
            (Class::General, _) => format!("mov {from}, %{name}"),
            (Class::Vector, _) if name.starts_with('k') => format!("kmovq {from}, %{name}"),
            (Class::Vector, _) if self.bytes == 8 => format!("movq {from}, %{name}"),
            (Class::Vector, _) if is_evex => format!("vmovdqu64 {from}, %{name}"),
            (Class::Vector, _) if self.bytes == 32 => format!("vmovdqu {from}, %{name}"),
            (Class::Vector, _) => format!("movdqu {from}, %{name}"),
        }
    }
}
