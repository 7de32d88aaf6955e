//! The program around a snippet: its copies, an exit, and then the set-up, where it starts.

use std::fmt::Write;
use std::ops::Range;

use pinball_format::event::PAGE;

use super::annotations::{Annotations, Memory, overlaps};
use super::error::USER_END;
use super::registers::{Class, general_names};

/// `mov $231, %eax; xor %edi, %edi; syscall`
pub const EXIT: [u8; 9] = [0xb8, 0xe7, 0, 0, 0, 0x31, 0xff, 0x0f, 0x05];
pub const EXIT_INSTRUCTIONS: u64 = 3;
/// Of the stack, and of what `rdi` points to.
const AREA_BYTES: u64 = 1 << 20;
/// Far from what snippets map, and from each other.
const SPACING: u64 = 1 << 40;
const FIRST_PLACE: u64 = 16 * SPACING;
const PRIVATE_ZEROS: u32 = 0x22;
const SHARED: u32 = 0x01;
const FIXED_NOREPLACE: u32 = 0x10_0000;

/// Where the program's own parts lie.
pub struct Layout {
    /// The copies of the snippet.
    pub snippet: Range<u64>,
    pub stack: Range<u64>,
    pub scratch: Option<Range<u64>>,
}

impl Layout {
    pub fn new(annotations: &Annotations, code_bytes: u64) -> Self {
        let is_free = |&start: &u64| {
            let place = start - SPACING / 2..start + SPACING / 2;
            let snippet = annotations.address.is_some_and(|address| place.contains(&address));
            !snippet && annotations.views().all(|(_, view)| !overlaps(&view, &place))
        };
        let mut places = (FIRST_PLACE..).step_by(SPACING as usize).filter(is_free);
        let [code, stack, scratch] = [(); 3].map(|()| places.next().unwrap_or(USER_END));
        let start = annotations.address.unwrap_or(code);
        Self {
            snippet: start..start + code_bytes,
            stack: stack..stack + AREA_BYTES,
            scratch: annotations.has_scratch.then_some(scratch..scratch + AREA_BYTES),
        }
    }

    /// The first address after the exit.
    pub fn entry(&self) -> u64 {
        self.snippet.end + EXIT.len() as u64
    }
}

/// Assembly that leaves only the snippet's memory, sets its registers and jumps to it.
pub fn set_up(annotations: &Annotations, layout: &Layout) -> String {
    let mut out = Assembly::default();
    out.line("entry:");
    out.call(11, &[0, layout.snippet.start]);
    out.line("lea end + 4095(%rip), %rdi; and $-4096, %rdi");
    out.line(&format!("movabs ${USER_END}, %rsi; sub %rdi, %rsi; mov $11, %eax; syscall"));
    for area in [&layout.stack].into_iter().chain(&layout.scratch) {
        out.map(area, PRIVATE_ZEROS);
    }
    out.line(&format!("movabs ${}, %rsp", layout.stack.start + AREA_BYTES / 2));
    annotations.memories.iter().for_each(|memory| out.define(memory));
    out.set_registers(annotations, layout);
    out.line(&format!("jmp entry - {}", layout.entry() - layout.snippet.start));
    format!("{}refused: ud2\n{}end:\n", out.code, out.data)
}

#[derive(Default)]
struct Assembly {
    code: String,
    data: String,
    constants: usize,
}

impl Assembly {
    fn line(&mut self, line: &str) {
        self.code.extend([line, "\n"]);
    }

    /// An operand for these bytes.
    fn constant(&mut self, bytes: &[u8]) -> String {
        self.constants += 1;
        let bytes = Vec::from_iter(bytes.iter().map(u8::to_string)).join(",");
        let _ = writeln!(self.data, "constant{}: .byte {bytes}", self.constants);
        format!("constant{}(%rip)", self.constants)
    }

    fn call(&mut self, number: u32, arguments: &[u64]) {
        for (value, register) in arguments.iter().zip(["rdi", "rsi", "rdx", "r10"]) {
            self.line(&format!("movabs ${value}, %{register}"));
        }
        self.line(&format!("mov ${number}, %eax; syscall"));
    }

    /// A shared mapping is of the descriptor in `r8`. On a failure `rdi` still has the address.
    fn map(&mut self, range: &Range<u64>, flags: u32) {
        self.line("xor %r9d, %r9d");
        self.call(9, &[range.start, range.end - range.start, 3, (flags | FIXED_NOREPLACE).into()]);
        self.line("cmp %rax, %rdi; jne refused");
    }

    fn define(&mut self, memory: &Memory) {
        let Some(first) = memory.views().next() else { return };
        if memory.addresses.len() == 1 {
            self.map(&first, PRIVATE_ZEROS);
        } else {
            let name = self.constant(b"snippet\0");
            self.line(&format!("lea {name}, %rdi; xor %esi, %esi; mov $319, %eax; syscall"));
            self.line(&format!(
                "mov %rax, %r8; mov %rax, %rdi; mov ${}, %esi",
                first.end - first.start
            ));
            self.call(77, &[]);
            memory.views().for_each(|view| self.map(&view, SHARED));
        }
        if memory.pattern.iter().any(|&byte| byte != 0) {
            let (pattern, start) = (self.constant(&memory.pattern), first.start);
            let once = memory.size.min(memory.pattern.len() as u64);
            self.line(&format!("lea {pattern}, %rsi; movabs ${start}, %rdi; mov ${once}, %ecx"));
            // The second copy overlaps its source, which repeats the pattern.
            let rest = memory.size - once;
            self.line(&format!("rep movsb; movabs ${start}, %rsi; mov ${rest}, %ecx; rep movsb"));
        }
    }

    fn set_registers(&mut self, annotations: &Annotations, layout: &Layout) {
        let of = |wanted: &dyn Fn(Class) -> bool| {
            Vec::from_iter(annotations.registers.iter().filter(|(it, _)| wanted(it.class)))
        };
        let load = |out: &mut Self, (register, value): &(super::registers::Register, Vec<u8>)| {
            let from = out.constant(value);
            out.line(&register.load(&from, value));
        };
        of(&|class| class == Class::Segment).into_iter().for_each(|it| load(self, it));
        let depths = (0..8).rev().map(|depth| of(&|class| class == Class::X87(depth)).pop());
        for defined in depths.skip_while(Option::is_none) {
            match defined {
                Some(defined) => load(self, defined),
                None => self.line("fldz"),
            }
        }
        self.line("pushq $0; popfq");
        for [name, ..] in general_names().filter(|[name, ..]| name != "rsp") {
            self.line(&format!("mov $0, %{name}"));
        }
        if let Some(scratch) = &layout.scratch {
            self.line(&format!("movabs ${}, %rdi", scratch.start));
        }
        let mut rest = of(&|class| class >= Class::Vector);
        rest.sort_by_key(|(register, _)| register.class);
        rest.into_iter().for_each(|it| load(self, it));
    }
}

/// A static executable whose one segment is `code`.
pub fn executable(code: &[u8], layout: &Layout) -> Vec<u8> {
    let (address, length) = (layout.snippet.start, code.len() as u64);
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let words = [
        1 << 32 | 62 << 16 | 2, // version 1, x86-64, an executable
        layout.entry(),
        64,                  // the program header's offset
        0,                   // no sections
        56 << 48 | 64 << 32, // the sizes of both headers
        1,                   // one program header
        5 << 32 | 1,         // PT_LOAD, to read and execute
        PAGE,
        address,
        address,
        length,
        length,
        PAGE,
    ];
    file.extend(words.into_iter().flat_map(u64::to_le_bytes));
    file.resize(PAGE as usize, 0);
    file.extend_from_slice(code);
    file
}
