//! The files around a pinball: the text that users give us, and the results that they ask for.
//! Internal to `pinball`.
//!
//! Every text file is read through [`Lines`], and every result is written through [`OutputFile`].
#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod compression;
mod input_error;
mod lines;
mod output;

pub use self::compression::{Compression, Compressor};
pub use self::input_error::InputError;
pub use self::lines::{Limits, Lines, ReadError, read_text};
pub use self::output::{OutputError, OutputFile, create_private_dir, is_same_file, write_file};
