//! Reading the files of a pinball, whole or not.
//!
//! A pinball is a stranger's: every size is checked against a limit before anything is allocated,
//! and damage is a [`Problem`](crate::Problem), never a panic.

pub(crate) mod archive;
mod checkpoints;
mod events;
pub(crate) mod files;
pub(crate) mod framed;
mod pages;
pub(crate) mod spool;

pub use self::checkpoints::{Checkpoint, Checkpoints, Restoration};
pub use self::events::{EventReader, Stretch};
pub use self::pages::{ObjectInfo, PageStore};
