//! One module for each command, with its `Args` and its `run`.

pub mod bbv;
pub mod cache;
pub mod combine;
pub mod completions;
pub mod debug;
pub mod dump;
pub mod explain;
pub mod export;
pub mod import;
pub mod info;
pub mod man;
pub mod pack;
pub mod pinpoints;
pub mod profile;
pub mod record;
pub mod replay;
pub mod save;
pub mod simpoint;
pub mod slice;
pub mod snippet;
pub mod trace;
pub mod translate;
pub mod verify;
