//! llvm-exegesis's annotations: comments that begin `LLVM-EXEGESIS-`.

use std::ops::Range;

use pinball_format::event::PAGE;

use super::error::{AnnotationError, Mistake, SnippetError, USER_END};
use super::registers::Register;
use super::source::Line;

const PREFIX: &str = "LLVM-EXEGESIS-";
const MOST_ANNOTATIONS: usize = 10_000;
const MOST_DEFINED_BYTES: u64 = 1 << 30;

/// A `MEM-DEF` with its `MEM-MAP`s, which are views of the same memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Memory {
    pub name: String,
    pub size: u64,
    /// Little-endian, and repeated to fill it.
    pub pattern: Vec<u8>,
    pub addresses: Vec<u64>,
}

impl Memory {
    pub fn views(&self) -> impl Iterator<Item = Range<u64>> {
        self.addresses.iter().map(|&start| start..start + self.size.next_multiple_of(PAGE))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    /// Each with a little-endian value of its own width.
    pub registers: Vec<(Register, Vec<u8>)>,
    /// `rdi` points to scratch memory.
    pub has_scratch: bool,
    pub memories: Vec<Memory>,
    pub address: Option<u64>,
    /// Lines that have not had the effect that their author may expect, and why.
    pub warnings: Vec<(usize, String)>,
}

pub fn overlaps(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Annotations {
    /// `lowest` is `vm.mmap_min_addr`.
    pub fn parse(lines: &[Line], lowest: u64) -> Result<Self, SnippetError> {
        let (mut all, mut count) = (Self::default(), 0);
        let numbered = lines.iter().zip(1..);
        for (comment, line) in numbered.flat_map(|(it, n)| it.comments.iter().map(move |c| (c, n)))
        {
            let mut words = comment.split_whitespace();
            let first = words.next().unwrap_or("").to_ascii_uppercase();
            let Some(kind) = first.strip_prefix(PREFIX) else { continue };
            let arguments = Vec::from_iter(words.take_while(|word| !word.starts_with('#')).take(4));
            count += 1;
            let added = match count > MOST_ANNOTATIONS {
                true => Err(AnnotationError::TooMany(MOST_ANNOTATIONS)),
                false => all.add(kind, &arguments, lowest),
            };
            let wrong =
                |error| SnippetError::Wrong(Some(line), Mistake::Annotation(kind.into(), error));
            let warning = added.map_err(wrong)?;
            all.warnings.extend(warning.map(|warning| (line, warning)));
        }
        Ok(all)
    }

    /// Returns a warning, if the annotation calls for one.
    fn add(
        &mut self,
        kind: &str,
        arguments: &[&str],
        lowest: u64,
    ) -> Result<Option<String>, AnnotationError> {
        let usage = |form| Err(AnnotationError::Arguments(form));
        match (kind, arguments) {
            ("DEFREG", [name, value]) => return self.define_register(name, value),
            ("DEFREG", _) => return usage("REGISTER HEX-VALUE"),
            ("LIVEIN", [name]) => self.has_scratch |= Register::named(name)?.name == "rdi",
            ("LOOP-REGISTER", [name]) => drop(Register::named(name)?),
            ("LIVEIN" | "LOOP-REGISTER", _) => return usage("REGISTER"),
            ("MEM-DEF", [name, size, value]) => self.define_memory(name, size, value)?,
            ("MEM-DEF", _) => return usage("NAME DECIMAL-SIZE HEX-VALUE"),
            ("MEM-MAP", [name, address]) => self.map(name, decimal(address)?, lowest)?,
            ("MEM-MAP", _) => return usage("NAME DECIMAL-ADDRESS"),
            ("SNIPPET-ADDRESS", [address]) => {
                let parsed = u64::from_str_radix(without_0x(address), 16);
                let parsed =
                    parsed.map_err(|_| AnnotationError::NotHexadecimal(address.to_string()))?;
                self.address = Some(check_range(parsed, PAGE, lowest)?.start);
            }
            ("SNIPPET-ADDRESS", _) => return usage("HEX-ADDRESS"),
            _ => {
                return Ok(Some(format!(
                    "{PREFIX}{kind:.40} is no known annotation, and has no effect"
                )));
            }
        }
        Ok(None)
    }

    fn define_register(
        &mut self,
        name: &str,
        text: &str,
    ) -> Result<Option<String>, AnnotationError> {
        let (register, mut value) = (Register::named(name)?, hexadecimal(text)?);
        if value.iter().skip(register.bytes).any(|&byte| byte != 0) {
            let (value, digits) = (text.into(), 2 * register.bytes);
            return Err(AnnotationError::TooWide { value, register: name.into(), digits });
        }
        value.resize(register.bytes, 0);
        let mut warning = None;
        if let Some(fixed) = register.fixed_value() {
            let bytes = fixed.to_le_bytes()[..register.bytes].to_vec();
            let was_meant = value != bytes && value.iter().any(|&byte| byte != 0);
            warning = was_meant.then(|| {
                format!("{name} gets {fixed:x} whatever the value, as in llvm-exegesis; load another in the code")
            });
            value = bytes;
        }
        self.registers.push((register, value));
        Ok(warning)
    }

    fn define_memory(
        &mut self,
        name: &str,
        size: &str,
        value: &str,
    ) -> Result<(), AnnotationError> {
        let (size, pattern) = (decimal(size)?, hexadecimal(value)?);
        if self.memories.iter().any(|memory| memory.name == name) {
            return Err(AnnotationError::Redefined(name.into()));
        } else if !(1..=MOST_DEFINED_BYTES).contains(&size) {
            return Err(AnnotationError::Size { size, most: MOST_DEFINED_BYTES });
        } else if !without_0x(value).len().is_multiple_of(2) {
            return Err(AnnotationError::OddDigits(value.into()));
        }
        self.memories.push(Memory { name: name.into(), size, pattern, addresses: Vec::new() });
        Ok(())
    }

    fn map(&mut self, name: &str, address: u64, lowest: u64) -> Result<(), AnnotationError> {
        let index = self.memories.iter().position(|memory| memory.name == name);
        let index = index.ok_or_else(|| AnnotationError::Undefined(name.into()))?;
        let range = check_range(address, self.memories[index].size, lowest)?;
        if let Some((other, view)) = self.views().find(|(_, view)| overlaps(view, &range)) {
            return Err(AnnotationError::Overlap { other: other.into(), view });
        }
        self.memories[index].addresses.push(address);
        Ok(())
    }

    /// Every mapped range, with its name.
    pub fn views(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.memories.iter().flat_map(|it| it.views().map(|view| (it.name.as_str(), view)))
    }
}

fn check_range(address: u64, size: u64, lowest: u64) -> Result<Range<u64>, AnnotationError> {
    let end = address.saturating_add(size.next_multiple_of(PAGE));
    if !address.is_multiple_of(PAGE) {
        Err(AnnotationError::Unaligned { address, page: address / PAGE * PAGE })
    } else if address < lowest {
        let safe = lowest.checked_next_multiple_of(PAGE).unwrap_or(lowest).max(1 << 20);
        Err(AnnotationError::TooLow { address, lowest, safe })
    } else if end > USER_END {
        Err(AnnotationError::TooHigh(address))
    } else {
        Ok(address..end)
    }
}

fn without_0x(text: &str) -> &str {
    text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text)
}

fn decimal(text: &str) -> Result<u64, AnnotationError> {
    let radix = if without_0x(text) == text { 10 } else { 16 };
    u64::from_str_radix(without_0x(text), radix)
        .map_err(|_| AnnotationError::NotDecimal(text.into()))
}

/// Little-endian bytes, leading zeros included.
fn hexadecimal(text: &str) -> Result<Vec<u8>, AnnotationError> {
    let digits: Option<Vec<_>> = without_0x(text).chars().map(|it| it.to_digit(16)).collect();
    let digits = digits
        .filter(|digits| !digits.is_empty())
        .ok_or_else(|| AnnotationError::NotHexadecimal(text.into()))?;
    Ok(digits
        .rchunks(2)
        .map(|pair| pair.iter().fold(0, |byte, &it| byte << 4 | it as u8))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(lines: &[&str]) -> Result<Annotations, SnippetError> {
        let annotate = |line| format!("# {PREFIX}{line}\r\n");
        Annotations::parse(
            &crate::snippet::source::split(&lines.iter().map(annotate).collect::<String>()),
            65536,
        )
    }

    #[test]
    fn a_value_is_hexadecimal_and_an_address_decimal() {
        let found =
            parse(&["MEM-DEF a 10 2147483647", "MEM-MAP a 1048576", "defreg ecx 1f"]).unwrap();
        assert_eq!(found.memories[0].pattern, [0x47, 0x36, 0x48, 0x47, 0x21]);
        assert_eq!(Vec::from_iter(found.views()), [("a", 0x100000..0x101000)]);
        assert_eq!(found.registers[0].1, [0x1f, 0, 0, 0]);
    }

    #[test]
    fn a_wrong_annotation_has_its_line_and_cause() {
        for (line, cause) in [
            ("MEM-MAP a 8192", "below vm.mmap_min_addr, 65536"),
            ("MEM-MAP a 1048577", "not a multiple of 4096"),
            ("MEM-MAP b 1048576", "b is not defined"),
            ("MEM-DEF a 1 00", "defined already"),
            ("MEM-DEF b 1 123", "odd number"),
            ("DEFREG RAX", "REGISTER HEX-VALUE"),
            ("DEFREG AL 100", "does not fit"),
            ("DEFREG XMM32 0", "no register"),
            ("SNIPPET-ADDRESS 80000000000000", "past a program's addresses"),
        ] {
            let why = parse(&["MEM-DEF a 4096 00", line]).unwrap_err().to_string();
            assert!(why.starts_with("line 2: ") && why.contains(cause), "{line}: {why}");
        }
    }
}
