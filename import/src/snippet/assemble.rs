//! Runs the system's assembler.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, SectionKind};

/// Code that runs at any address.
pub struct Code {
    pub bytes: Vec<u8>,
    /// The offset of each line's first byte, with the line's number, in rising order.
    lines: Vec<(u64, usize)>,
}

/// What is wrong, and on which line if that is known.
pub type Wrong = (Option<usize>, String);

impl Code {
    pub fn line_at(&self, offset: u64) -> Option<usize> {
        self.lines.iter().rev().find(|(start, _)| *start <= offset).map(|&(_, line)| line)
    }
}

pub fn assemble(text: &str, scratch: &Path) -> Result<Code, Wrong> {
    let (source, object) = (scratch.join("code.s"), scratch.join("code.o"));
    let unusable = |error| (None, format!("cannot use {}: {error}; make room", scratch.display()));
    fs::write(&source, text).map_err(unusable)?;
    let mut command = Command::new("as");
    command.args(["--64", "-aln", "-o"]).args([&object, &source]).env("LC_ALL", "C");
    let output = command.stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| (None, format!("cannot run `as`: {error}; install binutils")))?;
    if !output.status.success() {
        return Err(first_error(&String::from_utf8_lossy(&output.stderr)));
    }
    let lines = String::from_utf8_lossy(&output.stdout).lines().filter_map(listed).collect();
    let mut code = Code { bytes: Vec::new(), lines };
    code.bytes = text_section(&fs::read(&object).map_err(unusable)?, &code)?;
    Ok(code)
}

fn first_error(messages: &str) -> Wrong {
    let found = messages.lines().find_map(|line| line.split_once(": Error: "));
    let (place, what) = found.unwrap_or(("", messages.lines().last().unwrap_or("it failed")));
    let line = place.rsplit(':').next().and_then(|line| line.parse().ok());
    (line, format!("the assembler says \"{what}\"; write x86-64 in AT&T syntax"))
}

/// A line of the listing that has code: `LINE OFFSET BYTES`, and the source after a tab.
fn listed(line: &str) -> Option<(u64, usize)> {
    let mut fields = line.split('\t').next()?.split_whitespace();
    let (line, offset, _bytes) = (fields.next()?, fields.next()?, fields.next()?);
    Some((u64::from_str_radix(offset, 16).ok()?, line.parse().ok()?))
}

fn text_section(object: &[u8], code: &Code) -> Result<Vec<u8>, Wrong> {
    let unreadable = |error| (None, format!("`as` wrote no ELF object: {error}; install binutils"));
    let elf = ElfFile64::<LittleEndian>::parse(object).map_err(unreadable)?;
    let mut bytes = Vec::new();
    for section in elf.sections().filter(|section| section.size() > 0) {
        use SectionKind::*;
        let name = section.name().map_err(unreadable)?;
        if name == ".text" {
            if let Some((offset, _)) = section.relocations().next() {
                let why = "it needs a linker, for a symbol that is undefined, global or used as a \
                           number; use local labels, relative to %rip";
                return Err((code.line_at(offset), why.into()));
            }
            bytes = section.data().map_err(unreadable)?.into();
        } else if matches!(section.kind(), Text | Data | ReadOnlyData | UninitializedData)
            && name != ".eh_frame"
        {
            return Err((None, format!("it has the section {name}; give memory with MEM-DEF")));
        }
    }
    Ok(bytes)
}
