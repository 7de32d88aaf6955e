//! Figures that the clustering does not see, to measure how well regions stand for a run.

mod cache;
mod estimate;
mod predictor;

pub use self::cache::Cache;
pub use self::estimate::{Comparison, Estimate, Misses, estimate};
pub use self::predictor::Predictor;
