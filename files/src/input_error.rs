//! A fault in a file that the user named, with the place where it was found.

use std::error::Error;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// It displays as `FILE, line N: CAUSE`, and the cause ends with the remedy.
#[derive(Debug)]
pub struct InputError {
    file: PathBuf,
    line: Option<usize>,
    cause: Box<dyn Error + Send + Sync>,
}

impl InputError {
    /// A fault of the file as a whole.
    pub fn whole(file: &Path, cause: impl Error + Send + Sync + 'static) -> Self {
        Self { file: file.into(), line: None, cause: Box::new(cause) }
    }

    /// A fault of one line. Lines count from 1.
    pub fn at(file: &Path, line: usize, cause: impl Error + Send + Sync + 'static) -> Self {
        Self { line: Some(line), ..Self::whole(file, cause) }
    }
}

impl Display for InputError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "{}, line {line}: {}", self.file.display(), self.cause),
            None => write!(out, "{}: {}", self.file.display(), self.cause),
        }
    }
}

impl Error for InputError {}
