//! Runs the system's assembler.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, SectionKind};

use super::error::{Mistake, SnippetError};

/// Code that runs at any address.
pub struct Code {
    pub bytes: Vec<u8>,
    /// The offset of each line's first byte, with the line's number, in rising order.
    lines: Vec<(u64, usize)>,
}

impl Code {
    pub fn line_at(&self, offset: u64) -> Option<usize> {
        self.lines.iter().rev().find(|(start, _)| *start <= offset).map(|&(_, line)| line)
    }
}

pub fn assemble(text: &str, scratch: &Path) -> Result<Code, SnippetError> {
    let (source, object) = (scratch.join("code.s"), scratch.join("code.o"));
    fs::write(&source, text).map_err(Mistake::Scratch)?;
    let mut command = Command::new("as");
    command.args(["--64", "-aln", "-o"]).args([&object, &source]).env("LC_ALL", "C");
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(Mistake::NoAssembler)?;
    if !output.status.success() {
        return Err(first_error(&String::from_utf8_lossy(&output.stderr)));
    }
    let lines = String::from_utf8_lossy(&output.stdout).lines().filter_map(listed).collect();
    let mut code = Code { bytes: Vec::new(), lines };
    code.bytes = text_section(&fs::read(&object).map_err(Mistake::Scratch)?, &code)?;
    Ok(code)
}

fn first_error(messages: &str) -> SnippetError {
    let found = messages.lines().find_map(|line| line.split_once(": Error: "));
    let (place, what) = found.unwrap_or(("", messages.lines().last().unwrap_or("it failed")));
    let line = place.rsplit(':').next().and_then(|line| line.parse().ok());
    SnippetError::Wrong(line, Mistake::Syntax(what.into()))
}

/// A line of the listing that has code: `LINE OFFSET BYTES`, and the source after a tab.
fn listed(line: &str) -> Option<(u64, usize)> {
    let mut fields = line.split('\t').next()?.split_whitespace();
    let (line, offset, _bytes) = (fields.next()?, fields.next()?, fields.next()?);
    Some((u64::from_str_radix(offset, 16).ok()?, line.parse().ok()?))
}

fn text_section(object: &[u8], code: &Code) -> Result<Vec<u8>, SnippetError> {
    let elf = ElfFile64::<LittleEndian>::parse(object).map_err(Mistake::NoObject)?;
    let mut bytes = Vec::new();
    for section in elf.sections().filter(|section| section.size() > 0) {
        use SectionKind::*;
        let name = section.name().map_err(Mistake::NoObject)?;
        if name == ".text" {
            if let Some((offset, _)) = section.relocations().next() {
                return Err(SnippetError::Wrong(code.line_at(offset), Mistake::NeedsLinker));
            }
            bytes = section.data().map_err(Mistake::NoObject)?.into();
        } else if matches!(section.kind(), Text | Data | ReadOnlyData | UninitializedData)
            && name != ".eh_frame"
        {
            return Err(Mistake::OtherSection(name.into()).into());
        }
    }
    Ok(bytes)
}
