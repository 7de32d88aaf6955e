//! What an image starts with.

use alloc::vec::Vec;
use core::ffi::CStr;

use pinball_engine::sys;

/// What the kernel handed over. The strings lie on the kernel's stack.
pub struct Start {
    /// Where the image was loaded: the start of the high area.
    pub base: u64,
    /// The arguments.
    pub arguments: Vec<&'static CStr>,
    /// The environment.
    pub environment: Vec<&'static CStr>,
    /// The auxiliary vector.
    pub auxiliary: Vec<(u32, u64)>,
    /// The stack pointer that the kernel chose.
    pub kernel_stack: u64,
}

impl Start {
    /// An entry of the auxiliary vector, or 0.
    pub fn value(&self, key: u32) -> u64 {
        self.auxiliary.iter().find(|(found, _)| *found == key).map_or(0, |(_, value)| *value)
    }
}

/// Says that the engine's address space could not be had, and ends the process.
pub fn no_address_space() -> ! {
    let message = "pinball: the engine cannot reserve its 6 GB of address space (not of memory); \
        raise `ulimit -v` and `ulimit -d`, or set vm.overcommit_memory to 0\n";
    let _ = sys::write_all(2, message.as_bytes());
    sys::exit(125)
}
