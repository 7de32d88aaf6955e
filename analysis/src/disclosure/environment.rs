//! Finds the environment on the stack that each program starts with.

use std::collections::BTreeMap;
use std::ops::Range;

use pinball_format::PageStore;
use pinball_format::event::{Kind, Source};

use super::credentials;

/// The kernel refuses more arguments and variables than fit in this.
const STACK_TOP: u64 = 6 << 20;

pub struct Environments<'a> {
    /// Each name, and whether it looks like a credential.
    pub names: BTreeMap<String, bool>,
    /// Some process starts in the middle of its run.
    pub has_snapshot: bool,
    pages: &'a PageStore,
    /// While a first state is being made: whether it is a new program's.
    is_new: Option<bool>,
    /// The top of its stack.
    start: u64,
    bytes: Vec<u8>,
    stack_pointer: u64,
}

impl<'a> Environments<'a> {
    pub fn new(pages: &'a PageStore) -> Self {
        let (names, bytes) = Default::default();
        Self { names, has_snapshot: false, pages, is_new: None, start: 0, bytes, stack_pointer: 0 }
    }

    pub fn follow(&mut self, kind: &Kind) {
        match *kind {
            Kind::Start(start) => self.is_new = (!start.forked).then_some(false),
            Kind::Exec { .. } => self.is_new = Some(true),
            _ if self.is_new.is_none() => {}
            Kind::Map { range, source, name: b"[stack]", .. } => {
                let length = range.length.min(STACK_TOP);
                (self.start, self.bytes) =
                    (range.range().end.saturating_sub(length), vec![0; length as usize]);
                source.into_iter().for_each(|source| self.load(range.range(), source));
            }
            Kind::Load { range, source } => self.load(range.range(), source),
            Kind::Write { address, data } => {
                if let Some((skipped, part)) =
                    self.part(address..address.saturating_add(data.len() as u64))
                {
                    part.copy_from_slice(&data[skipped as usize..][..part.len()]);
                }
            }
            Kind::Registers(registers) => self.stack_pointer = registers.sp().0,
            Kind::Ready | Kind::Syscall(_) => self.finish(),
            _ => {}
        }
    }

    /// The bytes that a range covers, and how much of it comes before them.
    fn part(&mut self, range: Range<u64>) -> Option<(u64, &mut [u8])> {
        let start = range.start.max(self.start);
        let end = range.end.checked_sub(self.start)?.min(self.bytes.len() as u64);
        let part = self.bytes.get_mut((start - self.start) as usize..end as usize)?;
        Some((start - range.start, part))
    }

    fn load(&mut self, range: Range<u64>, Source { object, offset }: Source) {
        let pages = self.pages;
        if let Some((skipped, part)) = self.part(range) {
            // What cannot be read is not given away.
            let _ = pages.read(object, offset.saturating_add(skipped), part);
        }
    }

    fn finish(&mut self) {
        let (bytes, is_new) = (std::mem::take(&mut self.bytes), self.is_new.take() == Some(true));
        self.has_snapshot |= !is_new;
        let from = |address: u64| bytes.get(address.checked_sub(self.start)? as usize..);
        let strings: Vec<&[u8]> = if is_new {
            let words = from(self.stack_pointer).unwrap_or_default().as_chunks().0.iter();
            // The count of the arguments, their addresses and a null come first.
            let words =
                words.map(|&it| u64::from_le_bytes(it)).skip(1).skip_while(|&it| it != 0).skip(1);
            words
                .take_while(|&it| it != 0)
                .filter_map(|it| from(it)?.split(|&it| it == 0).next())
                .collect()
        } else {
            // The variables lie below the program's path, and the arguments below them.
            let strings = bytes.rsplit(|&it| it == 0).skip_while(|it| it.is_empty()).skip(1);
            strings.take_while(|it| it.contains(&b'=')).filter(|it| is_usual(it)).collect()
        };
        for string in strings {
            let Some(end) = string.iter().position(|&it| it == b'=') else { continue };
            let name = String::from_utf8_lossy(&string[..end]);
            let is_credential = credentials::is_variable(&name, &string[end + 1..]);
            *self.names.entry(name.into()).or_default() |= is_credential;
        }
    }
}

/// Whether a string is a variable beyond doubt. An argument in base 64 ends with `=` too.
fn is_usual(string: &[u8]) -> bool {
    let mut parts = string.splitn(2, |&it| it == b'=');
    let is_name = parts
        .next()
        .is_some_and(|it| it.iter().all(|&it| it == b'_' || it.is_ascii_alphanumeric()));
    is_name && !matches!(parts.next(), Some(b"" | b"="))
}
