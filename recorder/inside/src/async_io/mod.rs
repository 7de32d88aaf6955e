//! `io_uring` and kernel AIO, whose operations go on after the call that submits them.
//!
//! The kernel writes to scratch, as it does for any call that overlaps with the guest's code. A
//! [`Request`](request::Request) keeps that until the guest is shown the completion, and copies it then.
//!
//! The guest's side of a ring is ordinary private memory. We copy its submissions to the real ring
//! when it enters the kernel, and copy completions back between two runs of the guest.
//!
//! Each module here uses only those declared before it.

mod request;

pub mod aio;

mod provided;

mod queues;

mod operations;

pub mod ring;

mod register;

use alloc::vec::Vec;

use self::aio::Context;
pub use self::register::{Registration, register};
pub use self::request::{Descriptors, Destination, Refusal};
use self::ring::Ring;
use crate::memory::Guest;

/// Those of one address space.
#[derive(Default)]
pub struct AsyncIo {
    pub rings: Vec<Ring>,
    pub contexts: Vec<Context>,
}

impl AsyncIo {
    /// Brings both sides of every ring up to date. Returns whether the guest has new completions.
    pub fn exchange(&mut self, guest: &mut Guest) -> bool {
        let has_news = self.rings.iter_mut().fold(false, |any, ring| ring.exchange(guest) | any);
        self.rings.retain(|ring| !ring.is_abandoned(guest));
        has_news
    }

    /// In the child of a `fork`, where nothing that is in flight will complete.
    pub fn note_fork(&mut self) {
        self.rings.iter_mut().for_each(Ring::note_fork);
        self.contexts.clear();
    }
}
