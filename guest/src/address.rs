//! Guest addresses and ranges of them.
//!
//! The guest and the engine share one address space, so only this type keeps their addresses apart.

use core::fmt;
use core::ops::{Add, AddAssign, Range, Sub};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Bytes in a page.
pub const PAGE: u64 = 4096;

/// An address as the guest sees it. Any value may occur, so it is never a pointer.
///
/// `+` and `-` are for values known to fit, and overflow as they do for `u64`. For a value that a
/// guest or a pinball chose, use the checked, saturating or wrapping form. It displays as `0x401000`.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[serde(transparent)]
#[repr(transparent)]
pub struct GuestAddr(pub u64);

impl GuestAddr {
    /// Address 0.
    pub const NULL: Self = Self(0);
    /// The end of the addresses that a guest can map.
    pub const USER_END: Self = Self(0x7fff_ffff_f000);
    /// The highest address.
    pub const MAX: Self = Self(u64::MAX);
    /// All addresses that a guest can map.
    pub const USER: Range<Self> = Self::NULL..Self::USER_END;

    /// The address `length` bytes on, unless that passes [`Self::MAX`].
    #[inline]
    pub fn checked_add(self, length: u64) -> Option<Self> {
        self.0.checked_add(length).map(Self)
    }

    /// The address `length` bytes back, unless that passes 0.
    #[inline]
    pub fn checked_sub(self, length: u64) -> Option<Self> {
        self.0.checked_sub(length).map(Self)
    }

    /// The address `length` bytes on, or [`Self::MAX`].
    #[inline]
    pub const fn saturating_add(self, length: u64) -> Self {
        Self(self.0.saturating_add(length))
    }

    /// The address `length` bytes back, or 0.
    #[inline]
    pub const fn saturating_sub(self, length: u64) -> Self {
        Self(self.0.saturating_sub(length))
    }

    /// Adds as the CPU does.
    #[inline]
    pub const fn wrapping_add(self, length: u64) -> Self {
        Self(self.0.wrapping_add(length))
    }

    /// Adds a signed displacement as the CPU does.
    #[inline]
    pub const fn wrapping_add_signed(self, displacement: i64) -> Self {
        Self(self.0.wrapping_add_signed(displacement))
    }

    /// Subtracts as the CPU does.
    #[inline]
    pub const fn wrapping_sub(self, length: u64) -> Self {
        Self(self.0.wrapping_sub(length))
    }

    /// The bytes from `start` up to here; `None` if `start` is higher.
    #[inline]
    pub const fn offset_from(self, start: Self) -> Option<u64> {
        self.0.checked_sub(start.0)
    }

    /// The start of the page that holds it.
    #[inline]
    pub const fn page_start(self) -> Self {
        Self(self.0 & !(PAGE - 1))
    }

    /// The end of the page that holds it, or [`Self::MAX`] in the last page.
    #[inline]
    pub const fn page_end(self) -> Self {
        self.page_start().saturating_add(PAGE)
    }

    /// The page that holds it.
    #[inline]
    pub const fn page(self) -> Range<Self> {
        self.page_start()..self.page_end()
    }

    /// How far into its page it lies.
    #[inline]
    pub const fn page_offset(self) -> u64 {
        self.0 % PAGE
    }

    /// The first page boundary at or after it; in the last page, that page's start.
    #[inline]
    pub const fn round_up_to_page(self) -> Self {
        self.saturating_add(PAGE - 1).page_start()
    }

    /// Whether its upper 17 bits are equal, as the CPU demands.
    #[inline]
    pub const fn is_canonical(self) -> bool {
        (self.0 as i64) << 16 >> 16 == self.0 as i64
    }

    /// The `length` bytes from here, cut short at [`Self::MAX`].
    #[inline]
    pub const fn span(self, length: u64) -> Range<Self> {
        self..self.saturating_add(length)
    }

    /// The `length` bytes from here, unless they pass [`Self::MAX`].
    #[inline]
    pub fn checked_span(self, length: u64) -> Option<Range<Self>> {
        Some(self..self.checked_add(length)?)
    }

    /// A range of plain numbers as guest addresses. [`GuestRange::raw`] is the inverse.
    #[inline]
    pub const fn range(raw: &Range<u64>) -> Range<Self> {
        Self(raw.start)..Self(raw.end)
    }
}

impl Add<u64> for GuestAddr {
    type Output = Self;

    #[inline]
    fn add(self, length: u64) -> Self {
        Self(self.0 + length)
    }
}

impl AddAssign<u64> for GuestAddr {
    #[inline]
    fn add_assign(&mut self, length: u64) {
        self.0 += length;
    }
}

impl Sub<u64> for GuestAddr {
    type Output = Self;

    #[inline]
    fn sub(self, length: u64) -> Self {
        Self(self.0 - length)
    }
}

/// The distance in bytes.
impl Sub for GuestAddr {
    type Output = u64;

    #[inline]
    fn sub(self, start: Self) -> u64 {
        self.0 - start.0
    }
}

impl fmt::Display for GuestAddr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:#x}", self.0)
    }
}

impl fmt::Debug for GuestAddr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl fmt::LowerHex for GuestAddr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::LowerHex::fmt(&self.0, out)
    }
}

/// What can be asked of a `Range<GuestAddr>`.
pub trait GuestRange {
    /// Its size in bytes.
    fn length(&self) -> u64;
    /// The whole pages that it touches.
    fn pages(&self) -> Self;
    /// Its start, and every `step` bytes after that.
    fn steps(&self, step: u64) -> impl Iterator<Item = GuestAddr> + use<Self>;
    /// Its ends as plain numbers, for the kernel or a file.
    fn raw(&self) -> Range<u64>;
}

impl GuestRange for Range<GuestAddr> {
    #[inline]
    fn length(&self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    #[inline]
    fn pages(&self) -> Self {
        self.start.page_start()..self.end.round_up_to_page()
    }

    #[inline]
    fn steps(&self, step: u64) -> impl Iterator<Item = GuestAddr> + use<> {
        self.raw().step_by(step as usize).map(GuestAddr)
    }

    #[inline]
    fn raw(&self) -> Range<u64> {
        self.start.0..self.end.0
    }
}

/// What two ranges have in common; empty if nothing.
#[inline]
pub fn overlap<T: Ord + Copy>(one: &Range<T>, other: &Range<T>) -> Range<T> {
    one.start.max(other.start)..one.end.min(other.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_covers_the_pages_that_it_touches() {
        let pages = |range| GuestAddr::range(&range).pages().raw();
        assert_eq!(pages(0x1fff..0x2001), 0x1000..0x3000);
        assert_eq!(pages(0x1000..0x2000), 0x1000..0x2000);
        assert_eq!(GuestAddr(0x1000).page().raw(), 0x1000..0x2000);
    }

    #[test]
    fn nothing_overflows_in_the_last_page() {
        let last = GuestAddr(u64::MAX - 7);
        assert_eq!((last.span(16).length(), last.checked_span(16)), (7, None));
        assert_eq!((last.page_end(), last.round_up_to_page()), (GuestAddr::MAX, last.page_start()));
    }
}
