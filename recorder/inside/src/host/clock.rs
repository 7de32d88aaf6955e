//! Clocks. The guest gets no vDSO, whose data changes unseen, so we answer it from our own.

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};
pub use pinball_engine::sys::cycles;
use pinball_engine::sys::{self, Errno, Sysno};

pub const SECOND: i128 = 1_000_000_000;
/// More than any vDSO takes. Only the parts that its headers name are read.
const VDSO_SIZE: usize = 64 << 10;

/// What a clock says, in nanoseconds.
pub fn nanoseconds(clock: u32) -> i128 {
    let mut time = [0i64; 2];
    // SAFETY: the kernel writes two words.
    let _ = unsafe { sys::call(Sysno::clock_gettime, [clock.into(), sys::output(&mut time)]) };
    i128::from(time[0]) * SECOND + i128::from(time[1])
}

/// The vDSO's `clock_gettime`.
#[derive(Clone, Copy)]
pub struct VdsoClock(unsafe extern "C" fn(u64, *mut [u64; 2]) -> i32);

impl VdsoClock {
    /// # Safety
    /// `vdso` must be 0 or the address of this process's vDSO, which must stay mapped.
    pub unsafe fn find(vdso: u64) -> Option<Self> {
        if vdso == 0 {
            return None;
        }
        // SAFETY: the caller's promise; the symbol is a function of that type, linked at address 0.
        unsafe {
            let bytes = core::slice::from_raw_parts(vdso as *const u8, VDSO_SIZE);
            let file = ElfFile64::<LittleEndian>::parse(bytes).ok()?;
            let symbol =
                file.dynamic_symbols().find(|it| it.name_bytes() == Ok(b"__vdso_clock_gettime"))?;
            Some(core::mem::transmute::<u64, Self>(vdso + symbol.address()))
        }
    }

    /// Seconds and nanoseconds.
    #[inline]
    pub fn read(self, clock: u64) -> sys::Result<[u64; 2]> {
        let mut time = [0; 2];
        // SAFETY: the function writes one `timespec`, and uses no vector register.
        match unsafe { self.0(clock, &raw mut time) } {
            0 => Ok(time),
            error => Err(Errno::new(-error)),
        }
    }
}
