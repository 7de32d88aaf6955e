//! What is worked out from a replay: block vectors, SimPoint regions, traces and profiles, and the
//! pipeline that joins them. Internal to `pinball`.
//!
//! Nothing here prints. Progress and warnings go to a callback, and results to a writer.

#![forbid(unsafe_code)]

mod abbreviation;
mod allocators;
pub mod bb;
pub mod bbv;
mod by_code;
mod cache;
pub mod callers;
pub mod combine;
mod descriptors;
mod disassembly;
pub mod disclosure;
pub mod estimate;
pub mod explain;
pub mod futex;
pub mod handovers;
mod looppoint;
pub mod pages;
pub mod pinplay;
pub mod pinpoints;
pub mod profile;
mod random;
pub mod regions;
pub mod simpoint;
pub mod subject;
pub mod suite;
pub mod summary;
mod table;
pub mod trace;
pub mod translation;
