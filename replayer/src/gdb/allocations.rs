//! The memory that lldb allocates for the code and the data of its expressions.
//!
//! lldb keeps using it after the replay has moved. So its contents are kept here, and each new
//! [`Diversion`] gets a copy.

use pinball_guest::{GuestAddr, PAGE};

use crate::Error;
use crate::diversion::Diversion;

/// No kernel maps anything here unasked.
const START: GuestAddr = GuestAddr(0x5fff_0000_0000);
const ROOM: usize = 64 << 20;

/// The bytes from [`START`] on.
#[derive(Default)]
pub struct Allocations(Vec<u8>);

impl Allocations {
    pub fn allocate(&mut self, length: usize) -> Option<GuestAddr> {
        let used = self.0.len();
        let end = length.checked_next_multiple_of(PAGE as usize)?.checked_add(used);
        self.0.resize(end.filter(|&end| end <= ROOM)?, 0);
        Some(START + used as u64)
    }

    /// The bytes of a range, if it has been allocated.
    pub fn get_mut(&mut self, address: GuestAddr, length: usize) -> Option<&mut [u8]> {
        self.0.get_mut(address.offset_from(START)? as usize..)?.get_mut(..length)
    }

    /// Gives a new diversion room for all allocations, with the contents of the present ones.
    pub fn copy_to(&self, diversion: &mut Diversion) -> Result<(), Error> {
        if !self.0.is_empty() && diversion.map(START.span(ROOM as u64))? {
            for (number, bytes) in (0..).zip(self.0.chunks(16 * PAGE as usize)) {
                diversion.write(START + number * 16 * PAGE, bytes)?;
            }
        }
        Ok(())
    }
}
