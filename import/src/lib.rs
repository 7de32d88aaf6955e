//! Pinballs from other sources than a recording. Internal to `pinball`.

pub mod pinplay;
#[cfg(feature = "replay")]
pub mod snippet;
