//! PinPoints' two kinds of regions file, and how their rows become counts of a pinball.

mod cuts;
pub mod markers;
mod read;
mod region;
pub(crate) mod runs;
mod write;

pub use self::cuts::{CutsError, cuts};
pub use self::read::read;
pub use self::region::{Counts, Marker, Markers, Region, Regions, Span, from_selection};
pub use self::write::{Workload, write_by_address, write_by_count};
