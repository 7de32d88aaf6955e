//! Tools over a replay. Internal to `pinball`.

#![forbid(unsafe_code)]

pub mod bb;
pub mod combine;
mod input;
pub mod pinplay;
mod random;
pub mod regions;
pub mod simpoint;
pub mod summary;

pub use input::InputError;
