//! The engine's [`Memory`] for callers that hold guest addresses as plain numbers.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::{Area, Denied, Memory};
use pinball_engine::sys::Result;
use pinball_guest::{GuestAddr, GuestRange};

type Access = core::result::Result<(), Denied>;

/// Each method is the one of [`Memory`] without the prefix.
pub trait RawMemory {
    fn raw_read(&self, address: u64, buffer: &mut [u8]) -> Access;
    fn raw_write(&mut self, address: u64, bytes: &[u8]) -> Access;
    fn raw_peek(&self, address: u64, buffer: &mut [u8]) -> Access;
    fn raw_poke(&mut self, address: u64, bytes: &[u8]) -> Access;
    fn raw_check(&self, range: &Range<u64>, right: u8) -> Access;
    fn raw_area(&self, address: u64) -> Option<(Range<u64>, &Area)>;
    fn raw_areas(&self, range: &Range<u64>) -> Vec<(Range<u64>, Area)>;
    fn raw_is_mapped(&self, range: &Range<u64>) -> bool;
    fn raw_map(
        &mut self,
        range: Range<u64>,
        area: Area,
        flags: u32,
        file: Option<(i32, u64)>,
    ) -> Result<()>;
    fn raw_unmap(&mut self, range: &Range<u64>) -> Result<()>;
    fn raw_protect(&mut self, range: &Range<u64>, protection: u8) -> Result<()>;
    fn raw_relocate(&mut self, range: &Range<u64>, to: u64) -> Result<()>;
    fn raw_discard(&mut self, range: &Range<u64>) -> Result<()>;
    fn raw_set_hidden(&mut self, range: &Range<u64>, hidden: bool) -> Result<()>;
    fn raw_set_origin(&mut self, range: Range<u64>, tag: u64);
    fn raw_release_code(&mut self, range: &Range<u64>);
    fn raw_unprotect_code(&mut self, range: &Range<u64>) -> bool;
}

impl RawMemory for Memory {
    #[inline]
    fn raw_read(&self, address: u64, buffer: &mut [u8]) -> Access {
        self.read(GuestAddr(address), buffer)
    }

    #[inline]
    fn raw_write(&mut self, address: u64, bytes: &[u8]) -> Access {
        self.write(GuestAddr(address), bytes)
    }

    #[inline]
    fn raw_peek(&self, address: u64, buffer: &mut [u8]) -> Access {
        self.peek(GuestAddr(address), buffer)
    }

    #[inline]
    fn raw_poke(&mut self, address: u64, bytes: &[u8]) -> Access {
        self.poke(GuestAddr(address), bytes)
    }

    #[inline]
    fn raw_check(&self, range: &Range<u64>, right: u8) -> Access {
        self.check(&GuestAddr::range(range), right)
    }

    #[inline]
    fn raw_area(&self, address: u64) -> Option<(Range<u64>, &Area)> {
        self.area(GuestAddr(address)).map(|(range, area)| (range.raw(), area))
    }

    #[inline]
    fn raw_areas(&self, range: &Range<u64>) -> Vec<(Range<u64>, Area)> {
        self.areas(&GuestAddr::range(range))
            .into_iter()
            .map(|(range, area)| (range.raw(), area))
            .collect()
    }

    #[inline]
    fn raw_is_mapped(&self, range: &Range<u64>) -> bool {
        self.is_mapped(&GuestAddr::range(range))
    }

    #[inline]
    fn raw_map(
        &mut self,
        range: Range<u64>,
        area: Area,
        flags: u32,
        file: Option<(i32, u64)>,
    ) -> Result<()> {
        self.map(GuestAddr::range(&range), area, flags, file)
    }

    #[inline]
    fn raw_unmap(&mut self, range: &Range<u64>) -> Result<()> {
        self.unmap(&GuestAddr::range(range))
    }

    #[inline]
    fn raw_protect(&mut self, range: &Range<u64>, protection: u8) -> Result<()> {
        self.protect(&GuestAddr::range(range), protection)
    }

    #[inline]
    fn raw_relocate(&mut self, range: &Range<u64>, to: u64) -> Result<()> {
        self.relocate(&GuestAddr::range(range), GuestAddr(to))
    }

    #[inline]
    fn raw_discard(&mut self, range: &Range<u64>) -> Result<()> {
        self.discard(&GuestAddr::range(range))
    }

    #[inline]
    fn raw_set_hidden(&mut self, range: &Range<u64>, hidden: bool) -> Result<()> {
        self.set_hidden(&GuestAddr::range(range), hidden)
    }

    #[inline]
    fn raw_set_origin(&mut self, range: Range<u64>, tag: u64) {
        self.set_origin(GuestAddr::range(&range), tag)
    }

    #[inline]
    fn raw_release_code(&mut self, range: &Range<u64>) {
        self.release_code(&GuestAddr::range(range))
    }

    #[inline]
    fn raw_unprotect_code(&mut self, range: &Range<u64>) -> bool {
        self.unprotect_code(&GuestAddr::range(range))
    }
}
