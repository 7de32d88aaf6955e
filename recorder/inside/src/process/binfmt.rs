//! The rules of `binfmt_misc`, by which the kernel runs other kinds of file through an interpreter.

use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Sysno};

use crate::host::files::{self, CWD};

#[derive(Debug, Default, PartialEq)]
pub struct Rule {
    pub interpreter: Vec<u8>,
    /// The interpreter gets the program's own first argument as well as its path.
    pub keeps_first_argument: bool,
    extension: Option<Vec<u8>>,
    offset: usize,
    magic: Vec<u8>,
    mask: Vec<u8>,
}

impl Rule {
    /// `None` for a rule that is disabled, and for the folder's other files.
    fn parse(text: &[u8]) -> Option<Self> {
        let bytes = |hex: &[u8]| -> Option<Vec<u8>> {
            hex.chunks(2).map(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 16).ok()).collect()
        };
        let mut rule = Self::default();
        for line in text.strip_prefix(b"enabled\n")?.split(|&byte| byte == b'\n') {
            let mut words = line.splitn(2, |&byte| byte == b' ');
            match (words.next()?, words.next().unwrap_or_default()) {
                (b"interpreter", path) => rule.interpreter = path.into(),
                (b"flags:", flags) => rule.keeps_first_argument = flags.contains(&b'P'),
                (b"extension", ending) => rule.extension = Some(ending.into()),
                (b"offset", number) => rule.offset = str::from_utf8(number).ok()?.parse().ok()?,
                (b"magic", hex) => rule.magic = bytes(hex)?,
                (b"mask", hex) => rule.mask = bytes(hex)?,
                _ => {}
            }
        }
        (!rule.interpreter.is_empty()).then_some(rule)
    }

    fn matches(&self, name: &[u8], start: &[u8]) -> bool {
        let agrees = |(at, wanted): (usize, &u8)| {
            let found = start.get(self.offset + at).unwrap_or(&0);
            (found ^ wanted) & self.mask.get(at).unwrap_or(&0xff) == 0
        };
        match &self.extension {
            Some(ending) => name.ends_with(ending),
            None => self.magic.iter().enumerate().all(agrees),
        }
    }
}

/// The rule for a file with this name and these first bytes. Rules can be read only where their file
/// system is mounted.
#[cold]
pub fn find(name: &[u8], start: &[u8]) -> Option<Rule> {
    let mounts = read_whole(CWD, c"/proc/self/mounts");
    let folder = mounts.split(|&byte| byte == b'\n').rev().find_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        fields.nth(1).filter(|_| fields.next() == Some(b"binfmt_misc"))
    })?;
    let folder = files::open(CWD, &files::c_string(folder), k::O_DIRECTORY).ok()?;
    if read_whole(folder.0, c"status") != b"enabled\n" {
        return None;
    }
    let mut listing = alloc::vec![0u8; 64 << 10];
    let arguments = [folder.0 as u64, sys::output(&mut *listing), listing.len() as u64];
    // SAFETY: the kernel writes at most that much.
    let length = unsafe { sys::call(Sysno::getdents64, arguments) }.ok()?;
    // The newest rule is listed first, and is the first that the kernel tries.
    let names = files::entries(&listing[..length as usize], 19).map_while(|entry| entry?.1);
    let mut rules = names.filter_map(|file| Rule::parse(&read_whole(folder.0, file)));
    rules.find(|rule| rule.matches(name, start))
}

/// Nothing, if the file cannot be read.
fn read_whole(directory: i32, path: &CStr) -> Vec<u8> {
    let (mut all, mut part) = (Vec::new(), [0; 1024]);
    if let Ok(file) = files::open(directory, path, k::O_RDONLY) {
        while let Ok(length @ 1..) = sys::read_at(file.0, &mut part, all.len() as u64) {
            all.extend_from_slice(&part[..length]);
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_matches_masked_bytes_or_an_extension() {
        let text = b"enabled\ninterpreter /usr/bin/an emulator\nflags: PF\noffset 2\nmagic 4c46\nmask fffe\n";
        let rule = Rule::parse(text).unwrap();
        assert_eq!(rule.interpreter, b"/usr/bin/an emulator");
        assert!(rule.keeps_first_argument);
        assert!(rule.matches(b"a", b"..LF") && rule.matches(b"a", b"..LG"));
        assert!(!rule.matches(b"a", b"LF") && !rule.matches(b"a", b"..LH"));

        let rule =
            Rule::parse(b"enabled\ninterpreter /bin/java\nflags: \nextension .jar\n").unwrap();
        assert!(rule.matches(b"./a.jar", b"") && !rule.matches(b"./ajar", b""));
        assert_eq!(Rule::parse(b"disabled\ninterpreter /bin/java\n"), None);
        assert_eq!(Rule::parse(b"enabled\n"), None);
    }
}
