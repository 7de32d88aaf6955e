//! Weights a simulator's results for each region into figures for the whole run.
//!
//! Cycles add up over instructions and their inverse does not, so CPI is averaged, never IPC.
//! Every region must have exactly one result or, if any thread has one of its own, every trace.

mod figures;
mod part;
mod simulators;
mod spreadsheet;

use std::path::Path;

use pinball_files::InputError;

pub use self::figures::{Combined, Mean};
use crate::summary::Region;

#[derive(Debug, thiserror::Error)]
#[error("there are no regions to weight; run `pinball pinpoints` to its end")]
struct NoRegions;

/// `results` is a table with a row for each region, or a directory of a simulator's own files.
pub fn combine(regions: &[Region], results: &Path) -> Result<Combined, InputError> {
    let total: f64 = regions.iter().map(|region| region.weight).sum();
    if total <= 0.0 {
        return Err(InputError::whole(results, NoRegions));
    }
    match results.is_dir() {
        true => simulators::combine(regions, results),
        false => spreadsheet::combine(regions, results),
    }
}
