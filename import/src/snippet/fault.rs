//! Why a snippet stopped, in its author's terms.

use std::fmt::{self, Display};
use std::ops::Range;

use pinball_format::event::PAGE;

use super::error::{USER_END, too_low};

const SIGSEGV: u8 = 11;
const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;

/// A signal, as the pinball has it.
#[derive(Clone, Copy)]
pub struct Signal {
    pub number: u8,
    pub code: i32,
    pub address: Option<u64>,
    pub rip: u64,
}

/// An instruction of the snippet.
#[derive(Clone, Debug)]
pub struct Place {
    pub line: usize,
    pub text: String,
    /// Which copy of the snippet, from 1.
    pub pass: u64,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub signal: u8,
    pub rip: u64,
    /// `None` if it has jumped out of its code.
    pub place: Option<Place>,
    /// The memory that it could not use.
    pub address: Option<u64>,
    pub nearest: Option<(String, Range<u64>)>,
    /// The page that an annotation could map to let it go on.
    pub missing_page: Option<u64>,
    pub cause: String,
}

/// The annotations that map zeros at `range`.
pub fn annotations_for(range: &Range<u64>) -> [String; 2] {
    let (start, size) = (range.start, range.end - range.start);
    [
        format!("# LLVM-EXEGESIS-MEM-DEF at{start:x} {size} 00"),
        format!("# LLVM-EXEGESIS-MEM-MAP at{start:x} {start}"),
    ]
}

impl Fault {
    pub(super) fn new<'a>(
        signal: Signal,
        place: Option<Place>,
        mappings: impl Iterator<Item = (&'a str, Range<u64>)>,
        lowest: u64,
    ) -> Self {
        let is_paging =
            signal.number == SIGSEGV && [SEGV_MAPERR, SEGV_ACCERR].contains(&signal.code);
        let address = signal.address.filter(|_| is_paging);
        let nearest = address.and_then(|address| {
            let distance =
                |range: &Range<u64>| address.abs_diff(address.clamp(range.start, range.end - 1));
            mappings
                .min_by_key(|(_, range)| distance(range))
                .map(|(name, it)| (name.to_owned(), it))
        });
        let is_mapped = nearest.as_ref().zip(address).is_some_and(|((_, it), at)| it.contains(&at));
        let mut missing_page = None;
        let cause = match (address, signal.number) {
            _ if place.is_none() => "it has left its own code; jump only to its labels".into(),
            (Some(at), _) if is_mapped => {
                format!("{at:#x} is code, and is not writable; write elsewhere")
            }
            (Some(at), _) if at / PAGE * PAGE < lowest.max(1) => {
                format!("{}; point it higher with DEFREG or MEM-DEF", too_low(at, lowest.max(PAGE)))
            }
            (Some(at @ USER_END..), _) => format!("{at:#x} is the kernel's; point it lower"),
            (Some(at), _) => {
                missing_page = Some(at / PAGE * PAGE);
                format!("nothing is mapped at {at:#x}; map it, or use --map-missing")
            }
            (None, SIGSEGV | 7) => "its address is not canonical or not aligned as it needs, or \
                                    only the kernel may run it; check its registers' values"
                .into(),
            (None, 8) => {
                "its arithmetic fails, as in a division by 0; set its operands with DEFREG".into()
            }
            (None, 4) => "this CPU, or pinball, does not run it; take it out".into(),
            (None, _) => "the signal ends it; see it happen with `pinball debug`".into(),
        };
        Self {
            signal: signal.number,
            rip: signal.rip,
            place,
            address,
            nearest,
            missing_page,
            cause,
        }
    }

    pub fn annotations(&self) -> Option<[String; 2]> {
        self.missing_page.map(|page| annotations_for(&(page..page + PAGE)))
    }
}

impl Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { signal, rip, cause, .. } = self;
        if let Some(Place { line, text, pass }) = &self.place {
            write!(out, "line {line}, pass {pass}: `{text}` ")?;
        } else {
            write!(out, "the snippet ")?;
        }
        write!(out, "gets signal {signal} at {rip:#x}")?;
        if let Some((name, Range { start, end })) = &self.nearest {
            write!(out, " (the nearest mapping is {name}, {start:#x} to {end:#x})")?;
        }
        write!(out, ": {cause}")
    }
}
