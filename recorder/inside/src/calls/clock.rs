//! Clocks. The guest has no vDSO, whose data changes unseen; we answer from our own.

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};
use pinball_engine::sys::Sysno;

use super::{Call, Outcome, Reply};
use crate::task::Task;

/// More than any vDSO takes. Only the parts that its headers name are read.
const VDSO_SIZE: usize = 64 << 10;

type Function = unsafe extern "C" fn(u64, *mut [u64; 2]) -> i32;

/// The vDSO's `clock_gettime`, if there is one.
pub struct Clock(Option<Function>);

impl Clock {
    /// # Safety
    /// `vdso` must be 0 or the address of this process's vDSO, which must stay mapped.
    pub unsafe fn new(vdso: u64) -> Self {
        // SAFETY: the caller's promise; the symbol is a function of that type, linked at address 0.
        let find = || unsafe {
            let file = ElfFile64::<LittleEndian>::parse(core::slice::from_raw_parts(
                vdso as *const u8,
                VDSO_SIZE,
            ))
            .ok()?;
            let symbol =
                file.dynamic_symbols().find(|it| it.name_bytes() == Ok(b"__vdso_clock_gettime"))?;
            Some(core::mem::transmute::<u64, Function>(vdso + symbol.address()))
        };
        Self((vdso != 0).then(find).flatten())
    }
}

/// `clock_gettime` and `gettimeofday`.
pub fn read(task: &mut Task, call: &Call) -> Reply {
    let [first, second, ..] = call.arguments;
    let (clock, address, unit) = match call.row.number {
        Sysno::clock_gettime => (first, second, 1),
        _ if first != 0 && second == 0 => (0, first, 1000),
        _ => return task.perform(call),
    };
    let (Some(function), mut time) = (task.recorder.clock.0, [0; 2]) else {
        return task.perform(call);
    };
    // SAFETY: it writes one `timespec`, and uses no vector register.
    match unsafe { function(clock, &raw mut time) } {
        0 => task.recorder.put(address, &[time[0], time[1] / unit]).map(|()| Outcome::ZERO),
        error => Ok(Outcome::Returned(error.into())),
    }
}
