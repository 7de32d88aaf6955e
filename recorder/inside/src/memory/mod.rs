//! The guest's memory. We choose every address, and log every change that is not the guest's own.
//!
//! A replay has neither the guest's files nor other processes, so the guest never sees such memory
//! directly. Its pages are private ones, and we keep an *alias*: the real mapping, somewhere else.
//! The guest's pages are *hidden*, which makes their first use fault, until they have been filled
//! from the alias and logged. [`Backing`] lists the ways in which that is done.
//!
//! Each module here uses only those declared before it.

pub mod alias;

pub mod mapped_file;

mod objects;

mod view;

mod mapping;

pub mod map;

mod watch_list;

mod small_mappings;

mod read_ahead;

mod guest;

pub mod robust;

mod shadow;

mod shared_code;

pub mod sharing;

pub mod snapshot;

pub mod change;

pub mod mmap;

mod access;

pub mod scratch;

pub mod buffers;

pub mod inputs;

pub mod own_writes;

pub mod message;

pub mod shared_access;

pub mod step;

pub mod dump;

pub mod updates;

pub use self::guest::Guest;
pub use self::mapping::{Backing, Mapping, OnFork};
