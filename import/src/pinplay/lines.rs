//! The lines of one of PinPlay's files, compressed or not.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use pinball_format::{Code, Problem};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Deflate never gets this far, and bzip2 only on nothing but one byte over and over.
const MAX_RATIO: u64 = 50_000;

/// A problem whose remedy lies with PinPlay, and not with `pinball record`.
pub fn problem(code: Code, file: impl Display, predicate: impl Display) -> Problem {
    let remedy = match code {
        Code::Unsupported | Code::NewerFormat => {
            "log a fat x86-64 pinball of format 2.6 to 2.16 (-log:fat), or use `pinball record`"
        }
        Code::OverLimit => "log a shorter region",
        _ => "copy all of the pinball's files again, or log it again and let the logger finish",
    };
    Problem { remedy, ..Problem::new(code, file, predicate) }
}

/// The path of `basename` + `suffix`.
pub fn path_of(basename: &Path, suffix: &str) -> PathBuf {
    let mut path = basename.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// That file's name, without its directory.
pub fn name_of(basename: &Path, suffix: &str) -> String {
    path_of(basename, suffix).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The suffix with its ending for compression, if there is such a file.
pub fn find(basename: &Path, suffix: &str) -> Option<String> {
    let candidates = ["", ".bz2", ".gz"].map(|ending| format!("{suffix}{ending}"));
    candidates.into_iter().find(|candidate| path_of(basename, candidate).is_file())
}

pub struct Lines {
    pub name: String,
    reader: Box<dyn BufRead>,
    /// How many more bytes the file may unpack to.
    allowance: u64,
    number: u64,
    bytes: Vec<u8>,
    line: String,
}

impl Lines {
    pub fn open(basename: &Path, suffix: &str) -> Result<Self, Problem> {
        let missing = || problem(Code::MissingFile, name_of(basename, suffix), "is missing");
        let suffix = find(basename, suffix).ok_or_else(missing)?;
        let name = name_of(basename, &suffix);
        let unreadable = |error| Problem::io(&name, &error);
        let file = File::open(path_of(basename, &suffix)).map_err(unreadable)?;
        let allowance = file.metadata().map_err(unreadable)?.len().saturating_mul(MAX_RATIO);
        let reader: Box<dyn Read> = match suffix.rsplit('.').next() {
            Some("bz2") => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            Some("gz") => Box::new(flate2::read::MultiGzDecoder::new(file)),
            _ => Box::new(file),
        };
        let reader = Box::new(BufReader::new(reader));
        Ok(Self { name, reader, allowance, number: 0, bytes: Vec::new(), line: String::new() })
    }

    /// Moves to the next line that is not blank; `false` at the end.
    pub fn advance(&mut self) -> Result<bool, Problem> {
        loop {
            self.bytes.clear();
            self.number += 1;
            let read = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.bytes);
            let length = read.map_err(|error| {
                problem(Code::Truncated, &self.name, format!("cannot be read to its end: {error}"))
            })? as u64;
            if length == MAX_LINE_BYTES {
                return Err(self.fault(Code::OverLimit, "is longer than 1 MiB"));
            }
            self.allowance = self.allowance.checked_sub(length).ok_or_else(|| {
                self.fault(Code::OverLimit, format!("lies past {MAX_RATIO} times the file's size"))
            })?;
            self.line.clear();
            self.line += String::from_utf8_lossy(&self.bytes).trim_start_matches('\u{feff}').trim();
            if length == 0 || !self.line.is_empty() {
                return Ok(length != 0);
            }
        }
    }

    /// As [`Self::advance`], where the file must go on.
    pub fn expect(&mut self, wanted: &str) -> Result<(), Problem> {
        if self.advance()? {
            return Ok(());
        }
        let what = format!("ends before {wanted}: the log did not end");
        Err(problem(Code::Truncated, &self.name, what))
    }

    pub fn line(&self) -> &str {
        &self.line
    }

    pub fn fields(&self) -> Vec<&str> {
        self.line.split_whitespace().collect()
    }

    pub fn fault(&self, code: Code, predicate: impl Display) -> Problem {
        problem(code, &self.name, format!("line {} {predicate}", self.number))
    }

    /// The current line is not what the file's syntax has here.
    pub fn not(&self, wanted: &str) -> Problem {
        let start: String = self.line.chars().take(40).collect();
        self.fault(Code::Malformed, format!("is \"{start}\", not {wanted}"))
    }
}

/// `0xHEX`
pub fn hex(field: &str) -> Option<u64> {
    u64::from_str_radix(field.strip_prefix("0x").or_else(|| field.strip_prefix("0X"))?, 16).ok()
}

/// `0xHEX`, a decimal, or `;D`: a signed difference from `previous`.
pub fn value(field: &str, previous: u64) -> Option<u64> {
    match field.strip_prefix(';') {
        Some(delta) => Some(previous.wrapping_add(delta.parse::<i128>().ok()? as u64)),
        None => hex(field).or_else(|| field.parse().ok()),
    }
}
