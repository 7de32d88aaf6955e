//! The encoding of events and of messages between our processes: bincode with variable-length,
//! little-endian integers.

mod frequent;

use alloc::vec::Vec;

use bincode::config::{self, Config};
use bincode::enc::write::Writer;
use bincode::error::EncodeError;
use serde::{Deserialize, Serialize};

/// The most bytes that one value may claim while it is decoded.
pub const MAX_VALUE_BYTES: usize = 64 << 20;

/// Bytes that are not the encoding of the expected type.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(bincode::error::DecodeError);

fn configuration() -> impl Config {
    config::standard().with_limit::<MAX_VALUE_BYTES>()
}

struct Append<'a>(&'a mut Vec<u8>);

impl Writer for Append<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// Appends the encoding of `value` to `out`.
#[inline]
pub fn encode<T: Serialize>(value: &T, out: &mut Vec<u8>) {
    bincode::serde::encode_into_writer(value, Append(out), configuration())
        .expect("our types have known lengths, and a vector takes any number of bytes");
}

/// Decodes the value at the start of `bytes`, and returns it with the number of bytes that it took.
#[inline]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, usize), Malformed> {
    bincode::serde::borrow_decode_from_slice(bytes, configuration()).map_err(Malformed)
}
