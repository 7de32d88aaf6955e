//! What a pinball is. Internal to `pinball`; `docs/format.md` describes the bytes.
#![cfg_attr(not(feature = "std"), no_std)]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

pub mod checkpoint;
pub mod digest;
pub mod event;
pub mod limits;
pub mod text;
pub mod tracker;
pub mod units;
pub mod wire;
mod zeros;

#[cfg(feature = "std")]
mod address;
#[cfg(feature = "std")]
mod compression;
#[cfg(feature = "std")]
pub mod describe;
#[cfg(feature = "std")]
mod frame;
#[cfg(feature = "std")]
mod index;
#[cfg(feature = "std")]
mod manifest;
#[cfg(feature = "std")]
mod name;
#[cfg(feature = "std")]
mod pack;
#[cfg(feature = "std")]
mod pinball;
#[cfg(feature = "std")]
mod problem;
#[cfg(feature = "std")]
mod read;
#[cfg(feature = "std")]
mod spool;
#[cfg(feature = "std")]
mod summary;
#[cfg(feature = "std")]
mod verify;
#[cfg(feature = "std")]
mod window;
#[cfg(feature = "std")]
mod write;

pub use self::tracker::Tracker;
pub use self::zeros::is_zero;
#[cfg(feature = "std")]
pub use self::{
    compression::Compression,
    index::{Contents, Place},
    manifest::{
        ARCHITECTURE, Cause, Cpu, Cutoff, Exit, FORMAT_VERSION, FileRecord, Frequent, Header,
        Manifest, Note, Parallelism, Process, Region, Stop, Window,
    },
    name::FileName,
    pinball::Pinball,
    problem::{Code, OpenError, Problem},
    read::{
        Checkpoint, Checkpoints, EventReader, ObjectInfo, PageStore, Restoration, Stretch,
        files::is_packed,
    },
    verify::{Report, check_files, check_needed_files, check_sizes, verify},
    window::{SaveError, save},
    write::{
        Destination, PackedPiece, PieceBuffers, PieceCache, PiecePacker, Scratch, WriteError,
        WriteOptions, Writer, enclosing_pinball, parent_of,
    },
};
