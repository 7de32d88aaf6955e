//! Parsers of the values that several commands take.

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use pinball_analysis::simpoint::K_LIMIT;
use pinball_analysis::trace::{Dram, DramSyntax, LARGEST_CACHE, SMALLEST_CACHE};
use pinball_capture::Level;
use pinball_format::units::{UnitError, parse_count, parse_size};

use crate::failure::Failure;

#[derive(Debug, thiserror::Error)]
pub enum ArgumentError {
    #[error(transparent)]
    Count(#[from] UnitError),
    #[error("it cannot be 0; give at least 1")]
    Zero,
    #[error("give a size from 1K to 4G")]
    CacheSize,
    #[error("give one of {}", Vec::from_iter(Level::all().map(Level::name)).join(", "))]
    Level,
}

pub fn positive_count(text: &str) -> Result<u64, ArgumentError> {
    Some(parse_count(text)?).filter(|&count| count > 0).ok_or(ArgumentError::Zero)
}

pub fn cluster_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=K_LIMIT as u64)
}

pub fn level(text: &str) -> Result<Level, ArgumentError> {
    let mut levels = Level::all();
    levels.find(|&level| level.name().eq_ignore_ascii_case(text)).ok_or(ArgumentError::Level)
}

/// The options of the trace format `dram`.
#[derive(clap::Args)]
pub struct DramArgs {
    /// For dram: the size of the last-level cache [default: 8M]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    cache_size: Option<u64>,
    /// For dram: whose syntax the lines have [default: ramulator]
    #[arg(long, value_name = "READER", ignore_case = true)]
    syntax: Option<Syntax>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Syntax {
    /// LD and ST lines, for Ramulator's LoadStoreTrace
    Ramulator,
    /// With the instructions between misses, for Ramulator's SimpleO3
    RamulatorCpu,
    /// READ and WRITE lines with cycles, for DRAMsim3
    Dramsim3,
}

fn cache_size(text: &str) -> Result<u64, ArgumentError> {
    let size = Some(parse_size(text)?);
    size.filter(|it| (SMALLEST_CACHE..=LARGEST_CACHE).contains(it)).ok_or(ArgumentError::CacheSize)
}

impl DramArgs {
    pub fn settings(&self) -> Dram {
        let syntax = match self.syntax {
            None | Some(Syntax::Ramulator) => DramSyntax::Ramulator,
            Some(Syntax::RamulatorCpu) => DramSyntax::RamulatorCpu,
            Some(Syntax::Dramsim3) => DramSyntax::Dramsim3,
        };
        Dram { cache_bytes: self.cache_size.unwrap_or(8 << 20), syntax }
    }

    /// The options that were given, as they would be given again.
    pub fn words(&self) -> Vec<String> {
        let size = self.cache_size.map(|size| format!("--cache-size={size}"));
        size.into_iter().chain(self.syntax.map(|it| format!("--syntax={}", name_of(it)))).collect()
    }

    /// Refuses them with any other format, where they would have no effect.
    pub fn require(&self, is_dram: bool) -> Result<(), Failure> {
        match self.words().first() {
            Some(word) if !is_dram => {
                Err(Failure::usage(format!("{word} is for the format dram; leave it out")))
            }
            _ => Ok(()),
        }
    }
}

/// A value as the command line spells it.
pub fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |it| it.get_name().into())
}
