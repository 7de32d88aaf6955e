//! Tools over a replay. Internal to `pinball`.

#![forbid(unsafe_code)]

pub mod bb;
pub mod bbv;
pub mod combine;
mod input;
pub mod models;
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
