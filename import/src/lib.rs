//! Pinballs from other sources than a recording. Internal to `pinball`.

pub mod pinplay;
