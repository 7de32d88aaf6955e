//! The supervisor's views of the memory that it shares with recorded processes.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use pinball_format::event::Event;
use pinball_link::Control;
use pinball_link::ring::{HEADER_SIZE, Ring};

struct View(NonNull<libc::c_void>, NonZeroUsize);

// SAFETY: it is only an address, and all that lies there is reached through atomics or by one side.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    fn of(file: &File, size: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(size).ok_or(io::ErrorKind::InvalidData)?;
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses a free address.
        Ok(Self(unsafe { mmap(None, size, rights, MapFlags::MAP_SHARED, file, 0) }?, size))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: all references into it borrow from its owner.
        let _ = unsafe { munmap(self.0, self.1.get()) };
    }
}

/// The control file, and its start.
pub struct ControlPage(View, File);

impl ControlPage {
    pub fn create() -> io::Result<Self> {
        let file = File::from(memfd_create("pinball-control", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(Control::SIZE as u64)?;
        Ok(Self(View::of(&file, Control::SIZE)?, file))
    }

    pub fn file(&self) -> &File {
        &self.1
    }
}

impl Deref for ControlPage {
    type Target = Control;

    fn deref(&self) -> &Control {
        // SAFETY: the view is large enough, and zeros are a valid control page.
        unsafe { self.0.0.cast().as_ref() }
    }
}

/// The reading end of a process's ring.
pub struct RingView(View);

impl RingView {
    pub fn open(file: &File) -> io::Result<Self> {
        let size = file.metadata()?.len() as usize;
        if !size.saturating_sub(HEADER_SIZE).is_power_of_two() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        View::of(file, size).map(Self)
    }

    /// The bytes that are waiting to be read.
    pub fn used(&self) -> usize {
        self.ring().used()
    }

    /// Shows `take` what has been written, and wakes a writer that waits for room.
    pub fn read(&self, take: impl FnMut(&[u8])) {
        let ring = self.ring();
        if ring.used() != 0 {
            ring.read(take);
            wake(&ring.header().read);
        }
    }

    /// See [`Ring::arrival`].
    pub fn arrival(&self) -> Option<Event<'static>> {
        self.ring().arrival()
    }

    /// Wakes a writer that waits until its request has been carried out.
    pub fn answer(&self) {
        let ring = self.ring();
        ring.header().answers.fetch_add(1, std::sync::atomic::Ordering::Release);
        wake(&ring.header().answers);
    }

    fn ring(&self) -> Ring {
        // SAFETY: `open` has checked the size, and no ring outlives a method of ours.
        unsafe { Ring::new(self.0.0.as_ptr().cast(), self.0.1.get() - HEADER_SIZE) }
    }
}

fn wake(word: &AtomicU32) {
    // SAFETY: the kernel only looks the address up.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}
