//! The header of a socket's message, which names its buffers. The kernel gets our copy of it.

use core::mem::offset_of;

use linux_raw_sys::general::UIO_MAXIOV;
use pinball_engine::sys::{self, Errno};
use pinball_guest::GuestAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffers::{Buffer, Scatter, Use};
use super::guest::Guest;
use super::inputs::Inputs;

/// The kernel takes no longer address.
const LONGEST_NAME: u32 = 128;

/// An `mmsghdr`: a `msghdr`, and the length of its message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub name: u64,
    pub name_length: u32,
    after_name: u32,
    pub vectors: u64,
    pub vector_count: u64,
    pub control: u64,
    pub control_length: u64,
    flags: u32,
    after_flags: u32,
    pub length: u32,
    after_length: u32,
}

impl Header {
    /// Reads a `msghdr`.
    pub fn read(guest: &mut Guest, address: GuestAddr) -> sys::Result<Self> {
        let mut header = Self::default();
        guest.read(address, &mut header.as_mut_bytes()[..offset_of!(Self, length)])?;
        if header.vector_count > UIO_MAXIOV.into() { Err(Errno::EMSGSIZE) } else { Ok(header) }
    }

    /// Points the name and the control of a message that is to be sent at what the kernel must read.
    pub fn prepare_to_send(&mut self, inputs: &mut Inputs) {
        self.name =
            inputs.pointer_to(GuestAddr(self.name).span(self.name_length.min(LONGEST_NAME).into()));
        self.control = inputs.pointer_to(GuestAddr(self.control).span(self.control_length));
    }
}

/// The buffers of one message that is to be received.
pub struct Lent {
    name: Buffer,
    pub data: Scatter,
    control: Buffer,
}

impl Lent {
    /// Points our copy of a header at them.
    pub fn new(guest: &mut Guest, header: &mut Header, how: Use) -> sys::Result<Self> {
        let sparse = Use { is_sparse: true, ..how };
        let name = Buffer::lend(
            guest,
            GuestAddr(header.name),
            header.name_length.min(LONGEST_NAME).into(),
            sparse,
        )?;
        let mut data = Scatter::lend(guest, GuestAddr(header.vectors), header.vector_count, how)?;
        let control =
            Buffer::lend(guest, GuestAddr(header.control), header.control_length, sparse)?;
        if name.is_cut() || control.is_cut() {
            data.expect_fault(guest)?;
        }
        (header.name, header.control, header.vectors) =
            (name.pointer(), control.pointer(), sys::input(&*data.vectors));
        Ok(Self { name, data, control })
    }

    /// Hands the guest a message of `length` bytes, and what the kernel has put in our `header`.
    /// The guest's own lies `at`.
    ///
    /// # Safety
    /// The kernel must have written that much, unless the data was lent as `sparse`.
    pub unsafe fn collect(
        &self,
        guest: &mut Guest,
        (at, header): (GuestAddr, &Header),
        length: u64,
        sparse: bool,
    ) -> sys::Result<()> {
        // SAFETY: the caller's promise, and the name and the control are sparse.
        unsafe {
            if sparse {
                self.data.collect_changes(guest)
            } else {
                self.data.collect_start(guest, length)
            }?;
            self.name.collect_start(guest, header.name_length.into())?;
            self.control.collect_start(guest, header.control_length)?;
        }
        let field = |offset: usize| at.wrapping_add(offset as u64);
        if header.name != 0 {
            guest.put(field(offset_of!(Header, name_length)), &header.name_length)?;
        }
        guest.put(field(offset_of!(Header, control_length)), &header.control_length)?;
        guest.put(field(offset_of!(Header, flags)), &header.flags)
    }

    pub fn collect_changes(&self, guest: &mut Guest) -> sys::Result<()> {
        self.data.collect_changes(guest)?;
        self.name.collect_changes(guest).and(self.control.collect_changes(guest))
    }
}
