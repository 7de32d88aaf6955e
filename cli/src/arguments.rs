//! Parsers of the values that several commands take.

use clap::builder::RangedU64ValueParser;
use pinball_analysis::simpoint::K_LIMIT;
use pinball_capture::{Level, level_name};
use pinball_format::units::{UnitError, parse_count};

#[derive(Debug, thiserror::Error)]
pub enum ArgumentError {
    #[error(transparent)]
    Count(#[from] UnitError),
    #[error("it cannot be 0; give at least 1")]
    Zero,
    #[error("give native, x86-64-v2, x86-64-v3 or x86-64-v4")]
    Level,
}

pub fn positive_count(text: &str) -> Result<u64, ArgumentError> {
    Some(parse_count(text)?).filter(|&count| count > 0).ok_or(ArgumentError::Zero)
}

pub fn cluster_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=K_LIMIT as u64)
}

pub fn level(text: &str) -> Result<Level, ArgumentError> {
    let mut levels = [Level::Native, Level::V2, Level::V3, Level::V4].into_iter();
    levels.find(|&level| level_name(level).eq_ignore_ascii_case(text)).ok_or(ArgumentError::Level)
}
