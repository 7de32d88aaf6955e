//! Reads one of PinPlay's files line by line. Each error names the file and the line.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use pinball_files::{Limits, ReadError};
use pinball_format::{Code, Problem};

/// Deflate never expands this far, and bzip2 only on nothing but one byte over and over.
const LIMITS: Limits =
    Limits { line_bytes: 1 << 20, lines: u64::MAX, bytes: u64::MAX, expansion: 50_000 };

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
    let candidates = ["", ".bz2", ".gz", ".xz", ".zst"].map(|ending| format!("{suffix}{ending}"));
    candidates.into_iter().find(|candidate| path_of(basename, candidate).is_file())
}

pub struct Lines {
    pub name: String,
    lines: pinball_files::Lines,
}

fn unreadable(name: &str, error: ReadError) -> Problem {
    let over_limit = |what: &str| problem(Code::OverLimit, name, what);
    match error {
        ReadError::Open(error) => Problem::io(name, &error),
        ReadError::Broken(error) => {
            problem(Code::Truncated, name, format!("cannot be read to its end: {error}"))
        }
        ReadError::LongLine(_) => over_limit("has a line that is longer than 1 MiB"),
        ReadError::Expands(times) => over_limit(&format!("grows past {times} times its size")),
        ReadError::ManyLines(_) | ReadError::Large(_) => over_limit("is too large"),
    }
}

impl Lines {
    pub fn open(basename: &Path, suffix: &str) -> Result<Self, Problem> {
        let missing = || problem(Code::MissingFile, name_of(basename, suffix), "is missing");
        let suffix = find(basename, suffix).ok_or_else(missing)?;
        let name = name_of(basename, &suffix);
        let lines = pinball_files::Lines::open(&path_of(basename, &suffix), LIMITS);
        Ok(Self { lines: lines.map_err(|error| unreadable(&name, error))?, name })
    }

    /// Moves to the next line that is not blank; `false` at the end.
    pub fn advance(&mut self) -> Result<bool, Problem> {
        while self.lines.advance().map_err(|error| unreadable(&self.name, error))? {
            if !self.line().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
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
        self.lines.line().trim()
    }

    pub fn fields(&self) -> Vec<&str> {
        self.line().split_whitespace().collect()
    }

    pub fn fault(&self, code: Code, predicate: impl Display) -> Problem {
        problem(code, &self.name, format!("line {} {predicate}", self.lines.number()))
    }

    /// The current line is not what the file's syntax has here.
    pub fn not(&self, wanted: &str) -> Problem {
        let start: String = self.line().chars().take(40).collect();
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
