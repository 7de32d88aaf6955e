//! Tools over a replay. Internal to `pinball`.

#![forbid(unsafe_code)]

pub mod bb;
pub mod bbv;
pub mod combine;
pub mod estimate;
mod input;
pub mod pages;
pub mod pinplay;
pub mod pinpoints;
pub mod profile;
mod random;
pub mod regions;
pub mod simpoint;
pub mod summary;
pub mod trace;
pub mod translation;

pub use input::InputError;
