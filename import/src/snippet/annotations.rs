//! llvm-exegesis's annotations: comments that begin `LLVM-EXEGESIS-`.

use std::ops::Range;

use pinball_format::event::PAGE;

use super::registers::Register;

const PREFIX: &str = "LLVM-EXEGESIS-";
pub const USER_END: u64 = 0x7fff_ffff_f000;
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
    /// The lines that were passed over, and why.
    pub unknown: Vec<(usize, String)>,
}

pub fn overlaps(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

pub fn too_low(address: u64, lowest: u64) -> String {
    format!(
        "{address} ({address:#x}) is below vm.mmap_min_addr, {lowest}, so the kernel refuses to map it"
    )
}

/// A line's code, and the comment after it.
pub fn split_comment(line: &str) -> (&str, &str) {
    let start = ["#", "//"].iter().filter_map(|mark| line.find(mark)).min();
    let (code, comment) = line.split_at(start.unwrap_or(line.len()));
    (code, comment.trim_start_matches(['#', '/']).trim())
}

impl Annotations {
    /// `lowest` is `vm.mmap_min_addr`. An error has its line's number.
    pub fn parse(text: &str, lowest: u64) -> Result<Self, (usize, String)> {
        let mut all = Self::default();
        for (text, line) in text.lines().zip(1..) {
            let mut words = split_comment(text).1.split_whitespace();
            let first = words.next().unwrap_or("").to_ascii_uppercase();
            let Some(kind) = first.strip_prefix(PREFIX) else { continue };
            let arguments = Vec::from_iter(words.take_while(|word| !word.starts_with('#')));
            if !all.add(kind, &arguments, lowest).map_err(|why| (line, format!("{kind}: {why}")))? {
                all.unknown
                    .push((line, format!("{first} is no known annotation, and has no effect")));
            }
        }
        Ok(all)
    }

    /// False if the kind is unknown.
    fn add(&mut self, kind: &str, arguments: &[&str], lowest: u64) -> Result<bool, String> {
        let usage = |form: &str| Err(format!("wrong number of arguments; write {kind} {form}"));
        match (kind, arguments) {
            ("DEFREG", [name, value]) => self.define_register(name, value)?,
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
                let parsed = parsed.map_err(|_| not_hexadecimal(address))?;
                self.address = Some(check_range(parsed, PAGE, lowest)?.start);
            }
            ("SNIPPET-ADDRESS", _) => return usage("HEX-ADDRESS"),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn define_register(&mut self, name: &str, text: &str) -> Result<(), String> {
        let (register, mut value) = (Register::named(name)?, hexadecimal(text)?);
        if value.iter().skip(register.bytes).any(|&byte| byte != 0) {
            let most = 2 * register.bytes;
            return Err(format!("{text} does not fit {name}; give at most {most} hex digits"));
        }
        value.resize(register.bytes, 0);
        self.registers.push((register, value));
        Ok(())
    }

    fn define_memory(&mut self, name: &str, size: &str, value: &str) -> Result<(), String> {
        let (size, pattern) = (decimal(size)?, hexadecimal(value)?);
        if self.memories.iter().any(|memory| memory.name == name) {
            return Err(format!("{name} is defined already; choose another name"));
        } else if !(1..=MOST_DEFINED_BYTES).contains(&size) {
            return Err(format!("the size is {size}; give one from 1 to {MOST_DEFINED_BYTES}"));
        } else if !without_0x(value).len().is_multiple_of(2) {
            return Err(format!("{value} has an odd number of digits; put a 0 before it"));
        }
        self.memories.push(Memory { name: name.into(), size, pattern, addresses: Vec::new() });
        Ok(())
    }

    fn map(&mut self, name: &str, address: u64, lowest: u64) -> Result<(), String> {
        let index = self.memories.iter().position(|memory| memory.name == name);
        let index =
            index.ok_or(format!("{name} is not defined; put its MEM-DEF before this line"))?;
        let range = check_range(address, self.memories[index].size, lowest)?;
        if let Some((other, view)) = self.views().find(|(_, view)| overlaps(view, &range)) {
            let Range { start, end } = view;
            return Err(format!(
                "it overlaps {other}, at {start} to {end}; choose another address"
            ));
        }
        self.memories[index].addresses.push(address);
        Ok(())
    }

    /// Every mapped range, with its name.
    pub fn views(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.memories.iter().flat_map(|it| it.views().map(|view| (it.name.as_str(), view)))
    }
}

fn check_range(start: u64, size: u64, lowest: u64) -> Result<Range<u64>, String> {
    let end = start.saturating_add(size.next_multiple_of(PAGE));
    if !start.is_multiple_of(PAGE) {
        let page = start / PAGE * PAGE;
        Err(format!("{start} ({start:#x}) is not a multiple of {PAGE}; use {page} ({page:#x})"))
    } else if start < lowest {
        let safe = lowest.checked_next_multiple_of(PAGE).unwrap_or(lowest).max(1 << 20);
        Err(format!("{}; use {safe} or above, or lower that sysctl", too_low(start, lowest)))
    } else if end > USER_END {
        Err(format!("{start} ({start:#x}) is past a program's addresses; stay below {USER_END}"))
    } else {
        Ok(start..end)
    }
}

fn without_0x(text: &str) -> &str {
    text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text)
}

fn decimal(text: &str) -> Result<u64, String> {
    let radix = if without_0x(text) == text { 10 } else { 16 };
    u64::from_str_radix(without_0x(text), radix)
        .map_err(|_| format!("'{text}' is not a decimal number; write it as 4096"))
}

fn not_hexadecimal(text: &str) -> String {
    format!("'{text}' is not hexadecimal; write it as 7fff")
}

/// Little-endian bytes, leading zeros included.
fn hexadecimal(text: &str) -> Result<Vec<u8>, String> {
    let digits: Option<Vec<_>> = without_0x(text).chars().map(|it| it.to_digit(16)).collect();
    let digits = digits.filter(|digits| !digits.is_empty()).ok_or_else(|| not_hexadecimal(text))?;
    Ok(digits
        .rchunks(2)
        .map(|pair| pair.iter().fold(0, |byte, &it| byte << 4 | it as u8))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(lines: &[&str]) -> Result<Annotations, (usize, String)> {
        let annotate = |line| format!("# {PREFIX}{line}\r\n");
        Annotations::parse(&lines.iter().map(annotate).collect::<String>(), 65536)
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
            let (number, why) = parse(&["MEM-DEF a 4096 00", line]).unwrap_err();
            assert!(number == 2 && why.contains(cause), "{line}: {why}");
        }
    }
}
